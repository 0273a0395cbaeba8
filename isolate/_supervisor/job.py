"""Packing a function and the caller's surroundings, as they are now, for the workers."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .._parts import code, origins, sources, surroundings
from .._parts.backend import Backend, known_backends
from .._parts.errors import IsolateError, warn
from .._parts.identity import digest
from .._parts.messages import SCRIPT_VARIABLE, Job, Needs, Script
from .._parts.options import Options
from .._parts.parcel import SHARE_FROM, Parcel, module_of, pack, pack_and_inspect
from .._parts.pickling import LARGE, Pickler


class Function(NamedTuple):
    parcel: Parcel
    needs: Needs


class Packer:
    """Knows the backends of one sweep, and packs things with their help."""

    def __init__(self, options: Options) -> None:
        self._options = options
        known = known_backends()
        if isinstance(options.backend, Backend):
            known[options.backend.name] = options.backend
        self.backends = list(known.values())
        if options.backend == "auto":
            self._chosen = self.backends
        elif isinstance(options.backend, str):
            self._chosen = [known[options.backend]]
        else:
            self._chosen = [options.backend] if options.backend else []
        self._warned = False
        self.reached: list[FunctionType] = []  # the user's code that the job's function can reach

    def job(self, fn: Any, entry: Any, constants: dict[str, Any]) -> tuple[Job, Needs]:
        """Pack what every trial shares. `entry` is the user's function, if `fn` only wraps it."""
        refuse_rerun()
        o = self._options
        shared = {
            f"{code.name_of(entry)}()": fn,
            "fixed": {**o.fixed, **constants},
            "initializer": o.initializer,
        }
        parcel, pickler = pack_and_inspect({**shared, "initargs": o.initargs}, self.backends, LARGE)
        needs, self.reached = self._inspect(entry, pickler)
        main = vars(sys.modules["__main__"])
        path = [
            os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and (entry or _folder())
        ]
        attributes: dict[str, Any] = {
            name: main[name] for name in ("__file__", "__package__", "__doc__") if name in main
        }
        script = Script(list(sys.argv), path, _folder(), attributes, surroundings.capture(pickler.loggers))
        environment = dict(os.environ)
        if isinstance(main.get("__file__"), str) and _folder():
            environment[SCRIPT_VARIABLE] = os.path.realpath(main["__file__"])
        active = [(i, b) for i, b in enumerate(self.backends) if not b.module or b.module in sys.modules]
        job = Job(
            script,
            sources.snapshot(path),
            backends=pack({"backends": self.backends, "backend": self._chosen}, ()),
            frameworks=tuple(backend.module for backend in self.backends),
            captured={position: backend.capture() for position, backend in active},
            code=parcel,
            environment=environment,
            env=o.env,
            threads=o.threads,
            preload=o.preload,
            linger=o.reuse or o.ranks > 0,
        )
        return job, needs

    def function(self, fn: Any) -> Function:
        """Pack a function that is sent with its call, not with the job."""
        parcel, pickler = pack_and_inspect({f"{code.name_of(fn)}()": fn}, self.backends, SHARE_FROM)
        return Function(parcel, self._inspect(fn, pickler)[0])

    def _inspect(self, fn: Any, pickler: Pickler) -> tuple[Needs, list[FunctionType]]:
        if pickler.generators and not self._warned:
            self._warned = True
            warn(
                f"The function captures a random generator ({type(pickler.generators[0]).__name__}). Every trial "
                "gets a copy in the same state, so they all draw the same numbers. Create it inside the function."
            )
        installed, reached = _reach([*pickler.referenced, *(obj for _, obj in pickler.definitions)])
        order = {name: position for position, name in enumerate(list(sys.modules))}
        modules = sorted(installed, key=lambda name: (order.get(origins.top(name), 0), name))
        if isinstance(self._options.backend, str) and self._options.backend != "auto":
            modules += [backend.module for backend in self._chosen if backend.module]
        entry = code.underlying(fn)
        # An initializer runs first, and may set variables that these imports read.
        if entry and self._options.initializer is None:
            modules += code.leading_imports(entry.__code__)
        names = {name for part in reached for inner in code.nested(part.__code__) for name in inner.co_names}
        names.update(piece for name in modules for piece in name.replace(":", ".").split("."))
        packages = {origins.top(name.partition(":")[0]) for name in modules}
        for backend in self.backends:
            modules += backend.preload(names) if backend.module in packages else ()
        key = digest(entry.__code__ if entry else code.name_of(fn))
        return Needs(key, tuple(dict.fromkeys(["isolate_backends", *modules]))), reached


def _reach(objects: Iterable[Any]) -> tuple[set[str], list[FunctionType]]:
    """Return the installed modules that loading these objects imports, and the user's code that comes along."""
    installed: set[str] = set()
    reached: list[FunctionType] = []
    stack = list(objects)
    seen: set[int] = set()
    while stack and len(seen) < 20_000:
        if id(obj := stack.pop()) in seen:
            continue
        seen.add(id(obj))
        name = module_of(obj)
        if origins.is_installed(name):
            installed.update([name] if name in sys.modules else [])
        elif name == "__main__" or origins.is_users(name):
            if isinstance(obj, FunctionType):
                reached.append(obj)
            elif isinstance(obj, (type, ModuleType)):
                stack += [
                    v for v in vars(obj).values() if issubclass(type(v), (type, FunctionType, ModuleType))
                ]
            if name != "__main__" and not isinstance(obj, ModuleType) and _found_by_name(obj, name):
                stack.append(sys.modules[name])
    return installed, reached


def _found_by_name(obj: Any, module: str) -> bool:
    return vars(sys.modules[module]).get(getattr(obj, "__qualname__", "").partition(".")[0]) is obj


def _folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def refuse_rerun() -> None:
    """Stop a sweep from starting itself again, as it would when a trial runs or imports the script."""
    script, frame = os.environ.get(SCRIPT_VARIABLE), sys._getframe().f_back
    while script and frame:
        if frame.f_code.co_name == "<module>" and os.path.realpath(frame.f_code.co_filename) == script:
            raise IsolateError(
                f"{script} was run again from inside one of its own trials, so the sweep was not started a second "
                "time. Launchers such as Lightning's DDP do this to get more processes: pass ranks=N, and isolate "
                "starts them. If a module imports the script, move what it needs to another file."
            )
        frame = frame.f_back
