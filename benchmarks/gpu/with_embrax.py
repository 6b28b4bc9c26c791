import jax
import jax.numpy as jnp
import optax

import embrax as ex
from benchmarks.gpu.workloads import LEARNING_RATE, WEIGHT_DECAY, weight
from embrax import nn
from embrax.nn import functional as F

OPTIMIZER = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)


class Tagger(ex.Module):
    words: nn.Embedding
    places: nn.Embedding
    norm: nn.LayerNorm
    drop: nn.Dropout
    encoder: nn.TransformerEncoder
    head: nn.Linear

    def __init__(self, vocabulary, tokens, width, depth, heads, dropout):
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(tokens, width)
        self.norm, self.drop, self.head = (
            nn.LayerNorm(width),
            nn.Dropout(dropout),
            nn.Linear(width, 16),
        )
        layer = nn.TransformerEncoderLayer(
            width, heads, 4 * width, dropout, "gelu", batch_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, depth)

    def __call__(self, ids, real):
        x = self.drop(self.norm(self.words(ids) + self.places(jnp.arange(ids.shape[1]))))
        return self.head(self.encoder(x, src_key_padding_mask=~real))


def lazy_model(workload):
    sizes = workload.sizes
    if workload.family == "gpt2":
        return ex.models.GPT2(**sizes, dropout=workload.dropout)
    if workload.family == "llama":
        model = ex.cast(ex.models.Llama(**sizes, tie_word_embeddings=True), jnp.bfloat16)
        return nn.add_lora(model, "*.q_proj", "*.v_proj") if workload.trained else model
    if workload.family == "resnet":
        return ex.models.ResNet(50, **sizes)
    if workload.family == "bert":
        return Tagger(**sizes, dropout=workload.dropout)
    rnn = nn.LSTM(sizes["inputs"], sizes["hidden"], 2, batch_first=True)
    return nn.ModuleDict({"rnn": rnn, "head": nn.Linear(sizes["hidden"], 16)})


LOSSES = {
    "gpt2": lambda m, b: m.loss(b["ids"]),
    "llama": lambda m, b: m.loss(b["ids"]),
    "resnet": lambda m, b: F.cross_entropy(m(b["x"]), b["y"]),
    "bert": lambda m, b: F.cross_entropy(m(b["ids"], b["real"]).reshape(-1, 16), b["y"].ravel()),
    "lstm": lambda m, b: F.cross_entropy(m["head"](m["rnn"](b["x"])[0].mean(1)), b["y"]),
}


def _peers_path(path):
    path = path.replace("in_proj_", "in_proj.").replace(".base_layer", "")
    return f"{path}.weight" if ".lora_" in path else path


def prepare(workload, idiom):
    lazy = lazy_model(workload)
    arrays = ex.params(lazy) | ex.buffers(lazy)
    record = {path: weight(_peers_path(path), x.shape) for path, x in arrays.items()}
    if workload.loss is None:
        model, ids = ex.load_record(ex.cast(lazy, jnp.bfloat16), record), workload.batch["ids"]
        model.generate(ids, ids.shape[1])
        return lambda: lambda: model.generate(ids, ids.shape[1])

    def create(model):
        return ex.TrainState.create(model, OPTIMIZER, jax.random.key(1))

    step = ex.make_train_step(LOSSES[workload.family], donate=True, autocast=jnp.bfloat16)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), lazy)
    step.lower(jax.eval_shape(create, shapes), workload.batch).compile()
    with jax.default_device(jax.devices("cpu")[0]):
        on_host = jax.device_get(create(ex.load_record(lazy, record)))

    def start():
        state, batch = jax.device_put((on_host, workload.batch))

        def train():
            nonlocal state
            state, metrics = step(state, batch)
            return metrics["loss"]

        return train

    return start
