"""The ways of operations that must know which rows they have. Their `work` gets the rows' numbers.

iota(1000)            # Its tile is those numbers.
random_bits(key)      # Each element is a hash of the key and of the element's position.
x[1:]                 # Row j is row j + 1 of x, so that is the tile which it asks for.
x[indices]            # Each tile of x gives the entries that it has, and zeros for the rest.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._compat.types import Array
from devplace._core import avals, operations
from devplace._split.graph import Op
from devplace._split.tile.cuts import Cut, Shape, Shift, Way

CutsOf = Callable[[Shape, int], Sequence[Cut]]
"""Gives the cuts of one axis of a shape that are worth trying."""


def ways(node: Op, cuts_of: CutsOf) -> Iterator[Way]:
    is_scatter = node.name.startswith("scatter")
    rule = _scatter if is_scatter else _RULES.get(node.name)
    return rule(node, cuts_of) if rule else iter(())


def _along_axis(rows: Array, cut: Cut, shape: Shape) -> Array:
    """The positions that some rows take up along the whole axis."""
    outer, length, inner = cut.spread(shape)[cut.axis : cut.axis + 3]
    if outer == inner == 1:
        return rows
    tile = outer, len(rows), inner
    first, last = (lax.broadcasted_iota(np.int32, tile, axis) for axis in (0, 2))
    return ((first * length + lax.broadcast_in_dim(rows, tile, [1])) * inner + last).ravel()


def with_item(items: Sequence[object], axis: int, item: object) -> tuple:
    return (*items[:axis], item, *items[axis + 1 :])


def _iota(node: Op, cuts_of: CutsOf) -> Iterator[Way]:
    aval, axis = node.outputs[0].aval, node.eqn.params["dimension"]

    def work(cut: Cut, rows: Array) -> list[Array]:
        numbers = _along_axis(rows, cut, aval.shape).astype(aval.dtype)
        return [lax.broadcast_in_dim(numbers, with_item(aval.shape, axis, len(numbers)), [axis])]

    for cut in cuts_of(aval.shape, axis):
        yield Way(node, cut.length, (), (cut,), work=functools.partial(work, cut))


def _random_bits(node: Op, cuts_of: CutsOf) -> Iterator[Way]:
    """Only JAX's default generator gives each element from its position alone."""
    keys, aval, params = node.inputs[0].aval, node.outputs[0].aval, node.eqn.params
    is_default = str(keys.dtype) == "key<fry>" and jax.config.jax_threefry_partitionable
    if not is_default or params.get("num_streams", 1) != 1 or params.get("order") is not None:
        return

    def work(cut: Cut, rows: Array, key: Array) -> list[Array]:
        numbers = {axis: lax.iota(np.uint32, aval.shape[axis]) for axis in drawn}
        numbers[cut.axis] = _along_axis(rows, cut, aval.shape).astype(np.uint32)
        shape = with_item(aval.shape, cut.axis, len(numbers[cut.axis]))
        data = jax.random.key_data(key)
        halves = [lax.broadcast_in_dim(data[..., i], shape, range(key.ndim)) for i in (0, 1)]
        counter = _flat_positions(numbers, aval.shape, shape)
        high, low = jax.extend.random.threefry2x32_p.bind(*halves, *counter)
        if aval.dtype.itemsize < 8:
            return [(high ^ low).astype(aval.dtype)]
        return [high.astype(aval.dtype) << np.uint64(32) | low.astype(aval.dtype)]

    drawn = range(keys.ndim, aval.ndim)
    for cut in (cut for axis in drawn for cut in cuts_of(aval.shape, axis)):
        yield Way(node, cut.length, (None,), (cut,), work=functools.partial(work, cut))


def _flat_positions(numbers: dict[int, Array], whole: Shape, tile: Shape) -> tuple[Array, Array]:
    """Each element's position in the whole array, as the high and the low half of 64 bits."""
    high = low = jnp.zeros(tile, np.uint32)
    is_long = math.prod(whole[axis] for axis in numbers) > 2**32
    for axis, number in numbers.items():
        above, below = map(np.uint32, divmod(math.prod(whole[axis + 1 :]), 2**32))
        term = lax.broadcast_in_dim(number * below, tile, [axis])
        low = low + term
        if is_long:
            high += lax.broadcast_in_dim(number * above + _overflow(number, below), tile, [axis])
            high += (low < term).astype(np.uint32)
    return high, low


