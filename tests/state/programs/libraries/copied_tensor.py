"""Trials write to a shared tensor that arrives as a copy."""

from runner import run, tell

import torch

torch.multiprocessing.set_sharing_strategy("file_system")  # the only one on Windows and macOS
out = torch.ones(2).share_memory_()
assert run(lambda _: out.sum().item(), [0]) == [2]
run(lambda n: out.mul_(n).sum().item(), [2])
tell(out.tolist())
