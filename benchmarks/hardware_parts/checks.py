"""Things that work or do not: the doctor, the backend contract, and preloading."""

import functools
import json
import os
import subprocess
import sys
import time
import warnings
from importlib.util import find_spec

import isolate

from . import ROOT, card
from .rows import KIND, record, trying


def frameworks():
    """A JAX without its CUDA extra often comes with something else, and says nothing about this card."""
    found = [name for name in ("torch", "tensorflow", "jax") if find_spec(name)]
    return [name for name in found if name != "jax" or KIND == "cpu" or find_spec("jax_plugins")]


def doctor():
    if KIND != "cpu":
        with trying("driver's version"):
            record("driver's version", card.driver_version())
    for name in ("none", *frameworks()):  # one at a time, so that a hang loses no earlier answer
        with trying(name):
            command = [sys.executable, "-m", "isolate", "doctor", "--json", "--framework", name]
            found = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
            for problem in found["problems"] if name == "none" else ():
                record("problem", "FAILED", note=problem, ok=False)
            check = found["checks"][-1]
            record(check["framework"], check["result"], note=check["detail"], ok=check["result"] == "ok")


def contract(framework):
    test = f"test_on_{'cpu_slots' if KIND == 'cpu' else 'gpus'}[{framework}]"
    command = [
        sys.executable,
        "-m",
        "pytest",
        f"{ROOT}/tests/frameworks/test_backends.py::{test}",
        "-q",
        "--tb=short",
    ]
    command += ["--slow", "-p", "no:cacheprovider", "--basetemp", "pytest"]
    # Plug-ins that happen to be installed take time, and some import a framework.
    variables = {"ISOLATE_TEST_REAL_GPUS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    errors = [line[1:].strip() for line in done.stdout.splitlines() if line.startswith("E ")]
    passed = done.returncode == 0
    record(test, "passed" if passed else "FAILED", note="\n".join(errors[-10:]), ok=passed)


# isolate preloads what a function's own text imports, so each library has one.


def with_torch():
    import torch

    return use_torch(torch)


def with_torchvision():
    import torch
    import torchvision  # noqa: F401

    return use_torch(torch)


def with_lightning():
    import lightning  # noqa: F401
    import torch

    return use_torch(torch)


def with_transformers():
    import torch
    from transformers import AutoModel  # noqa: F401

    return use_torch(torch)


def with_jax():
    import jax

    return jax.numpy.ones(4).block_until_ready().devices().pop().platform


def use_torch(torch):
    return torch.ones(4).to(isolate.device()).device.type


LIBRARIES = {
    "torch": with_torch,
    "torchvision": with_torchvision,
    "jax": with_jax,
    "lightning": with_lightning,
    "transformers": with_transformers,
}


def in_a_fork(name, use):
    preloaded = name in sys.modules
    if KIND != "cpu":
        card.memory()
    return preloaded, use()


def templates():
    for name, use in LIBRARIES.items():
        if not (find_spec(name) and ("jax" if name == "jax" else "torch") in frameworks()):
            record(name, "skipped", note="it is not installed for this device")
            continue
        with trying(name), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", isolate.IsolateWarning)
            began = time.monotonic()
            *_, (preloaded, device) = isolate.map(
                functools.partial(in_a_fork, use=use), [name] * 2, n_jobs=1, progress=False
            )
            works = "it" if KIND == "cpu" else "NVML answers and it"
            notes = [f"{works} runs on {device}; two trials took {time.monotonic() - began:.1f} s."]
            notes += [str(warning.message) for warning in said if warning.category is isolate.IsolateWarning]
            ok = preloaded and (device == "cpu") == (KIND == "cpu")
            record(name, "preloaded" if preloaded else "NOT preloaded", note=" ".join(notes), ok=ok)
