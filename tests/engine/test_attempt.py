"""An attempt's life alone: scripted events, and random ones, in virtual time."""

import random
import signal

import pytest

from isolate import Fault, TrialCancelled, TrialCrashed, TrialFailed, TrialTimeout
from isolate._api.options import parse
from isolate._engine.attempt import Attempt, Cue, Do, Ended, Holding, Interrupt, Released, State
from isolate._engine.deadlines import Deadlines, Moment
from isolate._engine.events import Asked, Failure, Hung
from isolate._engine.scheduler.memory_policy import Share
from isolate._engine.scheduler.slots import Slot, Start
from isolate._system.stopwatch import Stopwatch
from isolate._workers.protocol import Exited, Forked, Garbled, Notice, Output, Refused, Said, Sample, Stacks
from isolate._workers.wire.messages import Question, Raised, Ready, Report, Returned, Stale

CANCEL = Interrupt("cancelled", Failure(TrialCancelled, "was cancelled"))
STOP = Interrupt("cancelled", Failure(TrialCancelled, "was stopped"), last=True)
EVICT = Interrupt("blameless", Failure(TrialCrashed, "lost its GPU"))
NODE_LOST = Interrupt("blameless", Failure(TrialCrashed, "lost its node"), last=True)
EXIT, KILLED = Exited(0, 0, 0), Exited(0, 0, -signal.SIGTERM, killed=True)


def value(rank=0, pruned=False):
    return Said(0, rank, Returned(b"%d" % rank, None, None, None, pruned))


def error(rank=0, stage="running", at=0.0, fault=None):
    return Said(0, rank, Returned(None, Raised(stage, "KeyError", "Traceback", None, fault, at), None, None))


class Life:
    def __init__(self, new=True, **options):
        self.now, self.given, self.options = 1.0, [], parse("map", options)
        self.deadlines = Deadlines(self.options)
        start = Start(Slot(0, "host", (), Share(0, None), 1, self.options.request), 7, 1, 0, new)
        self.attempt = Attempt(
            start, self.options, self.deadlines, Moment(1.0, 1.0), self.options.trial_timeout
        )

    @classmethod
    def running(cls, **options):
        life = cls(**options)
        for rank in range(life.options.ranks or 1):
            life(Forked(0, rank, 100 + rank), Said(0, rank, Ready()))
        assert life.attempt.state is State.RUNNING
        return life

    def __call__(self, *events, after=0.0):
        self.now += after
        given = [each for event in events for each in self.attempt.handle(event, Moment(self.now, self.now))]
        self.given += given
        return given

    def of(self, kind):
        return [each for each in self.given if type(each) is kind]

    @property
    def end(self):
        [ended] = self.of(Ended)
        return ended.outcome.kind, ended.failure.kind if ended.failure else ended.values


def test_a_value_counts_once_its_process_has_exited():
    life = Life()
    steps = [Forked(0, 0, 100), Said(0, 0, Ready()), value()]
    assert [(life(step, after=2), life.attempt.state) for step in steps] == [
        ([], State.LOADING),
        ([Do.COUNT_READY], State.RUNNING),
        ([Do.DISMISS], State.EXITING),
    ]
    ended, released = life(EXIT, after=5)
    assert (ended.values, ended.record.began, ended.record.seconds) == ([b"0"], 5, 2)
    assert released == Released(stuck=False) and life(STOP) == []


def test_a_reused_process_is_idle_after_its_value_and_has_a_deadline_once_retired():
    life = Life(new=False, reuse=True, trial_timeout=1)
    life(value())
    assert life.end == ("ok", [b"0"]) and life(Cue.TICK, CANCEL, after=1000) == []
    assert life(Said(0, 0, Garbled("noise"))) == [Do.KILL]
    assert life(Cue.RETIRE, Cue.RETIRE) == [Do.DISMISS]
    assert life(Cue.TICK, Cue.TICK, after=11) == [Do.KILL]
    warning, released = life(KILLED)
    assert "still running 10 s" in warning.text and released == Released(stuck=False)


