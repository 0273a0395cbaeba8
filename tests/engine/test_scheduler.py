"""The scheduler alone, driven by a model of the supervisor in virtual time."""

import heapq
import itertools
import random
import statistics
from collections import Counter

import pytest
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st

from isolate import DeviceError
from isolate._api.options import Request, parse
from isolate._engine.scheduler.scheduler import Scheduler
from isolate._engine.scheduler.slots import (
    Abandon,
    AttemptOutcome,
    Evict,
    ExpectSuccessor,
    GiveUp,
    Retire,
    Start,
)
from isolate._workers.protocol import GpuReading, Notice, Overdraft, Survey

MIB, GIB = 1 << 20, 1 << 30
CONTEXT = 500 * MIB
# No shrinking: the examples hang on random seeds, and it would take minutes.
seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None, phases=[Phase.generate])


class World:
    """Plays the supervisor and the machine, and checks every decision as it is made."""

    def __init__(self, sizes, cores=64, nodes=1, has_peers=False, **options):
        self.options = parse("map", options)
        self.scheduler = Scheduler(self.options)
        self.cores, self.has_peers = cores, has_peers
        self.nodes = {
            f"n{n}": [GpuReading(f"GPU-{n}-{i}", i, int(size * GIB)) for i, size in enumerate(sizes)]
            for n in range(nodes)
        }
        self.scheduler.open(
            [Survey(name, cores, tuple(c), has_peers=has_peers) for name, c in self.nodes.items()]
        )
        self.live, self.running, self.leaving, self.stuck = {}, {}, set(), []
        self.ends, self.outcomes, self.starts, self.notices = Counter(), {}, [], []
        self.added = self.most = 0
        self.kinds, self.abandoned = set(), False
        self.now, self.requests, self.sizes = 0.0, [], [None]
        self.survey()

    def survey(self):
        for name, cards in self.nodes.items():
            self.scheduler.surveyed(
                Survey(name, self.cores, tuple(cards), has_peers=self.has_peers), self.now
            )

    def change(self, index, node="n0", **fields):
        self.nodes[node][index] = self.nodes[node][index]._replace(**fields)
        self.survey()

    def add(self, number=1, request=None):
        if request:
            self.scheduler.expect(request)
        for _ in range(number):
            self.requests.append(request or self.options.request)
            self.scheduler.add(self.added, self.requests[-1])
            self.added += 1
        return self.decide()

    def decide(self):
        started = []
        for decision in self.scheduler.decide(self.now):
            if type(decision) is Start:
                self._check(decision)
                self.live[decision.slot.number] = decision.slot
                self.running[decision.slot.number] = decision.trial
                started.append(decision)
            elif type(decision) is Retire:
                assert decision.slot in self.live and decision.slot not in self.running
                self.leaving.add(decision.slot)
            elif type(decision) is Abandon:
                self.abandoned = True
                self.ends.update(decision.trials)
            elif type(decision) is GiveUp:
                self.ends[decision.trial] += 1
                self.outcomes[decision.trial] = "gpu_memory"
            elif type(decision) is Notice:
                self.notices.append(decision.text)
            else:
                assert type(decision) in (Evict, ExpectSuccessor) and decision.slot in self.running
        if self.scheduler.hopeless():
            self.ends.update(self.scheduler.drain())
        self.starts += started
        self.most = max(self.most, len(self.running))
        return started

    def _check(self, start):
        slot, o, request = start.slot, self.options, self.requests[start.trial]
        assert slot.request == request
        assert not self.ends[start.trial] and start.trial not in self.running.values()
        assert slot.number not in self.running and slot.number not in self.leaving
        assert start.new == (slot.number not in self.live)
        assert len(set(slot.gpus)) == (request.width if self.nodes[slot.node] else 0)
        if isinstance(request.memory, int) and slot.gpus:
            assert slot.share.cap == request.memory
        for card in (card for card in self.nodes[slot.node] if card.uuid in slot.gpus):
            assert not card.lost and not card.wanted
            here = [s for s in (*self.live.values(), *self.stuck) if card.uuid in s.gpus]
            if start.new:
                booked = sum(s.share.booking for s in (*here, slot))
                assert booked <= card.total - card.foreign - card.promised
                if card.exclusive or any(s.share.cap is None for s in (*here, slot)):
                    assert not here and not card.promised
                assert slot.share.cap is None or 0 < slot.share.cap < slot.share.booking
                assert not isinstance(o.per_device, int) or len(here) < o.per_device
        assert not (o.n_jobs and start.new) or len(self.live) < o.n_jobs

    def end(self, slot, kind="ok", stuck=False, **figures):
        trial, keep = self.running.pop(slot), self.options.reuse and kind == "ok"
        self.kinds.add(kind)
        if kind not in ("start_failed", "limit"):
            self.scheduler.ready(slot)
        if not self.scheduler.ended(slot, AttemptOutcome(kind, **figures), keep):
            self.ends[trial] += 1
            self.outcomes[trial] = kind
        if not keep:
            self.release(slot, stuck)

    def release(self, slot, stuck=False):
        self.stuck += [self.live[slot]] if stuck else []
        del self.live[slot]
        self.leaving.discard(slot)
        self.scheduler.released(slot, stuck)

    def finish(self, judge=lambda trial, slot: "ok"):
        """End attempts, oldest first, until nothing runs. Fail on a deadlock or an endless retry."""
        for _ in range(100 * self.added + 10):
            self.decide()
            if self.leaving:
                self.release(min(self.leaving))
            elif self.running:
                slot, trial = next(iter(self.running.items()))
                self.end(slot, judge(trial, self.live[slot]))
            elif self.scheduler.blocked:
                self.now += 10
            else:
                break
        assert self.ends == Counter(range(self.added))

    def counts(self):
        return [sum(card.uuid in self.live[s].gpus for s in self.running) for card in self.nodes["n0"]]

    def said(self, words):
        return [text for text in self.notices if words in text]


