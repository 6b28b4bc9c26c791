"""Devices that can be compiled for, but not run on."""

import importlib.util
import os
import re
from typing import Any

import jax
from jax.experimental import topologies

from embrax.core.errors import ConfigError

_GPUS_PER_HOST = 8
# XLA's GpuTargetConfigProto, with the figures of the 80 GB SXM card.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.12.0"
}
"""
# Without these, libtpu asks a cloud metadata host what machine it is on.
_NO_TPU_HOST = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
_KNOWN = (
    "A topology is 'h100:N', with N up to 8 or a multiple of 8, or a TPU slice such as 'v5e:4x4', "
    "'v6e:2x2' or 'v5p:2x2x1'."
)


def virtual_devices(topology: str) -> list[Any]:
    """The devices of hardware that is not here, for `ex.estimate` and `step.lower`.

    `topology` is a TPU slice such as `"v5e:4x4"`, or `"h100:8"`. Any strategy takes them as
    `devices=`. The platform's compiler must be installed; the error says how.
    """
    name = topology.strip().lower() if isinstance(topology, str) else ""
    if gpus := re.fullmatch(r"h100(?::([1-9]\d*))?", name):
        hosts, rest = divmod(count := int(gpus[1] or 1), _GPUS_PER_HOST)
        if not (hosts and rest):
            return _gpus(f"1x{hosts or 1}x{min(count, _GPUS_PER_HOST)}")
    if re.fullmatch(r"(v\d[a-z]*|tpu7x):[1-9]\d*(x[1-9]\d*){1,2}", name):
        return _tpus(name)
    raise ConfigError(f"Unknown topology {topology!r}. {_KNOWN}")


def is_virtual(device: Any) -> bool:
    return bool(device.client.runtime_type == "compile_only_runtime")


def options_for(device: Any) -> dict[str, Any]:
    """Without a card to try its own products on, XLA may pick one that it cannot compile."""
    is_gpu = is_virtual(device) and device.platform != "tpu"
    return {"xla_gpu_enable_triton_gemm": False} if is_gpu else {}


def require_real(mesh: Any) -> None:
    if mesh is not None and is_virtual(mesh.devices.flat[0]):
        raise ConfigError(
            "Virtual devices can be compiled for, but hold no arrays and run nothing. Use them "
            "with ex.estimate or step.lower, and run with devices from jax.devices()."
        )


def _require_compiler(modules: list[str], hardware: str, command: str) -> None:
    if not any(map(importlib.util.find_spec, modules)):
        raise ConfigError(
            f"Compiling for {hardware} needs its compiler, which is not installed. Run "
            f"`{command}`, and on a machine without that hardware set JAX_PLATFORMS=cpu."
        )


def _tpus(name: str) -> list[Any]:
    _require_compiler(["libtpu"], "a TPU (libtpu)", f"pip install 'jax[tpu]=={jax.__version__}'")
    is_on_tpu = jax.config.values["jax_platforms"] != "cpu" and jax.default_backend() == "tpu"
    for variable, value in {} if is_on_tpu else _NO_TPU_HOST.items():
        os.environ.setdefault(variable, value)
    sides = [*map(int, name.partition(":")[2].split("x")), 1]
    host = min(sides[0], 2), min(sides[1], 2), 1
    try:
        return list(topologies.get_topology_desc(name, "tpu", chips_per_host_bounds=host).devices)
    except jax.errors.JaxRuntimeError as error:
        raise ConfigError(f"Unknown topology {name!r}. {_KNOWN} libtpu says: {error}") from None


def _gpus(layout: str) -> list[Any]:
    packages = " ".join(f"jax-cuda13-{x}=={jax.__version__}" for x in ("pjrt", "plugin"))
    command = f"pip install --no-deps {packages} nvidia-cuda-nvcc nvidia-nvvm"
    _require_compiler(["jax_cuda13_plugin", "jax_cuda12_plugin"], "a GPU", command)
    jax.devices()  # This loads the plugin.
    found = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=layout)
    return list(found.devices)
