"""A function that was jitted stays jitted once it is wrapped."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from fp8debug import compat
from fp8debug.program.call import Function

T = TypeVar("T")


def like(fn: Function, wrapper: Callable[..., T], donate: bool = True) -> Callable[..., T]:
    """`wrapper` under the name of `fn` and under its jit, with the same static arguments."""
    _name_after(fn, wrapper)
    if options := compat.jit_options(fn):
        kept = {k: v for k, v in options.items() if donate or not k.startswith("donate")}
        # JAX names the arguments that were given by number, and `step=` is the wrapper's own.
        kept |= {k: tuple(n for n in v if n != "step") for k, v in kept.items() if "names" in k}
        jit = sys.modules["flax.nnx"].jit if hasattr(fn, "jitted_fn") else jax.jit
        return jit(wrapper, **kept)
    if _is_filter_jit(fn):
        donation = _equinox_donation(fn) if donate else "none"
        return _with_traced_step(sys.modules["equinox"].filter_jit(wrapper, donate=donation))
    return wrapper


def in_front_of(fn: Function, call: Callable[..., T], donate: bool = True) -> Callable[..., T]:
    """`call`, which chooses a program on the host, with `lower` and the like if `fn` has them."""
    _name_after(fn, call)
    if compat.jit_options(fn):
        compat.pass_for_jit(call, like(fn, lambda *args, **kwargs: call(*args, **kwargs), donate))
    return call


def _name_after(fn: Function, wrapper: Function) -> None:
    # Not `functools.wraps`: the wrapper's signature has keywords that `fn` lacks.
    wrapper.__name__ = wrapper.__qualname__ = getattr(fn, "__name__", type(fn).__name__)


def _is_filter_jit(fn: Function) -> bool:
    return type(fn).__module__ == "equinox._jit"


def _equinox_donation(fn: Any) -> str:
    if not fn.donate_rest:
        return "none"
    return ("all" if fn.filter_warning else "warn") + ("" if fn.donate_first else "-except-first")


def _with_traced_step(filtered: Callable[..., T]) -> Callable[..., T]:
    """Equinox may donate any array, so it gets a copy."""

    def call(*args: object, step: object = None, **kwargs: object) -> T:
        return filtered(*args, step=jax.tree.map(jnp.array, step), **kwargs)

    return call
