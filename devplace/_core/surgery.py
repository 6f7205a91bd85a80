"""Tracing a jaxpr again, in order to change it: its inputs, its calls, or the order of its work.

wrapped(jaxpr, {0: jnp.negative})       # { a -> sin a }   becomes   { a -> sin (neg a) }
opened(jaxpr, body_of)                  # { a -> jit[sin] a }   becomes   { a -> sin a }
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import jax

from devplace._compat import jaxprs, traces
from devplace._compat.types import Array, Atom, Eqn, Jaxpr


def fix_inputs(jaxpr: Jaxpr, makers: Mapping[int, Jaxpr]) -> Jaxpr:
    """Replace some inputs, by position, with the results of jaxprs that have no inputs."""
    if not makers:
        return jaxpr

    def call(*rest: Array) -> list[Array]:
        free, count = iter(rest), len(jaxpr.in_avals)
        args = [jaxprs.evaluate(makers[i])[0] if i in makers else next(free) for i in range(count)]
        return jaxprs.evaluate(jaxpr, *args)

    return jaxprs.trace(call, [a for i, a in enumerate(jaxpr.in_avals) if i not in makers])


def lift_variables(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Array]]:
    """Turn what is closed over and is no constant array, such as a tracer, into leading inputs."""
    lifted = {
        i: c
        for i, (c, v) in enumerate(zip(jaxpr.consts, jaxpr.constvars, strict=True))
        if isinstance(c, traces.Tracer | jax.Ref) or v.aval.is_high
    }
    if not lifted:
        return jaxpr, []

    def call(*args: Array) -> list[Array]:
        given = iter(args)
        consts = [next(given) if i in lifted else c for i, c in enumerate(jaxpr.consts)]
        return jax.core.eval_jaxpr(jaxpr.jaxpr, consts, *given)

    types = [*map(jax.typeof, lifted.values()), *jaxpr.in_avals]
    return jaxprs.trace(call, types), [*lifted.values()]


Changes = Mapping[int, Callable[[Array], Array]]


def wrapped(jaxpr: Jaxpr, inputs: Changes, outputs: Changes | None = None) -> Jaxpr:
    """Pass some of a jaxpr's inputs and outputs, by position, through functions."""

    def changed(values: Sequence[Array], changes: Changes) -> list[Array]:
        return [changes[i](x) if i in changes else x for i, x in enumerate(values)]

    def call(*args: Array) -> list[Array]:
        return changed(jaxprs.evaluate(jaxpr, *changed(args, inputs)), outputs or {})

    return jaxprs.trace(call, jaxpr.in_avals) if inputs or outputs else jaxpr


class Values(dict[Atom, Array]):
    """What the variables of a jaxpr stand for. At first it has the constants and any `args`."""

    def __init__(self, jaxpr: Jaxpr, args: Sequence[Array] = ()) -> None:
        super().__init__(zip(jaxpr.constvars, jaxpr.consts, strict=True))
        self.update(zip(jaxpr.invars, args, strict=False))

    def read(self, atoms: Iterable[Atom]) -> list[Array]:
        return [v.val if isinstance(v, jaxprs.Literal) else self[v] for v in atoms]

    def run(self, eqn: Eqn, body: Callable[..., Sequence[Array]] | None = None) -> None:
        """Bind an equation, or call `body` in its place. A variable that has a value keeps it."""
        args = self.read(eqn.invars)
        with jaxprs.located_at(eqn), eqn.ctx.manager:
            results = body(*args) if body else jaxprs.apply(eqn.primitive, args, eqn.params)
        for variable, result in zip(eqn.outvars, results, strict=True):
            self.setdefault(variable, result)


def opened(jaxpr: Jaxpr, open_: Callable[[Eqn], Jaxpr | Eqn]) -> Jaxpr:
    """Replace each equation by what `open_` gives: a body, which is opened too, or an equation."""

    def evaluate(jaxpr: Jaxpr, *args: Array) -> list[Array]:
        values = Values(jaxpr, args)
        for eqn in jaxpr.eqns:
            found = open_(eqn)
            if jaxprs.is_jaxpr(found):
                values.run(eqn, lambda *xs, body=found: evaluate(body, *xs))
            else:
                values.run(found)  # type: ignore[arg-type]
        return values.read(jaxpr.outvars)

    return jaxprs.trace(lambda *args: evaluate(jaxpr, *args), jaxpr.in_avals)


def just_in_time(jaxpr: Jaxpr, late_inputs: Collection[int]) -> Jaxpr:
    """Put off the work that needs none of some inputs, until right before its first reader.

    JAX begins a backward pass with all the work that needs no cotangent. That would fetch the
    residuals of every layer at once.
    """
    waiting: dict[Atom, Eqn] = {}
    late, ordered = {jaxpr.invars[i] for i in late_inputs}, list[Eqn]()

    def make(atoms: Sequence[Atom]) -> None:
        stack = [waiting[v] for v in reversed(jaxprs.variables(atoms)) if v in waiting]
        while stack:
            missing = [waiting[v] for v in jaxprs.variables(stack[-1].invars) if v in waiting]
            stack += reversed(missing)
            if not missing:
                eqn = stack.pop()
                if any([waiting.pop(v, None) for v in eqn.outvars]):
                    ordered.append(eqn)

    for eqn in jaxpr.eqns:
        if eqn.effects or not late.isdisjoint(jaxprs.variables(eqn.invars)):
            make(eqn.invars)
            ordered.append(eqn)
            late.update(eqn.outvars)
        else:
            waiting.update(dict.fromkeys(eqn.outvars, eqn))
    make(jaxpr.outvars)
    return jaxprs.replaced(jaxpr, eqns=ordered)
