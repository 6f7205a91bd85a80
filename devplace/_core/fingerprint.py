"""Hashable keys that are equal for equations that compute the same thing."""

import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from devplace._compat import jaxprs
from devplace._compat.types import Atom, Aval, Eqn, Jaxpr
from devplace._core import avals

# Derivative rules are fresh closures at each trace, and compiled code does not depend on them.
_DERIVATIVE_RULES = {
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
}

_INEXACT = float | complex | np.inexact

_known: weakref.WeakKeyDictionary[Jaxpr, "Fingerprint"] = weakref.WeakKeyDictionary()


class Fingerprint:
    """A nested key that is hashed once."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, *parts: object) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Fingerprint) and self._parts == other._parts)


def of_constant(value: object, aval: Aval) -> Hashable:
    if avals.is_array(aval) and not avals.is_key(aval) and not avals.is_table(value, aval):
        return aval, np.asarray(value).tobytes()
    return object()


def of_operation(eqn: Eqn) -> Hashable:
    """The key of an equation apart from its operands."""
    ignored = _DERIVATIVE_RULES.get(eqn.primitive.name, ())
    params = [(name, _of_param(p)) for name, p in eqn.params.items() if name not in ignored]
    return eqn.primitive, eqn.ctx, tuple(params)


def _of_param(param: object) -> Hashable:
    if jaxprs.is_jaxpr(param):
        return _of_jaxpr(param)
    if isinstance(param, tuple):
        return tuple(map(_of_param, param))
    try:
        hash(param)
    except TypeError:
        return object()
    # 0.0 equals -0.0, but they do not compute the same.
    return param.__class__, repr(param) if isinstance(param, _INEXACT) else param


def _of_jaxpr(jaxpr: Jaxpr) -> Hashable:
    if jaxpr not in _known:
        consts = zip(getattr(jaxpr, "consts", ()), jaxpr.constvars, strict=False)
        _known[jaxpr] = Fingerprint(
            tuple(of_constant(value, v.aval) for value, v in consts),
            of_wiring([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars),
            tuple(map(of_operation, jaxpr.eqns)),
        )
    return _known[jaxpr]


def of_wiring(inputs: Sequence[Atom], eqns: Sequence[Eqn], outputs: Sequence[Atom]) -> Hashable:
    """The key of which equation reads what."""
    numbers = {id(v): i for i, v in enumerate([*inputs, *(v for eqn in eqns for v in eqn.outvars)])}

    def read(atoms: Sequence[Atom]) -> Hashable:
        return tuple(
            numbers[id(a)] if id(a) in numbers else of_constant(a.val, a.aval) for a in atoms
        )

    return tuple(v.aval for v in inputs), tuple(read(eqn.invars) for eqn in eqns), read(outputs)
