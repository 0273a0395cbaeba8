"""The table of libraries whose state follows the caller into its trials.

A row is a backend that neither pins nor caps. It is used only if the caller has imported its module.
"""

from __future__ import annotations

import functools
import importlib
import os
import random
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from isolate import Backend

from .common import reveal_opening


class Row(Backend):
    """Its name is its module's."""

    def __init__(self) -> None:
        self.name = self.name or self.module

    @property
    def lib(self) -> Any:
        return sys.modules[self.module]


class Random(Row):
    module, carries = "random", ("random.seed", "random.setstate")

    def seed(self, seed: int) -> None:
        random.seed(seed)

    def save_random(self) -> Callable[[], object]:
        return functools.partial(random.setstate, random.getstate())

    def random_state(self) -> Any:
        return random.getstate()

    def advance_random(self) -> None:
        random.random()

    def reduce(self, obj: Any, returning: bool) -> Any:
        return (getattr, (random, "_inst")) if obj is vars(random)["_inst"] else NotImplemented

    def is_generator(self, obj: Any) -> bool:
        return type(obj) is random.Random


class Python(Row):
    """isolate itself carries logging, warning filters and the recursion limit."""

    module, carries = "builtins", ("logging.*", "warnings.*", "sys.setrecursionlimit")
    per_process = (
        "faulthandler.*",
        "signal.*",
        "atexit.*",
        "gc.*",
        "sys.*",
        "resource.*",
        "os.set*",
        "os.register*",
        "os.add_*",
    )


class Decimal(Row):
    module, carries = "decimal", ("decimal.setcontext",)

    def capture(self) -> Any:
        return self.lib.getcontext()

    def restore(self, state: Any) -> None:
        self.lib.setcontext(state)


class Csv(Row):
    module, carries = "csv", ("csv.register_dialect",)

    def capture(self) -> Any:
        options = (
            "delimiter",
            "doublequote",
            "escapechar",
            "lineterminator",
            "quotechar",
            "quoting",
            "skipinitialspace",
        )
        dialects = {name: self.lib.get_dialect(name) for name in self.lib.list_dialects()}
        return self.lib.field_size_limit(), {
            n: {o: getattr(d, o) for o in options} for n, d in dialects.items()
        }

    def restore(self, state: Any) -> None:
        self.lib.field_size_limit(state[0])
        for name, options in state[1].items():
            self.lib.register_dialect(name, **options)


class Locale(Row):
    module, carries = "locale", ("locale.setlocale",)

    def capture(self) -> Any:
        return self.lib.setlocale(self.lib.LC_ALL)

    def restore(self, state: Any) -> None:
        self.lib.setlocale(self.lib.LC_ALL, state)


class Multiprocessing(Row):
    module, carries = "multiprocessing", ("*multiprocessing.set_start_method",)

    def capture(self) -> Any:
        # A manager talks only to processes that have its key.
        key = bytes(self.lib.current_process().authkey) if "multiprocessing.managers" in sys.modules else None
        method = self.lib.get_start_method(allow_none=True)
        return key, None if method == self.lib.get_all_start_methods()[0] else method

    def restore(self, state: Any) -> None:
        key, method = state
        if key:
            self.lib.current_process().authkey = key
        if method:  # as the default, so that the trial may still choose
            self.lib.context._default_context._default_context = self.lib.get_context(method)


class NumPy(Row):
    module, carries = "numpy", ("numpy.seterr*", "numpy.errstate", "numpy.*printoptions")

    def capture(self) -> Any:
        return {
            "errors": self.lib.geterr(),
            "call": self.lib.geterrcall(),
            "print": self.lib.get_printoptions(),
        }

    def restore(self, state: Any) -> None:
        self.lib.seterr(**state["errors"])
        self.lib.seterrcall(state.get("call"))
        self.lib.set_printoptions(**state.get("print", {}))


