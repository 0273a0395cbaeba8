"""What is trained. Without a GPU the models are tiny, and the simulated driver gets only their rhythm."""

import time

from .rows import KIND

DEVICE = "cpu" if KIND == "cpu" else "cuda"
MODELS = ("host-bound", "conv net", "GPU-bound")
SIMULATED_BUSY = {"host-bound": 0.15, "conv net": 0.5, "GPU-bound": 0.98}
SIMULATED_STEP = 0.05


def sized(on_a_gpu, otherwise):
    return on_a_gpu if KIND == "gpu" else otherwise


def torch_mlp(width, depth, batch):
    import torch

    layers = [part for _ in range(depth) for part in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers).to(DEVICE), torch.randn(batch, width, device=DEVICE)


def torch_conv_net(side, batch):
    import torch
    from torch.nn import Conv2d, MaxPool2d, ReLU

    layers = [Conv2d(3, 64, 3, padding=1), ReLU(), Conv2d(64, 64, 3, padding=1), ReLU(), MaxPool2d(2)]
    layers += [Conv2d(64, 128, 3, padding=1), ReLU(), torch.nn.AdaptiveAvgPool2d(1)]
    images = torch.randn(batch, 3, side, side, device=DEVICE)
    return torch.nn.Sequential(*layers).to(DEVICE), images


def jax_conv_gradient(side, batch):
    import jax

    def loss(kernels, images):
        for kernel in kernels:
            images = jax.nn.relu(jax.lax.conv(images, kernel, (1, 1), "SAME"))
        return images.mean()

    kernels = [jax.numpy.full((64, inputs, 3, 3), 0.01) for inputs in (3, 64, 64)]
    jax.block_until_ready(jax.jit(jax.grad(loss))(kernels, jax.numpy.ones((batch, 3, side, side))))


def stepper(name):
    """Build a model. Return a function that trains it for some steps, and waits for the device."""
    return _simulated_stepper(name) if KIND == "simulated" else _torch_stepper(name)


def _torch_stepper(name):
    import torch

    if name == "conv net":
        model, data = torch_conv_net(sized(32, 8), sized(64, 2))
    elif name == "host-bound":  # it waits on Python and on kernel launches
        model, data = torch_mlp(64, 3, 32)
    else:
        model, data = torch_mlp(sized(2048, 128), 4, sized(4096, 128))
    optimizer = torch.optim.Adam(model.parameters())

    def step(count):
        for _ in range(count):
            optimizer.zero_grad()
            loss = (model(data) - 1).square().mean()
            loss.backward()
            optimizer.step()
        return loss.item()

    return step


def _simulated_stepper(name):
    import client

    client.hold(256 << 20)

    def step(count):
        for _ in range(count):
            client.work(SIMULATED_STEP * SIMULATED_BUSY[name])
            time.sleep(SIMULATED_STEP * (1 - SIMULATED_BUSY[name]))

    return step
