r"""An ordinary training script, which knows nothing of isolate. To sweep it:

isolate run --grid lr=1e-3,1e-2 --grid hidden=32,128 --per-device 4 --directory runs/digits \
    --metric 'acc=accuracy: (\S+)' -- python train_script.py --lr {lr} --hidden {hidden} --out {directory}
"""

import argparse
import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn


def train(lr, hidden, epochs, out):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = load_digits(return_X_y=True)
    split = train_test_split((images / 16).astype("float32"), labels, random_state=0)
    x_train, x_test, y_train, y_test = (torch.from_numpy(part).to(device) for part in split)
    model = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(epochs):
        for batch in torch.randperm(len(x_train)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x_train[batch]), y_train[batch]).backward()
            optimizer.step()
    accuracy = (model(x_test).argmax(1) == y_test).float().mean().item()
    torch.save(model.state_dict(), Path(out, "model.pt"))
    print(f"accuracy: {accuracy:.4f}")
    return accuracy


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--out", default=".")
    train(**vars(parser.parse_args()))


if __name__ == "__main__":
    sys.exit(main())
