"""A list of commands, as people write one for a shell."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from isolate._system import conventions

from . import locating, placeholders, shell_grammar
from .command import Command, check_assignments, count_assignments, split_assignments
from .scripts import Head
from .shell_grammar import Step

# As long as a line has only these, a shell would do nothing but split it.
_ESCAPE = re.escape(conventions.ESCAPE)
_BACKSLASH = "" if _ESCAPE else r"\\"
_PLAIN = re.compile(
    rf"""(?:[{_BACKSLASH}\w \t./=:,+@%-]|'[^']*'|"[^"$`{_ESCAPE}]*"|\{{(?:directory|index|seed)\}})*"""
)
_COMMENT = re.compile(rf"({placeholders.QUOTED})|(?<!\S)#.*")
_PASTED = re.compile("(?<!\\S)[\u2013\u2014]\\w|[\u00a0\u2018\u201c]")
_ALONE = "each line runs in a shell of its own"
_EXPORT = "Write its value on each line, or export it before you start isolate."


class ShellLines(Command):
    """Runs its parameter `command`. A plain line needs no shell, so its Python script is a full trial."""

    def arguments(
        self, params: Mapping[str, Any], of_the_trial: Callable[[str], str]
    ) -> tuple[dict[str, str], list[str]]:
        line = params["command"]
        if _PLAIN.fullmatch(line) and not shell_grammar.is_shell_word(conventions.split_command(line)[0]):
            return Command(tuple(conventions.split_command(line)), {}).arguments({}, of_the_trial)
        return {}, [conventions.shell(), "-c", placeholders.fill_for_shell(line, {}, of_the_trial)]

    def first_program(self, params: Mapping[str, Any]) -> Head | None:
        rest = _PLAIN.sub("", line := params["command"], count=1)
        plain = line.removesuffix(rest)
        words = conventions.split_command(plain)
        if rest and rest[0] not in ";&|<>" and plain == plain.rstrip():
            words = words[:-1]  # the shell has more to add to it
        count = count_assignments(words)
        if count == len(words) or shell_grammar.is_shell_word(words[count]) or rest.startswith("("):
            return None
        head = locating.head_of(*split_assignments(words, count))
        return None if placeholders.in_braces(head.words) else head

    def _check_names(self, params: Mapping[str, Any]) -> None:
        """Braces other than the trial's are the shell's business."""


def lines_of(text: str) -> Iterator[tuple[int, str]]:
    """Yield each command with the number of its first line, without comments."""
    begun, first, last = "", 0, text.count("\n") + 1
    for number, line in enumerate([*text.split("\n"), ""], 1):
        first = first if begun else number
        command = _COMMENT.sub(lambda match: match[1] or "", begun + line).strip(" \t")
        goes_on = placeholders.PIECE.findall(command)[-1:] == ["\\"]
        begun = command[:-1] if goes_on else ""
        if command.endswith(("&&", "|")) and number <= last:
            begun = command + " "
        elif command and not goes_on:
            yield first, command


def check_all(lines: Iterable[tuple[str, str]], is_script: bool) -> None:
    """Refuse a line that would not do what it does in a shell script. Each comes after the words for its place.

    `is_script` is whether the file says that it was written for a shell.
    """
    assigned: dict[str, str] = {}  # where, by the variable's name
    lasting: dict[str, str] = {}  # where, by what would reach every later line of a script
    for where, line in lines:
        try:
            steps = _checked_steps(line)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        own, here = {name for step in steps for name in step.assigned}, where.rpartition(", ")[2]
        for name in _variables_in(line):
            if name in assigned and name not in own:
                raise ValueError(f"{assigned[name]}: {_ALONE}, so {here} would not get its {name}. {_EXPORT}")
        for what in sorted(lasting.keys() - own - {step.word for step in steps}):
            fix = "Do that on each line, before you start isolate, or in brackets if it is for one line only."
            if what == "exit":
                raise ValueError(
                    f"{lasting[what]}: {_ALONE}, so {here} would run all the same. Remove one of the two."
                )
            raise ValueError(f"{lasting[what]}: {_ALONE}, so its {what} would not reach {here}. {fix}")
        assigned |= dict.fromkeys(own, where)
        lasting |= dict.fromkeys(["exit"] if _is_guard(line, steps) else _lasting(steps, is_script), where)


