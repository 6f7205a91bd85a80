"""What the residuals of a jaxpr cost, in the three cases where JAX's own choice is a poor one.

JAX keeps whatever its derivative rules read. That is right when keeping is free. Each function
here gives the chooser's `Options` for the values of a forward pass in a case where it is not:

    through_home       under a foreign jit, a region's residuals go home and come back
    to_park            with `residuals=`, they go to another device and come back
    without_fetched    they include weights that were fetched, one layer at a time
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from devplace._compat import jaxprs, transforms
from devplace._compat.types import Atom, Eqn, Jaxpr
from devplace._core import avals, liveness, operations, survey
from devplace._core.operations import Kind
from devplace._core.prices import DESKTOP
from devplace._core.primitives import transfer_p
from devplace._core.sites import Site
from devplace._core.survey import Trait
from devplace._keep import fetches
from devplace._keep.chooser import LAST_RESORT, Options, Step, Way, choose
from devplace._keep.fetches import FREE, Makeup

_FAR_LARGER = 4
"""A residual of this many times the region's inputs and outputs together does not go home."""
_FAR_LARGER_IN_ALL = 16
_NEGLIGIBLE_BYTES = 1024


_EVERYDAY_DTYPES = {np.dtype(name) for name in ("bool", "int32", "uint32", "float32")}
_LIGHT_OR_PRODUCTS = operations.LIGHT | operations.named(Kind.PRODUCT)

Choice = dict[Atom, Eqn | None]
"""For each value that the backward pass uses, the equation that it repeats, or None to keep it."""


class Forward:
    """A forward pass. `visible` are its outputs that the rest of the program reads."""

    def __init__(self, jaxpr: Jaxpr, visible: Sequence[Atom]) -> None:
        self.jaxpr = jaxpr
        self.makers = {v: eqn for eqn in jaxpr.eqns for v in eqn.outvars}
        self.boundary = {*jaxpr.invars, *jaxprs.variables(visible)}
        self._constants = set(jaxpr.constvars)

    def varying(self, atoms: Sequence[Atom]) -> list[Atom]:
        return [v for v in jaxprs.variables(atoms) if v not in self._constants]

    def crossing(self, value: Atom) -> float:
        """An input or an output has made one of its two crossings already."""
        return (1 + avals.nbytes(value.aval) * (1 if value in self.boundary else 2)) / DESKTOP.link

    def choose(
        self,
        wanted: Sequence[Atom],
        keep: Callable[[Atom], float],
        again: Callable[[Atom], tuple[Eqn, float] | None],
    ) -> Choice:
        """`again` gives the equation that may compute a value again, and what that costs."""
        eqns = {}

        def options(value: Atom) -> Options:
            found = again(value) if value in self.makers else None
            if found is None:
                return Options(keep(value))
            eqns[value], cost = found
            return Options(keep(value), Step(id(found[0]), self.varying(found[0].invars), cost))

        ways = choose(wanted, options)
        return {v: eqns[v] if way is Way.AGAIN else None for v, way in ways.items()}


def through_home(forward: Forward, wanted: Sequence[Atom], site: Site) -> Choice:
    """Cheap work is done again if less then travels.

    Costly work, such as a decomposition or a loop, is done again only when what it gives is far
    too large, or has a dtype that home may lack.
    """
    boundary = [v.aval for v in forward.boundary if avals.is_array(v.aval)]
    usual = max(sum(map(avals.nbytes, boundary)), _NEGLIGIBLE_BYTES)
    dtypes = _EVERYDAY_DTYPES | {aval.dtype for aval in boundary}

    def keep(value: Atom) -> float:
        is_plain = avals.is_array(value.aval) and not avals.is_key(value.aval)
        is_large = avals.nbytes(value.aval) > _FAR_LARGER * usual
        if is_plain and (is_large or value.aval.dtype not in dtypes):
            return LAST_RESORT
        return forward.crossing(value)

    def again(value: Atom, at_any_cost: bool = False) -> tuple[Eqn, float] | None:
        eqn = forward.makers[value]
        contents, written = survey.survey_eqn(eqn), avals.total(eqn.outvars)
        if not (fetches.is_repeatable(eqn, contents) and contents.targets <= {site}):
            return None
        is_small = fetches.is_quicker_than_moving(contents, written)
        is_cheap = contents.primitives <= (_LIGHT_OR_PRODUCTS if is_small else operations.LIGHT)
        if is_cheap or at_any_cost:
            return eqn, 0.0
        # This is more than sending all of its results, so only a last resort is worse.
        return eqn, 2 * sum(map(forward.crossing, eqn.outvars))

    choice = forward.choose(wanted, keep, again)
    kept = avals.total(value for value, eqn in choice.items() if eqn is None)
    if kept <= _FAR_LARGER_IN_ALL * usual:
        return choice
    return forward.choose(wanted, keep, functools.partial(again, at_any_cost=True))


