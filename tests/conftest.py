import gc
import os

# Sharding tests need four devices, and this must be set before JAX starts.
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
from jax._src import tree_util

if jax.default_backend() != "cpu":  # A GPU's default, TF32, is too coarse for float64 references.
    jax.config.update("jax_default_matmul_precision", "highest")


class PytreeTypes:
    __contains__ = staticmethod(jax.tree_util.is_tree_node)


# NNX in Flax 0.12.12 imports this table, which JAX 0.12.2 has dropped.
vars(tree_util).setdefault("_registry", PytreeTypes())


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk every imported module's too.
    gc.freeze()
