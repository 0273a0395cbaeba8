"""A default device and training arguments follow the trial's GPU."""

from runner import run, tell

import torch
from transformers import TrainingArguments

arguments = TrainingArguments("out", per_device_train_batch_size=8, report_to="none")
torch.set_default_device("cuda:1")
trial = lambda _: [str(torch.empty(1).device), arguments.train_batch_size]  # noqa: E731
tell([arguments.train_batch_size, run(trial, [0], devices="auto")])
