"""A function that was jitted stays jitted once it is wrapped."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fp8debug import compat

Function = Callable[..., Any]


def like(fn: Function, wrapper: Function, donate: bool = True) -> Function:
    """`wrapper` under the name of `fn` and under its jit, with the same static arguments."""
    # Not `functools.wraps`: the wrapper's signature has keywords that `fn` lacks.
    wrapper.__name__ = wrapper.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    if options := compat.jit_options(fn):
        kept = {k: v for k, v in options.items() if donate or not k.startswith("donate")}
        jit = sys.modules["flax.nnx"].jit if hasattr(fn, "jitted_fn") else jax.jit
        return jit(wrapper, **kept)
    if type(fn).__module__ == "equinox._jit":
        return _with_traced_step(sys.modules["equinox"].filter_jit(wrapper))
    return wrapper


def _with_traced_step(filtered: Function) -> Function:
    """Equinox would compile again for each Python integer."""

    def call(*args: Any, step: Any = None, **kwargs: Any) -> Any:
        return filtered(*args, step=np.asarray(step) if type(step) is int else step, **kwargs)

    return call
