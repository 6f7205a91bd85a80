"""Along which axes an operation treats rows independently, so that it can be done in slices.

An *alignment* names one axis in each operand and result, or None for an operand that every slice
needs whole. `a @ b` over a batch has the alignment `(0, 0, 0)`, or `(0, None, 0)` if `b` is
shared. A *reduction* is written in the same way, with None for the result: each slice gives a
share of all of it. A product of two matrices has the reduction `(1, 0, None)`.

The functions here find both, and `operations.py` says which of them each primitive has.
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


def _listed(axes: int | Iterable[int]) -> Iterable[int]:
    return axes if isinstance(axes, Iterable) else [axes]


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
    return lambda params, shapes: _untouched(shapes, _listed(params[param]))


def dropping(param: str) -> Rule:
    """For an operation whose result lacks the axes in one of its parameters."""

    def rule(params: Params, shapes: Shapes) -> Iterator[Alignment]:
        for at, axis in enumerate(_others(len(shapes[0]), _listed(params[param]))):
            yield axis, *[at] * (len(shapes) - 1)

    return rule


def stack(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    for axis, at in enumerate(_others(len(shapes[-1]), [params["axis"]])):
        yield *[axis] * (len(shapes) - 1), at


def row_taken(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    return ((axis + 1, None, axis) for axis in range(len(shapes[-1])))


def row_put(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    return ((axis + 1, axis, None, axis + 1) for axis in range(len(shapes[1])))


def leading(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    """For an operation that adds or removes the last axes, as one on keys does."""
    return ((axis,) * len(shapes) for axis in range(min(map(len, shapes))))


def fft(params: Params, shapes: Shapes) -> Iterable[Alignment]:
    return batch_of(len(params["fft_lengths"]))(params, shapes)


def windows(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    """The axes along which a sliding window is one element that takes single steps."""
    names = "window_dimensions", "window_strides", "base_dilation"
    sliding = [axis for name in names for axis, n in enumerate(params.get(name, ())) if n != 1]
    padded = [axis for axis, padding in enumerate(params["padding"]) if any(padding)]
    return _untouched(shapes, sliding + padded)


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


def convolution(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    """Its batch, and the features that it makes."""
    image, kernel, result = params["dimension_numbers"]
    if params["batch_group_count"] == 1:
        yield image[0], None, result[0]
        if params["feature_group_count"] == 1:
            yield None, kernel[0], result[1]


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


# Reductions.


def reduced(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    return ((axis, None) for axis in params["axes"])


def contracted(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    return ((a, b, None) for a, b in zip(*params["dimension_numbers"][0], strict=True))


def convolved(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    """The features that a convolution reads. In the gradient of its kernel, those are the batch."""
    image, kernel, _ = params["dimension_numbers"]
    if params["feature_group_count"] == 1:
        yield image[1], kernel[1], None


def scattered(params: Params, shapes: Shapes) -> Iterator[Alignment]:
    """The updates of a scatter, which can be applied a few at a time."""
    dims = params["dimension_numbers"]
    for axis, at in enumerate(_others(len(shapes[2]), dims.update_window_dims)):
        if axis not in dims.scatter_indices_batching_dims:
            yield None, axis, at, None
