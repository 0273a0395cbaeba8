"""A tensor keeps its hooks."""

from runner import run, tell

import torch

weight = torch.ones(2, requires_grad=True)
weight.register_hook(lambda grad: grad * torch.tensor([0.0, 3.0]))
tell(run(lambda _: torch.autograd.grad(weight.sum(), weight)[0].tolist(), [0]))
