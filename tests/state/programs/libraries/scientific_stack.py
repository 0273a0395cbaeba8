"""The scientific stack is preloaded, with its settings."""

import gc
import warnings

import isolate
from runner import run, tell

import matplotlib
import numpy
import pandas
import pyarrow
import sklearn
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler


def is_frozen(*modules):
    # The collector lists only what was made since the template froze its objects.
    return not {id(obj) for obj in gc.get_objects()} & set(map(id, modules))


sklearn.set_config(transform_output="pandas")
pandas.options.display.max_rows = 7
matplotlib.rcParams["lines.linewidth"] = 9
numpy.seterr(over="raise")
warnings.filterwarnings("error", category=ConvergenceWarning)
LIMIT, table = 1, pandas.DataFrame({"a": [1.0, 2, 30]})


def fails(action):
    try:
        action()
    except (ConvergenceWarning, FloatingPointError) as error:
        return type(error).__name__


def trial(query):
    assert isolate.current().index is None or is_frozen(sklearn, pandas, pyarrow)
    return [
        type(StandardScaler().fit_transform(table)).__name__,
        len(table.query(query)),
        pandas.get_option("display.max_rows"),
        matplotlib.rcParams["lines.linewidth"],
        fails(lambda: numpy.exp(1000.0)),
        fails(lambda: LogisticRegression(max_iter=1).fit(table, [0, 1, 0])),
    ]


tell(run(trial, ["a > @LIMIT"] * 5))
