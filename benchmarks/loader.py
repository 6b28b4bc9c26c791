"""The loader over in-memory arrays: against PyTorch's, and as the data grows.

python benchmarks/loader.py [--quick]

The contestants take turns in one process, so compare the ratios of one run. A timing starts a
new shuffled pass, and so includes the cost of its order.
"""

import argparse
import itertools
import statistics
import time

import numpy as np
import torch
from torch.utils import data as torch_data

import embrax as ex

BATCH_SIZE = 128


def arrays(samples, features):
    rng = np.random.default_rng(0)
    return rng.random((samples, features), np.float32), rng.integers(10, size=samples)


def ours(data):
    return ex.DataLoader(data, BATCH_SIZE, shuffle=True)


def theirs(data):
    dataset = torch_data.TensorDataset(*map(torch.from_numpy, data))
    return torch_data.DataLoader(dataset, BATCH_SIZE, shuffle=True)


def microseconds_per_batch(loaders, rounds, limit=None):
    timings = [[] for _ in loaders]
    for loader in loaders:
        next(iter(loader))  # The first batch of all starts JAX's backend.
    for _ in range(rounds):
        for loader, samples in zip(loaders, timings, strict=True):
            time.sleep(0.1)  # PyTorch's threads spin after a call.
            began = time.perf_counter()
            batches = sum(1 for _ in itertools.islice(loader, limit))
            samples.append((time.perf_counter() - began) / batches * 1e6)
    return [statistics.median(samples) for samples in timings]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small data, to check that it runs")
    scale, rounds = (100, 1) if parser.parse_args().quick else (1, 7)

    print(f"Median microseconds for a shuffled batch of {BATCH_SIZE}, with float32 features.\n")
    print("| Data | embrax | PyTorch | PyTorch / embrax |\n|---|---|---|---|")
    for samples, features in [(60_000 // scale, 784), (100_000 // scale, 16)]:
        data = arrays(samples, features)
        mine, other = microseconds_per_batch([ours(data), theirs(data)], rounds)
        print(f"| {samples:,} x {features} | {mine:.1f} | {other:.1f} | {other / mine:.1f} |")

    sizes = [100_000 // scale, 1_000_000 // scale]
    loaders = [ours(arrays(samples, 16)) for samples in sizes]
    print(f"\n| embrax | {sizes[0]:,} x 16 | {sizes[1]:,} x 16 | Ratio |\n|---|---|---|---|")
    for name, limit in [("A whole epoch", None), ("The first 100 batches", 100)]:
        small, large = microseconds_per_batch(loaders, rounds, limit)
        print(f"| {name} | {small:.1f} | {large:.1f} | {large / small:.2f} |")


if __name__ == "__main__":
    main()
