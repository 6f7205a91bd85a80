"""Write a fusion as a loop over its tiles.

    y, s = zeros, 0
    y[96:100], s = ...                                # The rows that are left over come first.
    for i in range(6):
        h = tanh(x[16 * i : 16 * i + 16] @ a)
        y[16 * i : 16 * i + 16], s = h @ b, s + h.sum(0)

Narrow floats are summed in float32, and a long sum carries its rounding errors along.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._compat import arrays, jaxprs
from devplace._compat.types import Array, Aval
from devplace._core import avals
from devplace._core.codec import codec_for
from devplace._core.errors import Source
from devplace._split import rows
from devplace._split.graph import Graph, Loop, Node, Op, Reason, Role, RowOp, Value
from devplace._split.tile.cuts import INTO, SAME, Cut, Shifts, Way, count_of, is_narrow, operands_of
from devplace._split.tile.fusion import Fusion, Step, Tile
from devplace._split.walks import renamed, walk

_SHORT_SUM = 32
"""Up to this many shares are added plainly, as XLA adds that many elements at a time."""


class Tiling(NamedTuple):
    """What a plan says of a loop over tiles."""

    aval: Aval
    """The type of the largest array that it cuts."""
    axis: int
    rows: int
    length: int
    source: Source

    def as_data(self) -> dict[str, object]:
        counts = {"axis": self.axis, "rows": self.rows, "length": self.length}
        return {"type": avals.describe(self.aval), **counts, "lines": [str(self.source)]}


class Tiles(Loop):
    """A loop that tiling made. What its body reads whole is the same for all trips."""

    tiling: Tiling


def tilings_of(nodes: Sequence[Node]) -> tuple[Tiling, ...]:
    return tuple(node.tiling for node in walk(nodes) if isinstance(node, Tiles))


def loop_for(fusion: Fusion, count: int) -> list[Node]:
    """The nodes that compute a fusion's results, `count` rows at a time."""
    tiles = ((tile, step.way.node) for step in fusion.steps for tile in _touched(step))
    largest, node = max(tiles, key=lambda pair: (pair[0].value.nbytes, pair[1].contents.cost))
    like = Node(inputs=(), outputs=(), source=node.source, site=node.site, reason=Reason.HOME)
    like = like.replace(backward=any(s.way.node.backward for s in fusion.results.values()))
    trips, left = divmod(fusion.length, count)
    results = [_Result(v, step, trips) for v, step in fusion.results.items()]

    outside = _Writer(like)
    state = [result.start(outside) for result in results]
    if left:
        start = rows.literal(trips * count, jax.core.ShapedArray((), np.int32))
        state = _Trip(outside, fusion, start, left).advance(results, state)
    inside, index = _Writer(like), Value(jax.core.ShapedArray((), np.int32))
    carries, ends = ([[Value(v.aval) for v in values] for values in state] for _ in range(2))
    (start,) = inside.add(lambda i: i * np.int32(count), index)
    made = _Trip(inside, fusion, start, count).advance(results, carries)
    body = Graph(params=(*_flat(carries), index), nodes=(*inside.nodes,), results=_flat(made))
    tiling = Tiling(largest.value.aval, largest.cut.axis, count, fusion.length, node.source)
    like = like.replace(inputs=_flat(state), outputs=_flat(ends))
    outside.nodes.append(Tiles(**vars(like), graphs=(body,), length=trips, tiling=tiling))
    names = {
        result.end(outside, end): result.value for result, end in zip(results, ends, strict=True)
    }
    return [_with_outputs(renamed(node, names), names) for node in outside.nodes]


def _touched(step: Step) -> list[Tile]:
    return [*step.writes(), *(tile for tile in step.reads() if isinstance(tile, Tile))]


def _flat(groups: Sequence[Sequence[Value]]) -> tuple[Value, ...]:
    return tuple(value for group in groups for value in group)


