"""The inputs of one sweep's trials, as far as the caller can tell them: shared ones, and each point's own."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from isolate._api.options import Options
from isolate._backend import Backend, imported
from isolate._external import External, Plan
from isolate._state.files.named_files import named_by
from isolate._state.pickles.pickling import is_plain
from isolate._state.snapshot.capture import Capture
from isolate._state.text import program
from isolate._state.text.calls import imported_by
from isolate._store.database import NAME
from isolate._store.rows import Inputs
from isolate._system import origins
from isolate._workers.wire.messages import Job

from . import set_by_script
from .files import Files
from .given import Given


class Packer(Protocol):
    """Whoever packs the sweep's calls, and so has seen the caller's state."""

    @property
    def backends(self) -> Sequence[Backend]: ...
    @property
    def latest_capture(self) -> Capture: ...
    @property
    def plan(self) -> Plan | None: ...


class SweepInputs:
    def __init__(
        self, options: Options, builder: Packer, job: Job, fn: Any, constants: Mapping[str, Any]
    ) -> None:
        """`fn` is the user's function, or None for a Pool."""
        self._options, self._builder, self._job, self._fn = options, builder, job, fn
        stores = [options.resume, options.directory and os.path.join(options.directory, NAME)]
        calling = {frame.f_code.co_filename for frame in program.frames()}
        self.files = Files(self._source_of, filter(None, stores), calling)
        self._known: dict[int, tuple[Any, list[Any]]] = {}  # the definitions in values, by their ids
        self._extended: dict[tuple[object, ...], Given] = {}
        self._is_remembering = False
        self._base = Given(self.backends, calling)
        self._base.add_values("fixed=", options.fixed)
        self._base.add_function(options.initializer, "initializer=")
        for name in ("initargs", "env", "seed", "ranks"):
            self._base.add(f"{name}=", getattr(options, name))
        self._base.add("the version of Python", None if isinstance(fn, External) else sys.version_info[:2])
        self._base.add_definitions(
            [each for value in constants.values() for each in self._definitions(value)]
        )
        self._constants = constants
        if fn is not None:
            self._base = self._with_function(fn)

    @property
    def backends(self) -> Sequence[Backend]:
        return self._builder.backends

    @property
    def shared(self) -> Inputs:
        return self._base.inputs

    @property
    def external(self) -> External | None:
        return self._fn if isinstance(self._fn, External) else None

    def _with_function(self, fn: Any, params: Any = None) -> Given:
        given = self._base.copy()
        given.add_function(fn)
        given.add_named_by_text([*given.texts_in(self._options.fixed), *given.texts_in(params)])
        if not isinstance(fn, External):  # which gets none of the caller's state
            set_by_script.add_settings(given, self._builder.latest_capture, imported(self.backends))
        if self._options.seed is None:
            set_by_script.add_seeds(given)
        given.add_definitions([])
        return given

    def of_call(self, fn: Any, params: Any) -> Inputs:
        given = self._with_function(fn, params)
        given.add_definitions(self._definitions(params))
        return given.inputs

    def of_point(self, params: Any, further: Mapping[str, Any] | None) -> Inputs:
        if type(params) is dict:
            values = [value for name, value in params.items() if name not in self._constants]
        else:
            values = [params]
        definitions = [each for value in values for each in self._definitions(value)]
        texts = self._base.texts_in(params) if self._base.by_text else []
        if not definitions and not further and not texts:
            return self.shared
        key = (*map(id, definitions), *texts)
        if further or (given := self._extended.get(key)) is None:
            given = self._base.copy()
            given.add_definitions(definitions)
            given.add_named_by_text(texts)
            if further:
                given.add_values("the set of keys in the config", further)
            elif self._is_remembering:
                self._extended[key] = given
        return given.inputs

    @contextlib.contextmanager
    def remembering(self) -> Iterator[None]:
        """While a grid is read ahead, none of the user's code runs that could change its values."""
        self._is_remembering = True
        try:
            yield
        finally:
            self._is_remembering = False
            self._known.clear()
            self._extended.clear()

    def _definitions(self, value: Any) -> list[Any]:
        if is_plain(value):
            return []
        if (known := self._known.get(id(value))) is None:
            known = value, self._base.definitions_in(value)  # held, so that its id stays its own
            if self._is_remembering:
                self._known[id(value)] = known
        return known[1]

    def named_by(self, params: Any, further: Mapping[str, Any] | None) -> list[str]:
        """Return the texts in a trial's arguments that may name files. A command's trial looks at its own words."""
        if isinstance(self._fn, External):
            return []
        settings = {name.rpartition(".")[2]: value for name, value in (further or {}).items()}
        return [*self._base.texts_in(params), *self._fixed_texts, *self._base.texts_in([settings])]

    @functools.cached_property
    def _fixed_texts(self) -> list[str]:
        return self._base.texts_in(self._options.fixed)

    def _source_of(self, path: str) -> bytes | None:
        plan = self._builder.plan
        text = (plan and plan.source_of(path)) or self._sources.get(path)
        return None if text is None else bytes(text)

    @functools.cached_property
    def _sources(self) -> dict[str, Any]:
        return dict(zip(self._job.sources.paths, self._job.sources.texts.open(), strict=True))

    def modules_now(self) -> Inputs:
        """Return the code that a trial would import, for results that were recorded before that was observed."""
        return self._modules

    @functools.cached_property
    def _modules(self) -> Inputs:
        capture = self._builder.latest_capture
        paths = [origins.location(sys.modules[name]) for name in capture.reach.modules]
        for name in {origins.top(name) for fn in capture.called for name in imported_by(fn)}:
            with contextlib.suppress(ValueError):
                paths.append(getattr(importlib.util.find_spec(name), "origin", None))
        words = self._builder.plan.words if self._builder.plan else []
        paths += [
            os.path.abspath(path)
            for how, path in named_by(words, is_observed=False)
            if how in ("ran", "read")
        ]
        own = [
            path
            for path in paths
            if path
            and os.path.isfile(path)
            and not self.files.is_left_out(path)
            and not origins.is_installed_path(path)
        ]
        keys = [f"module {self.files.name_of(path)}" for path in own]
        return {key: self.files.digest(key) for key in keys}
