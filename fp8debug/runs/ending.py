"""Has the sinks send what they hold before the process ends: at exit, and on SIGTERM.

A job may outlive SIGTERM for a while, to save a checkpoint. So once the end `has_begun`, a sink
holds nothing back.
"""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

import jax

from fp8debug import compat
from fp8debug.runs import limits
from fp8debug.runs.sigterm import Interceptor

T = TypeVar("T")
P = ParamSpec("P")
Action = Callable[[], object]
has_begun = threading.Event()
before_death: list[Action] = []  # for when SIGTERM has no handler, so that `atexit` will not run
_flushes: dict[Action, None] = {}
_barriers: dict[int, Action] = {}  # of each thread that made a sink


def prepare() -> None:
    """For a new sink, whose first records may still be on the device when the end comes."""
    _barriers[threading.get_ident()] = compat.barrier_of_this_thread()
    # The last to be registered runs first: before JAX shuts down, or wandb ends its run.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)
    _interceptor()


def guard(flush: Action) -> None:
    """Calls `flush` at the end, or now if that has begun."""
    _flushes[flush] = None
    if has_begun.is_set():
        flush()
    elif interceptor := _interceptor():
        interceptor.poll()


def release(flush: Action) -> None:
    _flushes.pop(flush, None)


def _try_each(actions: Iterable[Action]) -> None:
    for action in actions:
        try:
            action()
        except Exception:  # Nobody is left to catch it.
            traceback.print_exc()


def _flush_all(*then: Action) -> None:
    """What has arrived goes first, since a device that has lost its peers never finishes."""
    has_begun.set()
    _try_each([*_flushes, *_barriers.values(), *then])


class _Inline(ThreadPoolExecutor):
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = Future[T]()
        future.set_result(fn(*args, **kwargs))
        return future


def _at_exit() -> None:
    # Python shuts its pools down before `atexit` runs, and fsspec's drivers need one to connect.
    if asyn := sys.modules.get("fsspec.asyn"):
        for loop in filter(None, asyn.loop):
            loop.set_default_executor(_Inline())
    _try_each([jax.effects_barrier, *_barriers.values(), _flush_all])
    if interceptor := _interceptor():
        interceptor.pass_on()


@functools.cache
def _interceptor() -> Interceptor | None:
    if os.name != "posix":  # Windows ends a process without a signal.
        return None
    interceptor = Interceptor()
    os.register_at_fork(after_in_child=_forget)
    with contextlib.suppress(RuntimeError):  # Python is exiting.
        _start(functools.partial(_await_sigterm, interceptor))
        interceptor.poll()
    return interceptor


def _await_sigterm(interceptor: Interceptor) -> None:
    while not interceptor.poll():
        time.sleep(limits.POLL_SECONDS)
    try:
        if interceptor.is_fatal:
            _start(lambda: _flush_all(*before_death)).join(limits.PATIENCE_SECONDS)
        else:
            _start(_flush_all).join(limits.HANDLERS_PATIENCE_SECONDS)
    except RuntimeError:  # No thread can start once Python is exiting.
        _flush_all()
    interceptor.pass_on()


def _start(action: Action) -> threading.Thread:
    (thread := threading.Thread(target=action, name="fp8debug SIGTERM", daemon=True)).start()
    return thread


def _forget() -> None:
    """A forked child must not send its parent's records again."""
    _flushes.clear()
    _barriers.clear()
    before_death.clear()
    _interceptor.cache_clear()
    atexit.unregister(_at_exit)
