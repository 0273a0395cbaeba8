"""The layers, and the manual's agreement with the code."""

import ast
import dataclasses
import importlib.util
import re
from pathlib import Path

import pytest

from isolate._options import Options

ROOT = Path(__file__).parent.parent
LAYERS = [
    "_host",
    "_results",
    "_wire",
    "_shipping",
    "_child",
    "_node",
    "_ray",
    "_scheduler",
    "_supervisor",
    "_display",
    "_record",
    "_sweep",
    "_optuna",
    "_entry",
]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def imports(path, package):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down_and_at_no_framework(layer):
    forbidden = (*(f"isolate.{above}" for above in LAYERS[LAYERS.index(layer) + 1 :]), "tensorflow", "keras")
    for path in (ROOT / "isolate" / layer).rglob("*.py"):
        package = ".".join(path.relative_to(ROOT).parts[:-1])
        if path.stem != "doctor":  # its trials exist to import the frameworks
            assert not [
                name for name in imports(path, package) if name.startswith((*forbidden, "torch", "jax"))
            ], path


def test_backends_use_only_the_public_interface():
    for path in (ROOT / "backends" / "isolate_backends").glob("*.py"):
        assert not [name for name in imports(path, "isolate_backends") if name.startswith("isolate.")], path


def test_every_option_is_documented():
    page = (ROOT / "docs" / "options.md").read_text()
    rows = "".join(line.split("|")[1] for line in page.splitlines() if line.startswith("| `"))
    assert set(re.findall(r"`(\w+)`", rows)) == {field.name for field in dataclasses.fields(Options)}


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_ci_runs_the_readmes_test_command():
    (command,) = [line for line in PAGES[0].read_text().splitlines() if "bin/pytest" in line]
    assert f"\n{command}\n" in (ROOT / ".ci" / "run").read_text()


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["README.md", "docs/guide.md", "docs/backends.md"])
def test_snippets_run(script, name):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    assert snippets
    script("\n".join(snippets)).finish()