def play(world, trials, start=0.15, failing=0.05):
    """Run (bytes, seconds) trials and return the virtual time. One that does not fit fails `failing` of the way."""
    now, events, order = 0.0, [], itertools.count()
    world.add(len(trials))
    begun, steady = list(world.starts), {}
    heapq.heappush(events, (0.5, -1, None))
    while len(world.ends) < len(trials):
        for slot, trial, *_ in begun:
            need, seconds = trials[trial]
            world.scheduler.ready(slot.number)
            if need <= (slot.share.cap or slot.share.booking - CONTEXT):
                figures = {"kind": "ok", "seconds": seconds, "peak": need}
                steady[slot.number] = now + start + failing * seconds + 0.5, need
            else:
                figures = {"kind": "gpu_memory", "seconds": failing * seconds, "requested": need}
            heapq.heappush(events, (now + start + figures["seconds"], next(order), (slot.number, figures)))
        now, _, outcome = heapq.heappop(events)
        assert now < 1e6
        world.survey()
        if outcome:
            steady.pop(outcome[0], None)
            world.end(outcome[0], overhead=CONTEXT, **outcome[1])
        else:
            heapq.heappush(events, (now + 0.5, -1, None))
            for slot in [slot for slot, (at, _) in steady.items() if at <= now]:
                world.scheduler.reported(slot)
                world.scheduler.holding(slot, steady.pop(slot)[1] + CONTEXT)
        begun = world.decide()
    return now


# Properties

KINDS = [
    "ok",
    "ok",
    "failed",
    "start_failed",
    "gpu_memory",
    "gpu_memory",
    "hardware",
    "blameless",
    "stale",
    "limit",
]
STEPS = [
    "add",
    "add",
    *["end"] * 6,
    "leave",
    "cancel",
    "refuse",
    "stick",
    "hold",
    "overdraw",
    "others",
    "lose",
    "lose node",
]
SMALL, LARGE, WIDE = Request(GIB), Request(12 * GIB), Request(gpus_per_trial=2)
SIZES = [SMALL, LARGE, WIDE, Request(0.4), Request(2 * GIB, gpus_per_trial=2), Request(ranks=2), Request()]
options = st.fixed_dictionaries(
    {"reuse": st.booleans(), "retries": st.integers(0, 2), "devices": st.sampled_from(["auto", "free"])},
    optional={"n_jobs": st.integers(1, 9), "gpus_per_trial": st.integers(1, 2)},
)
packings = st.sampled_from(
    [
        {},
        {"per_device": 3},
        {"per_device": "auto"},
        {"memory": "3GB"},
        {"memory": 0.3},
        {"memory": "2GB", "per_device": 2},
    ]
)


