import itertools
import threading

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils import data as torch_data

import embrax as ex
from embrax.data.feed import Feed
from embrax.data.identity import data_fingerprint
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


@pytest.mark.parametrize("stop", [2, 4, 6])
@pytest.mark.parametrize("is_seeded", [False, True])
def test_a_run_on_torchs_shuffling_loader_resumes_to_the_unbroken_run(tmp_path, stop, is_seeded):
    def order(seed):
        generator = torch.Generator() if is_seeded else torch.default_generator
        generator.manual_seed(seed)
        return {"shuffle": True, "generator": generator if is_seeded else None}

    theirs = torch_data.DataLoader(TWELVE, 3, **order(0))
    expected = [int((2**ids).sum()) for _ in range(3) for _, ids in theirs]
    visits(tmp_path, stop, **order(0))
    assert visits(tmp_path, 12, **order(1)) == expected


def test_torchs_random_sampler_resumes_inside_an_epoch():
    def make():
        return ex.DataLoader(np.arange(12), 3, sampler=torch_data.RandomSampler(range(12)))

    loader, resumed = make(), make()
    head = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(np.concatenate([head, *resumed])) == list(range(12))


class Dated(Records):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize("loader", [ex.DataLoader, torch_data.DataLoader])
def test_the_epoch_reaches_datasets_inside_torchs_wrappers(loader):
    data = torch_data.Subset(torch_data.ConcatDataset([Dated(), Dated()]), [0, 13])
    feed = Feed(loader(data, 2))
    for epoch in range(3):
        assert feed.take().tolist() == [epoch, epoch]
        feed.next_epoch()


@pytest.mark.parametrize("loader", [ex.DataLoader, torch_data.DataLoader])
def test_the_fingerprint_sees_through_torchs_wrappers(loader):
    def of(x=X, indices=(0, 3, 9), **options):
        parts = [torch_data.TensorDataset(x, Y), Records()]
        data = loader(torch_data.Subset(torch_data.ConcatDataset(parts), indices), 2, **options)
        return data_fingerprint(data)

    assert of() == of(X.clone(), shuffle=True)
    assert len({of(), of(X + (X == 5)), of(indices=(0, 3, 8))}) == 3
    assert data_fingerprint(X.bfloat16()) == data_fingerprint(jnp.asarray(X.numpy(), "bfloat16"))


def test_workers_send_rows_of_tensors_and_not_the_whole_tensor():
    data = torch_data.TensorDataset(
        torch.arange(2.0**20).reshape(-1, 4), torch.ones(2**18).bfloat16()
    )
    got = []
    loader = ex.DataLoader(data, 2, sampler=[0, 5], workers=2, collate_fn=lambda x: got.extend(x))
    list(loader)
    assert [x.untyped_storage().nbytes() for x in got[1]] == [16, 2]
    assert got[1][0].tolist() == [20, 21, 22, 23]


@pytest.mark.parametrize("stop", [2, 4])
def test_a_grain_pipeline_trains_with_fit_and_resumes(tmp_path, stop):
    def pipeline():
        samples = grain.MapDataset.range(12).seed(0).shuffle().repeat()
        noisy = samples.random_map(lambda i, rng: (rng.random(1, np.float32), i))
        return noisy.batch(3).to_iter_dataset(grain.ReadOptions(2, 2))

    def loss_fn(model, batch):
        return model(batch[0]).mean(), {"bits": ex.Sum((2 ** batch[1]).sum())}

    state = new_state(ex.nn.Linear(1, 1).init(KEY))
    threads = set(threading.enumerate())
    for steps in (stop, 8):
        result = ex.fit(
            state, loss_fn, pipeline(), steps=steps, checkpoint_dir=tmp_path, progress=False
        )
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()
    batches = list(itertools.islice(pipeline(), 8))
    assert list(result.history["bits"]) == [(2**ids).sum() for _, ids in batches]
    weight = state.model.weight - 0.1 * sum(x.mean() for x, _ in batches)
    np.testing.assert_allclose(result.state.model.weight, weight, atol=1e-6)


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
