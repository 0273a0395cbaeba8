"""`imap` streams trials as they end."""

import pytest


def test_trials_come_as_they_end_failures_too(script):
    [told] = script("""
        def f(x):
            if x == 0: wait_for(Path("others_seen").exists)
            return 6 // (x - 1)
        seen = []
        for trial in isolate.imap(f, {"x": [0, 1, 2]}, n_jobs=2):
            seen.append([trial.index, trial.params, trial.value, trial.error and repr(trial.error.__cause__)[:17]])
            if len(seen) == 2: Path("others_seen").touch()
        tell(seen)
    """).finish()
    assert told == [[1, {"x": 1}, None, "ZeroDivisionError"], [2, {"x": 2}, 6, None], [0, {"x": 0}, -6, None]]


def test_an_endless_grid_is_read_only_a_little_ahead(script):
    [values, read] = script("""
        import itertools
        grid = itertools.count()
        tell([t.value for t in itertools.islice(isolate.imap(lambda x: x * x, grid, n_jobs=1), 5)])
        tell(next(grid))
    """).finish()
    assert values == [0, 1, 4, 9, 16]
    assert read <= 8


def test_the_grid_can_depend_on_earlier_results(script):
    [values] = script("""
        import itertools
        seen = []
        def grid():
            while len(seen) < 6: yield max(seen, default=0)
        for trial in isolate.imap(lambda x: x + 1, grid(), n_jobs=1): seen.append(trial.value)
        tell(seen)
    """).finish()
    assert values == sorted(values)
    assert values[-1] >= 3


@pytest.mark.parametrize("ending", ["stream.close()", "del stream", "stream.throw(KeyError)"])
def test_ending_the_iterator_stops_its_trials(script, ending):
    assert script(f"""
        import contextlib, psutil
        def f(x):
            if x:
                Path(f"pid.{{os.getpid()}}").touch()
                time.sleep(600)
        stream = isolate.imap(f, range(9), n_jobs=2)
        next(stream)
        wait_for(lambda: len(list(Path().glob("pid.*"))) == 2)
        with contextlib.suppress(KeyError): {ending}
        tell([psutil.pid_exists(int(path.suffix[1:])) for path in Path().glob("pid.*")])
    """).finish() == [[False, False]]


def test_an_iterator_left_open_or_unread_does_not_hold_up_the_exit(script):
    assert script("""
        unread = isolate.imap(time.sleep, [600])
        stream = isolate.imap(time.sleep, [0, 600, 600], n_jobs=2)
        tell(next(stream).index)
    """).finish(limit=100) == [0]


def test_trials_and_their_limits_go_on_while_the_consumer_is_away(script):
    assert script("""
        import psutil
        def f(x):
            if x:
                Path(f"pid.{os.getpid()}").touch()
                time.sleep(600)
        stream = isolate.imap(f, [0, 1], n_jobs=1, trial_timeout=2)
        next(stream)
        wait_for(lambda: list(Path().glob("pid.*")))
        wait_for(lambda: not psutil.pid_exists(int(next(Path().glob("pid.*")).suffix[1:])))
        tell([type(trial.error).__name__ for trial in stream])
    """).finish() == [["TrialTimeout"]]


def test_an_interrupt_in_the_grid_stops_the_trials(script):
    assert script("""
        import psutil
        def f(x):
            Path(f"pid.{os.getpid()}").touch()
            time.sleep(600)
        def grid():
            yield 0
            wait_for(lambda: list(Path().glob("pid.*")))
            raise KeyboardInterrupt("no more")
        try: list(isolate.imap(f, grid()))
        except KeyboardInterrupt: tell([psutil.pid_exists(int(p.suffix[1:])) for p in Path().glob("pid.*")])
    """).finish() == [[False]]


def test_a_point_that_cannot_be_sent_fails_alone(script):
    [told] = script("""
        import threading
        trials = sorted(isolate.imap(str, [1, threading.Lock(), 3]), key=lambda trial: trial.index)
        tell([trial.value or type(trial.error.__cause__).__name__ for trial in trials])
    """).finish()
    assert told == ["1", "SerializationError", "3"]


def test_on_error_stop_raises_at_the_first_failure(script):
    assert script("""
        try:
            for trial in isolate.imap(lambda x: 1 / x, [1, 0, 2], n_jobs=1, on_error="stop"): tell(trial.index)
        except isolate.SweepError as error: tell(error.results.trials[0].params)
    """).finish() == [0, 0]


def test_mistakes_are_raised_at_the_call_and_an_empty_grid_ends(script):
    assert script("""
        for grid, options in [({"y": [1]}, {}), ([1], {"per_devise": 2}), ("abc", {})]:
            try: isolate.imap(lambda x, z: x, grid, **options)
            except TypeError: tell("refused")
        tell(list(isolate.imap(str, iter([]))))
    """).finish() == ["refused"] * 3 + [[]]


def test_one_stream_can_feed_another_and_resume_skips_what_was_done(script):
    assert script("""
        def double(x):
            with open("calls", "a") as file: file.write(".")
            return 2 * x
        for _ in range(2):
            first = isolate.imap(double, range(4), resume="journal")
            tell(sorted(t.value for t in isolate.imap(lambda x: x + 1, (t.value for t in first))))
        tell(Path("calls").read_text())
    """).finish() == [[1, 3, 5, 7], [1, 3, 5, 7], "...."]
