"""The primitive behind `nojit`: what it calls, and how JAX transforms it.

A `nojit` function is bound inside a `jax.custom_jvp`, whose rule binds this primitive again for
the derivative. That second call is linear in the tangents, and knows its own transpose. So one
primitive serves the value, forward mode and reverse mode.

    { x -> nojit[f] x }    has the derivative    { x, t -> nojit[jvp of f] x t }
                           and its transpose     { x, c -> nojit[vjp of f] x c }
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.ad import is_undefined_primal

from devplace._compat import transforms
from devplace._compat.types import AnyArray, Array, Aval, Axis
from devplace._core import avals, sites, targets
from devplace._core.context import Context
from devplace._core.errors import Source, error
from devplace._core.primitives import python_p
from devplace._core.sites import HOME, Location, Site
from devplace._core.tags import Tag
from devplace._on.scope import Scope
from devplace._run.compile import propagate
from devplace._run.execute import bridge

SEQUENTIAL = "sequential"
VMAP_METHODS = (SEQUENTIAL, "sequential_unrolled", "expand_dims", "broadcast_all")

SOLVER_ADVICE = (
    "If it solves a linear system, call it from jax.lax.custom_linear_solve, which gives"
    ' derivatives of every order: see "A sparse solver" in devplace\'s docs/memory.md.'
)

Dims = Sequence[int | None]
Flat = Callable[[tuple[int, ...], Sequence[AnyArray]], Sequence[AnyArray]]
"""Takes the sizes of the leading axes that `vmap` has added, and the operands."""


class Linear(NamedTuple):
    """What makes a `Function` a derivative: it is linear in all but its first `fixed` operands."""

    fixed: int
    transpose: "Function"
    """Takes the same fixed operands, and then the cotangents."""


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """What the `nojit` primitive calls, with a site and flat arrays."""

    name: str
    source: Source
    flat: Flat
    captured: Callable[[], list[Array]]
    """The arrays that the user's code can reach without being passed them.

    This is asked before the function becomes a callback. So a derivative that has no rule raises
    here, where the error is still devplace's own, as well as when it is called.
    """
    context: Context
    """The settings and overrides that were around the user's call."""
    vmap_method: str = SEQUENTIAL
    closed_over: int = 0
    """How many of the first operands are not arguments, and so cannot take a batch axis."""
    linear: Linear | None = None

    def __call__(
        self, site: Site, tags: Sequence[Tag], home: Site, args: Sequence[Array]
    ) -> Sequence[AnyArray]:
        """Run at a site, under the `tags` with `only=` that may move a part of the work."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.context.applied())
            if site.is_local and not site == home == sites.default():
                stack.enter_context(targets.working_on(site))
                stack.enter_context(Scope(Tag(site), home=lambda: Location(home)))
            for tag in tags:
                target = bridge.reachable(home if tag.site is HOME else tag.site, self.source)
                stack.enter_context(Scope(Tag(target, tag.only, line=tag.line)))
            return self.flat((), args)

    def __repr__(self) -> str:
        return self.name

    def bind(self, operands: Sequence[Array], types: Sequence[Aval]) -> list[Array]:
        """Stage a call whose results have these types."""
        results = python_p.bind(*operands, function=self, avals=tuple(types))
        given = operands[: self.linear.fixed] if self.linear else operands
        return [_sharded_like(y, given) for y in results]


def _sharded_like(y: Array, operands: Sequence[Array]) -> Array:
    """On a mesh, split a result like the operand with which it shares most leading dimensions.

    XLA cannot propagate shardings through Python by itself.
    """

    def shared(x: Array) -> int:
        aval = jax.typeof(x)
        if not (avals.is_meshed(aval) and aval.sharding.mesh.auto_axes and _is_plain(x)):
            return 0
        same = [a == b for a, b in zip(x.shape, y.shape, strict=False)]
        return [*same, False].index(False)

    x = max(operands, key=shared, default=y)
    count = shared(x) if operands and _is_plain(y) else 0
    return propagate.tied(y, x, {d: d for d in range(count)})


def _is_plain(x: Array) -> bool:
    """Whether XLA chooses how it is split, and not its type."""
    return propagate.can_tie(x) and not any(jax.typeof(x).sharding.spec)


def _batch(
    axis: Axis, args: Sequence[Array], dims: Dims, function: Function, avals: Sequence[Aval]
) -> tuple[list[Array], Dims]:
    if all(dim is None for dim in dims):
        return python_p.bind(*args, function=function, avals=avals), [None] * len(avals)
    # All tangents get the axis, so that the transpose has the same operands batched as this has.
    linear = function.linear
    fixed = linear.fixed if linear else len(args)
    operands = [
        x if dim is None and i < fixed else transforms.to_front(x, dim, axis)
        for i, (x, dim) in enumerate(zip(args, dims, strict=True))
    ]
    whole = {i for i, dim in enumerate(dims[:fixed]) if dim is None}
    batched = _batched(function, axis.size, whole, avals)
    if linear:
        inputs = [transforms.one_example(jax.typeof(x)) for x in operands[fixed:]]
        transpose = _batched(linear.transpose, axis.size, whole, inputs)
        batched = dataclasses.replace(batched, linear=Linear(fixed, transpose))
    types = tuple(transforms.batched(aval, axis) for aval in avals)
    return python_p.bind(*operands, function=batched, avals=types), [0] * len(avals)


def _batched(function: Function, size: int, whole: set[int], types: Sequence[Aval]) -> Function:
    """A function over a leading axis of its operands, except those at the positions `whole`."""

    def in_turn(sizes: tuple[int, ...], args: Sequence[AnyArray]) -> Sequence[AnyArray]:
        rows = [
            function.flat(sizes, [x if i in whole else x[row] for i, x in enumerate(args)])
            for row in range(size)
        ]
        if not rows:
            return [np.zeros((0, *a.shape), a.dtype) for a in types]
        columns = zip(*rows, strict=True)
        return [(np if isinstance(xs[0], np.ndarray) else jnp).stack(xs) for xs in columns]

    def at_once(sizes: tuple[int, ...], args: Sequence[AnyArray]) -> Sequence[AnyArray]:
        # The axes of the `vmap`s further out are in front already.
        depth, count = len(sizes), size if function.vmap_method == "broadcast_all" else 1
        given = list(args)
        for i in whole.difference(range(function.closed_over)):
            shape = (*args[i].shape[:depth], count, *args[i].shape[depth:])
            given[i] = jnp.broadcast_to(jnp.expand_dims(args[i], depth), shape)
        return function.flat((*sizes, size), given)

    if function.vmap_method.startswith(SEQUENTIAL) or not whole >= {*range(function.closed_over)}:
        return dataclasses.replace(function, flat=in_turn, vmap_method=SEQUENTIAL)
    return dataclasses.replace(function, flat=at_once)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], function: Function, avals: Sequence[Aval]
) -> tuple[list[Array], list[Array]]:
    """A derivative can be differentiated with respect to its tangents, in which it is linear."""
    fixed = function.linear.fixed if function.linear else len(primals)
    if any(type(t) is not transforms.Zero for t in tangents[:fixed]):
        raise error(
            f"nojit gives first derivatives only, but the {function.name} is being differentiated"
            f" in turn. {SOLVER_ADVICE} Otherwise take the function out of nojit, or give it a"
            " jax.custom_jvp whose rule is JAX code.",
            function.source,
        )
    varied = [*primals[:fixed], *map(transforms.instantiate, tangents[fixed:])]
    params = {"function": function, "avals": avals}
    return python_p.bind(*primals, **params), python_p.bind(*varied, **params)


def _transpose(
    cotangents: Sequence[Array], *args: Array, function: Function, avals: Sequence[Aval]
) -> list[Array | None]:
    linear = function.linear
    if linear is None or any(map(is_undefined_primal, args[: linear.fixed])):
        raise error(
            f"JAX is transposing {function.name}, but cannot look inside nojit to do so. In"
            " jax.lax.custom_linear_solve, pass transpose_solve= or symmetric=True, and keep nojit"
            " out of matvec. In place of jax.linear_transpose, use jax.vjp.",
            function.source,
        )
    varying = args[linear.fixed :]
    unknown = [*map(is_undefined_primal, varying)]
    types = [(x.aval if is_undefined_primal(x) else jax.typeof(x)).to_ct_aval() for x in varying]
    transpose = dataclasses.replace(linear.transpose, linear=Linear(linear.fixed, function))
    given = [*args[: linear.fixed], *map(transforms.instantiate, cotangents)]
    pairs = zip(transpose.bind(given, types), unknown, strict=True)
    return [*[None] * linear.fixed, *(ct if is_unknown else None for ct, is_unknown in pairs)]


transforms.batchers[python_p] = _batch
transforms.jvps[python_p] = _jvp
transforms.simple_transposes[python_p] = _transpose
