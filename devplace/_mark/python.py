"""The primitive behind `nojit`: what it calls, and how it is transformed."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._compat import transforms
from devplace._core import sites
from devplace._core.errors import error
from devplace._core.primitives import python_p
from devplace._core.tags import Tag
from devplace._mark.scope import scope


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """What the `nojit` primitive calls, with a device and flat arrays."""

    name: str
    flat: Callable[..., Sequence[Any]]
    captured: Callable[[], list[jax.Array]]
    """Finds the arrays that the user's code can reach without being passed them."""
    x64: bool = dataclasses.field(default_factory=lambda: jax.config.jax_enable_x64)

    def __call__(self, site: sites.Site, *args: Any) -> Sequence[Any]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.enable_x64(self.x64))
            if site.is_local and site != sites.default():
                stack.enter_context(jax.default_device(site.handle))
                stack.enter_context(scope(Tag(site)))
            return self.flat(*args)

    def __repr__(self) -> str:
        return self.name


def _batch(
    axis: Any, args: Sequence[Any], dims: Sequence[Any], *, function: Function, avals: Any
) -> Any:
    if all(dim is None for dim in dims):
        return python_p.bind(*args, function=function, avals=avals), [None] * len(avals)
    size = axis.size

    def looped(*arrays: Any) -> list[Any]:
        rows = [
            function.flat(
                *(
                    x if d is None else lax.index_in_dim(x, i, d, False)
                    for x, d in zip(arrays, dims, strict=True)
                )
            )
            for i in range(size)
        ]
        if not rows:
            return [np.zeros((0, *a.shape), a.dtype) for a in avals]
        return [
            (np if isinstance(column[0], np.ndarray) else jnp).stack(column)
            for column in zip(*rows, strict=True)
        ]

    types = tuple(
        jax.core.ShapedArray((size, *a.shape), a.dtype, weak_type=a.weak_type) for a in avals
    )
    looping = dataclasses.replace(function, flat=looped)
    return python_p.bind(*args, function=looping, avals=types), [0] * len(avals)


def _no_second_derivative(primals: Any, tangents: Any, *, function: Function, avals: Any) -> Any:
    raise error(
        f"nojit is reverse-mode only and has one derivative, but the {function.name} is being"
        " differentiated in turn. Take this function out of nojit for higher derivatives."
    )


transforms.batchers[python_p] = _batch
transforms.jvps[python_p] = _no_second_derivative