def disturb(world, rng):
    step, scheduler = rng.choice(STEPS), world.scheduler
    slot = rng.choice(list(world.running)) if world.running else None
    node = rng.choice(list(world.nodes))
    index = rng.randrange(len(world.nodes[node])) if world.nodes[node] else None
    if step == "add":
        world.add(rng.randint(1, 6), rng.choice(world.sizes))
    elif step == "leave" and world.leaving:
        world.release(rng.choice(sorted(world.leaving)))
    elif step == "cancel" and world.added:
        if scheduler.cancel(trial := rng.randrange(world.added)):
            world.ends[trial] += 1
        elif slot is not None:
            world.end(slot, "cancelled")
    elif step == "others" and index is not None:
        total = world.nodes[node][index].total
        foreign, promised = (int(total * rng.choice([0, 0, 0.01, 0.3, 0.5])) for _ in "fp")
        wanted, shared = rng.random() < 0.2, bool(foreign or promised)
        world.now += rng.choice([0, 1, 40])
        world.change(index, node, utilization=rng.choice([None, 0.1, 1.0]), used=total)
        world.change(index, node, foreign=foreign, promised=promised, wanted=wanted, shared=shared)
    elif step == "lose" and index is not None and rng.random() < 0.2:
        world.change(index, node, lost=True)
    elif step == "lose node" and len(world.nodes) > 1 and rng.random() < 0.2:
        del world.nodes[node]
        scheduler.node_lost(node)
        for gone in [number for number, slot in world.live.items() if slot.node == node]:
            world.end(gone, "blameless") if gone in world.running else world.release(gone)
    elif slot is None:
        pass
    elif step == "end":
        peak, requested = rng.randrange(4 * GIB), rng.choice([0, rng.randrange(12 * GIB)])
        world.end(slot, rng.choice(KINDS), seconds=rng.random(), peak=peak, requested=requested)
    elif step == "refuse" and not world.live[slot].ready:
        del world.running[slot], world.live[slot]
        scheduler.refused(slot)
    elif step == "stick" and rng.random() < 0.3:
        world.end(slot, "failed", stuck=True)
    elif step == "hold":
        scheduler.reported(slot)
        scheduler.holding(slot, rng.randrange(GIB, 4 * GIB))
    elif step == "overdraw" and world.live[slot].share.cap:
        scheduler.overdrew(Overdraft(slot, world.live[slot].share.booking + GIB, rng.random() < 0.5))
    world.decide()


@settings(seeded, max_examples=400)
@given(
    sizes=st.lists(st.sampled_from([4, 8, 16, 16, 40]), max_size=4),
    nodes=st.integers(1, 2),
    cores=st.sampled_from([1, 4, 64]),
    exclusive=st.booleans(),
    options=options,
    policy=packings,
    mix=st.lists(st.sampled_from(SIZES), max_size=3),
    seed=st.integers(0, 1 << 32),
)
def test_whatever_happens_no_slot_is_booked_twice_or_lost_and_every_trial_ends_once(
    sizes, nodes, cores, exclusive, options, policy, mix, seed
):
    try:
        world, rng = World(sizes, cores, nodes, **options, **policy), random.Random(seed)
    except DeviceError:
        reject()  # not an example; too many of these fail the test
    if exclusive and sizes:
        world.change(0, exclusive=True)
    world.sizes += mix
    for _ in range(rng.randrange(120)):
        disturb(world, rng)
    for node, cards in world.nodes.items():  # the others leave
        for index in range(len(cards)):
            world.change(index, node, foreign=0, promised=0, wanted=False, shared=False)
    last = rng.choice(KINDS)
    world.finish(lambda trial, slot: last)

    # As many start now as on a machine on which nothing has happened.
    damaged = world.stuck or world.said("set aside") or world.said("gets fewer") or len(world.nodes) < nodes
    if not damaged and last == "ok" and policy.get("per_device") != "auto" and "limit" not in world.kinds:
        for slot in list(world.live):
            world.release(slot)
        if world.abandoned:
            return
        new = World(sizes, cores, nodes, **options, **policy)
        if exclusive and sizes:
            new.change(0, exclusive=True)
        assert len(world.add(100)) == len(new.add(100)) > 0


@seeded
@given(
    sizes=st.lists(st.sampled_from([8, 16, 24]), min_size=1, max_size=3),
    per_device=st.sampled_from([2, 4, 8, "auto"]),
    reuse=st.booleans(),
    needs=st.lists(st.floats(0.1, 26), min_size=1, max_size=25),
)
def test_a_packed_trial_fails_only_if_it_fails_alone_on_the_largest_card(sizes, per_device, reuse, needs):
    world = World(sizes, per_device=per_device, reuse=reuse)

    def judge(trial, slot):
        return (
            "ok" if needs[trial] * GIB <= (slot.share.cap or slot.share.booking - CONTEXT) else "gpu_memory"
        )

    world.add(len(needs))
    world.finish(judge)
    for trial, need in enumerate(needs):
        assert (world.outcomes[trial] == "ok") == (need * GIB <= max(sizes) * GIB - CONTEXT)


