"""A worker's imports: the user's come from the sweep's snapshot, and installed ones are noted."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, FrameType, ModuleType
from typing import Any

from isolate._errors import PACKAGE_FOLDER
from isolate._state.pickles.parcel import remember_source
from isolate._system import origins
from isolate._workers.wire.messages import Sources
from isolate._workers.wire.pieces import Pieces

from . import patches
from .environment import inside_installed_import

_Context = Callable[[], contextlib.AbstractContextManager[None]]
_NO_SOURCES = Sources((), Pieces((), ()), {}, ())


class ImportHook:
    """The first finder on `sys.meta_path`."""

    def __init__(
        self,
        sources: Sources = _NO_SOURCES,
        speculative: Collection[str] = (),
        on_stale: Callable[[str], None] = lambda package: None,
    ) -> None:
        self._sources = sources
        self._speculative = speculative
        self._on_stale = on_stale
        self._path = list(sys.path)
        self._hooks: dict[str, list[Callable[[], None]]] = {}
        self._noted: dict[str, bool] = {}
        self._tainted = False
        # Entered for each outermost import of an installed package, which preloading may take away.
        self.around: _Context = contextlib.nullcontext
        # The same for a module of the user's that the caller has imported.
        self.around_repeated: _Context = contextlib.nullcontext
        origins.installed_folders()  # it imports, which must not happen from inside this finder
        sys.meta_path.insert(0, self)

    def when_imported(self, name: str, hook: Callable[[], None]) -> None:
        if not name or name in sys.modules:
            hook()
        else:
            self._hooks.setdefault(name, []).append(hook)

    def take_imported(self) -> tuple[tuple[str, bool], ...]:
        if not self._noted:
            return ()
        noted, self._noted = self._noted, {}
        return tuple(
            item for item in noted.items() if item[0] in sys.modules and origins.is_installed(item[0])
        )

    def environment_changed(self) -> None:
        """From here on an import may depend on the trial, so it must neither teach nor be served early."""
        if self._tainted:
            return
        self._tainted = True
        if self._speculative:
            patches.watch_imports(self._check)

    def _check(self, name: str, importer: str) -> None:
        if origins.top(name) in self._speculative:
            if not origins.is_installed_path(importer) and not importer.startswith(
                (PACKAGE_FOLDER, "<frozen")
            ):
                self._on_stale(origins.top(name))

    def source_of(self, module: str) -> str:
        """Return the text of one of the user's modules, imported or not."""
        path = self._sources.modules.get(module, "")
        return importlib.util.decode_source(bytes(self._texts[path])) if path in self._texts else ""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next((spec for spec in specs if spec is not None), None)
        if spec is None or spec.origin is None:
            spec = self._from_snapshot(name, path, spec)  # deleted since, or never on this machine
        elif type(spec.loader) is SourceFileLoader and spec.origin in self._texts:
            spec.loader = _SnapshotLoader(name, spec.origin, self._texts[spec.origin])
        elif not self._tainted and sys.path == self._path:
            self._note(name)
        if spec and type(spec.loader) is _SnapshotLoader and name in self._sources.modules:
            _surround(spec.loader, self.around_repeated)
        if spec and spec.loader and name in self._hooks:
            self._run_hooks_after(spec.loader, name)
        if spec and type(spec.loader) is SourceFileLoader and origins.is_third_party(name):
            if origins.is_installed_path(spec.loader.path) and not inside_installed_import(sys._getframe()):
                _surround(spec.loader, self.around)
        return spec

    def _note(self, name: str) -> None:
        frame: FrameType | None = sys._getframe(2)
        while frame and origins.top(frame.f_globals.get("__name__") or "") in (
            "importlib",
            "_frozen_importlib",
        ):
            frame = frame.f_back
        if frame and not inside_installed_import(frame):  # nested imports come along by themselves
            filename = frame.f_code.co_filename
            self._noted[name] = filename.startswith(PACKAGE_FOLDER) or not origins.is_installed_path(filename)

    def _run_hooks_after(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                for hook in self._hooks.pop(name, ()):
                    hook()

        loader.exec_module = exec_module

    @functools.cached_property
    def _texts(self) -> dict[str, memoryview | bytearray]:
        return dict(zip(self._sources.paths, self._sources.texts.open(), strict=True))

    def _from_snapshot(
        self, name: str, path: Sequence[str] | None, found: ModuleSpec | None
    ) -> ModuleSpec | None:
        folders = [*sys.path, *self._sources.homes] if path is None else path
        stems = [
            os.path.join(folder, name.rpartition(".")[2]) for folder in folders if isinstance(folder, str)
        ]
        for stem in stems:
            for file in (os.path.join(stem, "__init__.py"), stem + ".py"):
                if file in self._texts:
                    loader = _SnapshotLoader(name, file, self._texts[file])
                    return importlib.util.spec_from_file_location(name, file, loader=loader)
        if found is None:
            prefixes = tuple(stem + os.sep for stem in stems)
            if matches := [file for file in self._texts if file.startswith(prefixes)]:
                found = ModuleSpec(name, None, is_package=True)
                found.submodule_search_locations = [s for s in stems if matches[0].startswith(s + os.sep)]
        return found


def import_if_installed(name: str) -> bool:
    """Preload a module. Return False if that raised."""
    module, _, member = name.partition(":")
    try:
        spec = importlib.util.find_spec(origins.top(module))
        folders = [] if spec is None else [*(spec.submodule_search_locations or [spec.origin or ""])]
        if origins.is_ours(module) or (folders and all(map(origins.is_installed_path, folders))):
            __import__(module, fromlist=[member] if member else [])
    except BaseException:  # the worker will meet the same error, and report it with its trial
        return False
    return True


def _surround(loader: Any, context: _Context) -> None:
    execute = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        vars(loader).pop("exec_module", None)  # the module keeps its loader, which must stay plain
        with context():
            execute(module)

    loader.exec_module = exec_module


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, text: memoryview | bytearray) -> None:
        super().__init__(name, path)
        self._text = bytes(text)

    def get_code(self, fullname: str) -> CodeType | None:
        with contextlib.suppress(SyntaxError, UnicodeError):  # compiling says it better
            remember_source(self.path, importlib.util.decode_source(self._text))
        # Python trusts cached bytecode by whole seconds, which misses a quick edit.
        with contextlib.suppress(OSError, SyntaxError):
            cached = importlib.util.cache_from_source(self.path)
            if os.stat(cached).st_mtime_ns > os.stat(self.path).st_mtime_ns:
                code = super().get_code(fullname)
                if self.get_data(self.path) == self._text:
                    return code
        return compile(self._text, self.path, "exec", dont_inherit=True)
