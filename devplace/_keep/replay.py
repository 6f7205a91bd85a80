"""Tracing a jaxpr's equations again: with calls opened, in part, or in another order."""

from collections.abc import Callable, Collection, Iterable, Sequence

from devplace._compat import jaxprs, transforms
from devplace._compat.types import Array, Atom, Eqn, Jaxpr


def variables(atoms: Iterable[Atom]) -> list[Atom]:
    return [v for v in atoms if not isinstance(v, jaxprs.Literal)]


class Values(dict[Atom, Array]):
    """What the variables of a jaxpr stand for. At first it has only the constants."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        super().__init__(zip(jaxpr.constvars, jaxpr.consts, strict=True))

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
        values = Values(jaxpr)
        values.update(zip(jaxpr.invars, args, strict=True))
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
        stack = [waiting[v] for v in reversed(variables(atoms)) if v in waiting]
        while stack:
            missing = [waiting[v] for v in variables(stack[-1].invars) if v in waiting]
            stack += reversed(missing)
            if not missing:
                eqn = stack.pop()
                if any([waiting.pop(v, None) for v in eqn.outvars]):
                    ordered.append(eqn)

    for eqn in jaxpr.eqns:
        if eqn.effects or not late.isdisjoint(variables(eqn.invars)):
            make(eqn.invars)
            ordered.append(eqn)
            late.update(eqn.outvars)
        else:
            waiting.update(dict.fromkeys(eqn.outvars, eqn))
    make(jaxpr.outvars)
    return transforms.reordered(jaxpr, ordered)
