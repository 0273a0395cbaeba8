"""`Trial.reports`, their thinning, and the table and plot made of them."""

import itertools
import math
import pickle

import numpy as np
import pytest

import isolate
from isolate._results import reports
from isolate._results.reports import MOST_BYTES, MOST_REPORTS, ReportLog, pack, unpack


def kept(log):
    return unpack(pack(log.lines.values()))


def gaps(numbers):
    return {later - earlier for earlier, later in itertools.pairwise(numbers)}


def trial(index, params, *attempts, **more):
    log = ReportLog()
    for attempt, calls in enumerate(attempts, 1):
        for metrics in calls:
            log.add(attempt, 100.0 + log.count, metrics)
    return isolate.Trial(index, params, _reports=pack(log.lines.values()), **more)


def test_every_call_is_kept_with_its_attempt_and_time(script):
    [(calls, began, ended, copied)] = script("""
        import pickle
        import numpy as np

        def train(_):
            isolate.report(epoch=0, loss=np.float32(0.5), text="a\\n\\udc80")
            assert isolate.current().attempt == 2
            isolate.report(loss=float("inf"), sizes=np.arange(2))

        began = time.time()
        [trial] = isolate.map(train, [0], retries=1).trials
        tell([trial.reports, began, time.time(), pickle.loads(pickle.dumps(trial)).reports])
    """).finish()
    assert calls == copied
    times = [call.pop("time") for call in calls]
    first = {"epoch": 0, "loss": 0.5, "text": "a\n\udc80"}
    assert calls == [
        first | {"attempt": 1},
        first | {"attempt": 2},
        {"loss": math.inf, "sizes": [0, 1], "attempt": 2},
    ]
    assert [began, *times, ended] == sorted([began, *times, ended])