def _overflow(x: Array, y: np.uint32) -> Array:
    """The high half of a product of two 32-bit numbers, by long multiplication."""
    x1, x0, y1, y0 = x >> 16, x & 0xFFFF, y >> np.uint32(16), y & np.uint32(0xFFFF)
    first = x1 * y0 + (x0 * y0 >> 16)
    return x1 * y1 + (first >> 16) + ((x0 * y1 + (first & 0xFFFF)) >> 16)


# Operations that shift rows.


def _shifting(
    node: Op, axis: int, shifts: Sequence[tuple[int, int] | None], work: Callable[..., Array]
) -> Way:
    """The way for an axis, given the scale and the offset of each operand that has it."""
    lengths = [v.aval.shape[axis] if s else 0 for v, s in zip(node.inputs, shifts, strict=True)]
    length = node.outputs[0].aval.shape[axis]
    return Way(
        node,
        length,
        tuple(Cut(axis, n) if n else None for n in lengths),
        (Cut(axis, length),),
        tuple(Shift(*s, n) if s and n else None for s, n in zip(shifts, lengths, strict=True)),
        lambda rows, *tiles: [work(axis, rows, *tiles)],
    )


def _unaligned(node: Op) -> list[int]:
    aligned = {alignment[-1] for alignment in operations.alignments(node.eqn)}
    return [axis for axis in range(node.outputs[0].aval.ndim) if axis not in aligned]


def _slice(node: Op, cuts_of: CutsOf) -> Iterator[Way]:
    starts, limits = node.eqn.params["start_indices"], node.eqn.params["limit_indices"]
    strides = node.eqn.params["strides"] or (1,) * len(starts)

    def work(axis: int, rows: Array, x: Array) -> Array:
        ends = with_item(starts, axis, 0), with_item(limits, axis, len(rows))
        return lax.slice(x, *ends, with_item(strides, axis, 1))

    for axis in _unaligned(node):
        yield _shifting(node, axis, [(int(strides[axis]), int(starts[axis]))], work)


def _rev(node: Op, cuts_of: CutsOf) -> Iterator[Way]:
    def work(axis: int, rows: Array, x: Array) -> Array:
        return lax.rev(x, [other for other in node.eqn.params["dimensions"] if other != axis])

    for axis in _unaligned(node):
        yield _shifting(node, axis, [(-1, node.inputs[0].aval.shape[axis] - 1)], work)


def where_rows(is_chosen: Array, axis: int, x: Array, other: Array) -> Array:
    chosen = lax.broadcast_in_dim(is_chosen, x.shape, [axis])
    return lax.select(chosen, x, jnp.broadcast_to(other, x.shape))


def _pad(node: Op, cuts_of: CutsOf) -> Iterator[Way]:
    padding, shape = node.eqn.params["padding_config"], node.inputs[0].aval.shape

    def work(axis: int, rows: Array, x: Array, fill: Array) -> Array:
        first = int(padding[axis][0])
        padded = lax.pad(x, fill, with_item(padding, axis, (0, 0, 0)))
        return where_rows((rows >= first) & (rows < first + shape[axis]), axis, padded, fill)

    for axis in _unaligned(node):
        if padding[axis][2] == 0:
            yield _shifting(node, axis, [(1, -int(padding[axis][0])), None], work)


def _concatenate(node: Op, cuts_of: CutsOf) -> Iterator[Way]:
    along = node.eqn.params["dimension"]
    starts = [0, *itertools.accumulate(v.aval.shape[along] for v in node.inputs[:-1])]

    def work(axis: int, rows: Array, joined: Array, *others: Array) -> Array:
        for start, x in zip(starts[1:], others, strict=True):
            joined = where_rows(rows >= start, axis, x, joined)
        return joined

    if len(starts) <= 4:  # Each trip computes a tile of every operand.
        yield _shifting(node, along, [(1, -start) for start in starts], work)


