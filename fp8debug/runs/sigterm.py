"""Holds SIGTERM back from whoever has it, and passes it on later.

`signal.signal` will not do. It cannot see a handler in C, such as the one from which
`jax.distributed` and Orbax learn of a preemption, and would replace it. It works on the main thread
only, which may be compiling, or waiting for a peer that has died. So the handler here is the C
library's `sigignore`: all that a SIGTERM does is to become ignored, which any thread can see.
"""

import ctypes
import importlib
import os
import signal
import threading

_Action = ctypes.c_void_p * 32  # Room for any `struct sigaction`, which starts with its handler.


class Interceptor:
    def __init__(self) -> None:
        self._libc, self._lock = ctypes.PyDLL(None), threading.RLock()
        self._ours = _Action(ctypes.cast(self._libc.sigignore, ctypes.c_void_p))
        self._theirs = _Action()
        self._has_come = self._is_over = False
        os.register_at_fork(after_in_child=self._leave_child)
        self._follow_new_handlers()

    def _follow_new_handlers(self) -> None:
        """Setting one takes the signal from us, and the next poll may come too late."""
        inner = vars(importlib.import_module("_signal"))  # `signal.signal` looks it up each time.
        original = inner["signal"]

        def set_handler(number: int, handler: object, /) -> object:
            with self._lock:
                self._intercept()  # The new handler would erase the mark of a signal that has come.
                previous = original(number, handler)
                self._intercept()
            return previous

        inner["signal"] = set_handler

    @property
    def is_fatal(self) -> bool:
        """Whether the process has no handler of its own."""
        return not self._theirs[0]

    def poll(self) -> bool:
        """Whether SIGTERM has come. It also gets in front of any handler that C has set."""
        with self._lock:
            self._intercept()
        return self._has_come

    def pass_on(self) -> None:
        """Gives the signal back for good, and delivers it if it has come."""
        with self._lock:
            if not self._intercept():
                return
            self._is_over = True
            self._has_come |= self._swap(self._theirs)[0] == signal.SIG_IGN
        if self._has_come:
            os.kill(os.getpid(), signal.SIGTERM)

    def _intercept(self) -> bool:
        if self._is_over or signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
            return False
        found = self._swap(self._ours)
        if found[0] == signal.SIG_IGN:
            self._has_come = True
        elif found[0] != self._ours[0]:
            self._theirs = found
        return True

    def _swap(self, action: ctypes.Array[ctypes.c_void_p]) -> ctypes.Array[ctypes.c_void_p]:
        self._libc.sigaction(signal.SIGTERM, action, previous := _Action())
        return previous

    def _leave_child(self) -> None:
        """A forked worker has no thread that polls, and must still end when it is told to."""
        self._lock, self._has_come = threading.RLock(), False
        self.pass_on()