def _with_outputs(node: Node, names: Mapping[Value, Value]) -> Node:
    return node.replace(outputs=tuple(names.get(v, v) for v in node.outputs))


class _Writer:
    """Collects nodes, which have the line and the site of the one that they are `like`."""

    def __init__(self, like: Node) -> None:
        self.like, self.nodes = like, list[Node]()

    def add(self, function: Callable[..., Any], *inputs: Value) -> list[Value]:
        nodes, outputs = rows.traced(function, inputs, self.like)
        self.nodes += nodes
        return outputs

    def copy(self, node: Node) -> None:
        """Add a node as part of this loop. It no longer takes or puts a scan's whole row."""
        node = node.replace(after=(), backward=self.like.backward)
        self.nodes += (
            rows.spelled_out(node.replace(role=Role.WORK)) if isinstance(node, RowOp) else [node]
        )


class _Trip:
    """Writes the work on `count` rows from `start` on."""

    def __init__(self, writer: _Writer, fusion: Fusion, start: Value, count: int) -> None:
        self.writer, self.start, self._fusion, self._count = writer, start, fusion, count
        self.tiles: dict[Tile, Value] = {}
        self._numbers: dict[Shifts, Value] = {}

    def advance(self, results: list["_Result"], state: list[list[Value]]) -> list[list[Value]]:
        old = {result.value: values for result, values in zip(results, state, strict=True)}
        makers, new = {result.value: result for result in results}, dict[Value, list[Value]]()
        for step in self._fusion.steps:
            way = step.way
            inputs = [self._tile(x) if isinstance(x, Tile) else x for x in step.reads()]
            mine = [v for v in way.node.outputs if v in makers and makers[v].step == step]
            if way.results == (INTO,):
                inputs[0] = old[way.node.outputs[0]][0]
            made = dict(zip(way.node.outputs, self._work(way, inputs, step.shifts), strict=True))
            self.tiles |= {tile: made[tile.value] for tile in step.writes()}
            new |= {v: makers[v].advance(self, old[v], made[v]) for v in mine}
        return [new[result.value] for result in results]

    def numbers(self, shifts: Shifts) -> Value:
        """The numbers of a tile's rows. Some may lie beyond its array's ends."""
        if shifts not in self._numbers:
            add = self.writer.add
            if shifts:
                found = add(shifts[-1].of, self.numbers(shifts[:-1]))
            else:
                found = add(lambda start: start + lax.iota(np.int32, self._count), self.start)
            (self._numbers[shifts],) = found
        return self._numbers[shifts]

    def _nearest(self, shifts: Shifts) -> Value:
        """The same, with the nearest row in place of each that is not there."""
        if not shifts:
            return self.numbers(shifts)
        last = shifts[-1].length - 1
        return self.writer.add(lambda rows: jnp.clip(rows, 0, last), self.numbers(shifts))[0]

    def _tile(self, tile: Tile) -> Value:
        if tile not in self.tiles:
            if tile in self._fusion.parts:
                wide, start = self._fusion.parts[tile]
                cut = tile.cut._replace(length=count_of(wide.shifts, self._count))
                source, where = self.tiles[wide], rows.literal(start, self.start.aval)
            else:
                cut, source = tile.cut, tile.value
                where = self._nearest(tile.shifts) if tile.shifts else self.start
            take = functools.partial(_take, cut, count_of(tile.shifts, self._count))
            (self.tiles[tile],) = self.writer.add(take, source, where)
        return self.tiles[tile]

    def _work(self, way: Way, inputs: Sequence[Value], shifts: Shifts) -> Sequence[Value]:
        node, writer, count = way.node, self.writer, count_of(shifts, self._count)
        if way.work:
            numbers = self.numbers if way.has_halo else self._nearest
            return writer.add(way.work, numbers(shifts), *inputs)
        if isinstance(node, Op) and way.results == ("add",) and is_narrow(node.outputs[0].aval):
            return writer.add(functools.partial(_widely, node), *inputs)
        if isinstance(node, Op):
            writer.copy(_resized(node, way, inputs, count))
        else:
            names = dict(zip(operands_of(node), inputs, strict=True))
            given, nearest = inputs[: len(node.inputs)], self._nearest(shifts)
            writer.copy(self._control(node, way.inside, names, given, nearest))
        return writer.nodes[-1].outputs

    def _control(
        self,
        node: Node,
        inside: Mapping[Node, Way],
        names: dict[Value, Value],
        inputs: Sequence[Value],
        numbers: Value,
    ) -> Node:
        """A loop or a branch for a tile. `names` has the new values for the old."""
        bodies = []
        for body in node.bodies:
            types = [*map(_type_for, body.params, inputs), *(v.aval for v in body.params[-1:])]
            names |= {old: Value(aval) for old, aval in zip(body.params, types, strict=False)}
            writer = _Writer(self.writer.like)
            for inner in body.nodes:
                given, way = [names.get(v, v) for v in inner.inputs], inside.get(inner)
                if way and way.work:
                    made: Sequence[Value] = writer.add(way.work, numbers, *given)
                else:
                    if inner.bodies:
                        new = self._control(inner, inside, names, given, numbers)
                    elif way and isinstance(inner, Op):
                        new = _resized(inner, way, given, numbers.aval.size)
                    else:
                        new = inner.again(given)
                    writer.copy(new)
                    made = new.outputs
                names.update(zip(inner.outputs, made, strict=True))
            params, results = ([names.get(v, v) for v in x] for x in (body.params, body.results))
            bodies.append(Graph(params=(*params,), nodes=(*writer.nodes,), results=(*results,)))
        outputs = (Value(_type_for(*pair)) for pair in zip(node.outputs, results, strict=True))
        return node.replace(inputs=(*inputs,), outputs=(*outputs,), graphs=(*bodies,))


