import collections
import gc
import itertools
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

if "JAX_NUM_CPU_DEVICES" not in os.environ:
    jax.config.update("jax_num_cpu_devices", 4)
    os.environ["JAX_NUM_CPU_DEVICES"] = "4"  # For the processes that tests start.

# The suite's time is nearly all compilation of tiny programs.
QUICK_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if jax.__version_info__ < (0, 11):
    QUICK_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_FLAGS))
# Tracing makes many small objects, and Python would search them for cycles all the time.
gc.set_threshold(50_000, 20, 100)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    counts = collections.defaultdict(itertools.count)
    for item in items:
        if item.get_closest_marker("sampled") and next(counts[item.function]) % 16:
            item.add_marker(pytest.mark.slow)
