"""The patch by which `orchestrate` is told of `jax.jit(f).lower(...)`, a call that no trace sees.

    with devplace.orchestrate():
        nnx.jit(f).lower(x).compile()    # The segments of a plan, as `devplace.jit` would give.

It is made when the first `orchestrate` opens. Outside one, JAX lowers as it always does.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax


@functools.cache
def offer_to(lower_instead: Callable[[jax.stages.Traced], object | None]) -> None:
    """Let a function lower in JAX's place. It gives None to decline."""
    lower = jax.stages.Traced.lower

    @functools.wraps(lower)
    def offered(traced: jax.stages.Traced, *args: Any, **kwargs: Any) -> Any:
        # With `lowering_platforms`, as from `jax.export`, the caller needs one XLA program.
        instead = None if args or any(kwargs.values()) else lower_instead(traced)
        return lower(traced, *args, **kwargs) if instead is None else instead

    jax.stages.Traced.lower = offered  # type: ignore[method-assign, assignment]


def arguments(traced: Any) -> list[tuple[Any, jax.sharding.Sharding | None]]:
    """The type of each argument of a traced call, and its sharding if it is committed to one."""
    own = traced._meta_tys_flat[len(traced._meta_tys_flat) - traced._in_tree.num_leaves :]
    return [(x.aval, x.sharding if x.committed else None) for x in own]
