"""Find a program's costly operations, with the very inputs that they get.

    lax.scan(lambda h, a: (jnp.linalg.eigh(a + h)[1], None), h, stack)

That has two: the scan, and inside it an `eigh` with the operand of the first trip.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import jax

from devplace._compat import jaxprs
from devplace._compat.types import Array, Eqn, Jaxpr, Params
from devplace._core import operations, survey, targets
from devplace._core.errors import Line, Source, is_library
from devplace._core.primitives import placed_p
from devplace._core.program import Program
from devplace._core.sites import Location, Site
from devplace._core.tags import UNSUPPORTED, Tag

NO_LINE = "", 0
"""For an operation that none of the user's own code leads to."""

State = tuple[Array, list[Array]]
"""A count of trips, and a loop's carry."""

_LINEAR_ALGEBRA = operations.DECOMPOSITIONS | {"custom_linear_solve"}
_WORTH_A_LOOK = operations.LOOPS | _LINEAR_ALGEBRA | {"platform_index"}


@dataclasses.dataclass(frozen=True, eq=False)
class Occurrence:
    """One costly equation."""

    name: str
    line: Line
    jaxpr: Jaxpr
    args: Sequence[Array]
    calls: int
    """How often a call of the program runs it, judging branches by a loop's first trip."""
    inside: "Occurrence | None"
    after: frozenset["Occurrence"]
    """Those whose results it may need. A call's results count as needing all of its work."""

    @property
    def key(self) -> tuple[Line, str]:
        """Those with the same key move together, as one pasted line would move them."""
        return self.line, "linear algebra" if self.name in _LINEAR_ALGEBRA else self.name


def as_program(jaxpr: Jaxpr, device: Site, lenient: bool = False) -> Program:
    """A jaxpr at home on a device. If `lenient`, what that cannot compile runs on the CPU."""
    tag = Tag(targets.resolve("cpu"), frozenset({UNSUPPORTED})) if lenient else None
    return Program(jaxpr, "autoplace", tag, Location(device, True))


def find(program: Program, args: Sequence[Array], home: Site) -> list[Occurrence]:
    """The costly equations outside regions, each before those that it holds."""
    jaxpr = jaxprs.without_dead_code(program.jaxpr)
    return list(_Search(home, None, 1, None).within(jaxpr, args))


@dataclasses.dataclass(frozen=True)
class _Search:
    home: Site
    caller: Source | None
    calls: int
    inside: Occurrence | None
    after: frozenset[Occurrence] = frozenset()

    def _run(self, jaxpr: Jaxpr, args: Sequence[Array]) -> list[Array]:
        return as_program(jaxpr, self.home, lenient=True)(*args)

    def within(self, jaxpr: Jaxpr, args: Sequence[Array]) -> Iterator[Occurrence]:
        eqns = [eqn for eqn in jaxpr.eqns if _holds_costly(eqn)]
        if not eqns or not self.calls:
            return
        operands = [v for eqn in eqns for v in eqn.invars]
        values = iter(self._run(jaxprs.replaced(jaxpr, outvars=operands), args))
        costly, needs = set(map(id, eqns)), dict[int, frozenset[Occurrence]]()
        for eqn in jaxpr.eqns:
            after = self.after.union(*(needs.get(id(v), ()) for v in eqn.invars))
            if id(eqn) in costly:
                source = Source(eqn.source_info, self.caller)
                search = dataclasses.replace(self, caller=source, after=after)
                found = list(search._equation(eqn, [next(values) for _ in eqn.invars]))
                yield from found
                after = after.union(found)
            needs.update(dict.fromkeys(map(id, eqn.outvars), after))

    def _equation(self, eqn: Eqn, args: list[Array]) -> Iterator[Occurrence]:
        name, search = eqn.primitive.name, self
        is_whole = name in _LINEAR_ALGEBRA or eqn.params.get("branches_platforms")
        if self.caller and (is_whole or name in operations.LOOPS):
            types = [v.aval for v in eqn.invars]
            alone = jaxprs.trace(lambda *xs: jaxprs.apply(eqn.primitive, xs, eqn.params), types)
            file, number = line = self.caller.line
            line = line if number and not is_library(file) else NO_LINE
            found = Occurrence(name, line, alone, args, self.calls, self.inside, self.after)
            yield found
            if name not in operations.LOOPS:
                return
            search = dataclasses.replace(self, inside=found)
        if any(survey.survey(body).primitives & _WORTH_A_LOOK for body in survey.bodies(eqn)):
            for body, operands, trips in self._first_trip(eqn, args):
                inner = dataclasses.replace(search, calls=self.calls * trips)
                yield from inner.within(body, operands)

    def _first_trip(self, eqn: Eqn, args: list[Array]) -> Iterator[tuple[Jaxpr, list[Array], int]]:
        """The body that an equation runs, its operands the first time, and how often it runs."""
        params = eqn.params
        if eqn.primitive is placed_p:
            yield params["program"].jaxpr, args, 1
        elif eqn.primitive.name == "cond":
            yield params["branches"][int(args[0])], args[1:], 1
        elif eqn.primitive.name == "scan" and params["length"]:
            whole = sum(jaxprs.scan_counts(eqn))
            slices = [xs[-1 if params["reverse"] else 0] for xs in args[whole:]]
            yield params["jaxpr"], args[:whole] + slices, params["length"]
        elif eqn.primitive.name == "while":
            yield params["body_jaxpr"], args[params["cond_nconsts"] :], self._trips(params, args)
        elif call := jaxprs.call_body(eqn, args):
            yield call[0], [*call[1]], 1

    def _trips(self, params: Params, args: list[Array]) -> int:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def count(*args: Array) -> list[Array]:
            def test(state: State) -> Array:
                return jaxprs.evaluate(params["cond_jaxpr"], *args[:first], *state[1])[0].any()

            def step(state: State) -> State:
                carry = jaxprs.evaluate(params["body_jaxpr"], *args[first:second], *state[1])
                return state[0] + 1, carry

            return [jax.lax.while_loop(test, step, (jax.numpy.int32(0), list(args[second:])))[0]]

        if params["cond_jaxpr"].out_avals[0].shape:
            return 1  # Examples that have finished are frozen, which this count would not do.
        return int(self._run(jaxprs.trace(count, [jax.typeof(x) for x in args]), args)[0])


def _holds_costly(eqn: Eqn) -> bool:
    tag = eqn.params["program"].tag if eqn.primitive is placed_p else None
    if tag is not None and tag.is_total:
        return False  # The user has decided.
    is_nested = survey.bodies(eqn) and survey.survey_eqn(eqn).primitives & _WORTH_A_LOOK
    is_whole = eqn.primitive.name in _LINEAR_ALGEBRA or eqn.params.get("branches_platforms")
    return bool(is_nested or is_whole)
