"""Reading a large sweep: the best trials, means, abridged tables and plots."""

import io
import math
import os
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from test_results import Table

from isolate import Results, Trial, TrialCancelled, TrialFailed
from isolate._results.abridging import told_apart
from isolate._results.reports import ReportLog, pack

LOSS = ("loss", "min")


def trial(index, params, *losses, **fields):
    log = ReportLog()
    for epoch, loss in enumerate(losses):
        log.add(1, 0.0, {"epoch": epoch, "loss": loss})
    metrics = {"loss": losses[-1]} if losses else {}
    return Trial(index, params, metrics=metrics, _reports=pack(log.lines.values()), **fields)


def test_the_goal_is_a_key_else_a_metric_and_says_nothing_of_other_keys():
    class Scores(NamedTuple):
        loss: float
        accuracy: float

    trials = [
        trial(0, {}, 0.1, value=Scores(3, 0.5)),
        trial(1, {}, 2, value={"loss": [9, 2]}),
        trial(2, {}, 2.5),
    ]
    results = Results([*trials, trial(3, {}, 0.0, pruned=True)], LOSS)
    assert [each.index for each in results.top(9)] == [1, 2, 0] and results.best("max").index == 0
    with pytest.raises(ValueError, match=r"give the mode.*another key"):
        results.best(key="accuracy")
    assert pickle.loads(pickle.dumps(Results(trials[1:], LOSS))).best().index == 1
    assert repr(results.trials[3]) == "<Trial 3 () pruned>" and repr(results).endswith("(4 trials, 1 pruned)")


@pytest.mark.parametrize("key", ["loss", lambda value: value["loss"]])
@pytest.mark.parametrize("score", [[0.6, 0.5], "0.5", np.ones(2)])
def test_a_score_that_is_not_a_number_is_an_error(key, score):
    with pytest.raises(TypeError, match="not a number"):
        Results([Trial(0, {}, {"loss": score})]).best("min", key)


def test_means_have_a_row_for_each_setting_best_first():
    losses = {(1,): [4, 6], (2, 2): [1, 3], (3,): [0, math.nan]}
    points = [
        ({"layers": list(layers), "seed": seed, "same": 0}, some[seed])
        for layers, some in losses.items()
        for seed in (0, 1)
    ]
    trials = [trial(index, *each) for index, each in enumerate(points)]
    trials.append(trial(6, {"layers": [1], "seed": 2, "same": 0}, 0, pruned=True))
    table = Results(trials, LOSS).mean_over("seed")
    assert list(Results(trials, ("loss", "max")).mean_over("seed").index) == [
        (2, 2),
        (1,),
        (3,),
    ]  # one was pruned
    assert list(table.index) == [(2, 2), (1,), (3,)] and table.index.names == ["layers"]
    assert table.iloc[:2].to_dict("list") == {"mean": [2, 5], "std": [2**0.5] * 2, "count": [2, 2]}
    assert math.isnan(table["mean"].iloc[2])
    with pytest.raises(KeyError, match="Did you mean 'seed'"):
        Results(trials, LOSS).mean_over("seeds")


def test_a_mean_does_not_mix_results_from_before_and_after_a_change():
    trials = [trial(seed, {"lr": 1, "seed": seed}, 100, outdated=False) for seed in (0, 1)]
    trials.append(trial(2, {"lr": 1, "seed": 2}, 1, outdated=True))
    table = Results(trials, LOSS).mean_over("seed")
    assert table.index.names == ["lr", "outdated"]
    assert table["mean"].to_dict() == {(1, False): 100, (1, True): 1}


