"""A command's words, and the placeholders in them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from .._text import suggestion

OF_THE_TRIAL = ("directory", "index", "seed")
_BRACES = re.compile(r"(?<!\$)\{([^{}]+)\}")
_OPERATORS = re.compile(
    r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?<!\S)(&&|\|\|?|[&;<]|[\d&]?>\S*)(?!\S)|(;)(?!\S)"""
)


def split(template: Any) -> tuple[str, ...]:
    if isinstance(template, os.PathLike):
        template = [template]
    if isinstance(template, str):
        words = _split_text(template)
    elif isinstance(template, Sequence) and not isinstance(template, bytes):
        words = [as_text("an argument", word) for word in template]
    else:
        raise TypeError(f"a command is a string or a list of arguments; got {type(template).__name__}")
    if not words:
        raise ValueError("the command is empty")
    return tuple(words)


def _split_text(text: str) -> list[str]:
    if operator := next(filter(None, map("".join, _OPERATORS.findall(text))), None):
        raise ValueError(
            f"the command has {operator!r}, but no shell runs it. Quote that if it is an argument, or "
            "put the line in a shell script and run that with the values as its arguments."
        )
    try:
        words = shlex.split(as_text("the command", text).replace("\\\n", ""))
    except ValueError as error:
        raise ValueError(f"the command {text!r} cannot be split into arguments: {error}") from None
    return [os.path.expanduser(word) if word.startswith("~/") else word for word in words]


def as_text(name: str, value: Any) -> str:
    text = os.fsdecode(value) if isinstance(value, (bytes, os.PathLike)) else str(value)
    if "\0" in text:
        raise ValueError(f"{name} holds a NUL character, which no program can be given")
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        problem = f"{name} holds {text[error.start]!a}, which this locale ({error.encoding}) cannot pass on"
        raise ValueError(f"{problem}: set LC_ALL=C.UTF-8") from None
    return text


def in_braces(words: Sequence[str]) -> list[str]:
    """Return all that could be a placeholder. A name such as `model.lr` is one only if a parameter has it."""
    return list(dict.fromkeys(name for word in words for name in _BRACES.findall(word)))


def check(words: Sequence[str], given: Collection[Any]) -> None:
    """Refuse a placeholder that has no value, and a parameter that has no placeholder."""
    names = in_braces(words)
    for name in names:
        if name.isidentifier() and name not in given and name not in OF_THE_TRIAL:
            known = [*map(str, given), *OF_THE_TRIAL]
            hint = suggestion(name, known) or f" There are {', '.join(f'{{{each}}}' for each in known)}."
            raise ValueError(f"the command has {{{name}}}, but no parameter is called {name!r}.{hint}")
    for name in given:
        if name not in names:
            raise ValueError(
                f"the parameter {name!r} would not reach the program: the command has no {{{name}}}."
            )


def fill(word: str, params: Mapping[str, Any], of_the_trial: Callable[[str], str]) -> str:
    """Fill in each placeholder once, so that braces in a value stay as they are."""

    def value(match: re.Match[str]) -> str:
        if (name := match[1]) in params:
            return as_text(f"the value of {name}", params[name])
        return of_the_trial(name) if name in OF_THE_TRIAL else match[0]

    return _BRACES.sub(value, word)