# Operations that look rows up.


def _slots(rows: Array, cut: Cut, shape: Shape) -> tuple[Array, Array]:
    """For each position along an axis its place in the tile, or one past the end; and the places of
    the tile's own positions, among which a shifted tile has repeats.
    """
    positions = _along_axis(rows, cut, shape)
    places = jnp.full(shape[cut.axis], len(positions), np.int32)
    places = places.at[positions].min(lax.iota(np.int32, len(positions)))
    return places, places[positions]


def _lookup(places: Array, index: Array) -> tuple[Array, Array]:
    """The place of each index, or of the nearest that is in bounds; and whether it is in bounds."""
    index = index.astype(jnp.promote_types(index.dtype, np.int32))
    nearest = jnp.clip(index, 0, len(places) - 1)
    return places[nearest], nearest == index


def _replaced(indices: Array, column: int, new: Array) -> Array:
    wide = indices.astype(jnp.promote_types(indices.dtype, np.int32))
    is_column = lax.broadcasted_iota(np.int32, wide.shape, wide.ndim - 1) == column
    return jnp.where(is_column, new[..., None].astype(wide.dtype), wide)


def _gather(node: Op, cuts_of: CutsOf) -> Iterator[Way]:
    params, shape = node.eqn.params, node.inputs[0].aval.shape
    dims, aval = params["dimension_numbers"], node.outputs[0].aval
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    mode = params["mode"] if fills else lax.GatherScatterMode.CLIP
    loose = dict(indices_are_sorted=False, unique_indices=False, mode=mode)

    def work(cut: Cut, column: int, rows: Array, x: Array, indices: Array) -> list[Array]:
        place, is_within = _lookup(_slots(rows, cut, shape)[0], indices[..., column])
        # What is out of bounds is filled in by the tile that has the nearest row.
        local = _replaced(indices, column, jnp.where(is_within, place, -1) if fills else place)
        found = lax.gather_p.bind(x, local, **params | loose)
        batch = [axis for axis in range(aval.ndim) if axis not in dims.offset_dims]
        is_here = lax.broadcast_in_dim(place < x.shape[cut.axis], aval.shape, batch)
        return [lax.select(is_here, found, jnp.zeros_like(found))]

    for column, axis in enumerate(dims.start_index_map):
        is_lookup = params["slice_sizes"][axis] == 1 and avals.is_numpy(aval)
        for cut in cuts_of(shape, axis) if is_lookup else ():
            share = functools.partial(work, cut, column)
            yield Way(node, cut.length, (cut, None), ("add",), work=share)


def _scatter(node: Op, cuts_of: CutsOf) -> Iterator[Way]:
    params, shape = node.eqn.params, node.inputs[0].aval.shape
    dims, mode = params["dimension_numbers"], lax.GatherScatterMode.FILL_OR_DROP
    loose = dict(indices_are_sorted=False, unique_indices=False, mode=mode)

    def work(cut: Cut, column: int, rows: Array, x: Array, indices: Array, new: Array) -> list:
        places, own = _slots(rows, cut, shape)
        place, is_within = _lookup(places, indices[..., column])
        local = _replaced(indices, column, jnp.where(is_within, place, -1))
        updated = node.eqn.primitive.bind(x, local, new, **params | loose)
        return [jnp.take(updated, own, cut.axis, mode="clip")]

    for column, axis in enumerate(dims.scatter_dims_to_operand_dims):
        if axis in dims.inserted_window_dims and params["mode"] != lax.GatherScatterMode.CLIP:
            for cut in cuts_of(shape, axis):
                tile = functools.partial(work, cut, column)
                yield Way(node, cut.length, (cut, None, None), (cut,), work=tile)


_RULES = {
    "iota": _iota,
    "random_bits": _random_bits,
    "slice": _slice,
    "rev": _rev,
    "pad": _pad,
    "concatenate": _concatenate,
    "gather": _gather,
    "scatter": _scatter,
}
