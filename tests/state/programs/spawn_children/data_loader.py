"""A data loader's spawned workers are set up, in a script without a main guard."""

import isolate
from runner import tell

import torch
import config

torch.set_default_dtype(torch.float64)
config.SIZE = 224


class Zeros(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.zeros(config.SIZE)


def trial(_):
    [batch] = torch.utils.data.DataLoader(Zeros(), num_workers=1, multiprocessing_context="spawn")
    return batch.shape, str(batch.dtype)


tell(isolate.map(trial, [0]))