@pytest.mark.parametrize("calls", [MOST_REPORTS, MOST_REPORTS + 1, 45_678])
def test_past_the_limit_they_are_thinned_evenly(calls):
    log = ReportLog()
    for step in range(calls):
        log.add(1, 0.0, {"step": step})
    steps = [report.metrics["step"] for report in kept(log)]
    assert min(calls, MOST_REPORTS // 2) <= len(steps) <= MOST_REPORTS
    assert (len(steps) == calls) == (calls <= MOST_REPORTS)
    assert (steps[0], steps[-1]) == (0, calls - 1) and len(gaps(steps[:-1])) == 1


def test_thinning_spares_rare_reports_and_those_that_take_turns(monkeypatch):
    monkeypatch.setattr(reports, "MOST_REPORTS", 200)
    log = ReportLog()
    for step in range(5000):
        log.add(1, 0.0, {"generator": step})
        log.add(1, 0.0, {"critic": step})
        if step % 250 == 7:
            log.add(1, 0.0, {"score": step})
    of = lambda name: [report.metrics[name] for report in kept(log) if name in report.metrics]  # noqa: E731
    assert of("score") == list(range(7, 5000, 250))
    assert all(len(of(name)) > 40 and of(name)[-1] == 4999 for name in ("generator", "critic"))


def test_thinning_goes_on_evenly_in_the_next_call(monkeypatch):
    monkeypatch.setattr(reports, "MOST_REPORTS", 100)
    whole, resumed = ReportLog(), ReportLog()
    for step in range(3000):
        resumed = ReportLog(pack(resumed.lines.values())) if step == 2001 else resumed
        for log in (whole, resumed):
            log.add(1, 0.0, {"step": step})
    assert resumed.lines == whole.lines


@pytest.mark.parametrize(
    "metrics", [lambda n: {"image": "x" * 100_000}, lambda n: {f"loss_{n}": "x" * 20_000}]
)
def test_large_reports_and_ever_new_names_are_bounded_too(metrics):
    log = ReportLog()
    for number in range(1000):
        log.add(1, 0.0, metrics(number))
    assert sum(map(len, log.lines.values())) <= MOST_BYTES and max(log.lines) == 999


def test_a_metric_keeps_its_name():
    results = isolate.Results([trial(0, {"time": "late", "lr": 1, "trial": "a"}, [{"time": 7, "lr": 0.5}])])
    assert results.trials[0].reports == [{"time": 7, "lr": 0.5, "attempt": 1, "isolate_time": 100.0}]
    assert results.curves().to_dict("records") == [
        {"trial": 0, "time": "late", "lr": 1, "param_trial": "a", "metric_time": 7, "metric_lr": 0.5}
        | {"attempt": 1, "isolate_time": 100.0}
    ]


def test_curves_has_a_row_for_each_report():
    data = np.zeros((2, 2))
    table = isolate.Results(
        [
            trial(3, {"lr": 0.1, "data": data}, [{"loss": 2.0}, {"loss": 1.0, "acc": 0.5}]),
            trial(4, {"lr": 0.2, "data": data}),
            trial(5, {"lr": 0.3, "data": data}, [{"loss": 4.0}], [{"loss": 3.0}]),
        ]
    ).curves()
    assert list(table) == ["trial", "lr", "data", "loss", "acc", "attempt", "time"]
    assert table[["trial", "lr", "loss", "attempt"]].values.tolist() == [
        [3, 0.1, 2, 1],
        [3, 0.1, 1, 1],
        [5, 0.3, 4, 1],
        [5, 0.3, 3, 2],
    ]
    assert table.lr.dtype == float and table.data[3] is data and table.acc.count() == 1
    assert list(isolate.Results([trial(0, 5)]).curves()) == ["trial", "param", "attempt", "time"]
    assert isolate.Results().curves().empty


@pytest.mark.frameworks
def test_the_plot_has_one_whole_curve_for_each_trial(monkeypatch):
    from matplotlib.figure import Figure

    def epochs(*numbers, loss):
        return [{"epoch": epoch, "loss": loss} for epoch in numbers]

    def lines(results, *args, **kwargs):
        ax = results.plot_curves(*args, **kwargs, ax=Figure().subplots())
        ax.figure.draw_without_rendering()
        return {line.get_label(): line.get_xydata().tolist() for line in ax.lines}

    results = isolate.Results(
        [
            trial(0, {"size": 8, "name": "$\\bad{$"}, epochs(0, 1, 2, loss=5), epochs(2, 3, loss=4)),
            trial(
                1, {"size": 8, "name": "b"}, [{"loss": 9}, {"acc": [1, 2]}, *epochs(0, loss=1)], pruned=True
            ),
            trial(2, {"size": 8, "name": "c"}),
        ]
    )
    first, second = "0: name=$\\bad{$", "1: name=b (pruned)"
    assert lines(results, "loss", x="epoch") == {first: [[0, 5], [1, 5], [2, 4], [3, 4]], second: [[0, 1]]}
    assert lines(results, "loss") == {first: [[0, 5], [1, 5], [2, 4], [3, 4]], second: [[0, 9], [1, 1]]}
    assert lines(results, "loss", x="time")[second] == [[0, 9], [2, 1]]
    monkeypatch.setattr(reports, "MOST_REPORTS", 10)
    [thinned] = lines(isolate.Results([trial(0, {}, [{"n": n} for n in range(100)])]), "n").values()
    assert len(thinned) <= 10 and all(x == n for x, n in thinned)
    for args, kind, text in [
        (["los"], ValueError, "no trial has reported 'los'. Reports have 'epoch', 'loss'"),
        (["acc", "epoch"], ValueError, "together with one for 'epoch'"),
        (["acc"], TypeError, r"trial 1 reported acc=\[1, 2\], which is not a number"),
    ]:
        with pytest.raises(kind, match=text):
            results.plot_curves(*args)
    with pytest.raises(ValueError, match=r"no trial has called isolate\.report"):
        isolate.Results(results.trials[2:]).plot_curves("loss")


def test_reading_them_does_not_swell_a_pickle():
    long = trial(0, {}, [{"step": step} for step in range(1000)])
    before = len(pickle.dumps(long))
    assert long.reports is long.reports and len(pickle.dumps(long)) == before


@pytest.mark.frameworks
@pytest.mark.parametrize(("outer", "inner"), [("epoch", "step"), ("fold", "epoch")])
@pytest.mark.parametrize("restart", [1, 2])
def test_a_retry_replaces_no_reports_of_an_earlier_epoch_or_fold(outer, inner, restart):
    from matplotlib.figure import Figure

    def train(_):
        again = isolate.current().attempt > 1
        for k in range(restart, 3) if again else range(2):
            for i in range(2):
                isolate.report(**{outer: k, inner: i}, loss=[10 * k + i + again / 2])
        assert again

    results = isolate.map(train, [0], retries=1, devices="cpu")
    expected = [10 * k + i + (k >= restart) / 2 for k in range(3) for i in range(2)]
    for x in (None, "epoch"):
        [line] = results.plot_curves("loss", x, ax=Figure().subplots()).lines
        assert list(line.get_ydata()) == expected


@pytest.mark.frameworks
def test_a_trial_that_cannot_be_drawn_is_named():
    from matplotlib.figure import Figure

    results = isolate.map(lambda name: isolate.report(loss=1, **{name: 0}), ["epoch", "step"], devices="cpu")
    with pytest.warns(isolate.IsolateWarning, match=r"Trials \[1\] are not drawn"):
        assert len(results.plot_curves("loss", "epoch", ax=Figure().subplots()).lines) == 1
    with pytest.raises(TypeError, match="one metric"):
        results.plot_curves(["loss", "epoch"])
