"""What a line means to a shell, as far as the shell will say without running it."""

from __future__ import annotations

import functools
import os
import re
import subprocess
from collections.abc import Iterator
from typing import Literal, NamedTuple

from isolate._system import conventions

from .placeholders import QUOTED

_GROUP = re.compile(rf"{QUOTED}|`[^`]*`|\$\{{[^{{}}]*\}}|\((?!\s*\))[^()]*\)")
_OPERATOR = re.compile(r"&&|\|\||(?<![<>])[;|&](?!>)")
_REDIRECTION = re.compile(r"[\d&]?[<>]+[&|]?\s*\S+")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*\])?\+?=.*")
# Built into the shell, but they leave nothing behind in it.
_HARMLESS = frozenset({"echo", "printf", "pwd", "test", "[", "[[", "true", "false", "kill", "exit"})
_RUNNING = frozenset({"exec", "command", "eval"})  # whatever follows
_DECLARING = frozenset({"export", "declare", "typeset", "readonly", "local", "read"})
_FUNCTION = re.compile(r"module |\w+ (de)?activate\b|deactivate\b")  # which a user's own shell has
Kind = Literal["program", "harmless", "assignment", "builtin", "loop", "function"]


class Step(NamedTuple):
    """One simple command of a line."""

    kind: Kind
    word: str = ""  # its first
    assigned: tuple[str, ...] = ()


def syntax_error(line: str) -> str | None:
    done = _shell("-n", "-c", line)
    return re.sub(r"^.*line \d+: ", "", done.stderr.partition("\n")[0]) if done.returncode else None


def ends_in_assignment(line: str) -> bool:
    """An array can follow only assignments, so the shell's parser tells, however their values are quoted."""
    line = line.rstrip("; \t")
    return "=" in line and not line.startswith("eval ") and syntax_error(f"{line} _=(1)") is None


def is_shell_word(word: str) -> bool:
    """Tell the words that a line may begin with and that need a shell."""
    return _kind_of(word) is not None and word not in _HARMLESS - {"exit", "[["}


@functools.cache
def _kind_of(word: str) -> Literal["keyword", "builtin"] | None:
    if not re.fullmatch(r"[a-z]+|[.:!{}[]+", word) or word == "python":
        return None
    try:
        said = _shell("-c", 'type "$0"', word).stdout
    except ValueError:  # there is no shell
        return None
    if re.match(r"\S+ is a (shell keyword|reserved word)", said):
        return "keyword"
    return "builtin" if re.match(r"\S+ is a (special )?shell builtin", said) else None


def _shell(*words: str) -> subprocess.CompletedProcess[str]:
    environment = {"PATH": os.defpath, "LC_ALL": "C"}
    return subprocess.run(
        [conventions.shell(), *words], capture_output=True, text=True, errors="replace", env=environment
    )


def steps_of(line: str) -> Iterator[Step]:
    """What is in quotes or brackets counts as one word: it cannot change the shell that runs the line."""
    line = re.sub(r"(^|[;&|])\s*\(\(.*?\)\)", r"\1 let _", line)  # arithmetic
    while (masked := _GROUP.sub("?", line)) != line:
        line = masked
    for command in _OPERATOR.split(line):
        if step := _step(_REDIRECTION.sub(" ", command).split()):
            yield step


def _step(words: list[str]) -> Step | None:
    while words and words[0] != "[[" and _kind_of(words[0]) == "keyword":
        if words[0] in ("for", "while", "until", "select", "function"):
            return Step("function" if words[0] == "function" else "loop", words[0])
        words = words[1:]
    if re.match(r"\S+\s*\(\s*\)", text := " ".join(words)) and "=" not in words[0]:
        return Step("function")
    assigned = []
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        assigned.append(assignment[1])
        words = words[1:]
    if not words:
        return Step("assignment", assigned=tuple(assigned)) if assigned else None
    first, *arguments = words
    if first in _DECLARING:
        return Step(
            "assignment", first, tuple(word.partition("=")[0] for word in arguments if word[0] != "-")
        )
    runs_more = first in _RUNNING and arguments not in ([], ["?"])  # not `eval "$(conda shell.bash hook)"`
    if _FUNCTION.match(text) or (_kind_of(first) == "builtin" and first not in _HARMLESS and not runs_more):
        return Step("builtin", first)
    return Step("harmless" if first in _HARMLESS else "program", first)
