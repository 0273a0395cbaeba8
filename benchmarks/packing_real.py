"""Trials per hour at 1, 2, 4, 8 and "auto" per card, for a host-bound and a GPU-bound model. Needs real GPUs."""

import argparse
import os
import statistics
import time

import isolate

# (width, depth, batch, steps). The first waits on Python and kernel launches, the second on the GPU.
MODELS = {"host-bound": (64, 3, 32, 600), "GPU-bound": (4096, 4, 4096, 15)}


def train(seed, width, depth, batch, steps):
    import torch

    torch.manual_seed(seed)
    layers = [part for _ in range(depth) for part in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model = torch.nn.Sequential(*layers).to(isolate.device())
    optimizer = torch.optim.Adam(model.parameters())
    data = torch.randn(batch, width, device=isolate.device())
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(data) - data).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def rate(trials, shape, **options):
    began = time.perf_counter()
    isolate.map(train, {"seed": range(trials)}, fixed=shape, threads=1, progress=False, **options)
    return trials * 3600 / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=16, help="per card and setting")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the steps of a trial")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--cpu-smoke", action="store_true", help="only check that the script runs")
    args = parser.parse_args()
    cards = [] if args.cpu_smoke else isolate.devices()
    if args.cpu_smoke:
        print("CPU SMOKE RUN with tiny models: these figures say nothing about packing")
    elif not cards or "GPUSIM_DIR" in os.environ:
        parser.error("this needs a real GPU; --cpu-smoke checks the script without one")
    else:
        print(f"{', '.join(card.name for card in cards)}; median of {args.repeats}")
    devices, trials = cards or "cpu", args.trials * max(1, len(cards))

    print("model       per_device  trials/hour  to 1 per card")
    for name, (width, depth, batch, steps) in MODELS.items():
        shape = {"width": width, "depth": depth, "batch": batch, "steps": max(1, int(steps * args.scale))}
        if args.cpu_smoke:
            shape |= {"width": 8, "batch": 8, "steps": 2}
        rate(1, shape | {"steps": 1}, devices=devices)  # imports PyTorch
        rates = {}
        for setting in (1, 2, 4, 8, "auto"):
            try:
                runs = [rate(trials, shape, devices=devices, per_device=setting) for _ in range(args.repeats)]
            except isolate.DeviceError:
                if setting == 1:
                    raise
                print(f"{name:<10}  {setting:>10}  does not fit")
                continue
            rates[setting] = statistics.median(runs)
            print(f"{name:<10}  {setting:>10}  {rates[setting]:11.0f}  {rates[setting] / rates[1]:12.2f}x")


if __name__ == "__main__":
    main()