class NumPyRandom(Row):
    module, carries = "numpy.random", ("numpy.random.*seed", "numpy.random.*set_state")

    def seed(self, seed: int) -> None:
        self.lib.seed(seed)

    def save_random(self) -> Callable[[], object]:
        return functools.partial(self.lib.set_state, self.lib.get_state(legacy=False))

    def random_state(self) -> Any:
        state = self.lib.get_state(legacy=False)["state"]
        return [value.tobytes() if hasattr(value, "tobytes") else value for value in state.values()]

    def advance_random(self) -> None:
        self.lib.random_sample()

    def reduce(self, obj: Any, returning: bool) -> Any:
        return (getattr, (self.lib.mtrand, "_rand")) if obj is self.lib.mtrand._rand else NotImplemented

    def is_generator(self, obj: Any) -> bool:
        return type(obj) in (self.lib.Generator, self.lib.RandomState)


class PyArrow(Row):
    # Its allocator's thread would keep pandas, and all that imports pandas, from being preloaded.
    module, variables = "pyarrow", {"JE_ARROW_MALLOC_CONF": "background_thread:false"}


class Parquet(Row):
    module = "pyarrow.parquet"

    def reveal_files(self) -> None:
        for reader in (self.lib.ParquetDataset, self.lib.ParquetFile):
            reveal_opening(reader, lambda *_, **__: os.O_RDONLY)


class H5py(Row):
    module = "h5py"

    def reveal_files(self) -> None:
        def flags(mode: str | None = "r", *_: Any, **__: Any) -> int:
            return {"r": os.O_RDONLY, "r+": os.O_RDWR, "a": os.O_RDWR}.get(mode or "r", os.O_WRONLY)

        reveal_opening(self.lib.File, flags)