@pytest.mark.parametrize("goal", [("value", "min"), None])
def test_a_long_table_keeps_the_best_and_the_failures(goal):
    trials = [Trial(i, {"x": i}, abs(i - 137)) for i in range(300)]
    trials += [Trial(i, {"x": i}, error=TrialCancelled("stopped")) for i in range(300, 400)]
    trials += [
        Trial(i, {"x": i}, error=TrialFailed("rare" if i == 480 else "common")) for i in range(400, 500)
    ]
    results = Results(trials, goal)
    rows = Table(results).rows[1:]
    errors = [row[-1] for row in rows]
    assert "137" in [row[0] for row in rows] and "rare" in errors and errors.count("stopped") <= 3
    assert (
        "100 failed, 100 cancelled" in (text := results._repr_html_())
        and "50 failed, 97 cancelled; to_pandas" in text
    )
    if goal:
        assert rows[0][:4] == ["137", "137", "0", "best"]


@pytest.mark.parametrize("pattern", ["{long}{n}", "{n}{long}", "{long}{n}{long}"])
def test_long_texts_that_differ_anywhere_are_told_apart(pattern):
    texts = [pattern.format(long="/data/images" * 20, n=n) for n in range(12)]
    assert len(set(short := told_apart(texts, 20))) == 12 and max(map(len, short)) <= 20
    rows = Table(Results(Trial(i, {"path": text}, 0) for i, text in enumerate(texts))).rows[1:]
    assert len({row[1] for row in rows}) == 12


def test_frames_hold_a_file_name_in_another_encoding_and_one_column_for_a_metric():
    name = os.fsdecode(b"caf\xe9")
    results = Results([trial(0, {name: name}, 1, value={"loss": 1}), trial(1, {name: "a"}, 5, pruned=True)])
    frame = results.to_pandas()
    assert (
        frame[name].tolist() == [name, "a"]
        and frame["loss"].tolist() == [1, 5]
        and "metric_loss" not in frame
    )
    assert results.curves()[name].tolist() == [name, "a"] and results.curves()["pruned"].tolist() == [
        False,
        True,
    ]


@pytest.fixture
def search():
    trials = [
        trial(i, {"lr": 1.3**-i, "act": "ab"[i % 2]}, 2.0, 1 + i / 100, 0.5 + i / 100) for i in range(46)
    ]
    trials += [
        trial(46, {"lr": 2, "act": "a"}, 2.0, 1e9, 1e20),
        trial(47, {"lr": 3, "act": "$x_$"}, 2.0, 1.9, pruned=True),
    ]
    pytest.importorskip("matplotlib").use("agg")
    return trials[::-1]


@pytest.mark.frameworks
@pytest.mark.parametrize(("goal", "top", "named"), [(LOSS, None, 8), (LOSS, 45, 45), (None, None, 20)])
def test_no_two_curves_share_a_legend_entry_and_a_diverged_one_flattens_none(search, goal, top, named):
    ax = Results(search, goal).plot_curves("loss", x="epoch", top=top)
    looks = [(str(line.get_color()), line.get_linestyle()) for line in ax.lines]
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert len(looks) == 48 and all(looks.count(look) == 1 for look in looks[:named])
    assert len(labels) == named + 1 and labels[0].startswith("0: " if goal else "47: ")
    assert ax.get_ylim()[1] < 2.2 and ax.get_title("right") == "Off the scale: 1 curve"


@pytest.mark.frameworks
def test_the_one_curve_that_learned_stays_on_the_scale(search):
    trials = [trial(i, {"x": i}, 0.001, 0.9 if i == 3 else 0.001) for i in range(9)]
    for goal in (None, ("loss", "max")):
        assert Results(trials, goal).plot_curves("loss").get_ylim()[1] > 0.9


@pytest.mark.frameworks
def test_the_goal_is_drawn_against_each_parameter_that_varies(search):
    figure = Results(search, LOSS).plot_params()
    figure.savefig(io.BytesIO())  # would raise if a value were read as a formula
    assert [(ax.get_xlabel(), ax.get_xscale()) for ax in figure.axes] == [("lr", "log"), ("act", "linear")]
    dots = {each.get_label(): each.get_offsets().tolist() for each in figure.axes[0].collections}
    assert dots["best"] == [[1, 0.5]] and dots["pruned, at its last report"] == [[3, 1.9]]
    assert len(dots["finished"]) == 45 and len(dots["off the scale"]) == 1
