import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils import data as torch_data

import embrax as ex
from tests.support import KEY, new_state

X, Y = torch.arange(14.0).reshape(7, 2), torch.arange(7)
TWELVE = torch_data.TensorDataset(torch.ones(12, 1), torch.arange(12))


def assert_same_batches(ours, theirs):
    for batch, expected in zip(ours, theirs, strict=True):
        for leaf, want in zip(jax.tree.leaves(batch), jax.tree.leaves(expected), strict=True):
            assert type(leaf) is np.ndarray
            np.testing.assert_array_equal(leaf, np.asarray(want), strict=True)


class Records(torch_data.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return {"x": X[index], "y": index, "weight": index / 2}


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "dataset",
    [
        torch_data.TensorDataset(X, Y),
        Records(),
        torch_data.Subset(Records(), [5, 1, 2, 0]),
        torch_data.ConcatDataset([Records(), Records()]),
    ],
)
def test_a_torch_dataset_gives_torchs_batches(dataset, drop_last):
    assert_same_batches(
        ex.DataLoader(dataset, 3, drop_last=drop_last),
        torch_data.DataLoader(dataset, 3, drop_last=drop_last),
    )


def test_tensors_are_arrays_even_in_bfloat16_or_with_a_gradient():
    data = {"half": X.bfloat16()[:2, 0], "grad": X[:2].clone().requires_grad_()}
    (batch,) = ex.DataLoader(data, 2)
    assert batch["half"].dtype == jnp.bfloat16
    assert (batch["half"].tolist(), batch["grad"].tolist()) == ([0, 2], [[0, 1], [2, 3]])


def test_torchs_collate_fn_gives_numpy_batches():
    loader = ex.DataLoader(Records(), 3, collate_fn=torch_data.default_collate)
    assert_same_batches(loader, torch_data.DataLoader(Records(), 3))


def test_torchs_distributed_sampler_moves_through_its_epochs():
    dataset = torch_data.TensorDataset(X, Y)
    ours, theirs = (torch_data.DistributedSampler(dataset, 2, 1) for _ in range(2))
    loader = ex.DataLoader(dataset, 3, sampler=ours)
    for epoch in range(3):
        theirs.set_epoch(epoch)
        assert_same_batches(loader, torch_data.DataLoader(dataset, 3, sampler=theirs))


def visits(folder, steps, **order):
    """The samples of each step of a run with a new loader of torch's, as bits of a number."""

    def loss_fn(model, batch):
        return model(batch[0]).mean(), {"bits": ex.Sum((2 ** batch[1]).sum())}

    loader = torch_data.DataLoader(TWELVE, 3, **order)
    state = new_state(ex.nn.Linear(1, 1).init(KEY))
    result = ex.fit(state, loss_fn, loader, steps=steps, checkpoint_dir=folder, progress=False)
    return list(result.history["bits"])


@pytest.mark.parametrize("stop", [2, 4, 5])
def test_a_run_on_torchs_loader_and_distributed_sampler_resumes_with_each_sample_once(
    tmp_path, stop
):
    first, second, theirs = (torch_data.DistributedSampler(TWELVE, 1, 0) for _ in range(3))
    expected = []
    for epoch in range(2):
        theirs.set_epoch(epoch)
        expected += (2 ** np.reshape(list(theirs), (4, 3))).sum(1).tolist()
    visits(tmp_path, stop, sampler=first)
    assert visits(tmp_path, 8, sampler=second) == expected
    assert sum(expected[:4]) == sum(expected[4:]) == 2**12 - 1


def test_a_run_on_torchs_shuffling_loader_says_when_it_resumes_inside_an_epoch(tmp_path):
    visits(tmp_path, 2, shuffle=True, generator=torch.Generator().manual_seed(0))
    with pytest.warns(ex.EmbraxWarning, match="may repeat some samples"):
        visits(tmp_path, 4, shuffle=True, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("size", "replicas"), [(100, 4), (10, 4), (1, 8), (7, 7)])
def test_unshuffled_ranks_equal_torchs(size, replicas, drop_last):
    for rank in range(replicas):
        args = (replicas, rank, False, 0, drop_last)
        expected = list(torch_data.DistributedSampler(range(size), *args))
        assert list(ex.DistributedSampler(size, *args)) == expected


def test_a_grain_dataset_gives_grains_batches():
    dataset = grain.MapDataset.range(7).map(lambda i: {"x": np.full(2, i, np.float32), "y": i})
    assert_same_batches(ex.DataLoader(dataset, 3), dataset.batch(3))


def test_a_grain_source_shuffles_and_resumes():
    source = grain.sources.RangeDataSource(0, 20, 2)
    loader, resumed = (ex.DataLoader(source, 3, shuffle=True) for _ in range(2))
    head = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(np.concatenate([head, *resumed])) == list(range(0, 20, 2))


class Streamed(torch_data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class SizedStream(Streamed):
    def __len__(self):
        return 7


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("dataset", [Streamed(), SizedStream()])
def test_an_iterable_dataset_gives_torchs_batches(dataset, drop_last):
    assert_same_batches(
        ex.DataLoader(dataset, 3, drop_last=drop_last),
        torch_data.DataLoader(dataset, 3, drop_last=drop_last),
    )


def test_padded_tensors_equal_torchs_pad_sequence():
    rows = [X[:length].bfloat16() for length in (3, 0, 7)]
    (batch,) = ex.DataLoader(rows, 3, pad=-1)
    assert batch.dtype == jnp.bfloat16
    assert batch.tolist() == torch.nn.utils.rnn.pad_sequence(rows, True, -1).tolist()
