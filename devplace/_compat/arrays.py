"""Arrays, clients and tokens below `jax.device_put`.

put = putter(aval, gpu, None)    # All that depends on the type and the device is done here,
put(x)                           # so each move is one call into C++.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.backend
import numpy as np

from devplace._compat import private
from devplace._compat.private import core, dispatch, xla_bridge, xla_client
from devplace._compat.types import Array, Aval, Client, Device, HostArray

_guards = private.Module("jax._src.lib.guard_lib")
_lax = private.Module("jax._src.lax.lax")
_literals = private.Module("jax._src.literals")
_prng = private.Module("jax._src.random.prng")
_shardings = private.Module("jax._src.sharding_impls")

Concrete: Any = private.array.ArrayImpl
"""The class of arrays that hold data, as opposed to tracers and PRNG keys."""

STAGES_EVERY_UPLOAD = jax.__version_info__ < (0, 11)
"""Whether XLA copies an array into pinned memory on its way to a GPU, even from such memory."""


def backends() -> dict[str, Client]:
    return dict(jax.extend.backend.backends())


def backend_errors() -> dict[str, str]:
    """Why each backend that JAX tried to start is missing."""
    return dict(xla_bridge._backend_errors)


def lowering_platform(device: Device) -> str:
    """The platform that JAX lowers for, such as "cuda" for a device that says "gpu"."""
    return getattr(device.client, "_raw_platform", None) or xla_bridge.canonicalize_platform(
        device.platform
    )


_private_cpus: dict[bool, Device] = {}
_starting = threading.Lock()


def private_cpu(one_thread: bool = False) -> Device:
    """The device of a CPU client of our own, whose programs start on the thread that calls them.

    With `one_thread` they also stay there, since XLA then has no pool to share the work out to.
    """
    with _starting:
        if one_thread not in _private_cpus:
            # XLA sizes a client's pool from this variable, and takes no argument for it.
            with _variable("PJRT_NPROC", "1") if one_thread else contextlib.nullcontext():
                client = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
            _private_cpus[one_thread] = client.local_devices()[0]
        return _private_cpus[one_thread]


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name) if before is None else os.environ.update({name: before})


def keep_on_calling_thread(compiled: Any) -> None:
    """Have a program for a CPU run on the thread that launches it.

    XLA does that for any program that has a host callback. A real one would keep the program out
    of JAX's persistent cache, so it is loaded again, with a callback that it never calls.
    """
    executable = compiled._executable
    launch, loaded = executable.unsafe_call, executable.xla_executable
    if not launch.has_host_callbacks:
        client, devices = loaded.client, xla_client.DeviceList(tuple(loaded.local_devices()))
        code = client.serialize_executable(loaded)
        loaded = client.deserialize_executable(code, devices, None, [lambda: ()])
        executable.xla_executable = launch.xla_executable = loaded


def is_private(device: Device) -> bool:
    return device in _private_cpus.values()


@functools.cache
def sharding_on(device: Device, memory: str | None = None) -> jax.sharding.Sharding:
    name = "make_single_device_sharding"
    make = getattr(_shardings, name if private.has(_shardings, name) else "SingleDeviceSharding")
    return make(device, memory_kind=memory)


def putter(aval: Aval, device: Device, memory: str | None) -> Callable[[Any], Array]:
    """A function that makes an uncommitted array of exactly this type on a device.

    It takes a NumPy array, or an array on another device of the same client.
    """
    put, sharding, devices = xla_client.batched_device_put, sharding_on(device, memory), [device]
    return lambda x: put(aval, sharding, [_alive(x)], devices, False, enable_x64=True)


def copier(aval: Aval, device: Device, memory: str | None) -> Callable[[Any], Array]:
    """A function that starts to copy an array into a new buffer of the same client."""
    copy, sharding = (
        xla_client.batched_copy_array_to_devices_with_sharding,
        sharding_on(device, memory),
    )
    how = [sharding._internal_device_list], [sharding], [xla_client.ArrayCopySemantics.ALWAYS_COPY]
    return lambda x: Concrete(aval, sharding, copy([_alive(x)], *how), False, _skip_checks=True)


def _alive(x: Any) -> Any:
    """Raise JAX's error for a deleted array, for which the calls here would crash or say little."""
    if type(x) is Concrete:
        x._check_if_deleted()
    return x


