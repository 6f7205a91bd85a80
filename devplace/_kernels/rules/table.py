"""The table of rules, by the name of the primitive."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from devplace._compat.types import Aval, Eqn, Params
from devplace._core import avals
from devplace._kernels import vector
from devplace._kernels.matrix import Array


class Call(NamedTuple):
    """One equation, for one matrix."""

    params: Params
    operands: Sequence[Array]
    shared: Sequence[bool]
    """For each operand, whether it is the same in all lanes."""
    shapes: Sequence[tuple[int, ...]]
    """Those of the results."""
    dtype: np.dtype
    """That of the first result."""
    needed: Sequence[bool]


Results = Sequence[Array | None]
Write = Callable[[Call], Results]


class Rule(NamedTuple):
    write: Write
    kinds: str
    """The kinds of operand that it takes, in NumPy's letters."""
    accepts: Callable[[Eqn], bool]
    overwrites: bool
    """Whether it works in place on its first operand, which nothing else may then need."""


RULES: dict[str, Rule] = {}


def rule(
    *names: str,
    kinds: str = "bifc",
    accepts: Callable[[Eqn], bool] = lambda eqn: True,
    overwrites: bool = False,
) -> Callable[[Write], Write]:
    def register(write: Write) -> Write:
        RULES.update(dict.fromkeys(names, Rule(write, kinds, accepts, overwrites)))
        return write

    return register


def holds(aval: Aval) -> bool:
    """Whether a kernel can hold a value of this type."""
    if not (avals.is_array(aval) and isinstance(aval.dtype, np.dtype)):
        return False
    is_sized = all(isinstance(n, int) and n > 0 for n in aval.shape)
    return is_sized and vector.real_type(aval.dtype) in vector.ELEMENTS


def has_rule(eqn: Eqn) -> bool:
    """Whether a kernel can do this equation, with these types and parameters."""
    found = RULES.get(eqn.primitive.name)
    if found is None or not all(holds(v.aval) for v in (*eqn.invars, *eqn.outvars)):
        return False
    return all(v.aval.dtype.kind in found.kinds for v in eqn.invars) and found.accepts(eqn)
