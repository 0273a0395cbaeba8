"""PyTorch's settings, seeds and shared tensors arrive."""

import os

from runner import run, tell

import torch

out = torch.zeros(2).share_memory_()
torch.set_default_dtype(torch.float64)
torch.set_default_device("meta")
torch.backends.cudnn.benchmark = True
torch.use_deterministic_algorithms(True, warn_only=True)


def trial(n):
    out[n] = n + 1
    made = torch.nn.Linear(1, 1)(torch.ones(1))
    settings = [torch.backends.cudnn.benchmark, torch.is_deterministic_algorithms_warn_only_enabled()]
    return [made.device.type, str(made.dtype), made.requires_grad, *settings]


with torch.no_grad():
    tell([run(trial, [0, 1]), out.tolist()])
torch.set_default_device(None)
if os.environ["WAYS"] != "loop":
    os.environ["WAYS"], draws = "map", []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(run(lambda _: torch.rand(1).item(), [0, 0]))
    assert draws[0] == draws[1] and len(set(draws[0])) == 2
