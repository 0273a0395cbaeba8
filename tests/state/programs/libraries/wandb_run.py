"""A run of Weights & Biases is open during the sweep."""

from runner import run

import wandb

opened = wandb.init()
run(lambda _: wandb.run is None, [0])
opened.finish()
