"""Downloading and computing into pinned memory, for as long as XLA's pool of it has room.

    start, finish = pinned.download(aval, gpu)
    finish(start(x))    # A NumPy view of pinned memory, or a copy in ordinary memory.

XLA caps each GPU's pool, whatever memory the host has. Asked for more, it waits ten seconds, logs
its allocator's state, and fails. So devplace counts what it holds there, and stops short of the
cap. If other code has filled the pool, the first failure shows how much room is really left.
"""

import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from devplace._compat import arrays
from devplace._compat.types import AnyArray, Array, Aval, Device, HostArray
from devplace._core import avals, tables
from devplace._core.sites import PINNED

_USABLE = 0.9
"""The share of the pool that devplace counts on, since the allocator rounds sizes up."""
_MOST_SPARE = 8


class _Pool:
    """How much of one GPU's pool devplace holds, and how much it may."""

    def __init__(self) -> None:
        gibibytes = os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "")
        self.room = _USABLE * 2**30 * (int(gibibytes) if gibibytes.isdecimal() else 64)
        self._held, self._lock = 0, threading.Lock()
        # An array can be collected while the lock is held, so its size only joins this list.
        self._released: list[int] = []

    def held(self, more: int = 0) -> int:
        with self._lock:
            self._held += more
            while self._released:
                self._held -= self._released.pop()
            return self._held

    def attempt(self, pin: Callable[[Any], Array], x: AnyArray, size: int) -> Array | None:
        """A pinned copy, if there is room for one."""
        if self.held() + size <= self.room:
            try:
                return pin(x)
            except jax.errors.JaxRuntimeError as failure:
                if "RESOURCE_EXHAUSTED" not in str(failure):
                    raise
                self.room = _USABLE * self.held()
        return None

    def count(self, holder: object, size: int) -> None:
        """Count so many bytes for as long as an object lives."""
        self.held(size)
        weakref.finalize(holder, self._released.append, size).atexit = False


@functools.cache
def _pool(device: Device) -> _Pool:
    return _Pool()


def is_used_by(device: Device) -> bool:
    return device.platform != "cpu" and any(m.kind == PINNED for m in device.addressable_memories())


def download(
    aval: Aval, device: Device
) -> tuple[Callable[[Array], Array], Callable[[Array], HostArray]]:
    """The two halves of a download: one starts the copy, and the other waits for it."""
    pool, size = _pool(device), avals.nbytes(aval)

    pin = arrays.copier(avals.unsharded(aval), device, PINNED) if is_used_by(device) else None

    def start(x: Array) -> Array:
        pinned = pool.attempt(pin, x, size) if pin else None
        if pinned is not None:
            return pinned
        # JAX keeps the host's copy for as long as the array object lives, so use another object.
        x = arrays.alias(x, False)
        x.copy_to_host_async()
        return x

    def finish(x: Array) -> HostArray:
        data = np.asarray(x)
        if type(x) is arrays.Concrete and x.sharding.memory_kind == PINNED:
            pool.count(data, size)
        return data

    return start, finish


def copy(data: HostArray, aval: Aval, device: Device) -> HostArray | None:
    """Host data in a device's pinned memory, if there is room."""
    pool, size = _pool(device), avals.nbytes(aval)
    pinned = pool.attempt(arrays.putter(aval, device, PINNED), data, size)
    if pinned is None:
        return None
    memory = np.asarray(pinned)
    pool.count(memory, size)
    return memory


class Lender:
    """Pinned buffers of one type for the CPU to write into. They come back when they are dropped.

    XLA hands out pinned memory only by copying into it, or in turn with the GPU's other work. So a
    few buffers are kept from call to call.
    """

    def __init__(self, aval: Aval, device: Device) -> None:
        self._aval, self._device = aval, device
        self._spare: collections.deque[HostArray] = collections.deque(maxlen=_MOST_SPARE)

    def lend(self) -> HostArray:
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = self._allocate()
        # NumPy would make a view of this view depend on `memory` alone, but not through a buffer.
        loan = np.frombuffer(memory.data, memory.dtype)
        weakref.finalize(loan, self._spare.append, memory).atexit = False
        return loan.reshape(self._aval.shape)

    def _allocate(self) -> HostArray:
        memory = tables.empty(self._aval.shape, self._aval.dtype)
        pinned = copy(memory, self._aval, self._device)
        return memory if pinned is None else pinned
