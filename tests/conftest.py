import gc
import os

# Sharding tests need four devices, and this must be set before JAX starts.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

if jax.default_backend() != "cpu":  # A GPU's default, TF32, is too coarse for float64 references.
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_itemcollected(item):
    folder = item.nodeid.removeprefix("tests/").partition("/")[0]
    is_real = item.get_closest_marker("network")
    if folder in ("debug", "planning", "released") and not is_real:
        item.add_marker(pytest.mark.tiny)


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk every imported module's too.
    gc.freeze()
