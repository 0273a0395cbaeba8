"""A sweep in which every trial is a DistributedDataParallel job of two processes.

With four GPUs, two trials run at once. With none, the ranks run on the CPU, with gloo.
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import isolate


def train(lr):
    device = isolate.device()  # this rank's own GPU
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    x = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))
    x = x[dist.get_rank() :: dist.get_world_size()].to(device)
    y = x.sum(dim=1, keepdim=True)

    model = DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for _ in range(50):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()

    mean = loss.detach() / dist.get_world_size()
    dist.all_reduce(mean)
    dist.destroy_process_group()
    return mean.item()  # rank 0's value is the trial's


results = isolate.map(train, {"lr": [0.001, 0.01, 0.1]}, ranks=2, seed=0)
best = results.best("min")
print(f"best: {best.params}, loss {best.value:.6f}")
