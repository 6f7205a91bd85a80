"""Along which axes an operation treats rows independently, so that it can be done in slices.

An *alignment* names one axis in each operand and result, or None for an operand that every slice
needs whole. `a @ b` over a batch has the alignment `(0, 0, 0)`, or `(0, None, 0)` if `b` is
shared. The functions here find alignments, and `operations.py` says which one each primitive has.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from devplace._compat.types import Params

Alignment = tuple[int | None, ...]
Shapes = list[tuple[int, ...]]
"""The shapes of an equation's operands, and then of its results."""
Rule = Callable[[Params, Shapes], Iterable[Alignment]]


def _others(rank: int, *axes: Iterable[int]) -> list[int]:
    return sorted(set(range(rank)).difference(*axes))


def elementwise(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    for axis, size in enumerate(shapes[-1]):
        yield tuple(axis if shape[axis : axis + 1] == (size,) else None for shape in shapes)


def _untouched(shapes: Shapes, touched: Iterable[int] = ()) -> Iterator[Alignment]:
    """The axes that all arrays have at full size. Scalars, such as start indices, have none."""
    for axis in _others(len(shapes[0]), touched):
        if len({shape[axis] for shape in shapes if shape}) == 1:
            yield tuple(axis if shape else None for shape in shapes)


def untouched(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    return _untouched(shapes)


def all_but(param: str) -> Rule:
    """For an operation that works along the axis or axes in one of its parameters."""

    def rule(params: Params, shapes: Shapes) -> Iterator[Alignment]:
        along = params[param]
        return _untouched(shapes, along if isinstance(along, Iterable) else [along])

    return rule


def dropping(param: str) -> Rule:
    """For an operation whose result lacks the axes in one of its parameters."""
    return lambda params, shapes: [
        (axis, at) for at, axis in enumerate(_others(len(shapes[0]), params[param]))
    ]


def batch_of(rank: int) -> Rule:
    """For an operation on a batch of vectors (rank 1) or of matrices (rank 2)."""
    return lambda params, shapes: [(axis,) * len(shapes) for axis in range(len(shapes[0]) - rank)]


def pad(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    padded = [axis for axis, padding in enumerate(params["padding_config"]) if any(padding)]
    return _untouched(shapes, padded)


def transpose(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    return ((axis, at) for at, axis in enumerate(params["permutation"]))


def broadcast(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    source = {at: axis for axis, at in enumerate(params["broadcast_dimensions"])}
    for at, size in enumerate(shapes[1]):
        yield source[at] if at in source and shapes[0][source[at]] == size else None, at


def reshape(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    """An axis survives if it has the same size, and as many elements come before it."""

    def places(shape: tuple[int, ...]) -> dict[tuple[int, int], int]:
        return {(math.prod(shape[:axis]), size): axis for axis, size in enumerate(shape)}

    old, new = map(places, shapes)
    return ((old[key], new[key]) for key in old if key in new and params["dimensions"] is None)


def product(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    contracted, batch = params["dimension_numbers"]
    left, right = (_others(len(shapes[i]), contracted[i], batch[i]) for i in (0, 1))
    pairs = [*zip(*batch, strict=True), *((a, None) for a in left), *((None, b) for b in right)]
    return ((a, b, at) for at, (a, b) in enumerate(pairs))


def gather(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    dims = params["dimension_numbers"]
    batching = dict(zip(dims.start_indices_batching_dims, dims.operand_batching_dims, strict=True))
    for axis, at in enumerate(_others(len(shapes[2]), dims.offset_dims)):
        yield batching.get(axis), axis, at
    windows = _others(len(shapes[0]), dims.collapsed_slice_dims, dims.operand_batching_dims)
    for axis, at in zip(windows, dims.offset_dims, strict=True):
        if shapes[0][axis] == shapes[2][at] and axis not in dims.start_index_map:
            yield axis, None, at


def scatter(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    dims = params["dimension_numbers"]
    scattered = _others(len(shapes[2]), dims.update_window_dims)
    batching = dims.operand_batching_dims, dims.scatter_indices_batching_dims
    for axis, at in zip(*batching, strict=True):
        yield axis, at, scattered[at], axis
    windows = _others(len(shapes[0]), dims.inserted_window_dims, dims.operand_batching_dims)
    for axis, at in zip(windows, dims.update_window_dims, strict=True):
        if shapes[0][axis] == shapes[2][at] and axis not in dims.scatter_dims_to_operand_dims:
            yield axis, None, at, axis
