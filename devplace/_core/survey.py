"""What a jaxpr holds at any depth, so that passes open only the calls that they must.

found = survey(jax.make_jaxpr(lambda a: transfer(jnp.linalg.inv(a), "cpu"))(a))
found.names     # {"lu", "transfer", "inv", "float32", ...}
found.traits    # {Trait.PLACED, Trait.TRANSFERS, Trait.RULES}
"""

import dataclasses
import enum
import functools
import itertools
import weakref
from collections.abc import Hashable, Iterable
from typing import TypeVar

from devplace._compat import jaxprs, sources
from devplace._compat.types import Eqn, Jaxpr, SourceInfo
from devplace._core import avals, operations
from devplace._core.device_puts import puts_of
from devplace._core.primitives import anchor_p, placed_p, python_p, transfer_p
from devplace._core.sites import Site
from devplace._core.tags import UNSUPPORTED, Tag

T = TypeVar("T", bound=Hashable)

_UNKNOWN_LOOP_FLOPS = 1e7
_MOST_PASSES = 100
"""A light scan does at most this many flops for each byte that it is given or gives."""


class Trait(enum.Enum):
    PLACED = "a region, a transfer or a nojit call"
    TRANSFERS = "a transfer"
    TABLES = "a large constant"
    MESHED = "a type that is sharded over a mesh"
    WIDE = "a 64-bit type"
    RULES = "a custom rule, whose code and annotations come to light only when it is applied"


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Contents:
    """A summary of some equations, with all that is nested in them."""

    primitives: frozenset[str] = frozenset()
    scopes: frozenset[str] = frozenset()
    """The `labels` of the equations."""
    targets: frozenset[Site] = frozenset()
    traits: frozenset[Trait] = frozenset()
    unportable: tuple[Eqn, ...] = ()
    """The equations that some platform may be unable to lower."""
    cost: float = 0.0
    """Their flops, by the table of operations."""
    dtypes: frozenset[Hashable] = frozenset()

    @property
    def names(self) -> frozenset[str]:
        """All that `only` can call these equations by."""
        return self.primitives.union(self.scopes, map(str, self.dtypes))

    def may_match(self, tag: Tag) -> bool:
        """Whether anything here can be what a tag's `only` names."""
        only = tag.only or frozenset()
        return UNSUPPORTED in only or not only.isdisjoint(self.names)

    def may_come_to_match(self, tag: Tag) -> bool:
        """The same after any transformation: the derivative of `cholesky` has a solve in it."""
        pairs = itertools.product(self.primitives, tag.only or ())
        return self.may_match(tag) or any(itertools.starmap(operations.may_yield, pairs))


def labels(info: SourceInfo, called: Iterable[Jaxpr] = ()) -> frozenset[str]:
    """The named scopes around an equation, and the functions of JAX's that `only` can name.

    A name such as "svd" is both a function's and a primitive's. It means the primitive.
    """
    found = sources.library_functions(info).union(*map(sources.library_function_of, called))
    functions = itertools.filterfalse(operations.has_row, found)
    return sources.scope_names(info.name_stack).union(functions)


def combine(parts: Iterable[Contents]) -> Contents:
    parts = list(parts)
    return Contents(
        frozenset().union(*(p.primitives for p in parts)),
        frozenset().union(*(p.scopes for p in parts)),
        frozenset().union(*(p.targets for p in parts)),
        frozenset().union(*(p.traits for p in parts)),
        tuple({id(eqn): eqn for p in parts for eqn in p.unportable}.values()),
        sum(p.cost for p in parts),
        frozenset().union(*(p.dtypes for p in parts)),
    )


_surveyed: weakref.WeakKeyDictionary[Jaxpr, Contents] = weakref.WeakKeyDictionary()


def survey(jaxpr: Jaxpr) -> Contents:
    """The contents of an open or closed jaxpr."""
    if jaxpr not in _surveyed:
        constants = [*zip(getattr(jaxpr, "consts", ()), jaxpr.constvars, strict=False)]
        constants += [(v.val, v) for v in jaxpr.outvars if isinstance(v, jaxprs.Literal)]
        tables = any(avals.is_table(value, v.aval) for value, v in constants)
        own = Contents(traits=frozenset({Trait.TABLES} if tables else ()))
        _surveyed[jaxpr] = combine([own, *map(survey_eqn, jaxpr.eqns)])
    return _surveyed[jaxpr]


