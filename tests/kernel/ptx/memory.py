"""Buffers that refuse an access that is out of bounds, misaligned, uninitialized or in a race."""

from typing import NamedTuple

import numpy as np

THREADS = 128  # in a CTA
_NOBODY, _SEVERAL = 0, -1


class Fault(Exception):
    """What a GPU would trap on, or leave undefined."""


class Access(NamedTuple):
    """One instruction's access, with an entry for each thread that makes it."""

    offsets: np.ndarray
    threads: np.ndarray  # numbered through the whole grid
    barriers: np.ndarray  # how many each has passed
    size: int  # in bytes


def check_bounds(access, limit):
    if ((access.offsets < 0) | (access.offsets + access.size > limit)).any():
        raise Fault(
            f"out of bounds: bytes {access.offsets.min()} to {access.offsets.max()} of {limit}"
        )
    if (access.offsets % access.size).any():
        raise Fault(f"misaligned access of {access.size} bytes")


def _bytes(access, limit):
    check_bounds(access, limit)
    return access.offsets[:, None] + np.arange(access.size)


class Input:
    def __init__(self, array):
        self.data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    def read(self, access):
        return self.data[_bytes(access, len(self.data))]

    def write(self, access, data):
        raise Fault("a write to an input")


class _History:
    """For each byte, the last thread to touch it (counted from 1), and after how many barriers."""

    def __init__(self, size):
        self.thread, self.barriers = np.zeros(size, np.int64), np.zeros(size, np.int32)

    def concurrent(self, places, access):
        """Where another thread of the CTA came with no barrier since."""
        thread = self.thread[places]
        another = (thread != _NOBODY) & (thread != access.threads[:, None] + 1)
        return another & (self.barriers[places] == access.barriers[:, None])

    def foreign(self, places, access):
        """Where a thread of another CTA came. Nothing orders two CTAs."""
        thread = self.thread[places]
        return (thread > 0) & ((thread - 1) // THREADS != access.threads[:, None] // THREADS)

    def note(self, places, access):
        self.thread[places] = access.threads[:, None] + 1
        self.barriers[places] = access.barriers[:, None]


class Writable:
    """An output, or shared memory. Threads of one CTA may write the same value at once."""

    def __init__(self, size):
        self.data = np.zeros(size, np.uint8)
        self._writes, self._reads = _History(size), _History(size)

    @property
    def is_written(self):
        return self._writes.thread != _NOBODY

    def read(self, access):
        places = _bytes(access, len(self.data))
        if (self._writes.thread[places] == _NOBODY).any():
            raise Fault("a read of memory that nothing wrote")
        if (self._writes.concurrent(places, access) | self._writes.foreign(places, access)).any():
            raise Fault("race: a read of what another thread writes")
        shared = self._reads.concurrent(places, access)
        self._reads.note(places, access)
        self._reads.thread[places[shared | self._reads.concurrent(places, access)]] = _SEVERAL
        return self.data[places]

    def write(self, access, data):
        places = _bytes(access, len(self.data))
        if self._reads.concurrent(places, access).any():
            raise Fault("race: a write to what another thread reads")
        self._check_other_writers(places, access, data)
        self.data[places] = data
        self._writes.note(places, access)
        self._check_other_writers(places, access, data)  # those of this very instruction

    def _check_other_writers(self, places, access, data):
        differs = self._writes.concurrent(places, access) & (self.data[places] != data)
        if (differs | self._writes.foreign(places, access)).any():
            raise Fault("race: two threads write the same byte")