@pytest.mark.parametrize(
    ("events", "end"),
    [
        ([value(), STOP], ("cancelled", TrialCancelled)),
        ([value(), CANCEL, KILLED], ("cancelled", TrialCancelled)),
        ([value(), NODE_LOST], ("blameless", TrialCrashed)),
        ([value(), Exited(0, 0, None, blameless=True)], ("blameless", TrialCrashed)),
        ([error(), STOP], ("cancelled", TrialFailed)),
        ([error(), NODE_LOST], ("failed", TrialFailed)),
        ([EVICT, value(), EXIT], ("blameless", TrialCrashed)),
        ([EVICT, CANCEL, KILLED], ("cancelled", TrialCancelled)),
        ([Said(0, 0, Stale("numpy")), EXIT], ("stale", TrialCrashed)),
        ([Said(0, 0, Garbled("noise")), value(), EXIT], ("failed", TrialCrashed)),
        ([EXIT], ("failed", TrialCrashed)),
    ],
)
def test_how_a_running_attempt_ends(events, end):
    life = Life.running()
    life(*events)
    assert life.end == end and life.attempt.state is State.GONE


@pytest.mark.parametrize(
    ("exit", "said"), [(KILLED, "exit_timeout="), (Exited(0, 0, -11), "died of SIGSEGV")]
)
def test_a_bad_exit_keeps_the_value_with_a_warning(exit, said):
    life = Life.running(trial_timeout=1)
    life(value())
    assert life(Cue.TICK, after=11 if exit.killed else 9) == [Do.KILL] * exit.killed
    assert said in life(exit)[0].text and life.end == ("ok", [b"0"])


def test_a_timeout_takes_stacks_then_kills_and_a_late_value_is_no_result():
    life = Life.running(trial_timeout=10)
    assert life(Cue.TICK, after=10) == [] and life(Cue.TICK, Cue.TICK, after=1) == [Do.INSPECT]
    assert life(value(), Stacks(0, ("in train",))) == [Do.KILL]
    assert life(EXIT)[0].failure.stacks == ("in train",) and life.end == ("failed", TrialTimeout)


def test_a_trial_that_is_cancelled_after_its_timeout_does_not_run_again():
    life = Life.running(trial_timeout=1)
    life(Cue.TICK, CANCEL, KILLED, after=2)
    assert life.end == ("cancelled", TrialTimeout)


def test_start_up_has_its_own_limit_and_waiting_for_the_template_has_none():
    life = Life(trial_timeout=1)
    assert life(Cue.TICK, Forked(0, 0, 100), after=1000) == life(Cue.TICK, after=59) == []
    life(Cue.TICK, KILLED, after=2)
    assert life.end == ("start_failed", TrialTimeout)


def test_waiting_for_the_caller_is_not_the_trials_time():
    life = Life.running(trial_timeout=10, stall_timeout=8)
    assert life(Said(0, 0, Question(b"?")), after=1) == [Asked(7, 1, 0, 0, b"?")]
    assert life(Cue.TICK, Cue.ANSWERED, after=100) == life(Cue.TICK, after=7) == []
    assert "trial_timeout" in life(Cue.TICK, KILLED, after=3)[1].failure.cause


def test_idle_means_a_minute_without_work_or_output_and_is_said_once():
    life = Life.running()
    for second in range(5, 200, 5):
        chatter = [Output(0, 0, 1, b"x")] * (second == 50)
        given = life(*chatter, Sample(0, second / 1000, None), Cue.TICK, after=5)  # a heartbeat thread
        assert given == [Do.INSPECT] * (second == 110)
    assert life(Stacks(0, ("here",))) == [Hung(7, "the CPU", "has been idle for 60 s", ("here",))]
    assert life.attempt.state is State.RUNNING


def test_a_trial_too_quick_to_time_still_sets_the_pace():
    life = Life.running()
    assert life(Cue.TICK, after=100) == []
    life.deadlines.finished(0.0)
    assert life(Cue.TICK, Stacks(0, ()))[1].why.startswith("has shown no progress for")


def test_memory_counts_as_known_when_it_stops_growing():
    life = Life.running()
    assert life(*(Sample(0, None, held) for held in (100, 200, 200, 400))) == [Holding(200)]


def test_the_first_rank_to_fail_is_the_cause():
    life = Life.running(ranks=3)
    assert life(error(rank=2, at=5), error(rank=1, at=4)) == [Do.KILL]
    assert life(KILLED, Exited(0, 1, 0), Exited(0, 2, 0))[0].failure.cause == "(rank 1) raised KeyError"


@pytest.mark.parametrize("stage", ["starting", "loading", "running", "returning"])
def test_running_out_of_memory_is_the_functions_error_only_in_the_function(stage):
    ended, _ = Life.running()(error(stage=stage, fault=Fault("gpu_memory")), EXIT)[1:]
    assert ended.failure.raised_by_function == (stage == "running")


def test_an_attempt_that_never_had_a_process():
    assert Life()(Refused(0), STOP) == [Do.REQUEUE]
    life = Life(ranks=2)
    assert life(Exited(0, 1, None, at_limit=True)) == [Do.KILL]
    life(KILLED)
    assert life.end == ("limit", TrialCrashed)


