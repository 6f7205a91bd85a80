"""Which values of a forward pass to keep for the backward pass, and which to compute again.

JAX keeps whatever its derivative rules read. That is right when keeping is free. There are three
cases in which it is not, and each has a function here that finds the cheapest cut.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from devplace._compat import jaxprs, transforms
from devplace._compat.types import Atom, Eqn, Jaxpr
from devplace._core import avals, costs, cuts, operations, survey
from devplace._core.primitives import placed_p, python_p, transfer_p
from devplace._core.sites import Site
from devplace._core.survey import Trait
from devplace._keep.replay import variables
from devplace._split.fetched import is_light

_FAR_LARGER = 4
"""A residual of this many times the region's inputs and outputs together does not go home."""
_FAR_LARGER_IN_ALL = 16
_NEGLIGIBLE_BYTES = 1024
_LONGEST_CHAIN = 12
"""The most operations in a row that are computed again from parked values, all alive at once."""

_COSTLY = operations.DECOMPOSITIONS | {"scan", "while", "pure_callback", "ffi_call"}
_PRODUCTS = {"dot_general", "conv_general_dilated", "sort", "fft"}
_UNREPEATABLE = {python_p.name, transfer_p.name, "rng_uniform"}
_EVERYDAY_DTYPES = {np.dtype(name) for name in ("bool", "int32", "uint32", "float32")}
_VIEWS = frozenset(
    "broadcast_in_dim convert_element_type copy dynamic_slice name reduce_precision reshape rev"
    " slice split squeeze stop_gradient transpose unstack".split()
)


class Forward:
    """A forward pass. `visible` are its outputs that the rest of the program reads."""

    def __init__(self, jaxpr: Jaxpr, visible: Sequence[Atom]) -> None:
        self.jaxpr = jaxpr
        self.makers = {v: eqn for eqn in jaxpr.eqns for v in eqn.outvars}
        self.boundary = {*jaxpr.invars, *variables(visible)}
        self._constants = set(jaxpr.constvars)

    def varying(self, atoms: Sequence[Atom]) -> list[Atom]:
        return [v for v in variables(atoms) if v not in self._constants]

    def crossing_bytes(self, value: Atom) -> int:
        """An input or an output has made one of its two crossings already."""
        return avals.nbytes(value.aval) * (1 if value in self.boundary else 2)

    def cut(
        self,
        wanted: Sequence[Atom],
        maker: Callable[[Atom], Eqn | None],
        price: Callable[[Atom], int],
        is_banned: Callable[[Atom], bool] = lambda _: False,
    ) -> "Choice":
        """`maker(v)` is the equation that may compute a value again. A banned value is kept only
        if there is no way around it.
        """
        fine = sum(map(self.crossing_bytes, [*self.jaxpr.invars, *wanted])) + 1

        def operands(value: Atom) -> list[Atom] | None:
            eqn = maker(value) if value in self.makers else None
            return None if eqn is None else self.varying(eqn.invars)

        kept = cuts.cheapest(wanted, operands, lambda v: 1 + price(v) + fine * is_banned(v))
        return Choice(kept, maker)

    def recipe(self, wanted: Sequence[Atom], choice: "Choice") -> list[Eqn]:
        """The equations that give the wanted values from the kept ones, in their first order."""
        missing, found = set(wanted), dict[int, Eqn]()
        for value in reversed(self.makers):
            eqn = choice.maker(value) if value in missing and value not in choice.kept else None
            if eqn is not None:
                found[id(eqn)] = eqn
                missing.update(self.varying(eqn.invars))
        return [*reversed(found.values())]


class Choice(NamedTuple):
    kept: Collection[Atom]
    maker: Callable[[Atom], Eqn | None]
    """The equation that gives a value that is not kept."""


def is_repeatable(eqn: Eqn) -> bool:
    return not eqn.effects and _UNREPEATABLE.isdisjoint(survey.survey_eqn(eqn).primitives)


def _is_costly(eqn: Eqn) -> bool:
    contents, written = survey.survey_eqn(eqn), sum(avals.nbytes(v.aval) for v in eqn.outvars)
    if not _COSTLY.isdisjoint(contents.primitives):
        return True
    is_product = not _PRODUCTS.isdisjoint(contents.primitives)
    return is_product and contents.cost > costs.FLOPS_PER_BYTE * written