def alias(x: Any, committed: bool) -> Array:
    """Another array object for the same single-device buffer."""
    return Concrete(x.aval, x.sharding, [_alive(x)], committed, _skip_checks=True)


def has_host_copy(x: Any) -> bool:
    return x._npy_value is not None


READS = [
    name
    for name in ("_to_np_array_did_copy", "_single_device_array_to_np_array_did_copy")
    if hasattr(Concrete, name)
]
"""The methods by which this version of JAX copies an array to the host."""


def read(x: Any) -> HostArray:
    """`np.asarray` for an array on an accelerator, without the Python on the way there."""
    if type(x) is not Concrete or x._npy_value is not None or x.is_deleted():
        return np.asarray(x)
    return getattr(x, READS[0])()[0]


def devices_in_order(sharding: jax.sharding.Sharding) -> tuple[Device, ...]:
    return tuple(sharding._device_assignment)


def with_type(x: Array, aval: Aval) -> Array:
    """Give an array a type's dtype and weak type."""
    return _lax._convert_element_type(x, aval.dtype, aval.weak_type)


def constant(x: Any, aval: Aval) -> HostArray:
    """A host array that JAX takes with this dtype and weak type, whatever the x64 setting."""
    plain = jax.core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)
    return _literals.TypedNdArray(np.asarray(x, aval.dtype), aval=plain)


def key_data_type(aval: Aval) -> Aval:
    return core.physical_aval(aval)


def key_data(key: Any) -> Array:
    """The data of a key. Any other array is returned as it is."""
    return getattr(key, "_base_array", key)


def with_key_data(data: Any, dtype: Any) -> Array:
    if isinstance(data, Concrete):
        return _prng.PRNGKeyArray(dtype._impl, data)
    return jax.random.wrap_key_data(data, impl=dtype._impl)


def token_data(token: Any) -> Array:
    """The empty array that stands for a token on its device."""
    return getattr(token, "_buf", token)


def ref_value(ref: Any) -> Array:
    return ref._refs._buf


def set_ref_value(ref: Any, value: Array) -> None:
    held = ref._refs._buf
    if value.sharding != held.sharding:  # JAX refuses even an equivalent one, as of a mesh of one.
        value = jax.device_put(value, held.sharding)
    held._replace_with(value)


_guard_state = _guards.thread_local_state


class explicit_transfers:
    """A context whose transfers count as explicit for `jax.transfer_guard`."""

    __slots__ = ("_before", "_state")

    def __enter__(self) -> None:
        self._state = state = _guard_state()
        self._before = state.explicit_device_get, state.explicit_device_put
        state.explicit_device_get = state.explicit_device_put = True

    def __exit__(self, *_: object) -> None:
        self._state.explicit_device_get, self._state.explicit_device_put = self._before


@contextlib.contextmanager
def separate_effects() -> Iterator[None]:
    """Run with effect tokens of one's own, and wait for those effects on the way out."""
    tokens = dispatch.runtime_tokens
    before = tokens.current_tokens, tokens.output_runtime_tokens
    tokens.clear()
    try:
        yield
        tokens.block_until_ready()
    finally:
        tokens.current_tokens, tokens.output_runtime_tokens = before


def is_ready(x: Any) -> bool:
    """Whether an array's data, or its error, has arrived. In JAX 0.10.2 a key cannot say itself."""
    return getattr(x, "_base_array", x).is_ready()


def wait(*values: object) -> None:
    """Wait for the arrays among some values. A `nojit` function may have donated one since."""
    for x in values:
        if isinstance(x, jax.Array) and not x.is_deleted():
            x.block_until_ready()


def raise_if_failed(result: Array) -> None:
    """A launch that finds no memory returns as usual, with results that hold the error at once."""
    if is_ready(result):
        result.block_until_ready()
