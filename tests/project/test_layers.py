"""The layers, and the manual's agreement with the code."""

import ast
import importlib.util
import re
import shutil
import string
from pathlib import Path

import pytest

from isolate._api.options import OPTIONS, Options
from isolate._backend import _OWN_PLUGINS
from support import ROOT

# From the bottom up. A module belongs to the longest name that fits.
LAYERS = [
    "_public",
    "_system",
    "_text",
    "_notes",
    "_errors",
    "_goal",
    "_context",
    "_backend",
    "_external",
    "_workers.wire",
    "_gpu",
    "_api.options",
    "_results",
    "_state",
    "_workers.child.patches",
    "_state.files",
    "_workers.child",
    "_workers",
    "_engine.scheduler",
    "_engine",
    "_results.live",
    "_store",
    "_api.sweep",
    "_api",
    "_commands",
    "_integrations",
    "_cli",
]
FEATURES = ("_integrations", "_commands", "_cli")
# Above every layer.
FRONT = ("__init__.py", "__main__.py", "callbacks.py", "_store/migrations/old_modules/")
# The types in an interface.
UPWARD = {
    "_external.py": tuple(
        f"isolate.{name}."
        for name in ("_api.options", "_engine.events", "_results", "_state", "_workers.wire")
    ),
}
FRAMEWORKS = {"torch", "pytorch", "tensorflow", "keras", "jax"}
# What only a framework's objects have. Duck typing names no framework, and is its code all the same.
TELL_TALES = {
    *("requires_grad", "is_cuda", "data_ptr", "untyped_storage", "_untyped_storage", ".cpu()", "'detach'"),
    *("state_dict", "load_state_dict", "get_weights", "set_weights", "load_weights", ".numpy()"),
    *("get_config", "from_config", "get_compile_config", "shared_object_id", "block_until_ready"),
}
# What has no place in `Backend` yet.
DUCK_TYPED = {
    "_api/grid.py": {".numpy()"},
    "_context.py": {".numpy()"},
    "_integrations/optuna/proxy.py": {"requires_grad"},
    "_state/pickles/arrays.py": {"is_cuda"},
    "_state/writes/readers.py": {"load_state_dict", "set_weights", "load_weights"},
    "_state/writes/watching.py": {"state_dict", "set_weights", "'detach'", ".cpu()"},
}
PURE = {"__future__", "collections", "dataclasses", "enum", "itertools", "math", "typing"}
SOURCES = {
    str(path.relative_to(ROOT / "isolate")): path.read_text() for path in (ROOT / "isolate").rglob("*.py")
}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def imports(source, package):
    """Yield the full name of everything that the source imports, wherever and however it does."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            given = [*node.args[:1], *(keyword.value for keyword in node.keywords if keyword.arg == "name")]
            names = [name.value for name in given if isinstance(name, ast.Constant)]
            yield from (importlib.util.resolve_name(name, package) for name in names)


def imports_of(file, source):
    return imports(source, ".".join(("isolate", *Path(file).parts[:-1])))


def height(module):
    fitting = [layer for layer in LAYERS if f"{module}.".startswith(f"isolate.{layer}.")]
    return LAYERS.index(max(fitting, key=len)) if fitting else len(LAYERS)


def upward_imports(file, source):
    if file.startswith(FRONT):
        return []
    own = height("isolate." + file.removesuffix(".py").replace("/", "."))
    assert own < len(LAYERS), f"{file} is in no layer"
    inside = [name for name in imports_of(file, source) if name.partition(".")[0] == "isolate"]
    allowed = ("isolate.__version__", *UPWARD.get(file, ()))
    return [name for name in inside if height(name) > own and not name.startswith(allowed)]


def frameworks_named(source):
    """Return the frameworks that are a word of any import, identifier or string. Docstrings may name them."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {
        node.value for node in nodes if isinstance(node, ast.Expr) and type(node.value) is ast.Constant
    }
    texts = [
        v for node in nodes if node not in docstrings for _, v in ast.iter_fields(node) if type(v) is str
    ]
    words = re.findall(r"[A-Za-z][A-Za-z\d]*", " ".join(texts)) + re.findall(r"[A-Z][a-z]+", " ".join(texts))
    return FRAMEWORKS & {word.lower().rstrip(string.digits) for word in words}


