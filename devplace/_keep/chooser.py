"""The chooser: whether to keep a value for a later reader, park it, or make it again.

A backward pass may need both `y = tanh(x)` and `z = 1 - y`. Keeping `y` alone is enough:

    options = {y: Options(Cost(held=400)), z: Options(Cost(held=400), Step("sub", [y]))}
    choose([y, z], options.get)    # {y: Way.KEEP, z: Way.AGAIN}

In general this is a minimum cut between what cannot be made again and what is needed. The chooser
knows nothing of JAX. Its callers describe their values, and apply its answer: `_on/residuals.py`
to jaxprs, and `_split/place/remaking.py` and `_split/tune/recompute.py` to the splitter's graph.
"""

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from devplace._core.sides import SINK, SOURCE, sink_side

V = TypeVar("V", bound=Hashable)


class Cost(NamedTuple):
    """What a choice uses up."""

    held: float = 0
    """Bytes that stay in the memory which is short."""
    moved: float = 0
    """Bytes that cross between devices."""
    flops: float = 0


LAST_RESORT = Cost(held=math.inf)
"""The cost of a choice that is made only if there is no way around it."""


class Prices(NamedTuple):
    """The price of one unit of each field of `Cost`. Only their ratios matter.

    By default, freeing a byte is worth moving 16, or 10,000 flops.
    """

    held: float = 1
    moved: float = 1 / 16
    flops: float = 1e-4

    def of(self, cost: Cost | None) -> float:
        if cost is None:
            return math.inf
        return self.held * cost.held + self.moved * cost.moved + self.flops * cost.flops


class Step(NamedTuple):
    """An operation that can run again. It is paid for once, however many results it gives."""

    key: Hashable
    """What tells it from other steps. The values that one step makes must give the same key."""
    operands: Sequence[Any]
    cost: Cost = Cost()


class Options(NamedTuple):
    """The ways in which a later reader can have one value."""

    keep: Cost
    again: Step | None = None
    park: Cost | None = None


class Way(enum.Enum):
    KEEP = enum.auto()
    PARK = enum.auto()
    AGAIN = enum.auto()


def choose(
    needed: Iterable[V], options: Callable[[V], Options], prices: Prices | None = None
) -> dict[V, Way]:
    """The cheapest way to have each needed value, and each value that those are made again from.

    Of equally cheap answers, this is the one that leaves the least to compute.
    """
    prices = prices or Prices()
    values = list(dict.fromkeys(needed))
    offers = {value: options(value) for value in values}
    edges: dict[tuple[Hashable, Hashable], float | None] = {(v, SINK): None for v in values}
    # What ends up on the sink's side is used by the reader. Cutting the edge into a value keeps the
    # value, and cutting the edge into a step runs the step. No other edge can be cut.
    for value in values:  # The list grows meanwhile.
        keep, step, park = offers[value]
        maker = (SOURCE, step.key) if step else SOURCE
        edges[maker, value] = min(prices.of(keep), prices.of(park))
        if step is None:
            continue
        edges[SOURCE, maker] = prices.of(step.cost)
        for operand in step.operands:
            edges[operand, maker] = None
            if operand not in offers:
                offers[operand] = options(operand)
                values.append(operand)

    has_steps = any(offer.again for offer in offers.values())
    late = sink_side(edges) if has_steps else set(values)
    ways = {}
    for value in filter(late.__contains__, values):
        keep, step, park = offers[value]
        if step and (SOURCE, step.key) in late:
            ways[value] = Way.AGAIN
        else:
            ways[value] = Way.PARK if prices.of(park) < prices.of(keep) else Way.KEEP
    return ways
