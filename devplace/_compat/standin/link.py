"""The link between the host and a strict stand-in: its reads, uploads, launches and callbacks."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from devplace._compat import private
from devplace._compat.arrays import READS
from devplace._compat.private import array, config, pjit, pxla, xla_client
from devplace._compat.standin import identity

SEES_EVERY_READ = sys.version_info >= (3, 12)
"""Before Python 3.12 a class cannot override the buffer protocol, so `np.asarray(x)` views the
stand-in's memory unseen. `jax.device_get(x)`, `x.item()` and the like are seen on any Python."""


class Read(NamedTuple):
    """One array that the host read from the stand-in."""

    nbytes: int
    memory_kind: str


class _Direction:
    """One way over the link. Copies that go the same way take turns, as they share its speed."""

    def __init__(self) -> None:
        self.bytes_per_second: float | None = None
        self._busy, self._owed = threading.Lock(), 0.0

    def carry(self, arrays: Iterable[Any]) -> None:
        if speed := self.bytes_per_second:
            with self._busy:
                # A busy machine wakes a sleeper late, so that much is taken off the next sleep.
                self._owed += sum(getattr(x, "nbytes", 0) for x in arrays) / speed
                if self._owed > 0:
                    start = time.perf_counter()
                    time.sleep(self._owed)
                    self._owed -= time.perf_counter() - start


_down, _up = _Direction(), _Direction()
_recordings: dict[object, list[Read]] = {}
_holds_wide_dtypes = True

# A warm jit is launched from C++, where nothing can refuse it. As part of the key of that cache,
# this flag sends a launch in a callback back through Python, and causes no tracing or compiling.
_in_callback: Any = None


@contextlib.contextmanager
def recorded_reads() -> Iterator[list[Read]]:
    """A list of what any thread reads from a strict stand-in meanwhile. See `SEES_EVERY_READ`."""
    key = object()
    _recordings[key] = []
    try:
        yield _recordings[key]
    finally:
        del _recordings[key]


def set_link_speed(bytes_per_second: float | None) -> None:
    """Make copies between the host and a strict stand-in sleep, with the GIL released.

    That covers reads (see `SEES_EVERY_READ`), uploads, and callbacks' operands and results. A move
    to `pinned_host` memory is free, and reading it is charged instead. Call this before compiling:
    an older executable uploads its NumPy arguments unseen. None restores full speed.
    """
    if _in_callback is None:
        raise RuntimeError('only a strict stand-in has a link: pass like="cuda".')
    if bytes_per_second is not None and not bytes_per_second > 0:
        raise ValueError(f"a link's speed must be positive, but got {bytes_per_second!r}.")
    _see_every_upload()
    _down.bytes_per_second = _up.bytes_per_second = bytes_per_second


def refuse_wide_dtypes() -> None:
    """Refuse uploads of float64 and complex arrays."""
    global _holds_wide_dtypes
    _holds_wide_dtypes = False
    _upload_from_python()


def guarded(callback: Callable[..., Any]) -> Callable[..., Any]:
    """A host callback that may not use the stand-in, whose program is waiting for it."""

    def call(*args: Any) -> Any:
        _down.carry(args)
        before = _in_callback.swap_local(True)
        try:
            # JAX reads the results anyway. Doing it here refuses one that is on the stand-in.
            results = [np.asarray(x) for x in callback(*args)]
        finally:
            _in_callback.set_local(before)
        _up.carry(results)
        return results

    return call


def separate_memory() -> None:
    """Stop the host from using the stand-in's memory as its own."""
    global _in_callback
    _in_callback = config.config_ext.Config("in_standin_callback", False, include_in_jit_key=True)
    _watch_reads()
    _watch_uploads()
    _watch_launches()


def _refuse_in_callback(action: str) -> None:
    if _in_callback.value:
        raise jax.errors.JaxRuntimeError(
            f"FAILED_PRECONDITION: a host callback cannot {action} the accelerator that called it."
            " On a GPU this can hang, so the stand-in refuses it."
        )


