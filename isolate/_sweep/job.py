"""MemoryPolicy a function and the caller's surroundings, as they are now, for the workers."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .._backend import Backend, known_backends
from .._errors import warn
from .._host import origins
from .._options import Options
from .._shipping import code, sources, surroundings
from .._shipping.parcel import SHARE_FROM, module_of, pack, pack_and_inspect
from .._shipping.pickling import LARGE, Pickler
from .._wire.messages import SCRIPT_VARIABLE, Job, Script, StaticImports
from .._wire.pieces import Parcel
from .keys import digest
from .rerun import refuse_rerun


class PackedCall(NamedTuple):
    call: Parcel
    imports: StaticImports
    function: Parcel | None  # if not the job's


class JobBuilder:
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

    def job(self, fn: Any, entry: Any, constants: dict[str, Any]) -> Job:
        """Pack what every trial shares. `entry` is the user's function, if `fn` only wraps it."""
        refuse_rerun()
        o = self._options
        shared = {
            f"{code.name_of(entry)}()": fn,
            "fixed": {**o.fixed, **constants},
            "initializer": o.initializer,
        }
        parcel, pickler = pack_and_inspect({**shared, "initargs": o.initargs}, self.backends, LARGE)
        self._imports, self.reached = self._inspect(entry, pickler)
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
        return job

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], fn: Any = None) -> PackedCall:
        """Pack one call as it is now, with its own function if it has one. Any thread may call this."""
        call = pack({"arguments": args, "keywords": kwargs}, self.backends)
        if fn is None:
            return PackedCall(call, self._imports, None)
        parcel, pickler = pack_and_inspect({f"{code.name_of(fn)}()": fn}, self.backends, SHARE_FROM)
        return PackedCall(call, self._inspect(fn, pickler)[0], parcel)

    def _inspect(self, fn: Any, pickler: Pickler) -> tuple[StaticImports, list[FunctionType]]:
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
        return StaticImports(key, tuple(dict.fromkeys(["isolate_backends", *modules]))), reached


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
