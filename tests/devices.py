"""Meshes for the tests. A CPU is split in four; a machine with fewer GPUs skips the test."""

import math

import jax
import pytest


def make_mesh(shape, names, kinds=None):
    if jax.device_count() < math.prod(shape):
        pytest.skip(f"needs {math.prod(shape)} devices")
    return jax.make_mesh(shape, names, kinds)
