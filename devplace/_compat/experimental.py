"""The rule tables of JAX's experimental transformations, and of its next `jax.checkpoint`.

Importing `jax.experimental.sparse` is slow, and any of these modules may go. So rules are only
registered in a module that the program has imported itself.

    when_in_use(JET, lambda jet: jet.jet_rules.update({placed_p: rule}))
    watch(placed_p)    # Each bind now first looks for modules that have come into use.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from devplace._compat import private
from devplace._compat.types import Array, Jaxpr

JET = "jax.experimental.jet"
SPARSE = "jax.experimental.sparse.transform"
KEY_REUSE = "jax.experimental.key_reuse._core"

_remat = private.Module("jax._src.interpreters.remat")
_waiting: dict[str, Callable[[Any], None]] = {}


def when_in_use(module: str, register: Callable[[Any], None]) -> None:
    _waiting[module] = register


def watch(primitive: Any) -> None:
    bind = primitive.bind_with_trace

    def bind_with_rules(*args: Any) -> Any:
        for module, register in tuple(_waiting.items()):
            # JAX imports the checker of keys only after it has traced the program to check.
            if module in sys.modules or (module == KEY_REUSE and jax.config.jax_debug_key_reuse):
                register(importlib.import_module(module))
                _waiting.pop(module, None)
        return bind(*args)

    primitive.bind_with_trace = bind_with_rules


Split = Callable[[Jaxpr], tuple[Jaxpr, Jaxpr]]
"""Gives a forward pass, whose last results are what a policy saves, and the pass that makes the
same results again from those and from the arguments.
"""

Again = Callable[..., Sequence[Array]]


def on_remat(primitive: Any, rule: Callable[..., tuple[list[Array], list[Array], Again]]) -> None:
    """Register `rule(split, *operands, **params)` for `jax.checkpoint` under `JAX_REMAT3=1`.

    It returns the results, the saved values, and a function of those and of the operands.
    """
    version = jax.__version_info__

    def adapted(context: Any, *args: Array, **params: Any) -> tuple[Any, ...]:
        def split(jaxpr: Jaxpr) -> tuple[Jaxpr, Jaxpr]:
            if version < (0, 11):
                return _remat.remat_jaxpr(jaxpr, context)[:2]
            return _remat.remat_jaxpr(jaxpr, context.policy, context.custom_vjp_rules, False)[:2]

        results, saved, again = rule(split, *args, **params)
        if version < (0, 12):
            return results, lambda *args: again(*saved, *args)
        return results, saved, lambda saved, *args: again(*saved, *args)

    _remat.rules[primitive] = adapted
