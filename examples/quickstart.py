"""Tune a small PyTorch model on scikit-learn's digits. Uses every GPU, or the CPU if there is none."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import isolate

images, labels = load_digits(return_X_y=True)
split = train_test_split((images / 16).astype("float32"), labels, random_state=0)
data = [torch.from_numpy(part) for part in split]


def train(lr, hidden):
    x_train, x_test, y_train, y_test = (part.to(isolate.device()) for part in data)
    model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10)).to(isolate.device())
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for epoch in range(20):
        for batch in torch.randperm(len(x_train)).split(128):
            loss = nn.functional.cross_entropy(model(x_train[batch]), y_train[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        isolate.report(epoch=epoch, loss=loss)
    return (model(x_test).argmax(1) == y_test).float().mean().item()


results = isolate.map(train, {"lr": [1e-3, 1e-2, 3e-2], "hidden": [32, 128]}, seed=0)

for trial in results.trials:
    print(f"{trial.params}: {trial.value:.4f}")
best = results.best("max")
print(f"Best: {best.params}, held-out accuracy {best.value:.4f}")