def through_home(forward: Forward, wanted: Sequence[Atom], site: Site) -> Choice:
    """Under a foreign jit, a residual goes from the region's site to home and back.

    So cheap work is done again if less then travels. Costly work, such as a decomposition or a
    loop, is done again only when what it gives is far too large, or has a dtype that home may lack.
    """
    boundary = [v.aval for v in forward.boundary if avals.is_array(v.aval)]
    usual = max(sum(map(avals.nbytes, boundary)), _NEGLIGIBLE_BYTES)
    dtypes = _EVERYDAY_DTYPES | {aval.dtype for aval in boundary}

    def is_banned(value: Atom) -> bool:
        if not avals.is_array(value.aval) or avals.is_key(value.aval):
            return False
        return value.aval.dtype not in dtypes or avals.nbytes(value.aval) > _FAR_LARGER * usual

    @functools.cache
    def any_maker(value: Atom) -> Eqn | None:
        eqn = forward.makers[value]
        return eqn if is_repeatable(eqn) and survey.survey_eqn(eqn).targets <= {site} else None

    forced = set[int]()

    def cheap_maker(value: Atom) -> Eqn | None:
        eqn = any_maker(value)
        is_allowed = eqn and (id(eqn) in forced or is_banned(value) or not _is_costly(eqn))
        return eqn if is_allowed else None

    choice = forward.cut(wanted, cheap_maker, forward.crossing_bytes, is_banned)
    forced.update(id(eqn) for eqn in forward.recipe(wanted, choice) if _is_costly(eqn))
    if forced:  # Their other outputs now come for free.
        choice = forward.cut(wanted, cheap_maker, forward.crossing_bytes, is_banned)
    if sum(avals.nbytes(v.aval) for v in choice.kept) <= _FAR_LARGER_IN_ALL * usual:
        return choice
    return forward.cut(wanted, any_maker, forward.crossing_bytes, is_banned)


def to_park(forward: Forward, wanted: Sequence[Atom]) -> Choice:
    """With `residuals=`, park the fewest bytes from which elementwise work gives the rest."""
    depth: dict[Atom, int] = {}
    for eqn in forward.jaxpr.eqns:
        chain = 1 + max((depth.get(v, 0) for v in variables(eqn.invars)), default=0)
        contents = survey.survey_eqn(eqn)
        is_light = contents.primitives.isdisjoint(_COSTLY | _PRODUCTS) and is_repeatable(eqn)
        if is_light and chain <= _LONGEST_CHAIN:
            depth.update(dict.fromkeys(eqn.outvars, chain if forward.varying(eqn.invars) else 0))
    return forward.cut(
        wanted, lambda v: forward.makers[v] if v in depth else None, forward.crossing_bytes
    )


def without_fetched(forward: Forward, wanted: Sequence[Atom]) -> Choice:
    """Keep nothing that a transfer brought to an accelerator: the backward pass fetches it again.

    That includes the results of light work on such a value, and a scan's stack of them.
    """
    inputs, makers = set(forward.jaxpr.invars), dict[Atom, Eqn]()
    fetched, copies = set[Atom](), set[Atom]()
    for whole in forward.jaxpr.eqns:
        for value in () if whole.effects else whole.outvars:
            can_prune = survey.bodies(whole) and Trait.TRANSFERS in survey.survey_eqn(whole).traits
            eqn = transforms.pruned(forward.jaxpr, whole, value) if can_prune else whole
            operands, only_moves = forward.varying(eqn.invars), _moves(eqn, _is_view)
            is_fetched = _fetches(eqn) or not fetched.isdisjoint(operands)
            others = [v for v in operands if v not in inputs and v not in copies]
            if not only_moves:
                # Work that also reads something as large, or a second fetch, makes activations.
                sizes = sorted(avals.nbytes(v.aval) for v in {*operands} if v in fetched)[:-1]
                rest = sum(sizes) + sum(avals.nbytes(v.aval) for v in others)
                if rest >= avals.nbytes(value.aval) or not _moves(eqn, _is_light):
                    continue
            if is_fetched:
                fetched.add(value)
            elif others:
                continue
            copies.add(value)
            makers[value] = eqn
    return forward.cut(
        wanted,
        makers.get,
        lambda v: 0 if v in inputs else avals.nbytes(v.aval),
        fetched.__contains__,
    )


def _moves(eqn: Eqn, allows: Callable[[Eqn], bool]) -> bool:
    """Whether an equation sends nothing away to stay there, and does only allowed work."""
    if eqn.primitive is transfer_p:
        to = eqn.params["to"]
        return to is None or bool(eqn.params.get("parking")) or _fetches(eqn)
    if eqn.primitive.name == "scan" and allows is not _is_view:
        first, count = jaxprs.scan_counts(eqn)
        if any(v.aval.shape for v in eqn.invars[first : first + count]):
            return False  # It would run the whole network again.
    if eqn.primitive is placed_p or eqn.primitive.name in ("scan", "jit", "closed_call"):
        return all(_moves(inner, allows) for body in survey.bodies(eqn) for inner in body.eqns)
    return is_repeatable(eqn) and allows(eqn)


def _is_view(eqn: Eqn) -> bool:
    """Whether an equation computes nothing but indices."""
    scalars = (avals.is_array(v.aval) and not v.aval.shape for v in (*eqn.invars, *eqn.outvars))
    return not survey.bodies(eqn) and (eqn.primitive.name in _VIEWS or all(scalars))


def _is_light(eqn: Eqn) -> bool:
    return _is_view(eqn) or is_light(eqn, survey.survey_eqn(eqn))


def _fetches(eqn: Eqn) -> bool:
    if eqn.primitive is transfer_p:
        to = eqn.params["to"]
        return to is not None and not (to.is_cpu or to.memory or eqn.params.get("parking"))
    return any(_fetches(inner) for body in survey.bodies(eqn) for inner in body.eqns)