@seeded
@given(
    cards=st.integers(2, 4),
    per_device=st.integers(1, 4),
    broken=st.sampled_from([None, 0, 1]),
    bugs=st.dictionaries(st.integers(0, 39), st.sampled_from(["failed", "hardware"]), max_size=15),
    reuse=st.booleans(),
)
def test_only_a_broken_card_is_set_aside_and_only_bugs_fail(cards, per_device, broken, bugs, reuse):
    world, uuid = World([16] * cards, per_device=per_device, reuse=reuse), f"GPU-0-{broken}"
    world.add(40)
    world.finish(lambda trial, slot: "hardware" if uuid in slot.gpus else bugs.get(trial, "ok"))
    assert {trial for trial, kind in world.outcomes.items() if kind != "ok"} == bugs.keys()
    assert [uuid in text for text in world.said("set aside")] == [True] * (broken is not None)


@seeded
@given(
    cards=st.integers(0, 3),
    large=st.sampled_from([LARGE, WIDE, Request(ranks=2), Request()]),
    options=st.sampled_from([{}, {"n_jobs": 5}, {"per_device": "auto"}, {"per_device": 4}]),
    seed=st.integers(0, 1 << 32),
)
def test_no_size_is_starved_by_a_stream_of_small_trials(cards, large, options, seed):
    if cards == 1 and large.width == 2:
        reject()
    world, rng = World([16] * cards, cores=8, **options), random.Random(seed)
    world.add(30, SMALL)
    world.add(1, large)
    while 30 not in [start.trial for start in world.starts]:
        assert world.added < 300
        world.end(rng.choice(list(world.running)))
        world.add(1, SMALL)
    world.finish()
    assert len(world.starts) == world.added


# Trials of different sizes


def test_room_is_kept_for_a_large_trial_on_one_card_and_small_ones_go_on_elsewhere():
    world = World([16, 16])
    world.add(6, SMALL)
    assert not world.add(5, LARGE)
    assert {start.slot.gpus for start in world.add(20, SMALL)} == {("GPU-0-1",)}
    assert world.counts() == [3, 9]
    world.end(0)
    assert [start.trial for start in world.decide()] == [6]


def test_a_trial_that_waits_for_a_stranger_holds_up_nobody():
    world = World([16])
    world.change(0, foreign=6 * GIB, shared=True)
    assert not world.add(1, LARGE)
    assert len(world.add(20, SMALL)) == 6


def test_threads_follow_the_size_of_the_trial():
    world = World([16, 16], cores=40)
    assert [start.slot.threads for start in (*world.add(1, SMALL), *world.add())] == [2, 20]


def test_a_size_that_lost_its_card_fails_without_ending_the_sweep():
    world = World([16, 4])
    world.change(0, lost=True)
    world.scheduler.add(0, LARGE)
    assert world.scheduler.hopeless() and not world.scheduler.is_spent()


# Running out of memory


def fits(gib):
    return lambda trial, slot: "ok" if gib * GIB <= (slot.share.cap or slot.share.booking) else "gpu_memory"


def test_a_card_that_is_too_small_costs_a_few_attempts_and_no_trial():
    world = World([24, 8])
    world.add(200)
    for _ in range(1000):  # the small card fails at once, so it is always the first to end
        if world.running:
            slot = min(world.running, key=lambda number: world.live[number].share.booking)
            world.end(slot, fits(10)(0, world.live[slot]))
            world.decide()
    assert list(world.outcomes.values()) == ["ok"] * 200
    assert len(world.starts) <= 210 and len(world.said("gets fewer")) == 1


def test_a_card_is_used_again_once_its_stranger_has_left():
    world = World([16, 16])
    world.change(1, foreign=7 * GIB, shared=True)
    world.add(20)
    for _ in range(2):
        world.end(max(world.running), "gpu_memory")
        world.decide()
    assert world.counts() == [1, 0]
    world.change(1, foreign=0, shared=False)
    world.decide()
    assert world.counts() == [1, 1]


def test_retries_leave_a_card_on_which_everything_fails():
    world = World([16, 16], retries=1)
    world.add(100)
    while world.running:
        slot = max(world.running, key=lambda number: world.live[number].gpus)
        world.end(slot, "failed" if world.live[slot].gpus == ("GPU-0-1",) else "ok")
        world.decide()
    assert Counter(world.outcomes.values()) == {"ok": 99, "failed": 1} and len(world.starts) < 112


