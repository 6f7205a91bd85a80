"""Questions about abstract values.

    aval = jax.typeof(jnp.ones((8, 3)))
    nbytes(aval), describe(with_rows(aval, 0, 2))    # 96, "f32[2,3]"

They also take the types of tokens and `Ref`s, which are no arrays.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from devplace._compat import arrays
from devplace._compat.types import Aval

TABLE_BYTES = 32 * 1024
"""A constant of this size or more is a table: an argument of executables, never part of one."""


def is_array(aval: Aval) -> bool:
    return isinstance(aval, jax.core.ShapedArray)


def is_key(aval: Aval) -> bool:
    return is_array(aval) and jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def is_custom(aval: Aval) -> bool:
    """Whether the dtype is an extended one, other than a PRNG key's."""
    return is_array(aval) and not isinstance(aval.dtype, np.dtype) and not is_key(aval)


def stored(aval: Aval) -> Aval:
    """The type of the data behind a custom dtype. Any other type is returned as it is."""
    return arrays.key_data_type(aval) if is_custom(aval) else aval


def is_wide(aval: Aval) -> bool:
    """Whether JAX narrows this dtype when x64 is off."""
    return is_array(aval) and aval.dtype in (np.float64, np.int64, np.uint64, np.complex128)


def is_meshed(aval: Aval) -> bool:
    return is_array(aval) and not aval.sharding.mesh.empty


def is_offloaded(aval: Aval) -> bool:
    """Whether the type says that the array is in host memory, as with `pinned_host`."""
    return is_array(aval) and aval.memory_space == jax.memory.Space.Host


def is_table(value: object, aval: Aval) -> bool:
    return isinstance(value, np.ndarray | arrays.Concrete) and nbytes(aval) >= TABLE_BYTES


def size(aval: Aval) -> int:
    return _elements(getattr(aval, "shape", ()))


@functools.lru_cache(4096)
def _elements(shape: tuple[object, ...]) -> int:
    """A symbolic size counts as 1. Planning asks this of the same few shapes over and over."""
    return math.prod(n if isinstance(n, int) else 1 for n in shape)


def nbytes(aval: Aval) -> int:
    aval = stored(aval)
    return size(aval) * aval.dtype.itemsize if is_array(aval) else 0


def unsharded(aval: Aval) -> Aval:
    """The type that a value has on a single device."""
    if not is_meshed(aval):
        return aval
    return jax.core.ShapedArray(
        aval.shape, aval.dtype, weak_type=aval.weak_type, memory_space=aval.memory_space
    )


def typed(aval: Aval, sharding: jax.sharding.Sharding | None) -> jax.ShapeDtypeStruct:
    """What stands for an array of this type in `lower`."""
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def describe(aval: Aval) -> str:
    """Such as `f32[8,3]`."""
    return unsharded(aval).str_short(short_dtypes=True).lstrip("~")


def total(values: Iterable[Any]) -> int:
    """The bytes of some variables, or of anything else that has an `aval`."""
    return sum(nbytes(value.aval) for value in values)


def with_rows(aval: Aval, axis: int | None, count: int) -> Aval:
    """A type with another length along one axis, or along none."""
    return aval.update(shape=tuple(count if i == axis else n for i, n in enumerate(aval.shape)))


def is_float0(aval: Aval) -> bool:
    """Whether this is the type of an integer's tangent, which has a shape and no data."""
    return is_array(aval) and aval.dtype == jax.dtypes.float0


def is_numpy(aval: Aval) -> bool:
    """Whether NumPy can hold and slice such an array as it is."""
    is_ordinary = is_array(aval) and isinstance(aval.dtype, np.dtype)
    return is_ordinary and not (is_float0(aval) or is_offloaded(aval))


def has_whole_bytes(aval: Aval) -> bool:
    """The same, and no narrower than a byte. XLA aborts on some operations with any other array."""
    return is_numpy(aval) and (aval.dtype == bool or jax.dtypes.itemsize_bits(aval.dtype) >= 8)
