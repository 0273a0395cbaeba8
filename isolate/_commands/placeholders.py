"""A command's words, and the placeholders in them."""

from __future__ import annotations

import functools
import glob
import os
import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from typing import Any

from isolate._system import conventions
from isolate._text import brief, suggestion

OF_THE_TRIAL = ("directory", "index", "seed")
QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\."""
PIECE = re.compile(rf"""{QUOTED}|[^'"\\]+|.""", re.DOTALL)  # of a line for a shell
_BRACES = re.compile(r"(?<!\$)\{([^{}]+)\}")
_SPREAD = re.compile(r"\{\*([^{}]+)\}")  # any number of arguments
_FORMATTED = re.compile(r"(\w+)(![rs]|:[\d.,<>+]*[bdefgsx%])")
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
    for word in words:
        if (spread := _SPREAD.search(word)) and spread[1].isidentifier() and spread[0] != word:
            raise ValueError(f"{spread[0]} stands for whole arguments, so it cannot be a part of {word!r}")
    names = in_braces(words)
    for name in names:
        if (formatted := _FORMATTED.fullmatch(name)) and formatted[1] in (*names, *OF_THE_TRIAL):
            raise ValueError(
                f"the command has {{{name}}}, but a placeholder takes no format. Format the values; or, to pass "
                "the braces themselves, make them a parameter's value."
            )
    return tuple(words)


def _split_text(text: str) -> list[str]:
    if operator := next(filter(None, map("".join, _OPERATORS.findall(text))), None):
        raise ValueError(
            f"the command has {operator!r}, but no shell runs it. Quote that if it is an argument, or "
            "put the line in a shell script and run that with the values as its arguments."
        )
    try:
        words = conventions.split_command(as_text("the command", text).replace("\\\n", ""))
    except ValueError as error:
        raise ValueError(f"the command {text!r} cannot be split into arguments: {error}") from None
    for word in re.sub(QUOTED, "", text).split():
        is_variable = any(name in os.environ for name in re.findall(conventions.VARIABLE, word))
        if is_variable or ("*" in word and next(glob.iglob(word), None)):
            raise ValueError(
                f"the command has {word}, but no shell runs it. Expand that yourself, or quote it to pass it as it is."
            )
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
    return list(dict.fromkeys(name for word in words for name in spread_in([word]) or _BRACES.findall(word)))


def spread_in(words: Sequence[str]) -> list[str]:
    """Return the names that are written `{*name}`."""
    return [spread[1] for spread in map(_SPREAD.fullmatch, words) if spread]


def check(words: Sequence[str], given: Collection[Any]) -> None:
    """Refuse a placeholder that has no value, and a parameter that has no placeholder."""
    names = in_braces(words)
    for name in names:
        if name.isidentifier() and name not in given and name not in OF_THE_TRIAL:
            known = [*map(str, given), *OF_THE_TRIAL]
            hint = suggestion(name, known) or f" There are {', '.join(f'{{{each}}}' for each in known)}."
            raise ValueError(
                f"the command has {{{name}}}, but no parameter is called {name!r}.{hint} To pass the braces "
                "themselves, make them a parameter's value."
            )
    for name in given:
        if name not in names:
            hint = " A placeholder takes no format." * any(each.startswith(f"{name}:") for each in names)
            raise ValueError(
                f"the parameter {name!r} would not reach the program: the command has no {{{name}}}.{hint}"
            )


def fill(
    word: str,
    params: Mapping[str, Any],
    of_the_trial: Callable[[str], str],
    quote: Callable[[str], str] = str,
) -> str:
    """Fill in each placeholder once, so that braces in a value stay as they are."""

    def value(match: re.Match[str]) -> str:
        if (name := match[1]) in params:
            return quote(as_text(f"the value of {name}", params[name]))
        return quote(of_the_trial(name)) if name in OF_THE_TRIAL else match[0]

    return _BRACES.sub(value, word)


def spread(word: str, params: Mapping[str, Any]) -> list[str] | None:
    """Return the arguments that `{*name}` stands for; None for any other word."""
    if not (names := spread_in([word])) or names[0] not in params:
        return None
    what, value = f"the value of {names[0]}", params[names[0]]
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, (bool, Mapping, Set)):
        raise ValueError(
            f'{word} takes a list, a text or None, such as "--augment" and ""; got {brief(value)}'
        )
    if isinstance(value, (str, bytes)):
        return as_text(what, value).split()
    items = value if isinstance(value, (list, tuple, range)) else [value]
    return [as_text(what, item) for item in items] if value is not None else []


def fill_for_shell(line: str, params: Mapping[str, Any], of_the_trial: Callable[[str], str]) -> str:
    """Quote each value for the place where it stands, so that the shell passes it on unchanged."""

    def quote(piece: str, text: str) -> str:
        if shlex.quote(text) == text:
            return text
        is_nested = "<<" in line or "`" in line or (piece.startswith('"') and "$(" in piece)
        if is_nested and text[1:-1] not in OF_THE_TRIAL:  # those stand in until the trial runs
            raise ValueError(
                f'{text!r} cannot be quoted in {piece!r}: pass it as an argument, and write "$1"'
            )
        around = piece[0] if piece[0] in "'\"" else ""
        return around + shlex.quote(text) + around

    pieces = PIECE.findall(line)
    return "".join(fill(piece, params, of_the_trial, functools.partial(quote, piece)) for piece in pieces)