def _variables_in(line: str) -> list[str]:
    expanded = "".join(piece for piece in placeholders.PIECE.findall(line) if piece[0] not in "'\\")
    return re.findall(r"(?<!\\)\$\{?([A-Za-z_]\w*|[\d@*])", expanded)


def _is_guard(line: str, steps: list[Step]) -> bool:
    """Tell a line that is there only to end a script, such as `test -d data || exit 1`."""
    is_test = len(steps) > 1 and all(step.kind == "harmless" for step in steps) and "||" in line
    return line in ("exit", "exit 0") or (is_test and any(step.word == "exit" for step in steps))


def _lasting(steps: list[Step], is_script: bool) -> Iterator[str]:
    """In a plain list, `cd a && ./run` is meant for its own line."""
    words = [step.word for step in steps]
    for at, step in enumerate(steps):
        if step.word == "export":
            yield from step.assigned
        elif step.kind == "builtin" and step.word not in ("wait", ":", "popd", "deactivate"):
            is_undone = (
                words.count("cd") > 1 if step.word == "cd" else "popd" in words or "deactivate" in words
            )
            is_used = any(later.kind == "program" for later in steps[at:])
            if not is_undone and (is_script or not is_used):
                yield step.word


def _checked_steps(line: str) -> list[Step]:
    placeholders.as_text("the command", line)
    unquoted = "".join("_" if piece[0] in "'\"\\" else piece for piece in placeholders.PIECE.findall(line))
    if pasted := _PASTED.search(unquoted):
        raise ValueError(f"{pasted[0][0]!r} is a word processor's dash, quote or space: type a plain one")
    needs_shell = not _PLAIN.fullmatch(line) or shell_grammar.is_shell_word(line.split()[0])
    why = shell_grammar.syntax_error(line) if needs_shell else None
    steps = list(shell_grammar.steps_of(line))
    kinds = [step.kind for step in steps]
    if "function" in kinds:
        raise ValueError(f"{_ALONE}, so no other would have this function. Make it a script, and call that.")
    if kinds[:1] == ["loop"]:
        raise ValueError(
            "each line is one trial, so a loop would not make several. Write a line for each turn, or use --grid."
        )
    if re.search(r"(?<!<)<<(?!<)", unquoted) and "((" not in unquoted:
        raise ValueError("a here-document spans lines, and each line is a trial. Put it in a script.")
    if scripts := [name for name in _variables_in(line) if not name.isidentifier() or name == "BASH_SOURCE"]:
        raise ValueError(
            f"{_ALONE}, and not as a part of this file, so it has no ${scripts[0]}. Write its value."
        )
    if line == "wait":
        raise ValueError(
            "lines run at the same time, and none waits for another. Remove this, or join them with &&."
        )
    if why:
        raise ValueError(
            f"the shell cannot read it as one whole command: {why}. Put what spans lines in a script."
        )
    if unquoted.endswith("&"):
        raise ValueError(
            "it ends with &, so its trial would end at once: remove that, isolate runs lines together"
        )
    if kinds[-1:] == ["assignment"] or (needs_shell and shell_grammar.ends_in_assignment(line)):
        raise ValueError(f"{_ALONE}, so no other would get this variable. {_EXPORT}")
    if _is_for_later_lines(steps):
        raise ValueError(
            f"{_ALONE}, so {line!r} would have no effect on the others: "
            "do that before you start isolate, or on each line, followed by &&"
        )
    check_assignments(unquoted.split())
    return steps


def _is_for_later_lines(steps: list[Step]) -> bool:
    """It is if it ends by changing its shell, and not by tidying up, as in `cd a && ./run && cd ..`."""
    if not steps or steps[-1].kind != "builtin":
        return False
    *before, last = steps
    is_tidying = last.word in ("wait", ":") or any(step.kind == "builtin" for step in before)
    return not (is_tidying and any(step.kind in ("program", "harmless") for step in before))
