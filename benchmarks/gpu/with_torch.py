import time

import torch
import torch._dynamo
import torch._functorch.config
from torch import nn
from torch.nn import functional as F

from benchmarks.gpu.workloads import LEARNING_RATE, WEIGHT_DECAY, weight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYERS = {
    "linear": nn.Linear,
    "conv": lambda i, o, k, stride: nn.Conv2d(i, o, k, stride, k // 2, bias=False),
    "batch_norm": nn.BatchNorm2d,
    "layer_norm": nn.LayerNorm,
    "matrix": lambda i, o: nn.Linear(i, o, bias=False),
    "rms_norm": lambda size: nn.RMSNorm(size, 1e-6),
    "embedding": nn.Embedding,
    "lstm": lambda i, o: nn.LSTM(i, o, 2, batch_first=True),
}


class Net(nn.Module):
    relu, cross_entropy, spatial_axes = staticmethod(F.relu), staticmethod(F.cross_entropy), (2, 3)
    silu = staticmethod(F.silu)

    def __init__(self, workload):
        super().__init__()
        self.rate, self.layers = workload.dropout, nn.ModuleDict()
        for path, (kind, *sizes) in workload.layers.items():
            self.layers[path.replace(".", "/")] = layer = LAYERS[kind](*sizes)
            for name, value in layer.named_parameters():
                value.data = torch.from_numpy(weight(f"{path}.{name}", tuple(value.shape)))
            if workload.trained not in path:
                layer.requires_grad_(False).bfloat16()

    def forward(self, path, x):
        output = self.layers[path.replace(".", "/")](x)
        return output[0] if isinstance(output, tuple) else output

    def tied(self, path, x):
        return F.linear(x, self.layers[path.replace(".", "/")].weight)

    def arange(self, count):
        return torch.arange(count, device=DEVICE)

    def cos_and_sin(self, x):
        return x.cos(), x.sin()

    def joined(self, parts, like):
        return torch.cat(parts, -1).to(like.dtype)

    def images(self, x):
        return x.contiguous(memory_format=torch.channels_last)

    def gelu(self, x, approximate):
        return F.gelu(x, approximate="tanh" if approximate else "none")

    def max_pool(self, x):
        return F.max_pool2d(x, 3, 2, 1)

    def dropout(self, x):
        return F.dropout(x, self.rate) if self.rate else x

    def attention(self, *qkv, mask=None, is_causal=False):
        heads = (x.transpose(1, 2) for x in qkv)
        options = mask, self.rate, is_causal
        is_grouped = qkv[0].shape[2] != qkv[1].shape[2]
        return F.scaled_dot_product_attention(*heads, *options, enable_gqa=is_grouped).transpose(
            1, 2
        )


def _trainer(workload, net, is_compiled):
    net.to(DEVICE, memory_format=torch.channels_last)
    batch = {name: torch.from_numpy(x).to(DEVICE) for name, x in workload.batch.items()}
    batch = {name: x.long() if x.dtype == torch.int32 else x for name, x in batch.items()}
    optimizer = torch.optim.AdamW(
        [x for x in net.parameters() if x.requires_grad],
        LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        fused=True,
    )
    loss_fn = torch.compile(workload.loss) if is_compiled else workload.loss

    def train(learns=True):
        # oneDNN has no bfloat16 LSTM for many CPUs.
        is_half = DEVICE == "cuda" or workload.family != "lstm"
        with torch.autocast(DEVICE, torch.bfloat16, is_half):
            loss = loss_fn(net, batch)
        loss.backward()
        if learns:
            optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def _generator(workload, net, is_compiled):
    """A cache of fixed size, so that the compiled step is one CUDA graph."""
    net.to(DEVICE, torch.bfloat16)
    sizes, prompts = workload.sizes, torch.from_numpy(workload.batch["ids"]).to(DEVICE).long()
    rows, length = prompts.shape
    table, depth, heads, size = workload.cache
    shape = rows, heads, 2 * length, size
    caches = [
        [torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE) for _ in "kv"]
        for _ in range(depth)
    ]
    for cache in (x for pair in caches for x in pair):
        torch._dynamo.mark_static_address(cache)

    def extend(ids, positions):
        def attend(index, query, *new):
            for cache, part in zip(caches[index], new, strict=True):
                cache[:, :, positions] = part.transpose(1, 2)
            held = (cache.transpose(1, 2) for cache in caches[index])
            return net.attention(query, *held, mask=net.arange(2 * length) <= positions[:, None])

        features = workload.features(net, sizes, ids, positions, attend)
        return net.tied(table, features[:, -1]).argmax(-1, keepdim=True)

    decode = torch.compile(extend, mode="reduce-overhead") if is_compiled else extend

    @torch.no_grad()
    def generate(learns=False):
        positions = net.arange(2 * length)
        tokens = [prompts, extend(prompts, positions[:length])]
        for position in positions[length:-1, None]:
            tokens.append(decode(tokens[-1], position.clone()).clone())
        return torch.cat(tokens, 1)

    return generate


def prepare(workload, idiom):
    torch.backends.cudnn.benchmark = True
    make, net = _trainer if workload.loss else _generator, Net(workload)
    if idiom == "eager":
        return lambda: make(workload, net, False)
    # Compiling the backward pass later would hold the activations for all that time.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    run = make(workload, net, True)
    for attempts_left in reversed(range(20)):
        try:
            run(learns=False)
            break
        except torch.OutOfMemoryError:  # Another contestant is at the same point.
            if not attempts_left:
                raise
        finally:
            torch.cuda.empty_cache()
        time.sleep(3)

    def start():
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        return run

    return start


def peak_bytes():
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None
