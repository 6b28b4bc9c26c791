"""Checkpoints survive a kill and a full disk, and nothing beside them is touched."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import embrax as ex
from embrax import nn
from tests.interruptions import HOW, check_writer, photograph
from tests.models.tiny import LLAMA
from tests.support import KEY, Weight, assert_close, classify, examples, new_state

every_format = pytest.mark.parametrize("checkpoint_format", ["safetensors", "orbax"])
SIMILAR = (
    *(
        "step-7.safetensors",
        "step-000000001.safetensors.bak",
        ".step-000000002.safetensors.partial",
    ),
    *("orbax_7/notes.txt", "orbax_1.old/arrays/x", "orbax_9.orbax-checkpoint-tmp/x", "data/x"),
)
STEP = ex.make_train_step(lambda model, _: model.w)


def start():
    return new_state(Weight(jnp.zeros(())), optax.sgd(1.0))


def fit(folder, steps, **options):
    options = {"checkpoint_every": 1, "keep_last": 1, "progress": False, **options}
    return ex.fit(start(), train_step=STEP, steps=steps, checkpoint_dir=folder, **options)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """`gs://bucket` is `tmp_path`, in which Orbax commits with a file, as it does in a bucket."""
    from etils import epath
    from orbax.checkpoint._src.path import atomicity, atomicity_defaults, gcs_utils
    from orbax.checkpoint._src.serialization import tensorstore_utils

    from embrax.records.formats import orbax

    class Paths:
        Path = staticmethod(lambda url: epath.Path(url.replace("gs://bucket", str(tmp_path))))

    class OnlyForPaths:
        """TensorStore must go on writing to the local disk."""

        is_gcs_path = staticmethod(lambda path: False)

        def __getattr__(self, name):
            return getattr(gcs_utils, name)

    real = orbax.import_extra
    monkeypatch.setattr(orbax, "import_extra", lambda *x: Paths if "epath" in x[0] else real(*x))
    monkeypatch.setattr(gcs_utils, "is_gcs_path", lambda path: str(path).startswith(str(tmp_path)))
    monkeypatch.setattr(gcs_utils, "is_hierarchical_namespace_enabled", lambda path: False)
    monkeypatch.setattr(tensorstore_utils, "gcs_utils", OnlyForPaths())
    chosen = atomicity_defaults.get_default_temporary_path_class(epath.Path(tmp_path))
    assert chosen is atomicity.CommitFileTemporaryPath
    return "gs://bucket"


def test_a_run_in_a_bucket_leaves_the_other_folders_there(tmp_path, bucket):
    for name in ("data/x", "exported/model.safetensors", "orbax_7/notes.txt"):
        (tmp_path / "run" / name).parent.mkdir(parents=True)
        (tmp_path / "run" / name).write_text("mine")
    before = photograph(tmp_path)
    fit(f"{bucket}/run", 1, checkpoint_format="orbax")
    assert fit(f"{bucket}/run", 3, checkpoint_format="orbax").history["loss"] == [0, -1, -2]
    assert before.items() <= photograph(tmp_path).items()
    assert sorted(x.name for x in (tmp_path / "run").iterdir()) == [
        "data",
        "exported",
        "orbax_3",
        "orbax_7",
    ]
    assert (tmp_path / "run/orbax_3/commit_success.txt").exists()
    assert ex.load_state(f"{bucket}/run/orbax_3", start()).model.w == -3
    with pytest.raises(ex.ConfigError, match="is a URL"):
        ex.load_state(f"{bucket}/state.safetensors", start())


@pytest.mark.parametrize("how", HOW)
def test_save_state_leaves_the_old_file_or_the_new(tmp_path, how):
    file, new = tmp_path / "step-000000002.safetensors", STEP(start())[0]
    ex.save_state(file, start())

    def read():
        state = ex.load_state(file, start())
        return int(state.step), float(state.model.w)

    check_writer(
        tmp_path, lambda: ex.save_state(file, new), read, (0, 0), (1, -1), how, users_files=SIMILAR
    )


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *(("safetensors", how) for how in HOW),
        *(pytest.param("orbax", how, marks=pytest.mark.slow) for how in HOW),
        pytest.param("bucket", "kill", marks=pytest.mark.slow),
    ],
)
def test_fit_leaves_the_old_checkpoint_or_the_new(tmp_path, how, kind, request, monkeypatch):
    monkeypatch.setattr("embrax.train.fit.identity.behaviour_of", lambda _: [])  # It compiles.
    folder = f"{request.getfixturevalue('bucket')}/run" if kind == "bucket" else tmp_path / "run"
    options = {"checkpoint_format": "safetensors" if kind == "safetensors" else "orbax"}
    fit(folder, 1, **options)

    def read():
        result = fit(folder, 0, resume="anyway", **options)
        return result.steps, float(result.state.model.w), result.history["loss"]

    old, new = (1, -1, [0]), (2, -2, [0, -1])
    settings = {"users_files": SIMILAR, "native": kind != "safetensors"}
    check_writer(
        tmp_path / "run", lambda: fit(folder, 2, **options), read, old, new, how, **settings
    )


@every_format
def test_pruning_spares_what_the_user_saved_or_copied_there(tmp_path, checkpoint_format):
    class Export(ex.callbacks.Callback):
        def on_step(self, run):
            ex.save(run.state.model, tmp_path / f"step-{run.step}.safetensors")
            if run.step == 2:
                ex.save(run.state.model, tmp_path / "step-000000002.safetensors")
                ex.save_state(tmp_path / "step-000000003.safetensors", run.state)

    for steps in (3, 4):
        fit(tmp_path, steps, callbacks=[Export()], checkpoint_format=checkpoint_format)
    names = ["1", "2", "3", "4", "000000002", "000000003"]
    found = [ex.load(start().model, tmp_path / f"step-{x}.safetensors").w for x in names]
    assert found == [-1, -2, -3, -4, -2, -2]
    assert len(list(tmp_path.iterdir())) == len(names) + 1


@pytest.mark.slow
@pytest.mark.parametrize("field", ['\\"step\\":2', '\\"place\\":[0,2'])
def test_a_flipped_bit_in_an_orbax_header_is_damage(tmp_path, field):
    fit(tmp_path, 2, checkpoint_format="orbax", keep_last=2)
    header = tmp_path / "orbax_2/run/metadata"
    assert field in header.read_text()
    header.write_text(header.read_text().replace(field, field[:-1] + "3", 1))
    with pytest.warns(ex.EmbraxWarning, match="Passing over.*orbax_2"):
        assert fit(tmp_path, 3, checkpoint_format="orbax").history["loss"] == [0, -1, -2]


@pytest.mark.slow
def test_a_cut_shard_is_damage(tmp_path):
    def run(steps):
        strategy = ex.Sharded()
        model = strategy.place(nn.Sequential(nn.Linear(3, 256), nn.Linear(256, 256))).init(KEY)
        options = {"strategy": strategy, "checkpoint_dir": tmp_path, "checkpoint_format": "orbax"}
        return ex.fit(new_state(model), classify, [examples(4)], steps, progress=False, **options)

    expected = run(2).state.model
    file = max((tmp_path / "orbax_2").rglob("*/d/*"), key=lambda x: x.stat().st_size)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.warns(ex.EmbraxWarning, match="Passing over.*orbax_2"):
        assert_close(run(2).state.model, expected, 0)


@every_format
def test_numbers_beside_a_state_resume_again_and_again(tmp_path, checkpoint_format):
    def train_step(states, _):
        return {"a": STEP(states["a"])[0], "tau": states["tau"] / 2, "n": states["n"] + 1}, {}

    options = {
        "checkpoint_dir": tmp_path,
        "checkpoint_format": checkpoint_format,
        "progress": False,
    }
    for steps in (1, 2, 3):
        states = {"a": start(), "tau": np.float32(1), "n": 0}
        states = ex.fit(states, train_step=train_step, steps=steps, **options).state
    assert (states["a"].model.w, states["tau"], states["n"]) == (-3, 0.125, 3)


@pytest.mark.slow
def test_more_orbax_checkpoints_keep_no_more_programs(tmp_path):
    class Count(ex.callbacks.Callback):
        def on_step(self, run):
            counts.append(len(jax.devices()[0].client.live_executables()))

    counts, model = [], nn.Stack(nn.Linear(4, 4) for _ in range(3)).init(KEY)
    options = {"checkpoint_dir": tmp_path, "checkpoint_format": "orbax", "progress": False}
    ex.fit(
        new_state(model), lambda m, x: m(x), [np.ones((4, 4))], 12, callbacks=[Count()], **options
    )
    assert counts[-1] <= counts[3]


@pytest.mark.slow
def test_a_sharded_quantised_run_saves_without_its_base_and_loads_into_it(tmp_path):
    base = nn.quantize(
        ex.models.Llama(**LLAMA | {"hidden_size": 64, "intermediate_size": 128}).init(KEY), bits=4
    )
    strategy, ids = ex.Sharded(), np.arange(32).reshape(4, 8) % 7
    model = strategy.place(nn.add_lora(base, "*.q_proj").init(KEY))
    options = {"checkpoint_dir": tmp_path, "checkpoint_format": "orbax", "save_frozen": False}
    for epochs in (1, 2):
        state = new_state(model, optax.adam(0.1))
        result = ex.fit(
            state,
            lambda m, x: m.loss(x),
            [ids],
            epochs,
            strategy=strategy,
            progress=False,
            **options,
        )
    assert_close(
        ex.trainable(ex.load(model, tmp_path / "orbax_2")), ex.trainable(result.state.model), 0
    )


def test_a_checkpoint_without_frozen_weights_loads_only_into_its_base(tmp_path):
    model = nn.add_lora(nn.Sequential(nn.Linear(3, 3)).init(KEY), "0").init(KEY)
    state, _ = ex.make_train_step(classify)(new_state(model), examples(4))
    ex.save_state(tmp_path / "run", state, save_frozen=False)
    assert_close(ex.load(model, tmp_path / "run"), state.model, 0)
    with pytest.raises(ex.RecordError, match=r"0\.base_layer\.weight"):
        ex.load(ex.map_params(model, lambda _, x: x + 1), tmp_path / "run")