def bodies(eqn: Eqn) -> list[Jaxpr]:
    """The jaxprs that an equation may run."""
    if eqn.primitive is placed_p:
        return [eqn.params["program"].jaxpr]
    if eqn.primitive.name == "custom_linear_solve":
        return [eqn.params["jaxprs"].solve]
    if nested := list(jaxprs.in_params(eqn.params)):
        return nested
    if expansion := jaxprs.high_expansion(eqn):
        return [expansion]
    call = jaxprs.call_body(eqn, eqn.invars)
    return [] if call is None else [call[0]]


@functools.lru_cache(1024)
def _shared_set(*items: T) -> frozenset[T]:
    """One object for equal sets: each equation has five, and few of them differ."""
    return frozenset(items)


def survey_eqn(eqn: Eqn) -> Contents:
    primitive, nested = eqn.primitive, bodies(eqn)
    targets, traits = _marks(eqn)
    if operations.of(primitive.name).custom_rules and not jaxprs.has_only_jaxs_rules(eqn):
        traits.add(Trait.RULES)
    for v in (*eqn.invars, *eqn.outvars):
        if isinstance(v, jaxprs.Literal) and avals.is_table(v.val, v.aval):
            traits.add(Trait.TABLES)
        if avals.is_meshed(v.aval):
            traits.add(Trait.MESHED)
        if avals.is_wide(v.aval):
            traits.add(Trait.WIDE)
    own = Contents(
        _shared_set(primitive.name),
        _shared_set(*labels(eqn.source_info, jaxprs.in_params(eqn.params))),
        _shared_set(*targets),
        _shared_set(*traits),
        (eqn,) if not nested and jaxprs.has_platform_rule(primitive) else (),
        0.0 if nested else operations.of(primitive.name).flops(eqn),
        _shared_set(*{v.aval.dtype for v in (*eqn.invars, *eqn.outvars) if avals.is_array(v.aval)}),
    )
    if not nested:
        return own
    whole = combine([own, *map(survey, nested)])
    if primitive.name in operations.LOOPS:
        return dataclasses.replace(whole, cost=flops_of_loop(whole.cost, eqn.params.get("length")))
    return whole


def flops_of_loop(body: float, trips: object) -> float:
    """One whose length is unknown counts as slow."""
    return trips * (body + 100) if isinstance(trips, int) else max(body, _UNKNOWN_LOOP_FLOPS)


def is_light(eqn: Eqn, contents: Contents) -> bool:
    """Whether an equation takes about as long as reading its operands and writing its results.

    Such work may be done twice, or on whichever side its arrays are. Besides what the table of
    operations calls light, that is a short scan of such work, or a product that sums or scales.
    """
    heavy = contents.primitives - operations.LIGHT
    if eqn.effects or not heavy:
        return not eqn.effects
    if heavy == {"scan"}:
        return contents.cost <= _MOST_PASSES * avals.total([*eqn.invars, *eqn.outvars])
    sizes = (size for v in eqn.invars if (size := avals.size(v.aval)) > 1)
    return eqn.primitive.name == "dot_general" and contents.cost <= 2 * min(sizes, default=1)


def _marks(eqn: Eqn) -> tuple[set[Site], set[Trait]]:
    """The targets that an equation names itself, and the traits that this gives it."""
    if eqn.primitive is placed_p:
        tag = eqn.params["program"].tag
        return {tag.site, tag.residuals or tag.site} if tag else set(), {Trait.PLACED}
    if eqn.primitive is python_p:
        return set(), {Trait.PLACED}
    targets = {put.site for put in puts_of(eqn) if put}
    if targets or eqn.primitive in (transfer_p, anchor_p):
        return targets | set(filter(None, [eqn.params.get("to")])), {Trait.PLACED, Trait.TRANSFERS}
    return set(), set()
