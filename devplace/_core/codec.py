"""How a value that is not an ordinary array travels: as one that is.

PRNG keys, tokens and float0 tangents cannot become NumPy arrays, and 64-bit numbers are narrowed
by any thread that has x64 off. Routes and callbacks ask `codec_for(aval)` and know none of this.

    codec = codec_for(jax.typeof(key))
    codec.from_data(move(codec.data(key)))    # The key crosses as two `uint32`s.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._compat import arrays, jaxprs
from devplace._compat.types import AnyArray, Array, Aval, HostArray
from devplace._core import avals


class Codec:
    """The codec of ordinary arrays, which changes nothing."""

    is_plain = True
    """Whether an executable can be given the value as a NumPy array."""
    has_data = True

    def __init__(self, aval: Aval) -> None:
        self.aval = aval

    def zeros(self) -> Array:
        return jaxprs.zeros(self.aval)

    # On a route, the value is a concrete one.

    @property
    def data_type(self) -> Aval:
        return self.aval

    def data(self, x: Any) -> Array:
        return x

    def from_data(self, data: AnyArray) -> Any:
        return data

    # Through a callback, it is traced on one side and NumPy on the other.

    @property
    def wire_type(self) -> Aval:
        return self.data_type

    def to_wire(self, x: Array) -> Array:
        return x

    def from_wire(self, x: Array) -> Any:
        return self.from_data(x)

    def read_wire(self, x: HostArray) -> HostArray:
        return x

    def write_wire(self, x: Array) -> HostArray:
        return np.asarray(self.data(x))


class _Key(Codec):
    is_plain = False

    @property
    def data_type(self) -> Aval:
        return arrays.key_data_type(self.aval)

    def data(self, x: Any) -> Array:
        return arrays.key_data(x)

    def from_data(self, data: AnyArray) -> Array:
        return arrays.with_key_data(data, self.aval.dtype)

    def zeros(self) -> Array:
        return self.from_data(jaxprs.zeros(self.data_type))

    def to_wire(self, x: Array) -> Array:
        return jax.random.key_data(x)


class _Token(Codec):
    """A token holds no data either. An executable waits for it, and is given an empty array."""

    has_data = False

    @property
    def data_type(self) -> Aval:
        return jax.core.ShapedArray((0,), bool)

    def to_wire(self, x: object) -> Any:
        return np.zeros(0, bool)

    def from_wire(self, x: object) -> Any:
        return lax.create_token()

    def write_wire(self, x: Array) -> HostArray:
        return self.to_wire(jax.block_until_ready(x))


class _Float0(Codec):
    """The tangent of an integer. It has a shape and no data, so it is the same everywhere."""

    has_data = False

    @property
    def data_type(self) -> Aval:
        return self.aval.update(dtype=np.dtype(bool))

    def to_wire(self, x: object) -> Any:
        return np.zeros(self.aval.shape, bool)

    def from_wire(self, x: object) -> HostArray:
        return np.zeros(self.aval.shape, self.aval.dtype)

    write_wire, read_wire = to_wire, from_wire


class _Wide(Codec):
    """A callback's thread may have x64 off, so each number goes through it as 32-bit words."""

    is_plain = False

    @property
    def wire_type(self) -> Aval:
        aval, words = self.aval, (2,) * (self.aval.dtype.itemsize // 8)
        spec = jax.P(*aval.sharding.spec, *[None] * len(words))
        return aval.update(
            shape=(*aval.shape, *words),
            dtype=np.dtype(np.uint32),
            weak_type=False,
            sharding=aval.sharding.update(spec=spec),
        )

    def to_wire(self, x: Array) -> Array:
        with jax.enable_x64(True):
            parts = jnp.stack([lax.real(x), lax.imag(x)], -1) if self.aval.dtype.kind == "c" else x
            return lax.bitcast_convert_type(parts, np.uint32)

    def from_wire(self, x: Array) -> Array:
        with jax.enable_x64(True):
            if self.aval.dtype.kind != "c":
                return arrays.with_type(lax.bitcast_convert_type(x, self.aval.dtype), self.aval)
            parts = lax.bitcast_convert_type(x, np.float64)
            return arrays.with_type(lax.complex(parts[..., 0], parts[..., 1]), self.aval)

    def read_wire(self, x: HostArray) -> HostArray:
        return x.flatten().view(self.aval.dtype).reshape(self.aval.shape)

    def write_wire(self, x: Array) -> HostArray:
        return np.ravel(np.asarray(x)).view(np.uint32).reshape(self.wire_type.shape)


class Sealed(_Wide):
    """A complex or 64-bit array that stays as words between two callbacks, so that the program
    around them, which never reads it, need not support its dtype.
    """

    def to_wire(self, x: Array) -> Array:
        return x

    def from_wire(self, x: Array) -> Array:
        return x

    @staticmethod
    def suits(aval: Aval) -> bool:
        return avals.is_wide(aval) or (avals.is_array(aval) and aval.dtype == np.complex64)


def codec_for(aval: Aval) -> Codec:
    if not avals.is_array(aval):
        return _Token(aval)
    if avals.is_key(aval):
        return _Key(aval)
    if avals.is_float0(aval):
        return _Float0(aval)
    return _Wide(aval) if avals.is_wide(aval) else Codec(aval)
