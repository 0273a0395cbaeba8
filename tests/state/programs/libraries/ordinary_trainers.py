"""Lightning and Transformers are preloaded, and an ordinary script hears nothing."""

import gc
import sys

from runner import run, tell

import lightning
import torch
import transformers
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


def is_frozen(*modules):
    # The collector lists only what was made since the template froze its objects.
    return not {id(obj) for obj in gc.get_objects()} & set(map(id, modules))


lightning.seed_everything(0, workers=True)
transformers.set_seed(0)
transformers.logging.set_verbosity_error()
torch.set_float32_matmul_precision("high")
rows = [{"input_ids": torch.tensor([1, n]), "labels": n % 2} for n in range(4)]


class Net(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer, self.losses = torch.nn.Linear(2, 1), []

    def training_step(self, batch):
        loss = self.layer(batch["input_ids"].float()).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def trial(lr):
    net = Net(lr)
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(net, torch.utils.data.DataLoader(rows, 2))
    config = BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1)
    arguments = TrainingArguments("out", learning_rate=lr, max_steps=2, report_to="none", save_strategy="no")
    steps = Trainer(BertForSequenceClassification(config), arguments, train_dataset=rows).train().global_step
    return [len(net.losses), steps, is_frozen(lightning, sys.modules["transformers.trainer"])]


tell(run(trial, [0.1]))
