"""For batching rules: the axis of a `vmap`, put in front of arrays and of their types."""

from typing import Any, cast

from jax.extend import core
from jax.interpreters import batching

from devplace._compat.types import Array, Aval


def to_front(x: Array, dim: int | None, axis: Any) -> Array:
    """An array with the batch axis first. One that has none is broadcast."""
    return batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)


def batched(aval: Aval, axis: Any) -> Aval:
    return cast(Aval, core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis))


def one_example(aval: Aval) -> Aval:
    return cast(Aval, core.mapped_aval(aval.shape[0], 0, aval))
