"""Meshes and compiling. A CPU is split in four; a machine with fewer GPUs skips the test."""

import functools
import math

import jax
import pytest

# Compiles quickly. And by default XLA may skip a rounding to bfloat16, depending on what it fuses.
OPTIONS = {"xla_allow_excess_precision": False, "xla_backend_optimization_level": 0}
exact_jit = functools.partial(jax.jit, compiler_options=OPTIONS)


def make_mesh(shape, names, kinds=None):
    if jax.device_count() < math.prod(shape):
        pytest.skip(f"needs {math.prod(shape)} devices")
    return jax.make_mesh(shape, names, kinds)