def test_a_stopwatch_skips_the_time_that_nobody_watched(monkeypatch):
    monkeypatch.setattr("time.monotonic", iter([10, 10.25, 3610, 3610.25]).__next__)
    stopwatch = Stopwatch()
    readings = [stopwatch.read() for _ in range(3)]
    monkeypatch.undo()
    assert readings == [10.25, 10.75, 11]


def live(seed):
    """Play ranks that do anything a process can, in any order. Return the life and what it was told."""
    rng = random.Random(seed)
    ranks = rng.choice([1, 1, 2, 3])
    reuse = ranks == 1 and rng.random() < 0.4
    life = Life(ranks=ranks, reuse=reuse, **rng.choice([{}, {"trial_timeout": 20}, {"stall_timeout": 8}]))
    plans, log = {}, []
    for rank in range(ranks):
        odd = [error(rank), value(rank, True), Said(0, rank, Stale("x")), Said(0, rank, None)]
        last = rng.choice([value(rank)] * 10 + odd)
        plan = [Forked(0, rank, 1), Said(0, rank, Ready()), Said(0, rank, Report({"n": 1})), last]
        plans[rank] = plan[: rng.choice([4] * 12 + [0, 1, 2])]
    while life.attempt.state is not State.GONE:
        assert len(log) < 1000
        rank, roll = rng.choice(list(plans)), rng.random()
        killed = Do.KILL in life.given and rng.random() < 0.6
        if roll < 0.04:
            event = rng.choice([CANCEL, STOP, EVICT, NODE_LOST])
        elif roll < 0.4:
            event = rng.choice([Cue.TICK, Cue.RETIRE, Stacks(0, ("",) * ranks), Output(0, rank, 1, b"x")])
        elif plans[rank] and not killed:
            event = plans[rank].pop(0)
        else:
            del plans[rank]
            ends = [Exited(0, rank, 0)] * 8 + [Exited(0, rank, -11), Exited(0, rank, None, blameless=True)]
            event = KILLED._replace(rank=rank) if killed else rng.choice(ends)
        log.append((event, life(event, after=rng.choice([0, 0, 1, 1, 12]))))
    return life, log


@pytest.fixture(scope="module")
def lives():
    """Each life, with its `Ended`, and the events and instructions up to that."""
    found = []
    for life, log in map(live, range(4000)):
        ended = life.of(Ended)[0]
        found.append((life, ended, log[: 1 + next(i for i, (_, given) in enumerate(log) if ended in given)]))
    assert {ended.outcome.kind for _, ended, _ in found} == set(KINDS)
    return found


KINDS = ["ok", "failed", "start_failed", "blameless", "stale", "cancelled"]


def test_every_attempt_ends_once_and_frees_its_slot_last(lives):
    for life, ended, _ in lives:
        assert len(life.of(Ended)) == len(life.of(Released)) == 1 and type(life.given[-1]) is Released
        assert bool(ended.values) == (ended.failure is None) == (ended.outcome.kind == "ok")
        assert life(Cue.TICK, value(), EXIT, STOP, after=1000) == []


def test_nothing_is_finished_before_its_processes_have_exited_cleanly_or_with_a_warning(lives):
    for life, ended, log in lives:
        if ended.values:
            exits = [(event, given) for event, given in log if type(event) is Exited]
            assert not any(type(event) is Interrupt or getattr(event, "blameless", 0) for event, _ in log)
            assert len(exits) == (0 if life.options.reuse else life.options.ranks)
            if not any(event == value(rank, True) for event, _ in log for rank in range(3)):
                assert all(end.code == 0 or type(given[0]) is Notice for end, given in exits)


def test_no_outcome_ignores_a_message_that_had_arrived(lives):
    for life, ended, log in lives:
        returned = set()
        for event, given in log:
            if type(event) is Said and type(event.message) is Returned:
                returned.add(event.rank)
                if event.message.error:  # it stands, unless another rank's crash or conclusion explains it
                    rivals = [TrialCrashed, None] if life.options.ranks > 1 else []
                    assert (ended.failure and ended.failure.kind) in [TrialFailed, *rivals]
                    break
            overdue = event is Cue.TICK and Do.INSPECT in given
            assert not (overdue and len(returned) == life.options.ranks)
            if overdue or Do.KILL in given or type(event) is Interrupt or getattr(event, "blameless", 0):
                break
        else:  # nothing cut it short
            assert bool(ended.values) == (len(returned) == life.options.ranks)
