"""The patch that lets a custom rule see the `override` that was around its call.

JAX keeps the rules of a `custom_jvp`, a `custom_vjp` or a `custom_vmap`, and calls them later:

    jax.grad(devplace.override(names)(f))(x)    # The backward rules in `f` run after the block.

No trace of ours is between JAX and a call in a `jit` or a loop, so the three classes are patched,
when the first `override` opens. Outside an `override` a call is passed on as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_RULES = {jax.custom_jvp: ["jvp"], jax.custom_vjp: ["fwd", "bwd"], custom_vmap: ["vmap_rule"]}


@functools.cache
def wrap_at_each_call(choose: Callable[[], Wrap | None]) -> None:
    """At each call of a function with custom rules, ask `choose` what to wrap its rules in."""
    for kind, names in _RULES.items():
        kind.__call__ = _wrapping(kind.__call__, names, choose)  # type: ignore[method-assign]


def _wrapping(
    call: Callable[..., Any], names: list[str], choose: Callable[[], Wrap | None]
) -> Callable[..., Any]:
    @functools.wraps(call)
    def with_wrapped_rules(function: Any, /, *args: object, **kwargs: object) -> object:
        wrap = choose()
        if wrap is None:
            return call(function, *args, **kwargs)
        own = object.__new__(type(function))  # `copy.copy` would recurse in their `__getattr__`.
        vars(own).update(vars(function))
        vars(own).update({name: wrap(rule) for name in names if (rule := getattr(function, name))})
        return call(own, *args, **kwargs)

    return with_wrapped_rules
