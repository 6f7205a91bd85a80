"""Downloading and computing into pinned memory, for as long as XLA's pool of it has room.

    start, finish = pinned.download(aval, gpu)
    finish(start(x))    # A NumPy view of pinned memory, or a copy in ordinary memory.

XLA caps each GPU's pool, whatever memory the host has. Asked for more, it waits ten seconds, logs
its allocator's state, and fails. So devplace counts what it holds there, and stops short of the
cap. If other code has filled the pool, the first failure shows how much room is really left.

The system cannot swap pinned memory out, and a pool grows by doubling and never shrinks. So all the
pools together are also kept to a share of the host's memory.
"""

import collections
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from devplace._compat import arrays
from devplace._compat.types import AnyArray, Array, Aval, Device, HostArray
from devplace._core import avals, host_memory, tables
from devplace._core.sites import PINNED
from devplace._split.cut import staging
from devplace._split.plan import Plan

_USABLE = 0.9
"""The share of the pool that devplace counts on, since the allocator rounds sizes up."""
_OF_THE_HOST = 1 / 3
"""The share of the host's memory that devplace may pin. The pools then lock up to twice as much."""
_MOST_SPARE = 8

_pools = weakref.WeakSet["_Pool"]()
_addresses: dict[object, int] = {}
"""Where each pinned array starts."""


class _Pool:
    """How much of one GPU's pool devplace holds, and how much it may."""

    def __init__(self) -> None:
        gibibytes = os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "")
        self.room = _USABLE * 2**30 * (int(gibibytes) if gibibytes.isdecimal() else 64)
        self._held, self._lock = 0, threading.Lock()
        # An array can be collected while the lock is held, so its size only joins this list.
        self._released: list[int] = []
        self.most = 0
        """The most that it has held, which the pool keeps for good."""
        _pools.add(self)

    def held(self, more: int = 0) -> int:
        with self._lock:
            self._held += more
            while self._released:
                self._held -= self._released.pop()
            self.most = max(self.most, self._held)
            return self._held

    def attempt(self, pin: Callable[[Any], Array], x: AnyArray, size: int) -> Array | None:
        """A pinned copy, if there is room for one."""
        others = sum(pool.most for pool in [*_pools] if pool is not self)
        of_the_host = _OF_THE_HOST * (host_memory.total() or math.inf) - others
        if self.held() + size <= min(self.room, of_the_host):
            try:
                return pin(x)
            except jax.errors.JaxRuntimeError as failure:
                if "RESOURCE_EXHAUSTED" not in str(failure):
                    raise
                self.room = _USABLE * self.held()
        return None

    def count(self, memory: HostArray, size: int) -> None:
        """Count so many bytes for as long as an array lives."""
        key = object()
        self.held(size)
        _addresses[key] = memory.ctypes.data
        weakref.finalize(memory, self._release, key, size).atexit = False

    def _release(self, key: object, size: int) -> None:
        self._released.append(size)
        del _addresses[key]


@functools.cache
def _pool(device: Device) -> _Pool:
    return _Pool()


def is_used_by(device: Device) -> bool:
    return device.platform != "cpu" and any(m.kind == PINNED for m in device.addressable_memories())


def speeds_up(device: Device) -> bool:
    """Whether an upload to a device is quicker from pinned memory. The stand-in acts as if so."""
    return is_used_by(device) and not (arrays.STAGES_EVERY_UPLOAD and device.device_kind != "cpu")


def among(found: Mapping[int, Any]) -> set[int]:
    """The keys of those arrays on the host that are in memory which devplace has pinned."""
    addresses = set(_addresses.copy().values())
    return {key for key, x in found.items() if addresses and _address(x) in addresses}


def pageable(plan: Plan, args: Sequence[Any]) -> set[int]:
    """The positions of the large arrays on a CPU device that a plan uploads from other memory."""
    there = {
        i: x
        for i, (x, site) in enumerate(zip(args, plan.starts, strict=True))
        if site.is_local_cpu and type(x) is arrays.Concrete and x.nbytes >= avals.TABLE_BYTES
    }
    if not there or plan.home.site.is_cpu:
        return set()
    sent = {upload.origin for upload in staging.uploads(plan.replay.call)}
    return {i for i in there if plan.main.params[i] in sent} - among(there)


def _address(x: Any) -> int | None:
    if isinstance(x, np.ndarray):
        return x.ctypes.data
    # A pinned array was ready when it was made, and asking any other would wait for it.
    is_ready = type(x) is arrays.Concrete and not x.is_deleted() and x.is_ready()
    return x.unsafe_buffer_pointer() if is_ready and len(x.devices()) == 1 else None


def readers(plan: Plan) -> dict[int, Device]:
    """The slots of the arguments and constants that are worth pinning, with the GPU for each."""
    return {
        origin: transfer.end.devices[0]
        for _, transfer, origin in staging.uploads(plan.replay.call)
        if isinstance(origin, int) and plan.slots[origin].nbytes >= avals.TABLE_BYTES
        if transfer.end.is_local and not transfer.end.memory and speeds_up(transfer.end.devices[0])
    }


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
    """Host data in a device's pinned memory, if there is room and its uploads gain."""
    if not speeds_up(device):
        return None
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
