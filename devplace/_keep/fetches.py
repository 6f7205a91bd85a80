"""What a fetch is, and which values are only a fetch in another form.

Such a value should never be kept for a backward pass, which can fetch it again. An activation
should, though it too depends on the weights. A value's `Makeup` tells the two apart:

    w = transfer(ws[i], "gpu")     # Made from one fetch.
    v = jnp.cumsum(w * scale)      # Made from that fetch and a scalar, so it stands for the fetch.
    h = jnp.tanh(h @ v)            # Making it again takes something of its own size: an activation.

The rule is the same for a jaxpr (`keeping.py`) and for the splitter's graph.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from devplace._compat.types import Eqn
from devplace._core import avals, operations, survey
from devplace._core.prices import DESKTOP
from devplace._core.sites import Site
from devplace._core.survey import Contents

SCALAR_BYTES = 64
"""An index, a key or a scale is no larger than this."""

_GROWTH = 4
_MOST_FETCHES = 4
"""A value stands for this many times its largest fetch at most, as all are held at once."""
_MOST_STEPS = 40
LONGEST_CHAIN = 12
"""The most operations in a row by which one activation is computed again from others."""


def is_fetch(start: Site | None, end: Site | None) -> bool:
    """Whether a transfer goes from the CPU to an accelerator. With no `start`, whether it may."""
    return end is not None and not (end.is_cpu or end.memory) and (start is None or start.is_cpu)


def is_repeatable(eqn: Eqn, contents: Contents) -> bool:
    return not eqn.effects and contents.primitives.isdisjoint(operations.UNREPEATABLE)


def is_quicker_than_moving(contents: Contents, nbytes: int) -> bool:
    """Whether a CPU does some work before so many bytes could go to an accelerator and back."""
    return DESKTOP.work(contents.cost, 0, on_cpu=True) <= 2 * nbytes / DESKTOP.link


class Makeup(NamedTuple):
    """What it would take to make a value again."""

    fetches: frozenset[tuple[Hashable, int]] = frozenset()
    """The fetches to repeat, each as its value and its bytes."""
    needs: int = 0
    """The bytes of the largest value that must be kept on an accelerator meanwhile."""
    steps: int = 0
    """The longest run of operations to repeat. With 0, the value itself must be kept."""

    @property
    def largest_fetch(self) -> int:
        return max((nbytes for _, nbytes in self.fetches), default=0)


FREE = Makeup()
"""For a value that costs nothing to keep: it is alive anyway, or it waits on the CPU."""


def fetched(value: Hashable, nbytes: int) -> Makeup:
    return Makeup(frozenset({(value, nbytes)}), steps=1)


def of_results(eqn: Eqn, contents: Contents, operands: Sequence[Makeup]) -> list[Makeup]:
    """The makeup of each result of an equation that is not a transfer."""
    sizes = [avals.nbytes(v.aval) for v in eqn.outvars]
    needs, kept = max([0, *(m.needs for m in operands)]), [Makeup(needs=size) for size in sizes]
    if needs >= max(sizes, default=0):
        return kept
    fetches = frozenset().union(*(m.fetches for m in operands))
    again = Makeup(fetches, needs, 1 + max([0, *(m.steps for m in operands)]))
    total, largest = sum(nbytes for _, nbytes in fetches), again.largest_fetch
    if again.steps > _MOST_STEPS or total > _MOST_FETCHES * largest:
        return kept
    # A product is as cheap as light work if it is much larger than its factors, as in LoRA.
    is_low_rank = eqn.primitive.name == "dot_general" and _GROWTH * avals.total(eqn.invars) <= sum(
        sizes
    )
    if not (is_low_rank or survey.is_light(eqn, contents)):
        # Heavy work is repeated only if it turns one layer's weights into others, as an inverse
        # or a rotation does. If it reads an activation or further layers, it is the network itself.
        read = max([0, *(avals.nbytes(v.aval) for v in eqn.invars)])
        is_on_weights = needs <= SCALAR_BYTES and max(total, read) <= 2 * largest
        if not (is_on_weights and largest <= 2 * max(sizes) and is_repeatable(eqn, contents)):
            return kept
    return [again if needs < makeup.needs else makeup for makeup in kept]