class Lightning(Row):
    """It renames a checkpoint into place, as one does with a cache. But each trial means to read back its own."""

    module = "lightning.fabric.plugins.io.torch_io"

    def reveal_files(self) -> None:
        save = self.lib._atomic_save

        def revealing(checkpoint: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
            if "://" not in str(path):
                sys.audit("open", str(path), None, os.O_WRONLY)
            return save(checkpoint, path, *args, **kwargs)

        self.lib._atomic_save = revealing


class OlderLightning(Lightning):
    module = "lightning_fabric.plugins.io.torch_io"


class PandasBars(Row):
    name, module, carries = "tqdm.pandas", "pandas", ("tqdm.*pandas",)

    def capture(self) -> Any:
        return hasattr(self.lib.Series, "progress_apply") or None

    def restore(self, state: Any) -> None:
        importlib.import_module("tqdm.auto").tqdm.pandas()


class Pandas(Row):
    module, carries = "pandas", ("pandas.*set_option", "pandas.*option_context", "pandas.options.*")

    def capture(self) -> Any:
        config = self.lib._config.config
        now = {
            key: functools.reduce(dict.get, key.split("."), config._global_config)
            for key in config._registered_options
        }
        return {key: value for key, value in now.items() if value != config._registered_options[key].defval}

    def restore(self, state: Any) -> None:
        for key in self.capture().keys() - state.keys():
            self.lib.reset_option(key)
        for key, value in state.items():
            self.lib.set_option(key, value)


class ScikitLearn(Row):
    module, carries = "sklearn", ("sklearn.*set_config", "sklearn.*config_context")

    def capture(self) -> Any:
        return self.lib.get_config()

    def inputs(self, names: Collection[str]) -> Mapping[str, Any]:
        wanted = ("transform_output", "enable_metadata_routing")
        return {name: value for name, value in self.capture().items() if name in wanted}

    def restore(self, state: Any) -> None:
        self.lib.set_config(**state)


class XGBoost(ScikitLearn):
    module, carries = "xgboost", ("xgboost.*set_config", "xgboost.*config_context")

    def capture(self) -> Any:
        return {key: value for key, value in self.lib.get_config().items() if key != "nthread"}


class Matplotlib(Row):
    module, carries = (
        "matplotlib",
        ("matplotlib.*use", "matplotlib.*rcParams*", "matplotlib.*context", "seaborn.set*"),
    )

    def capture(self) -> Any:
        now, first = dict(dict.items(self.lib.rcParams)), dict(dict.items(self.lib.rcParamsOrig))
        # A window or a notebook is the caller's.
        draws_to_files = str(now.get("backend")).lower() in ("agg", "cairo", "pdf", "pgf", "ps", "svg")
        left_out = ("interactive",) if draws_to_files else ("interactive", "backend")
        changed = {key: v for key, v in now.items() if key not in left_out and v != first.get(key)}
        colours = self.lib.colors.get_named_colors_mapping()  # seaborn changes these
        return changed | {"letters": {letter: colours[letter] for letter in "bgrcmyk"}}

    def restore(self, state: Any) -> None:
        for letter, colour in state["letters"].items():
            self.lib.colors.get_named_colors_mapping()[letter] = colour
        self.lib.rcParams.update({key: value for key, value in state.items() if key != "letters"})

    def reduce(self, obj: Any, returning: bool) -> Any:
        return (
            (getattr, (self.lib, "rcParams"))
            if obj is self.lib.rcParams and not returning
            else NotImplemented
        )


class Gymnasium(Row):
    module, carries = "gymnasium", ("gymnasium.*register*",)

    def capture(self) -> Any:
        return dict(self.lib.registry)

    def restore(self, state: Any) -> None:
        self.lib.registry.update(state)


class OmegaConf(Row):
    module, carries = "omegaconf", ("omegaconf.*register*resolver",)

    def capture(self) -> Any:
        resolvers = self.lib.basecontainer.BaseContainer._resolvers
        return {name: resolver for name, resolver in resolvers.items() if not name.startswith("oc.")}

    def restore(self, state: Any) -> None:
        resolvers, register = (
            self.lib.basecontainer.BaseContainer._resolvers,
            self.lib.OmegaConf.register_new_resolver,
        )
        resolvers.update(state)

        # A module of the user's registers its own again when a trial imports it.
        def register_again(name: str, *args: Any, **kwargs: Any) -> Any:
            return register(name, *args, **(kwargs | {"replace": True} if name in state else kwargs))

        self.lib.OmegaConf.register_new_resolver = staticmethod(register_again)


class Hydra(Row):
    module, carries = "hydra.core.hydra_config", ("hydra.main",)

    def capture(self) -> Any:
        return self.lib.HydraConfig.instance().cfg

    def restore(self, state: Any) -> None:
        self.lib.HydraConfig.instance().cfg = state


class Absl(Row):
    module, carries = "absl.flags", ("absl.*",)

    def capture(self) -> Any:
        flags = self.lib.FLAGS
        scripts = {flag.name for flag in flags.flags_by_module_dict().get(sys.argv[0], ())}
        chosen = (flags[name] for name in flags if name in scripts or not flags[name].using_default_value)
        return {flag.name: (flag.value, flag.name in scripts) for flag in chosen} | {"": flags.is_parsed()}

    def inputs(self, names: Collection[str]) -> Mapping[str, Any]:
        return {name: self.lib.FLAGS[name].value for name in self.lib.FLAGS if name in names}

    def restore(self, state: Any) -> None:
        flags, define = self.lib.FLAGS, self.lib.FlagValues.__setitem__

        def define_as_in_caller(values: Any, name: str, flag: Any) -> None:
            define(values, name, flag)
            if values is flags and name in state:
                flag.value = state[name][0]

        self.lib.FlagValues.__setitem__ = define_as_in_caller  # for modules that are yet to be imported
        for name in filter(None, state):
            if name in flags:
                flags[name].value = state[name][0]
            elif state[name][1]:
                self.lib.DEFINE(self.lib.ArgumentParser(), name, None, "", allow_override=True)
        if state[""]:
            flags.mark_as_parsed()

    def reduce(self, obj: Any, returning: bool) -> Any:
        return (getattr, (self.lib, "FLAGS")) if obj is self.lib.FLAGS else NotImplemented


class Transformers(Row):
    module = "transformers"
    carries = ("transformers.*set_seed", "transformers.*logging.*", "transformers.*.register")

    def capture(self) -> Any:
        factory = sys.modules.get("transformers.models.auto.auto_factory")
        state = {}
        for name in ("configuration_auto", "modeling_auto") if factory else ("configuration_auto",):
            for key, value in vars(sys.modules.get(f"transformers.models.auto.{name}", sys)).items():
                if key.endswith("_MAPPING") and getattr(value, "_extra_content", None):
                    state[name, key] = dict(value._extra_content)
        logs = sys.modules.get("transformers.utils.logging")
        return state | {"bars": logs.is_progress_bar_enabled() if logs else True}

    def restore(self, state: Any) -> None:
        mappings = dict(state)
        if not mappings.pop("bars"):
            self.lib.utils.logging.disable_progress_bar()
        for (name, key), extra in mappings.items():
            module = importlib.import_module(f"transformers.models.auto.{name}")
            getattr(module, key)._extra_content.update(extra)

    def reduce(self, obj: Any, returning: bool) -> Any:
        arguments = sys.modules.get("transformers.training_args")
        if returning or not arguments or not isinstance(obj, arguments.TrainingArguments):
            return NotImplemented
        # It has counted the caller's GPUs, and multiplies the batch size by that.
        found = ("_n_gpu", "_setup_devices", "__cached__setup_devices", "distributed_state")
        return _training_arguments, (type(obj), {k: v for k, v in vars(obj).items() if k not in found})


def _training_arguments(kind: type, attributes: dict[str, Any]) -> Any:
    arguments: Any = object.__new__(kind)
    vars(arguments).update(attributes)
    arguments.device  # noqa: B018 - it looks at this process's devices
    return arguments


class Helpers(Row):
    """Calls that only seed the generators above or set a logger's level."""

    name, module = "seeding helpers", "builtins"
    carries = ("*lightning*.seed_everything", "accelerate.*set_seed", "optuna.logging.*")
    per_process = (
        "datasets.*_progress_bar*",
        "datasets.*set_verbosity*",
        "ray.init",
        "joblib.*parallel_config",
    )


class MLflow(Row):
    module = "mlflow"
    carries = (
        "mlflow.*set_tracking_uri",
        "mlflow.*set_registry_uri",
        "mlflow.*set_experiment*",
        "mlflow.*set_tag*",
    )

    def capture(self) -> Any:
        fluent = self.lib.tracking.fluent
        uri = self.lib.get_tracking_uri() if self.lib.is_tracking_uri_set() else None
        run = self.lib.active_run()
        return uri, fluent._active_experiment_id, run and (run.info, run.data)

    def restore(self, state: Any) -> None:
        import atexit

        fluent, (uri, experiment, run) = self.lib.tracking.fluent, state
        if uri:
            self.lib.set_tracking_uri(uri)
        fluent._active_experiment_id = experiment
        stack, start = fluent._active_run_stack.get(), fluent.start_run
        getattr(start, "let_go", lambda: None)()  # of an earlier call's run, in a reused process
        if not run:
            return
        parent = fluent.ActiveRun(self.lib.entities.Run(*run))

        def let_go() -> None:
            stack[:] = [each for each in stack if each is not parent]

        @functools.wraps(start)
        def start_run(*args: Any, **kwargs: Any) -> Any:
            if not kwargs.get("nested") and not any(args[3:4]):  # a run of its own, as on another thread
                let_go()
            return start(*args, **kwargs)

        stack.append(parent)
        vars(start_run)["let_go"] = let_go
        self.lib.start_run = fluent.start_run = start_run
        atexit.register(let_go)  # before MLflow's own hook ends the run, which is the caller's


class WandB(Row):
    """Its open run is not carried, so `wandb.init` gets a warning. One is enough."""

    module, per_process = "wandb", ("wandb.config.*", "wandb.run.*", "wandb.summary.*", "wandb.*.setup")


LIBRARIES = tuple(
    row()
    for row in (
        Random,
        Python,
        Decimal,
        Csv,
        Locale,
        Multiprocessing,
        NumPy,
        NumPyRandom,
        PyArrow,
        Parquet,
        H5py,
        Lightning,
        OlderLightning,
        Pandas,
        PandasBars,
        ScikitLearn,
        XGBoost,
        Matplotlib,
        Gymnasium,
        OmegaConf,
        Hydra,
        Absl,
        Transformers,
        Helpers,
        MLflow,
        WandB,
    )
)