def _watched(real_read: Callable[[Any], Any]) -> Callable[[Any], tuple[np.ndarray, bool]]:
    def read(x: Any) -> tuple[np.ndarray, bool]:
        if not identity.holds(x):
            return real_read(x)
        if SEES_EVERY_READ:  # Otherwise np.asarray beforehand leaves no host copy to use instead.
            _refuse_in_callback("read an array from")
        (value, is_copy), kind = real_read(x), x.sharding.memory_kind
        for recording in list(_recordings.values()):
            recording.append(Read(value.nbytes, kind))
        _down.carry([value])
        if kind == "device" and not is_copy:
            value, is_copy = value.copy(), True
            value.setflags(write=False)
        return value, is_copy

    return read


def _watch_reads() -> None:
    cls = array.ArrayImpl
    for name in READS:
        setattr(cls, name, _watched(getattr(cls, name)))
    if SEES_EVERY_READ:
        real_buffer = cls.__buffer__

        def buffer(x: Any, flags: int) -> memoryview:
            if identity.holds(x):  # NumPy then falls back on the methods above.
                raise BufferError("an array on an accelerator has no Python buffer.")
            return real_buffer(x, flags)

        cls.__buffer__ = buffer


def _watch_uploads() -> None:
    real = xla_client.batched_device_put

    def put(aval: Any, sharding: Any, xs: Any, devices: Any, *args: Any, **kwargs: Any) -> Any:
        if devices and devices[0].client is identity.client:
            _refuse_in_callback("put an array on")
            if not _holds_wide_dtypes and aval.dtype.name in ("float64", "complex64", "complex128"):
                raise jax.errors.JaxRuntimeError(
                    f"UNIMPLEMENTED: the stand-in for Metal cannot hold an array of {aval.dtype}."
                )
            _up.carry(x for x in xs if not identity.holds(x))
        return real(aval, sharding, xs, devices, *args, **kwargs)

    xla_client.batched_device_put = put


def _watch_launches() -> None:
    real = pxla.ExecuteReplicated.__call__

    def launch(executable: Any, *args: Any) -> Any:
        if executable.backend is identity.client:
            _refuse_in_callback("run a program on")
        return real(executable, *args)

    pxla.ExecuteReplicated.__call__ = launch


def _upload_from_python() -> None:
    """Send `jax.device_put` through `batched_device_put`, which newer JAX can skip."""
    if private.has(config, "use_cpp_shard_args"):
        jax.config.update(config.use_cpp_shard_args.name, False)


@functools.cache
def _see_every_upload() -> None:
    """Keep calls with NumPy arguments off JAX's C++ fast paths, which upload them unseen."""
    _upload_from_python()
    real_fastpath, real_cpp_call = pjit._get_fastpath_data, pxla.MeshExecutable.create_cpp_call

    def uploads(executable: Any, args: Any) -> bool:
        backend = getattr(getattr(executable, "unsafe_call", None), "backend", None)
        is_numpy = (isinstance(x, np.ndarray) for x in jax.tree.leaves(args))
        return backend is identity.client and any(is_numpy)

    def fastpath(executable: Any, out_tree: Any, args: Any, *rest: Any) -> Any:
        if uploads(executable, args):
            return None
        return real_fastpath(executable, out_tree, args, *rest)

    def cpp_call(executable: Any, params: Any) -> Callable[..., Any] | None:
        fast = real_cpp_call(executable, params)

        def call(*args: Any, **kwargs: Any) -> Any:
            if uploads(executable, (args, kwargs)):
                return jax.stages.Compiled.call(params, *args, **kwargs)[0]
            return fast(*args, **kwargs)

        return fast and call

    pjit._get_fastpath_data, pxla.MeshExecutable.create_cpp_call = fastpath, cpp_call
