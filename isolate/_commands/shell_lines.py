"""A list of commands, as people write one for a shell."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from isolate._system import conventions

from . import locating, placeholders
from .command import Command, check_assignments, count_assignments, split_assignments
from .scripts import Head

# As long as a line has only these, a shell would do nothing but split it.
_ESCAPE = re.escape(conventions.ESCAPE)
_BACKSLASH = "" if _ESCAPE else r"\\"
_PLAIN = re.compile(
    rf"""(?:[{_BACKSLASH}\w \t./=:,+@%-]|'[^']*'|"[^"$`{_ESCAPE}]*"|\{{(?:directory|index|seed)\}})*"""
)
_COMMENT = re.compile(rf"({placeholders.QUOTED})|(?<!\S)#.*")
_ABOUT_THE_SHELL = re.compile(r"(cd|export|source|\.|set|unset|wait|module|\w+ activate)( [^;&|]*)?")
_PASTED = re.compile("(?<!\\S)[\u2013\u2014]\\w|[\u00a0\u2018\u201c]")


class ShellLines(Command):
    """Runs its parameter `command`. A plain line needs no shell, so its Python script is a full trial."""

    def arguments(
        self, params: Mapping[str, Any], of_the_trial: Callable[[str], str]
    ) -> tuple[dict[str, str], list[str]]:
        line = params["command"]
        if _PLAIN.fullmatch(line) and not _is_shell_word(conventions.split_command(line)[0]):
            return Command(tuple(conventions.split_command(line)), {}).arguments({}, of_the_trial)
        return {}, [conventions.shell(), "-c", placeholders.fill_for_shell(line, {}, of_the_trial)]

    def first_program(self, params: Mapping[str, Any]) -> Head | None:
        rest = _PLAIN.sub("", line := params["command"], count=1)
        plain = line.removesuffix(rest)
        words = conventions.split_command(plain)
        if rest and rest[0] not in ";&|<>" and plain == plain.rstrip():
            words = words[:-1]  # the shell has more to add to it
        count = count_assignments(words)
        if count == len(words) or _is_shell_word(words[count]) or rest.startswith("("):
            return None
        head = locating.head_of(*split_assignments(words, count))
        return None if placeholders.in_braces(head.words) else head

    def _check_names(self, params: Mapping[str, Any]) -> None:
        """Braces other than the trial's are the shell's business."""


def lines_of(text: str) -> Iterator[tuple[int, str]]:
    """Yield each command with the number of its first line, without comments."""
    begun, first = "", 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        first = first if begun else number
        command = _COMMENT.sub(lambda match: match[1] or "", begun + line).strip(" \t")
        goes_on = placeholders.PIECE.findall(command)[-1:] == ["\\"]
        begun = command[:-1] if goes_on else ""
        if command and not goes_on:
            yield first, command


def check(line: str) -> None:
    """Refuse a line that would not do what it does in a shell script."""
    placeholders.as_text("the command", line)
    unquoted = "".join("_" if piece[0] in "'\"\\" else piece for piece in placeholders.PIECE.findall(line))
    if pasted := _PASTED.search(unquoted):
        raise ValueError(f"{pasted[0][0]!r} is a word processor's dash, quote or space: type a plain one")
    if not _PLAIN.fullmatch(line) or _is_shell_word(line.split()[0]):
        done = subprocess.run(
            [conventions.shell(), "-n", "-c", line], capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            why = re.sub(r"^.*line \d+: ", "", done.stderr.partition("\n")[0])
            raise ValueError(f"the shell cannot read it as one whole command: {why}")
    if unquoted.endswith("&"):
        raise ValueError(
            "it ends with &, so its trial would end at once: remove that, isolate runs lines together"
        )
    if _ABOUT_THE_SHELL.fullmatch(unquoted):
        raise ValueError(
            f"each line runs in a shell of its own, so {line!r} would have no effect on the others: "
            "do that before you start isolate, or on each line, followed by &&"
        )
    check_assignments(unquoted.split())


def _is_shell_word(word: str) -> bool:
    """Tell the words that a line may begin with and that need not be programs."""
    words = (
        ". : alias case cd command declare do done elif else esac eval exec exit export fi for function if let "
        "local pushd read set source then time trap type ulimit umask unset until wait while"
    )
    return word in words.split()
