"""The loader against PyTorch's: over in-memory arrays, as the data grows, and decoding JPEGs.

python benchmarks/loader.py [--quick] [--only arrays|jpeg]

The contestants take turns in one process, so compare the ratios of one run. A timing starts a
new shuffled pass, and so includes the cost of its order.
"""

import argparse
import io
import itertools
import statistics
import time

import numpy as np
import torch
from PIL import Image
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


def photographs(count):
    """JPEG files of 500 x 375 and about 100 kB, like ImageNet's."""
    rng, files = np.random.default_rng(0), []
    for _ in range(count):
        coarse = Image.fromarray(rng.integers(256, size=(94, 125, 3), dtype=np.uint8))
        image = coarse.resize((500, 375), Image.Resampling.BICUBIC)
        image.save(file := io.BytesIO(), "JPEG", quality=85)
        files.append(file.getvalue())
    return files


def decode_and_crop(sample, rng):
    file, label = sample
    left, top = rng.integers(500 - 224), rng.integers(375 - 224)
    return np.array(Image.open(io.BytesIO(file)).crop((left, top, left + 224, top + 224))), label


class Decoded(torch_data.Dataset):
    def __init__(self, samples):
        self.samples, self.rng = samples, np.random.default_rng(0)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return decode_and_crop(self.samples[index], self.rng)


def compare_on_jpegs(count, rounds):
    files, batch_size = photographs(min(count, 64)), 32
    samples = [(files[i % len(files)], i % 1000) for i in range(count)]
    print(f"\nImages a second, decoded and cropped to 224 x 224, in batches of {batch_size}.\n")
    print("| Workers | embrax | PyTorch | embrax / PyTorch |\n|---|---|---|---|")
    for workers in (0, 2):
        loaders = [
            ex.DataLoader(samples, batch_size, True, transform=decode_and_crop, workers=workers),
            torch_data.DataLoader(Decoded(samples), batch_size, True, num_workers=workers),
        ]
        mine, other = (batch_size * 1e6 / x for x in microseconds_per_batch(loaders, rounds))
        print(f"| {workers} | {mine:,.0f} | {other:,.0f} | {mine / other:.2f} |")


def compare_on_arrays(scale, rounds):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small data, to check that it runs")
    parser.add_argument("--only", choices=["arrays", "jpeg"])
    options = parser.parse_args()
    scale, rounds = (100, 1) if options.quick else (1, 7)
    if options.only != "jpeg":
        compare_on_arrays(scale, rounds)
    if options.only != "arrays":
        compare_on_jpegs(64 if options.quick else 3200, rounds)


if __name__ == "__main__":
    main()
