"""What the weights in a tile's sum share is applied once, to the sum.

    sum(x * (q - 8) * scale)    ->    (sum(x * q) - 8 * sum(x)) * scale

That leaves three instructions for a vector of 4-bit weights, where there were five. An offset comes
out only from numbers of a few bits, since for others the two sums could be large and cancel.
"""

import math
from typing import NamedTuple

import numpy as np

from devplace._kernels.dot import numbers, tuning
from devplace._kernels.dot.numbers import FLOAT
from devplace._kernels.dot.terms import Term
from devplace._kernels.dot.traversal import Tiling

_LARGEST = 16


class Factors(NamedTuple):
    """A weight as `(own + offset) * scale`."""

    own: Term
    offset: Term | None
    scale: Term | None


def factors_of(tiling: Tiling) -> Factors:
    steps = {loop.digit: loop.step for loop in tiling.loops}
    steps[tiling.lane] = -(-steps[tiling.lane] // tuning.LANES)

    def is_shared(*terms: Term | None) -> bool:
        """Whether it saves more than it costs, which is once more for each row."""
        digits = tiling.summed.difference(*(term.digits for term in terms if term))
        return math.prod(steps[d] for d in digits) > 2 * steps[tiling.rows]

    own, scale = tiling.weight, None
    if own.name == "mul" and numbers.is_float(own.dtype):
        pairs = (own.operands, own.operands[::-1])
        own, scale = next(((a, b) for a, b in pairs if is_shared(b)), (own, None))
    total = own.operands[0] if _is_made_real(own) else own
    if total.name in ("add", "sub") and (numbers.is_float(total.dtype) or _unwrapped(total)):
        number, offset = total.operands
        is_small = max(map(abs, _bounds(number))) <= _LARGEST
        if is_small and is_shared(offset, scale) and tiling.rows.size == 1:
            offset = Term("convert_element_type", FLOAT, (offset,))
            negated = Term("neg", FLOAT, (offset,), ())
            return Factors(number, offset if total.name == "add" else negated, scale)
    return Factors(own, None, scale)


def _is_made_real(term: Term) -> bool:
    return term.name == "convert_element_type" and numbers.is_float(term.dtype)


def _bounds_of_type(dtype: np.dtype) -> tuple[float, float]:
    if numbers.is_float(dtype):
        return -math.inf, math.inf
    low = -(2 ** (numbers.bits(dtype) - 1)) if numbers.is_signed(dtype) else 0
    return low, low + 2 ** numbers.bits(dtype) - 1


def _bounds(term: Term) -> tuple[float, float]:
    """The least and the most that a term can be."""
    return _unwrapped(term) or _bounds_of_type(term.dtype)


def _unwrapped(term: Term) -> tuple[float, float] | None:
    """A term's bounds, if its operands' tell them and they fit its type."""
    parts = [*map(_bounds, term.operands)]
    lows, highs = [low for low, _ in parts], [high for _, high in parts]
    if term.name == "constant":
        low = high = float(np.frombuffer(term.detail, term.dtype)[0])
    elif term.name in ("choice", "convert_element_type") and term.dtype != np.bool_:
        low, high = min(lows), max(highs)
    elif term.name == "add":
        low, high = sum(lows), sum(highs)
    elif term.name == "sub":
        low, high = lows[0] - highs[1], highs[0] - lows[1]
    elif term.name == "and" and max(lows) >= 0:
        low, high = 0, min(high for low, high in parts if low >= 0)
    elif term.name == "shift_right_logical" and min(lows) >= 0:
        low, high = 0, int(highs[0]) >> int(lows[1])
    else:
        return None
    least, most = _bounds_of_type(term.dtype)
    return (low, high) if least <= low and high <= most else None
