"""Running one program twice: with `run` as a plain loop, and with `run` as a sweep."""

import textwrap

EVERY_WAY = ("map", "imap", "pool", "reusing pool", "joblib", "launch", "optimize")

# A module of its own, as in a project that wraps its sweeps.
_RUNNER = """
import os, warnings, isolate
OPTIONS = {"devices": "cpu", "progress": False, **eval(os.environ.get("OPTIONS", "{}"))}
SAID = []
def show(message, category, *rest):
    if category is isolate.IsolateWarning:
        SAID.append(str(message))
warnings.showwarning = show

def one_way(way, fn, points, options):
    if way == "map":
        return list(isolate.map(fn, points, **options))
    if way == "imap":
        return list(isolate.Results(sorted(isolate.imap(fn, points, **options), key=lambda t: t.index)))
    if "pool" in way:
        with isolate.Pool(n_jobs=1, reuse=way != "pool", **options) as pool:
            return list(pool.map(fn, points))
    if way == "joblib":
        import joblib
        isolate.register_joblib()
        with joblib.parallel_config(backend="isolate", n_jobs=2, **options):
            return joblib.Parallel()(joblib.delayed(fn)(point) for point in points)
    if way == "launch":
        return [isolate.launch(fn, point, ranks=1, **options)[0] for point in points]
    import optuna
    study = optuna.create_study()
    isolate.optimize(study, lambda t: t.set_user_attr("value", fn(points[t.number])) or 0, len(points), **options)
    return [trial.user_attrs["value"] for trial in study.trials]

def run(fn, points, initializer=None, **options):
    if os.environ["WAYS"] == "loop":
        (initializer or int)()
        return [fn(point, **options.get("fixed", {})) for point in points]
    options = {**OPTIONS, "initializer": initializer, **options}
    first, *others = [one_way(way, fn, points, options) for way in os.environ["WAYS"].split(",")]
    assert all(other == first for other in others), (first, others)
    return first
"""


class Program:
    def __init__(self, script, folder):
        self._script, self._folder = script, folder
        (folder / "site-packages").mkdir()
        self.install(runner=_RUNNER)

    def write(self, **modules):
        for name, code in modules.items():
            (self._folder / f"{name}.py").write_text(textwrap.dedent(code))

    def install(self, **modules):
        self.write(**{f"site-packages/{name}": code for name, code in modules.items()})

    def run(self, code, ways, **settings):
        """Return what the program told, and isolate's warnings."""
        *told, said = self._start(code, ways, **settings).finish()
        return told, list(dict.fromkeys(said))

    def _start(self, code, ways, **settings):
        code = f"sys.path.append('site-packages')\nfrom runner import SAID, run\n{textwrap.dedent(code)}\n"
        code = code.replace("'site-packages'", repr(str(self._folder / "site-packages")), 1)
        env = OFFLINE | {"WAYS": ",".join(ways)} | settings.pop("env", {})
        return self._script(f"{code}tell(SAID)", env=env, name="train.py", **settings)

    def same(self, code, expected, ways=("map",), **settings):
        """The sweeps give the loop's answer, which is `expected`, and say nothing."""
        assert self.run(code, ["loop"], **settings) == ([expected], [])
        assert self.run(code, ways, **settings) == ([expected], [])

    def said(self, code, line, *words, ways=("map",)):
        """There is one warning. It names the line of train.py that holds `line`, the words and a fix."""
        (warning,) = self.run(code, ways)[1]
        self._check(warning, line, words)

    def refused(self, code, line, *words, ways=("map",), **settings):
        """The loop runs, and each way ends with a StateError that names the line, the words and a fix."""
        self.run(code, ["loop"], **settings)
        for way in ways:
            (running := self._start(code, [way], **settings)).finish(code=1)
            assert "isolate.StateError: " in running.stderr, running.stderr
            self._check(running.stderr.rpartition("isolate.StateError: ")[2], line, words)

    def _check(self, message, line, words):
        lines = (self._folder / "train.py").read_text().splitlines()
        number = next(n for n, text in enumerate(lines, 1) if line in text) if line else None
        for word in (*words, "Fix: ", *([f"train.py, line {number}:"] if line else [])):
            assert word in message


OFFLINE = {
    **dict.fromkeys(("DO_NOT_TRACK", "MLFLOW_DISABLE_TELEMETRY", "WANDB_SILENT"), "true"),
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **{"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"},
}