def tell_tales(source):
    """A common word counts only in one form: called as a method, or as the text that `hasattr` takes."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            found.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found |= {node.value, repr(node.value)}
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            found.add(f".{node.func.attr}()")
    return TELL_TALES & found


def impurities(file, source):
    """Return the ways in which the source could reach state that it was not given."""
    records = (
        "_errors.DeviceError",
        "_api.options.Options",
        "_api.options.Request",
        "_text.",
        "_workers.protocol.",
        "_engine.scheduler.",
    )
    found = [
        name
        for name in imports_of(file, source)
        if name.partition(".")[0] not in PURE and not name.startswith(tuple(f"isolate.{r}" for r in records))
    ]
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Global) or getattr(node, "id", "") in ("open", "print", "globals", "input"):
            found.append(ast.unparse(node))
    mutable = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp, ast.Call)
    assignments = [node for node in tree.body if isinstance(node, (ast.Assign, ast.AnnAssign))]
    return found + [ast.unparse(node) for node in assignments if isinstance(node.value, mutable)]


def test_imports_point_down():
    assert {file: found for file, text in SOURCES.items() if (found := upward_imports(file, text))} == {}


def test_the_core_names_no_framework():
    core = {file: text for file, text in SOURCES.items() if file != "callbacks.py"}
    assert {file: found for file, text in core.items() if (found := frameworks_named(text))} == {}


def test_the_core_does_not_duck_type_a_framework():
    found = {file: tell_tales(text) - DUCK_TYPED.get(file, set()) for file, text in SOURCES.items()}
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize("source", ["x.requires_grad", "hasattr(x, 'detach')", "x.detach().cpu()"])
def test_every_way_to_duck_type_a_framework_is_seen(source):
    assert tell_tales(source)
    assert not tell_tales(f'"""{source}"""\nsocket.detach(), "cpu"')


def test_the_core_imports_no_backend():
    core = {file: text for file, text in SOURCES.items() if file != "callbacks.py"}
    assert [
        file for file, text in core.items() if "isolate_backends" in " ".join(imports_of(file, text))
    ] == []


def test_a_bare_checkout_has_the_plugins_that_are_declared():
    tomllib = pytest.importorskip("tomllib")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert {group: each for group, each in declared.items() if group.startswith("isolate.")} == _OWN_PLUGINS


def test_only_one_folder_names_what_is_nvidias():
    outside = {file: text for file, text in SOURCES.items() if not file.startswith("_gpu/")}
    assert [file for file, text in outside.items() if "CUDA_VISIBLE_DEVICES" in text] == []
    assert [file for file, text in outside.items() if "nvml" in " ".join(imports_of(file, text))] == []


def test_the_engine_does_not_know_of_clusters():
    engine = {file: text for file, text in SOURCES.items() if file.startswith("_engine/")}
    assert engine and [file for file, text in engine.items() if "cluster" in text.lower()] == []


@pytest.mark.usefixtures("both_ways")
def test_the_core_works_without_its_features(script, tmp_path):
    shutil.copytree(
        ROOT / "isolate", tmp_path / "site-packages/isolate", ignore=shutil.ignore_patterns(*FEATURES)
    )
    code = """
        assert "site-packages" in isolate.__file__ and not Path(isolate.__file__).with_name("_commands").exists()
        def half(n): return 1 / n
        for _ in range(2):
            results = isolate.map(half, [2, 0], directory="runs", on_error="keep")
        with isolate.Pool() as pool:
            tell([results[0], results[1].summary, pool.submit(half, 4).result(), isolate.load("runs")[0]])
        tell(isolate.debug(half, results.trials[0]))
    """
    told = script(code, env={"PYTHONPATH": str(tmp_path / "site-packages")}).finish()
    assert told == [[0.5, "raised ZeroDivisionError: division by zero", 0.25, 0.5], 0.5]


def test_the_scheduler_reads_no_global():
    sources = {file: text for file, text in SOURCES.items() if file.startswith("_engine/scheduler/")}
    assert sources and not [found for file, text in sources.items() for found in impurities(file, text)]


def test_an_attempt_reads_no_clock_and_does_no_io():
    for file in ("_engine/attempt.py", "_engine/deadlines.py", "_engine/evidence.py"):
        outside = {name.partition(".")[0] for name in imports_of(file, SOURCES[file])}
        assert outside <= PURE | {"isolate", "signal"}
        assert not [name for name in imports_of(file, SOURCES[file]) if name.startswith("isolate._system")]


@pytest.mark.parametrize(
    ("file", "source"),
    [
        ("_gpu/x.py", "from .._workers.protocol import Notice"),
        ("_gpu/x.py", "from .. import _text, _workers"),
        ("_gpu/x.py", "from .. import Pool"),
        ("_gpu/x.py", "import isolate"),
        ("_gpu/x.py", "import isolate._workers.local as local"),
        ("_workers/wire/x.py", "from ..protocol import Notice"),
        ("_gpu/deeper/x.py", "from ... import _workers"),
        ("_text.py", "from . import _errors"),
        ("_text.py", "def f():\n    from ._gpu import device"),
        ("_text.py", "if TYPE_CHECKING:\n    from ._api.options import Options"),
        ("_text.py", "importlib.import_module('._gpu', __package__)"),
        ("_text.py", "import_module(name='isolate._gpu')"),
        ("_text.py", "__import__('isolate._gpu')"),
    ],
)
def test_every_form_of_upward_import_is_seen(file, source):
    assert len(upward_imports(file, source)) == 1


@pytest.mark.parametrize(
    "source",
    [
        "import torch.nn",
        "from jax import jit",
        "def _with_keras(): ...",
        "x.TorchBackend",
        "f'{x} TensorFlow'",
    ],
)
def test_every_way_to_name_a_framework_is_seen(source):
    assert frameworks_named(source)
    assert not frameworks_named(f'"""{source}"""\nmathjax = 1  # {source}')


@pytest.mark.parametrize(
    "source",
    [
        "from isolate import _context",
        "import time",
        "from os import environ",
        "_seen = {}",
        "def f():\n    global x",
    ],
)
def test_every_way_to_a_global_is_seen(source):
    assert impurities("_engine/scheduler/x.py", source)


def test_backends_use_only_the_public_interface():
    for path in (ROOT / "backends" / "isolate_backends").glob("*.py"):
        names = imports(path.read_text(), "isolate_backends")
        assert not [name for name in names if name.startswith("isolate._")], path


def test_every_option_is_documented():
    page = (ROOT / "docs" / "options.md").read_text()
    rows = "".join(line.split("|")[1] for line in page.splitlines() if line.startswith("| `"))
    assert set(re.findall(r"`(\w+)`", rows)) == OPTIONS.keys()


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_the_architecture_page_names_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    files = [
        f"/{path.as_posix()}"
        for top in ("isolate", "backends", "tests")
        for path in (ROOT / top).rglob("*.py")
    ]
    assert named and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_every_option_has_its_type_on_the_checked_options():
    assert Options.__annotations__.keys() == OPTIONS.keys()


def test_ci_runs_the_readmes_test_command():
    (command,) = [line for line in PAGES[0].read_text().splitlines() if "bin/pytest" in line]
    assert f"\n{command}\n" in (ROOT / ".ci" / "run").read_text()


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["README.md", "docs/guide.md", "docs/searching.md", "docs/backends.md"])
@pytest.mark.slow("docs")
def test_snippets_run(script, name):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    assert snippets
    script("\n".join(snippets)).finish()
