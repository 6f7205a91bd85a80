"""Along which axes an operation treats rows independently, so that it can be done in slices.

An *alignment* names one axis in each operand and result, or None for an operand that every slice
needs whole. `a @ b` over a batch has the alignment `(0, 0, 0)`, or `(0, None, 0)` if `b` is
shared. An operation that is not listed here has none, and so is never sliced.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from devplace._compat.types import Eqn, Params
from devplace._core import costs

Alignment = tuple[int | None, ...]
Shapes = list[tuple[int, ...]]


def alignments(eqn: Eqn) -> list[Alignment]:
    name, shapes = eqn.primitive.name, [v.aval.shape for v in (*eqn.invars, *eqn.outvars)]
    if name in costs.ELEMENTWISE:
        return [*_elementwise(shapes)]
    if name in costs.DECOMPOSITIONS or name in _LINEAR_ALGEBRA:
        core = 1 if name in ("tridiagonal_solve", "lu_pivots_to_permutation") else 2
        return [(axis,) * len(shapes) for axis in range(len(shapes[0]) - core)]
    if name.startswith(("reduce_", "arg")) and "axes" in eqn.params:
        return [*_dropping(eqn.params["axes"], shapes)]
    if name in _ALONG_ONE_AXIS:
        return [*_untouched(shapes, [eqn.params[_ALONG_ONE_AXIS[name]]])]
    rule = _RULES.get("scatter" if name.startswith("scatter") else name)
    return [*rule(eqn.params, shapes)] if rule else []


def resized(eqn: Eqn, alignment: Alignment, rows: int) -> Params:
    """An equation's parameters for a slice of so many rows."""
    name, params = eqn.primitive.name, dict(eqn.params)
    field, axis = _SIZES.get(name), alignment[0 if name == "gather" else -1]
    if field and axis is not None and (name != "gather" or params[field][axis] > 1):
        params[field] = (*params[field][:axis], rows, *params[field][axis + 1 :])
    return params


_SIZES = {
    "broadcast_in_dim": "shape",
    "dynamic_slice": "slice_sizes",
    "gather": "slice_sizes",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}
_LINEAR_ALGEBRA = {"lu_pivots_to_permutation", "symmetric_product"}
_ALONG_ONE_AXIS = {"concatenate": "dimension", "sort": "dimension", "split": "axis"} | {
    f"cum{kind}": "axis" for kind in ("sum", "prod", "max", "min", "logsumexp")
}


def _others(rank: int, *axes: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)).difference(*axes))


def _elementwise(shapes: Shapes) -> Iterator[Alignment]:
    for axis, size in enumerate(shapes[-1]):
        yield tuple(axis if shape[axis : axis + 1] == (size,) else None for shape in shapes)


def _untouched(shapes: Shapes, touched: Iterable[int] = ()) -> Iterator[Alignment]:
    """The axes that all arrays have at full size. Scalars, such as start indices, have none."""
    for axis in _others(len(shapes[0]), touched):
        if len({shape[axis] for shape in shapes if shape}) == 1:
            yield tuple(axis if shape else None for shape in shapes)


def _dropping(dropped: Iterable[int], shapes: Shapes) -> Iterator[Alignment]:
    return ((axis, at) for at, axis in enumerate(_others(len(shapes[0]), dropped)))


def _broadcast(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    source = {at: axis for axis, at in enumerate(params["broadcast_dimensions"])}
    for at, size in enumerate(shapes[1]):
        yield source[at] if at in source and shapes[0][source[at]] == size else None, at


def _reshape(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    """An axis survives if it has the same size, and as many elements come before it."""

    def places(shape: tuple[int, ...]) -> dict[tuple[int, int], int]:
        return {(math.prod(shape[:axis]), size): axis for axis, size in enumerate(shape)}

    old, new = map(places, shapes)
    return ((old[key], new[key]) for key in old if key in new and params["dimensions"] is None)


def _product(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    contracted, batch = params["dimension_numbers"]
    left, right = (_others(len(shapes[i]), contracted[i], batch[i]) for i in (0, 1))
    pairs = [*zip(*batch, strict=True), *((a, None) for a in left), *((None, b) for b in right)]
    return ((a, b, at) for at, (a, b) in enumerate(pairs))


def _gather(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    dims = params["dimension_numbers"]
    batching = dict(zip(dims.start_indices_batching_dims, dims.operand_batching_dims, strict=True))
    for axis, at in enumerate(_others(len(shapes[2]), dims.offset_dims)):
        yield batching.get(axis), axis, at
    windows = _others(len(shapes[0]), dims.collapsed_slice_dims, dims.operand_batching_dims)
    for axis, at in zip(windows, dims.offset_dims, strict=True):
        if shapes[0][axis] == shapes[2][at] and axis not in dims.start_index_map:
            yield axis, None, at


def _scatter(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    dims = params["dimension_numbers"]
    scattered = _others(len(shapes[2]), dims.update_window_dims)
    for axis, at in zip(
        dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True
    ):
        yield axis, at, scattered[at], axis
    windows = _others(len(shapes[0]), dims.inserted_window_dims, dims.operand_batching_dims)
    for axis, at in zip(windows, dims.update_window_dims, strict=True):
        if shapes[0][axis] == shapes[2][at] and axis not in dims.scatter_dims_to_operand_dims:
            yield axis, None, at, axis


_RULES: dict[str, Callable[[Params, Shapes], Iterable[Alignment]]] = {
    "broadcast_in_dim": _broadcast,
    "dot_general": _product,
    "dynamic_slice": lambda params, shapes: _untouched(shapes),
    "gather": _gather,
    "iota": lambda params, shapes: [(a,) for a in _others(len(shapes[0]), [params["dimension"]])],
    "pad": lambda params, shapes: _untouched(
        shapes, [axis for axis, padding in enumerate(params["padding_config"]) if any(padding)]
    ),
    "reshape": _reshape,
    "rev": lambda params, shapes: _untouched(shapes, params["dimensions"]),
    "scatter": _scatter,
    "slice": lambda params, shapes: _untouched(shapes),
    "squeeze": lambda params, shapes: _dropping(params["dimensions"], shapes),
    "transpose": lambda params, shapes: [(a, at) for at, a in enumerate(params["permutation"])],
}
