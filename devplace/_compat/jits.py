"""The insides of `jax.jit`: its arguments, its traces and its executables."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from devplace._compat import private
from devplace._compat.types import Array, Jaxpr, Tree

_jax_jit = private.Module("jax._src.lib.jax_jit")
_trees = private.Module("jax._src.tree_util")

array_signature: Callable[[Array], Hashable] = operator.attrgetter("aval", "sharding", "_committed")
"""All that `jax.jit` dispatches on in a concrete array."""


def direct_call(compiled: Any) -> Callable[..., Sequence[Array]]:
    """The C++ function that calling a compiled program would reach."""
    return compiled._executable.create_cpp_call(compiled._params) or compiled


def traced_parts(traced: Any) -> tuple[Jaxpr, list[Array], Tree]:
    """The jaxpr of `jax.jit(f).trace(...)`, the tracers that it takes first, and its out tree."""
    return traced.jaxpr, list(traced._consts), traced.out_tree


def jit_parts(fun: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside a `jax.jit` and its static arguments; any other function as it is."""
    if not isinstance(fun, private.xla_client._xla.PjitFunction):
        return fun, {}
    info = fun._jit_info
    return fun._fun, {
        "static_argnums": info.static_argnums,
        "static_argnames": info.static_argnames,
    }


def argument_parser(jitted: Any) -> Callable[[Any, Any], tuple[Hashable, list[Array]]]:
    """`jax.jit`'s own split of a call into a key (structure and static values) and the leaves."""
    numbers, names = jitted._jit_info.static_argnums, jitted._jit_info.static_argnames
    split, registry = _jax_jit.parse_arguments, _trees.tracing_registry
    return lambda args, kwargs: split(
        args, tuple(kwargs.values()), tuple(kwargs), numbers, names, registry
    )
