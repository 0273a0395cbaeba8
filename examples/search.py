"""A random search that stops the trials which are behind. Needs PyTorch, scikit-learn and Optuna."""

import scipy.stats
import torch
from sklearn.datasets import load_digits
from torch import nn

import isolate

digits = load_digits(return_X_y=True)


def train(lr, hidden, epochs):
    device = isolate.device()
    x, y = torch.tensor(digits[0] / 16, device=device).float(), torch.tensor(digits[1], device=device)
    model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for epoch in range(epochs):
        for batch in torch.randperm(1400).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        accuracy = (model(x[1400:]).argmax(1) == y[1400:]).float().mean().item()
        isolate.report(epoch=epoch, accuracy=accuracy)  # a trial that is behind ends here
    return {"accuracy": accuracy}


space = {"lr": scipy.stats.loguniform(1e-4, 1e-1), "hidden": [32, 128], "epochs": 27}
results = isolate.map(train, isolate.sample(space, 16), maximize="accuracy", prune=True, seed=0)
print(sum(trial.pruned for trial in results.trials), "of", len(results), "were pruned")
for trial in results.top(3):
    print(trial)
