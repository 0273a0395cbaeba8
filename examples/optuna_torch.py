"""An Optuna study with pruning, for a small PyTorch model. Uses every GPU, or the CPU if there is none."""

import optuna
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import isolate

images, labels = load_digits(return_X_y=True)
split = train_test_split((images / 16).astype("float32"), labels, random_state=0)
data = [torch.from_numpy(part) for part in split]


def objective(trial):
    x_train, x_valid, y_train, y_valid = (part.to(isolate.device()) for part in data)
    hidden = trial.suggest_int("hidden", 16, 128, log=True)
    model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10)).to(isolate.device())
    optimizer = torch.optim.Adam(model.parameters(), lr=trial.suggest_float("lr", 1e-4, 1e-1, log=True))
    for epoch in range(12):
        for batch in torch.randperm(len(x_train)).split(128):
            loss = nn.functional.cross_entropy(model(x_train[batch]), y_train[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        accuracy = (model(x_valid).argmax(1) == y_valid).float().mean()
        trial.report(accuracy, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return accuracy


study = optuna.create_study(
    direction="maximize",
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2),
)
isolate.optimize(study, objective, n_trials=16, per_device=2, seed=0)  # was study.optimize(..., n_jobs=2)

pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(f"Pruned {len(pruned)} of {len(study.trials)} trials")
print(f"Best: {study.best_params}, validation accuracy {study.best_value:.4f}")
