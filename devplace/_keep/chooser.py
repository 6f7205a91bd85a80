"""The chooser: whether to keep a value for a later reader, or make it again.

A backward pass may need both `y = tanh(x)` and `z = 1 - y`. Keeping `y` alone is enough:

    options = {y: Options(keep=4e-6), z: Options(keep=4e-6, again=Step("sub", [y], 1e-7))}
    choose([y, z], options.get)    # {y: Way.KEEP, z: Way.AGAIN}

In general this is a minimum cut between what cannot be made again and what is needed. The chooser
knows nothing of JAX. Its callers price their values in seconds, and apply its answer:
`_on/residuals.py` to jaxprs, and `_split/memory/rematerialize.py` and `_split/tune/recompute.py` to
the splitter's graph.
"""

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from devplace._core.sides import SINK, SOURCE, sink_side

V = TypeVar("V", bound=Hashable)

LAST_RESORT = math.inf
"""The price of a choice that is made only if there is no way around it."""


class Step(NamedTuple):
    """An operation that can run again. It is paid for once, however many results it gives."""

    key: Hashable
    """What tells it from other steps. The values that one step makes must give the same key."""
    operands: Sequence[Any]
    seconds: float = 0


class Options(NamedTuple):
    """The ways in which a later reader can have one value."""

    keep: float
    again: Step | None = None


class Way(enum.Enum):
    KEEP = enum.auto()
    AGAIN = enum.auto()


def choose(needed: Iterable[V], options: Callable[[V], Options]) -> dict[V, Way]:
    """The cheapest way to have each needed value, and each value that those are made again from.

    Of equally cheap answers, this is the one that leaves the least to compute.
    """
    values = list(dict.fromkeys(needed))
    offers = {value: options(value) for value in values}
    edges: dict[tuple[Hashable, Hashable], float | None] = {(v, SINK): None for v in values}
    # What ends up on the sink's side is used by the reader. Cutting the edge into a value keeps the
    # value, and cutting the edge into a step runs the step. No other edge can be cut.
    for value in values:  # The list grows meanwhile.
        keep, step = offers[value]
        maker = (SOURCE, step.key) if step else SOURCE
        edges[maker, value] = keep
        if step is None:
            continue
        edges[SOURCE, maker] = step.seconds
        for operand in step.operands:
            edges[operand, maker] = None
            if operand not in offers:
                offers[operand] = options(operand)
                values.append(operand)

    has_steps = any(offer.again for offer in offers.values())
    late = sink_side(edges) if has_steps else set(values)
    again = {v for v, (_, step) in offers.items() if step and (SOURCE, step.key) in late}
    return {v: Way.AGAIN if v in again else Way.KEEP for v in values if v in late}
