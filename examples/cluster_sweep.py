"""A sweep on every node of a Ray cluster: fit a noisy curve with polynomials of several degrees.

Start Ray first (`ray start --head`, then `ray start --address=...` on the other machines).
"""

from collections import Counter

import numpy as np

import isolate

random = np.random.default_rng(0)
x = random.uniform(-1, 1, 20_000)
y = np.sin(6 * x) + random.normal(0, 0.1, len(x))


def fit(degree, ridge, x, y):
    features, half = np.polynomial.legendre.legvander(x, degree), len(x) // 2
    train, test = features[:half], features[half:]
    weights = np.linalg.solve(train.T @ train + ridge * np.eye(degree + 1), train.T @ y[:half])
    return float(np.mean((test @ weights - y[half:]) ** 2))


grid = {"degree": [1, 3, 5, 11], "ridge": [0.01, 1000.0]}
results = isolate.map(fit, grid, fixed={"x": x, "y": y}, cluster="ray")  # x and y reach each node once

for node, trials in Counter(trial.node for trial in results.trials).items():
    print(f"{node} ran {trials} trials")
best = results.best("min")
print(f"best: {best.params}, test error {best.value:.4f}")