def to_park(forward: Forward, wanted: Sequence[Atom]) -> Choice:
    """Park the fewest bytes from which light work gives the rest."""
    light = (e for e in forward.jaxpr.eqns if survey.is_light(e, survey.survey_eqn(e)))
    steps = ((forward.varying(eqn.invars), eqn.outvars) for eqn in light)
    cheap = liveness.chains(steps, fetches.LONGEST_CHAIN)
    again = {value: (forward.makers[value], 0.0) for value in cheap}
    return forward.choose(wanted, forward.crossing, again.get)


def without_fetched(forward: Forward, wanted: Sequence[Atom]) -> Choice:
    """Keep nothing that stands for a fetch, nor a scan's stack of such values.

    The backward pass gets a copy of the scan, cut down to what makes that stack. The splitter then
    sees the stack being made and read in one program, and fetches a layer at a time instead.
    """
    found, residuals = _makeups(forward.jaxpr, [FREE] * len(forward.jaxpr.invars)), set(wanted)

    def keep(value: Atom) -> float:
        if found[value].fetches:
            return LAST_RESORT
        return DESKTOP.holding(avals.nbytes(value.aval) if value in forward.makers else 0)

    def can_repeat(value: Atom) -> bool:
        # What JAX chose to save is left alone, unless it is fetched or only a view of an input.
        is_view = operations.of(forward.makers[value].primitive.name).kind is Kind.VIEW
        makeup = found[value]
        return bool(makeup.steps and (makeup.fetches or is_view or value not in residuals))

    @functools.cache
    def step(first: Atom) -> Eqn | None:
        """What to repeat of the equation that has this first output."""
        whole = forward.makers[first]
        outputs = [*filter(can_repeat, whole.outvars)]
        if whole.effects or not outputs:
            return None
        if not survey.bodies(whole):
            return whole
        part = transforms.pruned(forward.jaxpr, whole, outputs)
        primitives = survey.survey_eqn(part).primitives
        if "cond" in primitives:
            # The backward pass must branch on the copy's own tests, or the splitter cannot tell
            # that both take the same arms.
            part, primitives = whole, survey.survey_eqn(whole).primitives
        return None if primitives & operations.UNREPEATABLE - {transfer_p.name} else part

    def again(value: Atom) -> tuple[Eqn, float] | None:
        eqn = step(forward.makers[value].outvars[0])
        if eqn is None or value not in eqn.outvars:
            return None
        is_for_fetch = any(found[v].fetches for v in eqn.outvars)
        if not (can_repeat(value) or is_for_fetch):
            return None
        return eqn, DESKTOP.work(survey.survey_eqn(eqn).cost, 0, on_cpu=False)

    return forward.choose(wanted, keep, again)


def _makeups(jaxpr: Jaxpr, given: Sequence[Makeup]) -> dict[Atom, Makeup]:
    """The makeup of each variable of a jaxpr, given those of its inputs."""
    found = dict.fromkeys(jaxpr.constvars, FREE) | dict(zip(jaxpr.invars, given, strict=True))
    for eqn in jaxpr.eqns:
        operands = [_look_up(v, found) for v in eqn.invars]
        found.update(zip(eqn.outvars, _of_results(eqn, operands), strict=True))
    return found


def _look_up(atom: Atom, found: dict[Atom, Makeup]) -> Makeup:
    return FREE if isinstance(atom, jaxprs.Literal) else found[atom]


def _through(body: Jaxpr, given: Sequence[Makeup]) -> list[Makeup]:
    found = _makeups(body, given)
    return [_look_up(v, found) for v in body.outvars]


def _of_results(eqn: Eqn, operands: list[Makeup]) -> list[Makeup]:
    kept = [Makeup(needs=avals.nbytes(v.aval)) for v in eqn.outvars]
    if eqn.primitive is transfer_p:
        to, source = eqn.params["to"], operands[0]
        if to is None or eqn.params.get("parking"):
            return [source._replace(steps=source.steps + 1)] if source.fetches else kept
        if not fetches.is_fetch(None, to):
            return [FREE]
        # An activation that goes on to another accelerator was not on the CPU.
        is_stored = source.needs < kept[0].needs
        return [fetches.fetched(eqn.outvars[0], kept[0].needs)] if is_stored else kept
    contents, bodies = survey.survey_eqn(eqn), survey.bodies(eqn)
    whole = fetches.of_results(eqn, contents, operands)
    has_fetches = Trait.TRANSFERS in contents.traits or any(m.fetches for m in operands)
    if not (bodies and has_fetches) or any(m.steps for m in whole):
        return whole
    if eqn.primitive.name == "scan":
        first, count = jaxprs.scan_counts(eqn)
        given = [m if m.fetches else FREE for m in operands]
        given[first : first + count] = kept[:count]
        inner = [*kept[:count], *_through(bodies[0], given)[count:]]
    elif eqn.primitive.name == "cond":
        arms = zip(*(_through(arm, operands[1:]) for arm in bodies), strict=True)
        inner = [max(results, key=lambda m: m.largest_fetch) for results in arms]
    elif operations.of(eqn.primitive.name).kind is Kind.CALL:
        inner = _through(bodies[0], operands)
    else:
        return kept
    return [m if m.fetches else other for m, other in zip(inner, kept, strict=True)]
