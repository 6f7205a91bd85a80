"""The insides of `jax.jit`: its arguments, its traces and its executables.

key, leaves = argument_parser(jitted)(args, kwargs)    # Split as `jax.jit` splits them.
direct_call(compiled)(*leaves)                         # No Python between here and XLA.
"""

import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core.primitives import jit_p as jit_p

from devplace._compat import private
from devplace._compat.types import Array, Params, Tree

_jax_jit = private.Module("jax._src.lib.jax_jit")
_trees = private.Module("jax._src.tree_util")

array_signature: Callable[[Array], Hashable] = operator.attrgetter("aval", "sharding", "_committed")
"""All that `jax.jit` dispatches on in a concrete array."""

local_signature: Callable[[Array], Hashable] = operator.attrgetter(
    "aval", "_sharding._device", "_sharding._memory_kind", "_committed"
)
"""The same for an array on one device, and an `AttributeError` for anything else.

A sharding is hashed and compared in Python, which would be a large part of a small call.
"""

OneDeviceSharding = private.Module("jax._src.sharding_impls").SingleDeviceSharding

_Jitted: Any = type(jax.jit(lambda: None))

UNSPECIFIED = inspect.signature(jax.jit).parameters["in_shardings"].default


def jit(fun: Callable[..., object], options: Mapping[str, Any]) -> Any:
    return jax.jit(fun, **options)


def flatten(tree: object) -> tuple[list[Array], Tree]:
    """The leaves and structure of arguments, as `jax.jit` sees them."""
    return _trees.tracing_registry.flatten(tree)


def leaf_names(fun: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[str]:
    """What `jax.jit` would call each leaf of `(args, kwargs)`, such as `params['encoder']`."""
    try:
        parameters = [*inspect.signature(fun).parameters.values()]
    except (TypeError, ValueError):  # Not every callable has a signature.
        parameters = []
    own = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = zip([*own, *(f"args[{i}]" for i in range(len(args)))], args, strict=False)
    return [
        name + jax.tree_util.keystr(path)
        for name, tree in [*named, *sorted(kwargs.items())]
        for path, _ in jax.tree.leaves_with_path(tree)
    ]


def in_tree(traced: Any) -> Tree:
    """As `traced.in_tree`, which would build pytrees around things that are no arrays."""
    return traced._in_tree


def direct_call(compiled: Any) -> Callable[..., Sequence[Array]]:
    """The C++ function that calling a compiled program would reach."""
    return compiled._executable.create_cpp_call(compiled._params) or compiled


def traced_parts(traced: Any) -> tuple[Params, list[Array]]:
    """The parameters of `jit_p` for `jax.jit(f).trace(...)`, and the tracers that come first."""
    return traced._params, list(traced._consts)


def jit_parts(fun: Any) -> tuple[Callable[..., object], dict[str, object]] | None:
    """The function inside a `jax.jit`, with its static arguments, donation and shardings."""
    if not isinstance(fun, _Jitted):
        return None
    info = fun._jit_info
    return fun._fun, {
        "static_argnums": info.static_argnums,
        "static_argnames": info.static_argnames,
        "donate_argnums": info.donate_argnums,
        "donate_argnames": info.donate_argnames,
        "in_shardings": info.in_shardings_treedef.unflatten(info.in_shardings_leaves),
        "out_shardings": info.out_shardings_treedef.unflatten(info.out_shardings_leaves),
    }


def argument_parser(jitted: Any) -> Callable[[Any, Any], tuple[Hashable, list[Array]]]:
    """`jax.jit`'s own split of a call into a key (structure and static values) and the leaves."""
    numbers, names = jitted._jit_info.static_argnums, jitted._jit_info.static_argnames
    split, registry = _jax_jit.parse_arguments, _trees.tracing_registry
    return lambda args, kwargs: split(
        args, tuple(kwargs.values()), tuple(kwargs), numbers, names, registry
    )


def traced_arguments(traced: Any) -> list[tuple[Any, jax.sharding.Sharding | None, bool]]:
    """The type of each argument of a traced call, its sharding, and whether it is committed."""
    own = traced._meta_tys_flat[len(traced._meta_tys_flat) - traced._in_tree.num_leaves :]
    return [(x.aval, x.sharding, x.committed) for x in own]