@pytest.mark.parametrize("options", [{}, {"per_device": "auto"}])
@pytest.mark.parametrize("leaves", [True, False])
def test_a_trial_waits_for_a_stranger_but_not_for_long_or_twice(options, leaves):
    world = World([16], cores=1, **options)
    world.add()
    world.change(0, foreign=7 * GIB, shared=True)
    world.end(0, "gpu_memory")
    world.now += 20
    assert not world.decide() and not world.ends and world.said("waits up to 30 s")
    if leaves:
        world.change(0, foreign=0, shared=False)
    world.finish(fits(10))
    assert world.outcomes == {0: "ok" if leaves else "gpu_memory"}
    ended = world.now
    world.add(3)
    world.finish(fits(20))
    assert world.now == ended and len(world.starts) == 4 + leaves


@pytest.mark.parametrize(
    ("figures", "crowded", "attempts"),
    [
        ({"peak": GIB, "requested": 2 * GIB}, True, 1),
        ({"peak": GIB}, False, 1),
        ({"peak": GIB, "requested": 20 * MIB}, False, 3),
        ({"peak": GIB, "by_driver": True}, False, 3),
        ({"peak": GIB}, True, 2),
        ({"peak": GIB, "by_driver": True, "certain": False}, False, 1),
    ],
)
def test_a_trial_that_fails_below_the_users_cap_gets_more_room_around_it(figures, crowded, attempts):
    world = World([16], memory="2GB")
    world.add()
    if crowded:
        world.change(0, foreign=15 * GIB)
        world.change(0, foreign=0)
    while world.running:
        world.end(*world.running, "gpu_memory", **figures)
        world.decide()
    assert [start.slot.share.booking // MIB for start in world.starts] == [2688, 3328, 16384][:attempts]


@pytest.mark.parametrize(("options", "attempts"), [({"per_device": 8}, 2), ({}, 1)])
def test_an_error_that_may_mean_memory_gets_one_larger_cap(options, attempts):
    world = World([16, 24], **options)
    world.add()
    while world.running:
        world.end(*world.running, "gpu_memory", certain=False)
        world.decide()
    caps = [start.slot.share.cap for start in world.starts]
    assert len(caps) == attempts and (attempts == 1 or caps[1] >= 2 * caps[0])


def test_a_framework_that_keeps_a_reserve_gets_the_whole_card_as_its_last_cap():
    world = World([8])
    world.add()
    while world.running:
        world.end(*world.running, "gpu_memory", keeps_reserve=True)
        world.decide()
    assert [start.slot.share.cap for start in world.starts] == [None, 8 * GIB - 640 * MIB]


def test_the_context_is_measured_for_each_model_of_card():
    world = World([16, 80], memory="1GB")
    first = {start.slot.readings[0].index: start.slot.number for start in world.add(2)}
    world.end(first[0], overhead=100 * MIB)
    world.end(first[1], overhead=750 * MIB)
    assert {s.slot.readings[0].index: s.slot.share.booking // MIB - 1024 for s in world.add(2)} == {
        0: 102,
        1: 765,
    }


# Passing a booking


def overdraw(world, slot, held, is_booked):
    """Play the node, whose survey counts what is not booked as foreign."""
    excess = held - world.live[slot].share.booking
    world.change(0, foreign=excess, overdrawn=excess)
    world.scheduler.overdrew(Overdraft(slot, held, is_booked))
    world.change(0, foreign=0, overdrawn=0)


def test_a_booking_that_has_grown_keeps_others_out_until_its_trial_ends():
    world = World([16], per_device=4)
    world.add()
    overdraw(world, 0, 11 * GIB, is_booked=True)
    assert len(world.add(9)) == 1 and not world.notices
    world.end(0)
    assert len(world.decide()) == 3


@pytest.mark.parametrize("figures", [{"by_driver": True}, {}])
def test_room_that_was_missing_outside_the_cap_is_given_outside_it(figures):
    world = World([16], per_device=4)
    first = world.add(4)[0].slot.share
    if not figures:
        overdraw(world, 0, 7 * GIB, is_booked=False)
    world.end(0, "gpu_memory", **figures)
    world.finish()
    booking, cap = world.starts[-1].slot.share
    assert cap == first.cap and (6 if figures else 7) * GIB <= booking < 8 * GIB


@pytest.mark.parametrize(
    ("options", "held", "attempts"), [({}, 9, 1), ({}, 8, 2), ({"context_overhead": "640MB"}, 8, 1)]
)
def test_under_the_users_cap_only_a_guessed_allowance_is_forgiven(options, held, attempts):
    world = World([16], memory="7GB", **options)
    world.add(2)
    overdraw(world, 0, held * GIB, is_booked=False)
    world.end(0, "gpu_memory")
    world.finish()
    assert [start.trial for start in world.starts].count(0) == attempts


@pytest.mark.parametrize("options", [{"memory": "7GB"}, {"per_device": 2}])
@pytest.mark.parametrize("certain", [True, False])
def test_the_neighbour_of_an_overdraft_runs_again_on_the_same_terms(options, certain):
    world = World([16], **options)
    share = world.add(2)[1].slot.share
    overdraw(world, 0, 12 * GIB, is_booked=False)
    world.end(1, "gpu_memory", certain=certain, peak=7 * GIB, requested=GIB)
    [again] = world.decide()
    assert (again.trial, again.failures, again.slot.share) == (1, 0, share)


@pytest.mark.parametrize("options", [{"memory": "2GB"}, {"per_device": 8}])
@pytest.mark.parametrize("certain", [True, False])
def test_a_trial_that_the_driver_refuses_beside_others_fails_only_alone(options, certain):
    world = World([16], **options)
    world.add(200)
    while 0 not in world.outcomes:  # as if a neighbour passed its booking each time, and was never seen
        slot = next(iter(world.running))
        is_refused = world.running[slot] == 0 and len(world.running) > 1
        figures = {"by_driver": True, "certain": certain, "peak": 2 * GIB}
        world.end(slot, "gpu_memory", **figures) if is_refused else world.end(slot)
        world.decide()
    assert world.outcomes[0] == "ok"


# Admission


@pytest.mark.parametrize(
    ("sizes", "options", "counts"),
    [
        ([10, 10, 10], {"memory": "4GB"}, [2, 2, 2]),
        ([8, 16, 24], {"memory": "4GB"}, [1, 3, 5]),
        ([4, 16], {"memory": "6GB"}, [0, 2]),
        ([8, 16], {"memory": 0.5}, [2, 2]),
        ([16], {"memory": "4GB", "context_overhead": "2GB"}, [2]),
        ([16, 16], {"memory": "1GB", "per_device": 2}, [2, 2]),
        ([16, 16], {"n_jobs": 5}, [3, 2]),
        ([16, 16, 16], {"per_device": 4, "n_jobs": 3}, [1, 1, 1]),
        ([16, 16], {}, [1, 1]),
    ],
)
def test_slots_are_counted_per_card_and_spread_before_stacking(sizes, options, counts):
    world = World(sizes, **options)
    world.add(50)
    assert world.counts() == counts
    assert world.scheduler.capacity() == sum(counts)


def test_memory_that_others_free_is_not_booked_beside_an_uncapped_trial():
    world = World([16], per_device="auto", n_jobs=8)
    world.change(0, foreign=15 * GIB)
    assert [start.slot.share.cap for start in world.add(5)] == [None]
    world.scheduler.reported(0)
    world.scheduler.holding(0, GIB)
    world.change(0, foreign=0)
    assert not world.decide()


def test_a_large_retry_is_not_starved_by_an_endless_stream_of_small_trials():
    world = World([16], per_device=4)
    world.add(1000)
    world.finish(lambda trial, slot: "gpu_memory" if trial == 0 and slot.share.cap else "ok")
    assert max(position for position, start in enumerate(world.starts) if start.trial == 0) < 20


def test_n_jobs_adds_no_cpu_slots_to_a_node_of_a_cluster():
    world = World([], cores=2, nodes=2, has_peers=True, n_jobs=6)
    world.add(6)
    assert Counter(slot.node for slot in world.live.values()) == {"n0": 2, "n1": 2}


def test_the_whole_of_a_card_is_not_booked_on_one_that_is_partly_taken():
    world = World([16, 16], memory=1.0)
    world.change(0, foreign=6 * GIB)
    world.add(2)
    assert [slot.gpus for slot in world.live.values()] == [("GPU-0-1",)]


def test_a_cap_from_the_user_is_never_raised():
    world = World([16], memory="2GB")
    world.add()
    world.finish(lambda trial, slot: "gpu_memory")
    assert len(world.starts) == 1


def test_a_retry_waits_for_a_good_card_that_another_sweep_has():
    world = World([16, 16])
    world.change(1, promised=16 * GIB, shared=True)
    world.add()
    world.end(0, "hardware")
    assert not world.decide() and world.scheduler.blocked
    world.change(1, promised=0, shared=False)
    assert [start.slot.gpus for start in world.decide()] == [("GPU-0-1",)]


@pytest.mark.parametrize(
    ("sizes", "options", "why"),
    [
        ([16], {"gpus_per_trial": 2}, "needs 2 GPUs on one machine, but 1"),
        ([4, 8], {"memory": "8GB"}, "it needs 8.0 GiB plus 640 MiB"),
        ([4], {"memory": 0.1}, "leaves a trial nothing"),
        ([4], {"per_device": 6}, "At most 5 would fit"),
    ],
)
def test_a_request_that_can_never_fit_is_refused(sizes, options, why):
    with pytest.raises(DeviceError, match=why):
        World(sizes, **options)


def test_options_without_effect_are_named():
    world = World([], per_device=2, memory="1GB")
    world.decide()
    assert world.notices == ["Trials run on CPU slots, with no effect from per_device= or memory=."]


def test_a_sweep_inside_a_capped_trial_caps_its_own():
    scheduler = Scheduler(parse("map", {}), confined=True)
    scheduler.surveyed(Survey("n0", 4, (GpuReading("GPU-0", 0, 4 * GIB),)))
    scheduler.add(0, Request())
    assert [start.slot.share.cap for start in scheduler.decide()] == [4 * GIB - 640 * MIB]


def test_a_limit_of_the_system_means_fewer_at_once_until_it_passes():
    world = World([], n_jobs=8)
    for start in world.add(100)[3:]:
        world.end(start.slot.number, "limit")
    assert not world.decide() and len(world.running) == 3 and not world.ends
    world.most = 0
    world.finish()
    assert set(world.outcomes.values()) == {"ok"} and {start.attempt for start in world.starts} == {1}
    assert world.most == 8 and len(world.said("Fewer trials run at once")) == 1


def test_a_limit_that_admits_no_process_gives_the_sweep_up():
    world = World([], n_jobs=8, retries=5)
    world.add(1000)
    world.finish(lambda trial, slot: "limit")
    assert world.abandoned and len(world.starts) < 100


# per_device="auto"


def test_auto_fills_the_card_while_its_first_trial_still_runs():
    world = World([16], per_device="auto")
    assert len(world.add(50)) == 1
    world.scheduler.reported(0)
    world.scheduler.holding(0, GIB)
    world.decide()
    assert world.counts()[0] >= 10
    assert world.said("a guess") and world.said("trials have needed 384 MiB, and its memory decides.")


def test_auto_goes_by_its_guess_when_the_driver_tells_nothing():
    world = World([16], per_device="auto")
    world.add(50)
    world.scheduler.ready(0)
    for _ in range(100):
        world.survey()
        world.decide()
    assert world.counts() == [4]


@pytest.mark.parametrize(
    ("cores", "options", "host_slots", "most", "why"),
    [
        (3, {}, None, 3, "may use 3 cores"),
        (2, {"n_jobs": 6}, None, 6, "n_jobs is 6"),
        (64, {}, 5, 5, "the host's memory holds 5 trials"),
    ],
)
def test_auto_keeps_within_the_host_and_says_so(cores, options, host_slots, most, why):
    world = World([16], cores, per_device="auto", **options)
    world.scheduler.surveyed(Survey("n0", cores, tuple(world.nodes["n0"]), host_slots))
    play(world, [(GIB // 2, 5.0)] * 30)
    assert world.most == most and world.said(why)


def busy_for(world, seconds, duty, length=4):
    """Play trials that each need the card `duty` of the time. Return how many ran, each half second."""
    counts, began = [], {}
    for _ in range(2 * seconds):
        world.now += 0.5
        world.change(0, utilization=min(1.0, duty * len(world.running)), used=GIB)
        for slot in list(world.running):
            world.scheduler.ready(slot)
            if world.now >= began.setdefault(slot, world.now) + length:
                world.end(slot, peak=384 * MIB, seconds=length)
            else:
                world.scheduler.holding(slot, GIB)
        world.decide()
        counts.append(len(world.running))
    return counts


@pytest.mark.parametrize(
    ("duty", "counts", "why"),
    [
        (0.98, {1}, "1 trial per 16.0 GiB GPU"),
        (0.5, {1, 2}, "2 trials per 16.0 GiB GPU"),
        (0.15, {5, 6}, "its idle time decides: it is 90% busy"),
        (0.01, {14}, "its memory decides"),
    ],
)
def test_auto_adds_trials_while_there_is_idle_time(duty, counts, why):
    world = World([16], per_device="auto")
    world.change(0, utilization=0.0)
    world.add(2000)
    seen = busy_for(world, 120, duty)[20:]
    assert set(seen) <= counts and statistics.mean(seen) > 0.9 * max(counts)
    assert world.said(why) and len(world.notices) <= 3


def compiling_first(world, seconds, compiling, duty, length, blip=0.0):
    """Play trials that hold little and leave the card idle at first. Return how many ran, each half second."""
    counts, began, worked = [], {}, Counter()
    world.change(0, utilization=0.02)  # a desktop
    world.add(2000)
    for _ in range(2 * seconds):
        world.now += 0.5
        ages = {slot: world.now - began.setdefault(slot, world.now) for slot in world.running}
        busy = sum(duty if age > compiling else blip * (age == 1.5) for age in ages.values())
        world.change(0, utilization=min(1.0, 0.02 + busy))
        for slot, age in ages.items():
            world.scheduler.ready(slot)
            worked[slot] += 0.5 / max(1.0, busy) * (age > compiling)
            if worked[slot] >= length:
                world.end(slot, peak=GIB, seconds=age)
            elif not compiling < age < compiling + 1:
                world.scheduler.holding(slot, 2 * GIB if age > compiling else GIB)
        world.decide()
        counts.append(len(world.running))
    return counts


@pytest.mark.parametrize(
    ("compiling", "duty", "length", "most", "mean"),
    [
        (8, 1.0, 100, 2, 1),
        (25, 1.0, 100, 3, 1),
        (8, 0.15, 1000, 7, 5.5),
        (8, 1.0, 2, 99, 3),
        (0, 0.0, 4, 99, 20),
    ],
)
def test_auto_does_not_take_compiling_for_idleness(compiling, duty, length, most, mean):
    world = World([40], per_device="auto")
    counts = compiling_first(world, 120, compiling, duty, length, blip=0.2 * bool(duty))
    assert set(counts[: 2 * min(compiling, 9)]) <= {1}
    assert max(counts) <= most and statistics.mean(counts[-120:]) >= mean, counts


@pytest.mark.parametrize("utilization", [0.0, None])
def test_auto_sizes_no_cap_by_a_trial_that_has_not_trained(utilization):
    world = World([16], per_device="auto")
    world.add(50)
    for _ in range(100):
        world.now += 0.5
        world.change(0, utilization=utilization)
        for slot in world.running:
            world.scheduler.ready(slot)
            world.scheduler.holding(slot, GIB)
        world.decide()
    assert {start.slot.share.booking for start in world.starts} == {4 * GIB}


def test_auto_follows_trials_that_get_heavier_and_lighter():
    world = World([16], per_device="auto")
    world.change(0, utilization=0.0)
    world.add(2000)
    assert [busy_for(world, 90, duty)[-1] for duty in (0.1, 0.98, 0.3)] == [9, 1, 3]


@pytest.mark.parametrize(
    ("options", "duty", "peak", "trials", "said"),
    [
        ({}, 0.1, GIB, 4, True),
        ({}, 0.9, GIB, 4, False),
        ({}, 0.1, 10 * GIB, 4, False),
        ({}, 0.0, None, 4, False),
        ({}, None, GIB, 4, False),
        ({}, 0.1, GIB, 1, False),
        ({"n_jobs": 1}, 0.1, GIB, 4, False),
        ({"per_device": 1}, 0.1, GIB, 4, False),
    ],
)
def test_a_sweep_that_would_gain_by_packing_is_told(options, duty, peak, trials, said):
    world = World([16], **options)
    world.add(trials)
    while world.running:
        world.scheduler.ready(*world.running)
        for _ in range(10):
            world.change(0, utilization=duty)
        world.end(*world.running, peak=peak)
        world.decide()
    assert ["per_device='auto'" in notice.text for notice in world.scheduler.parting()] == [True] * said


def test_auto_follows_sizes_that_drift():
    world = World([16], per_device="auto")
    play(world, [(6 * GIB, 3.0)] * 40 + [(GIB, 3.0)] * 150 + [(6 * GIB, 3.0)] * 100)
    caps = {start.trial: start.slot.share.cap for start in world.starts if start.attempt == 1}
    assert caps[39] > 6 * GIB and caps[189] < 2 * GIB and caps[289] > 6 * GIB


def test_auto_does_not_measure_every_trial_by_letting_it_fail():
    world = World([16, 16], per_device="auto")
    play(world, mixed(0, skewed=False), failing=0.001)
    assert len(world.starts) <= 60 + 54


def mixed(seed, skewed):
    rng = random.Random(seed)
    sizes = [0.5 * 20 ** rng.random() if skewed else rng.uniform(0.5, 10) for _ in range(60)]
    return [(int(size * GIB), rng.uniform(2, 4)) for size in sizes]


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("failing", [0.02, 0.5])
def test_auto_is_within_a_quarter_of_the_best_fixed_count_in_virtual_time(skewed, failing):
    ratios = []
    for seed in range(3):
        times = {}
        for per_device in (1, 2, 3, 4, 6, 8, "auto"):
            world = World([16, 16], per_device=per_device)
            times[per_device] = play(world, mixed(seed, skewed), failing=failing)
            assert set(world.outcomes.values()) == {"ok"}
        ratios.append(times.pop("auto") / min(times.values()))
    assert max(ratios) <= 1.25 and statistics.median(ratios) <= 1.15, ratios
