"""Transferring a Flax NNX module without losing the state that its call changes.

`transfer` gives a copy of a pytree, but an NNX layer updates itself in place:

    h = devplace.transfer(layer, "home")(h)    # The copy's batch statistics would be updated.

So under a transformation, the copy shares with the original the variables that layers update.
Eagerly a transfer stays a plain copy, such as a snapshot for a checkpoint.
"""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from devplace._compat import traces
from devplace._core.errors import Source, error

Move = Callable[[jax.tree_util.KeyPath, Any], Any]


def map_arrays(move: Move, tree: Any) -> Any:
    """As `jax.tree.map_with_path`, but for the state of the NNX modules in the tree."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not any(isinstance(x, traces.Tracer) for x in jax.tree.leaves(tree)):
        return jax.tree.map_with_path(move, tree)
    source = Source.here().detached()

    def copy(path: jax.tree_util.KeyPath, part: Any) -> Any:
        return jax.tree.map_with_path(lambda inner, x: move(path + inner, x), part)

    def variable(path: jax.tree_util.KeyPath, old: Any) -> Any:
        new = copy(path, old)
        if not isinstance(old, nnx.Variable) or isinstance(old, nnx.Param):
            return new
        if not isinstance(old, (nnx.BatchStat, nnx.RngState, nnx.Cache, nnx.Intermediate)):
            # This may be a frozen weight. Moved in place, it would end up on the target for good.
            object.__setattr__(new, "_trace_state", _Frozen(jax.tree_util.keystr(path), source))
            return new
        # A variable from outside the transformation cannot change, and Flax goes on saying so.
        if old._trace_state.is_valid():
            old.update_from_state(new)
        return old

    def module(path: jax.tree_util.KeyPath, part: Any) -> Any:
        if not isinstance(part, nnx.Module):
            return copy(path, part)
        return jax.tree.map_with_path(
            lambda inner, x: variable(path + inner, x),
            part,
            is_leaf=lambda x: isinstance(x, nnx.Variable),
        )

    return jax.tree.map_with_path(module, tree, is_leaf=lambda x: isinstance(x, nnx.Module))


class _Frozen:
    """Takes the place of the object that Flax asks whether a variable may be changed."""

    def __init__(self, path: str, source: Source) -> None:
        self._path, self._source = path, source

    def is_valid(self) -> NoReturn:
        raise error(
            f"transfer made a copy of the variable tree{self._path}, and the copy is being changed,"
            " so the model would never see the change. Make the variable an nnx.BatchStat or an"
            " nnx.Cache, which stay shared with the model, or transfer only the weights.",
            self._source,
        )