def _resized(node: Op, way: Way, inputs: Sequence[Value], count: int) -> Op:
    axes = tuple(c.axis if isinstance(c, Cut) else None for c in (*way.operands, *way.results))
    sizes = (cut.size(value.aval.shape, count) for value, cut in way.cuts().items())
    return rows.on_part(node, axes, inputs, next(sizes, 0))


def _type_for(old: Value, tile: Value) -> Aval:
    return old.aval.update(shape=tile.aval.shape)


def _spread(cut: Cut, shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """The shape in which a cut's rows are an axis of their own, and that axis."""
    is_simple = shape[cut.axis] == cut.length
    return ((*shape,), cut.axis) if is_simple else (cut.spread((*shape,)), cut.axis + 1)


def _corner(start: Array, axis: int, rank: int) -> list[Any]:
    return [start if i == axis else np.int32(0) for i in range(rank)]


def _take(cut: Cut, count: int, x: Array, where: Array) -> Array:
    """The rows from a start on, or those that have some numbers."""
    shape, axis = _spread(cut, x.shape)
    if where.ndim:
        others = tuple(i for i in range(len(shape)) if i != axis)
        dims = lax.GatherDimensionNumbers(others, (axis,), (axis,))
        sizes, indices = (*shape[:axis], 1, *shape[axis + 1 :]), lax.expand_dims(where, [1])
        tile = lax.gather(lax.reshape(x, shape), indices, dims, sizes, mode="clip")
    else:
        sizes, corner = (*shape[:axis], count, *shape[axis + 1 :]), _corner(where, axis, len(shape))
        tile = lax.dynamic_slice(lax.reshape(x, shape), corner, sizes, allow_negative_indices=False)
    size = cut.size(x.shape, count)
    return lax.reshape(tile, (*x.shape[: cut.axis], size, *x.shape[cut.axis + 1 :]))


def _widely(node: Op, *operands: Array) -> Sequence[Array]:
    """A tile's share of a narrow sum, in float32."""
    params = node.eqn.params
    if "preferred_element_type" in params:
        params = params | {"preferred_element_type": np.dtype(np.float32)}
    else:
        operands = tuple(x.astype(np.float32) for x in operands)
    return jaxprs.apply(node.eqn.primitive, operands, params)


class _Result:
    """How a loop builds up one kept value: in what it starts, is carried and ends."""

    def __init__(self, value: Value, step: Step, trips: int) -> None:
        self.value, self.step, aval, node = value, step, value.aval, step.way.node
        self._cut, self._join = step.way.cuts().get(value), step.way.shares().get(value)
        if self._join == "add" and aval.dtype == bool:
            self._join = "bitwise_or"
        self._type = aval.update(weak_type=False)
        if self._cut:
            self._type = self._type.update(shape=_spread(self._cut, aval.shape)[0])
        elif self._join == "add" and is_narrow(aval):
            self._type = self._type.update(dtype=np.dtype(np.float32))
        is_sum = isinstance(node, Op) and node.name == "reduce_sum" and self._join == "add"
        is_exact = not is_sum or not jnp.issubdtype(aval.dtype, jnp.inexact)
        self._is_compensated = trips > _SHORT_SUM and not is_exact

    def start(self, writer: _Writer) -> list[Value]:
        if self._join == INTO:
            return [self.step.way.node.inputs[0]]
        if self._join in (None, SAME, "add", "bitwise_or", "bitwise_xor"):
            return writer.add(codec_for(self._type).zeros) * (1 + self._is_compensated)
        return writer.add(lambda: jnp.full(self._type.shape, self._identity(), self._type.dtype))

    def _identity(self) -> Any:
        dtype = self._type.dtype
        if self._join in ("mul", "bitwise_and"):
            return np.ones((), dtype) if self._join == "mul" else ~np.zeros((), dtype)
        if dtype.kind == "b":
            return self._join == "min"
        if jnp.issubdtype(dtype, jnp.integer):
            return np.array(
                getattr(jnp.iinfo(dtype), "max" if self._join == "min" else "min"), dtype
            )
        sign = 1 if self._join == "min" else -1
        infinity = np.array(sign * np.inf).astype(dtype)  # Some of the narrowest floats have none.
        return infinity if np.isinf(infinity) else sign * jnp.finfo(dtype).max

    def advance(self, trip: _Trip, old: list[Value], new: Value) -> list[Value]:
        if self._join in (INTO, SAME):
            return [new]
        if self._cut:
            return trip.writer.add(self._put, *old, new, trip.start)
        return trip.writer.add(_compensated if self._is_compensated else self._joined, *old, new)

    def _put(self, whole: Array, tile: Array, start: Array) -> Array:
        axis = _spread(self._cut, self.value.aval.shape)[1] if self._cut else 0
        tile = tile.reshape(*whole.shape[:axis], -1, *whole.shape[axis + 1 :])
        corner = _corner(start, axis, whole.ndim)
        return lax.dynamic_update_slice(whole, tile, corner, allow_negative_indices=False)

    def _joined(self, total: Array, share: Array) -> Array:
        return getattr(lax, self._join or "add")(total, share.astype(total.dtype))

    def end(self, writer: _Writer, state: list[Value]) -> Value:
        aval = self.value.aval

        def finished(x: Array, error: Array | None = None) -> Array:
            x = x if error is None else jnp.where(jnp.isfinite(x), x + error, x)
            is_same = (x.dtype, jax.typeof(x).weak_type) == (aval.dtype, aval.weak_type)
            return lax.reshape(x if is_same else arrays.with_type(x, aval), aval.shape)

        return writer.add(finished, *state)[0]


def _compensated(total: Array, error: Array, share: Array) -> list[Array]:
    """Knuth's two-sum: the new total, and all that rounding has dropped from it so far."""
    new = total + share
    added = new - total
    return [new, error + ((total - (new - added)) + (share - added))]
