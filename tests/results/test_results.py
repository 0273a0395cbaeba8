"""`Results`: the best trial, the text, the table, the DataFrame and the plot."""

import io
import pickle
from html.parser import HTMLParser

import numpy as np
import pytest

from isolate import Results, Trial, TrialCancelled, TrialFailed
from isolate._results.results import AttemptRecord

NAN = float("nan")


def span(began=0.0, seconds=1.0, gpus=(0,), outcome="ok", node="host"):
    return AttemptRecord(began, seconds, node, tuple(f"GPU-{n}" for n in gpus), gpus, outcome)


def results_of(*values):
    return Results(
        Trial(i, {"x": i}, error=value) if isinstance(value, Exception) else Trial(i, {"x": i}, value)
        for i, value in enumerate(values)
    )


class Table(HTMLParser):
    def __init__(self, results):
        super().__init__()
        self.tags, self.rows, self._in_cell = set(), [], False
        self.feed(results._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._in_cell = tag in ("td", "th")
        if tag == "tr":
            self.rows.append([])
        elif self._in_cell:
            self.rows[-1].append("")

    def handle_data(self, data):
        if self._in_cell:
            self.rows[-1][-1] += data


def test_best_skips_failures_nan_and_none():
    results = results_of(NAN, 2.0, TrialFailed("no"), None, np.float32(7), 1, 1)
    assert (results.best("min").index, results.best("max").index) == (5, 4)


def test_best_takes_a_key_a_position_or_a_function():
    records = results_of({"acc": None}, {"acc": 0.2}, {"acc": 0.9}, {"acc": NAN})
    assert records.best("max", "acc").index == 2
    pairs = results_of((1, 5), (2, 3), (2, 4))
    assert pairs.best("min", 1).index == 1
    assert pairs.best("max", lambda pair: pair).index == 2


@pytest.mark.parametrize(
    ("values", "arguments", "kind", "words"),
    [
        ([1], ["maximize"], ValueError, "'min' or 'max'"),
        ([NAN, TrialFailed("no")], ["max"], ValueError, "none of the 2"),
        ([{"acc": 1}], ["max"], TypeError, "key=.*acc"),
        ([{"accuracy": 1}], ["max", "acuracy"], KeyError, "Did you mean 'accuracy'"),
        ([1.0], ["max", "acc"], TypeError, "does not apply"),
        ([np.ones(3)], ["max"], TypeError, "not a number"),
        ([(0.9, object())], ["max"], TypeError, "needs key="),
    ],
)
def test_best_says_what_is_wrong(values, arguments, kind, words):
    with pytest.raises(kind, match=words):
        results_of(*values).best(*arguments)


def test_small_results_print_as_a_list_and_large_ones_briefly():
    assert repr(results_of(1, "a", 0.123456789)) == "[1, 'a', 0.123456789]"
    many = results_of(*range(9999), TrialFailed("boom"), TrialCancelled("stopped"))
    assert str(many).startswith("[0, 1, 2, 3, 4, ..., 9998, TrialFailed('boom')")
    assert str(many).endswith("(10001 trials, 1 failed, 1 cancelled)")
    big = repr(results_of(np.ones((30, 30)), "x" * 10**6, b"y" * 10**6))
    assert big.startswith("[<ndarray 30x30>, 'xxx")
    assert len(big) < 200


def test_a_value_that_cannot_be_printed_does_not_break_the_rest():
    class Awkward:
        shape = property(lambda self: 1 / 0)

        def __repr__(self):
            raise RuntimeError

    results = results_of(Awkward(), 2)
    assert repr(results) == "[<Awkward>, 2] (2 trials)"
    assert Table(results).rows[1] == ["0", "0", "<Awkward>"]


def test_results_survive_pickling():
    copy = pickle.loads(pickle.dumps(results_of(1, TrialFailed("no"), 3)))
    assert (copy[::2], copy.best("max").params, copy[1].summary) == ([1, 3], {"x": 2}, "no")


def test_the_table_shows_markup_as_text():
    tag = "<img src=x onerror=alert(1)>"
    results = Results(
        [
            Trial(0, {tag: "<b>"}, {"<i>": "&amp;"}, metrics={"<u>": [tag]}, history=(span(node="<s>"),)),
            Trial(1, {tag: "\x1b[31m[red]"}, error=TrialFailed("</table><script>"), history=(span(),) * 2),
        ]
    )
    table = Table(results)
    assert table.tags == {"div", "table", "thead", "tbody", "tr", "th", "td", "p"}
    assert table.rows == [
        ["trial", tag, "<i>", "<u>", "time", "GPU", "attempts", "node", "error"],
        ["0", "<b>", "&amp;", f"['{tag}']", "1.0 s", "0", "", "<s>", ""],
        ["1", "[red]", "", "", "1.0 s", "0", "2", "host", "</table><script>"],
    ]


def test_a_large_table_shows_its_ends_and_its_failures():
    wide = {f"key{n}": n for n in range(500)}
    rows = Table(results_of(*[wide] * 500, TrialFailed("boom"), *[wide] * 499)).rows
    ends = [str(n) for n in (*range(15), *range(986, 1000))]
    assert [row[0] for row in rows[1:]] == [*ends[:15], "...", "500", "...", *ends[15:]]
    assert rows[17][-1] == "boom"
    assert {len(row) for row in rows} == {23}


def test_to_pandas_has_a_typed_column_for_everything():
    history = (span(outcome="TrialCrashed"), span(seconds=2.5, gpus=(1, 2)))
    frame = Results(
        [
            Trial(0, {"lr": 0.1, "n": 3, "duration": 9}, {"loss": 0.5}, None, 100, {"loss": 0.6}, history),
            Trial(1, {"lr": 0.2, "n": 4, "duration": 8}, error=TrialFailed("raised KeyError")),
        ]
    ).to_pandas()
    assert frame.drop(columns="error").loc[0].to_dict() == {
        **{"lr": 0.1, "n": 3, "param_duration": 9, "loss": 0.5, "metric_loss": 0.6, "ok": True},
        **{"duration": 2.5, "attempts": 2, "gpu": "1,2", "peak_memory": 100, "node": "host"},
    }
    assert [frame[name].dtype.kind for name in ("lr", "n", "loss", "ok")] == ["f", "i", "f", "b"]
    assert frame.loc[1, "error"] == "TrialFailed: raised KeyError"
    assert frame["loss"].isna().tolist() == [False, True]


def test_to_pandas_keeps_arrays_whole_and_works_with_no_values():
    array = np.ones((2, 2))
    assert results_of(array, array).to_pandas().loc[1, "value"] is array
    assert results_of(TrialFailed("no")).to_pandas()["value"].isna().all()
    assert Results().to_pandas().empty
    assert Table(Results()).rows == [["trial", "value"]]


@pytest.mark.frameworks
def test_the_plot_puts_each_attempt_on_its_gpu():
    from matplotlib.figure import Figure

    retried = (span(100, 2, outcome="TrialOutOfMemory"), span(104, 4, gpus=(1,)))
    results = Results(
        [
            Trial(0, {}, 1, history=(span(100, 3),)),
            Trial(1, {}, 1, history=retried),
            Trial(2, {}, error=TrialFailed(), history=(span(103, 1, outcome="TrialFailed"),)),
            Trial(3, {}, error=TrialCancelled(), history=(span(108, 2, (0, 1), "TrialCancelled"),)),
            Trial(4, {}, error=TrialCancelled()),
        ]
    )
    ax = results.plot(Figure().subplots())
    rows = {label.get_text(): label.get_position()[1] for label in ax.get_yticklabels()}

    def read(box):
        return min(rows, key=lambda name: abs(rows[name] - (box.y0 + box.y1) / 2)), box.x0, box.x1

    boxes = {bars.get_label(): [path.get_extents() for path in bars.get_paths()] for bars in ax.collections}
    assert {kind: [read(box) for box in found] for kind, found in boxes.items()} == {
        "done": [("GPU 0", 0, 3)],
        "failed, retried": [("GPU 0", 0, 2)],
        "done on a retry": [("GPU 1", 4, 8)],
        "failed": [("GPU 0", 3, 4)],
        "cancelled": [("GPU 0", 8, 10), ("GPU 1", 8, 10)],
    }
    assert not boxes["done"][0].overlaps(boxes["failed, retried"][0])
    assert sorted(text.get_text() for text in ax.texts) == ["0", "1", "1", "2", "3", "3"]

    nodes = Results(Trial(0, {}, history=(span(gpus=(), node=name),)) for name in (r"$\nonsense$", "b"))
    ax = nodes.plot(Figure().subplots())
    ax.figure.savefig(io.BytesIO())  # would raise if the name were read as a formula
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"$\nonsense$ CPU", "b CPU"]
    with pytest.raises(ValueError, match="no trial has run"):
        Results().plot()
