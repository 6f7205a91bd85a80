"""A whole plan as one traced program, in which moves do nothing.

    segment 1; move; segment 2    becomes    compute(segment 2, compute(segment 1, args))

The bridge needs that inside a foreign jit, and `propagate.py` in order to ask XLA for shardings.
"""

import functools
from collections.abc import Callable, Sequence

from jax import lax

from devplace._compat.types import Array
from devplace._run.compile import emit
from devplace._split.cut.steps import Body, Call, Move, Repeat, Run, Step, Switch


class Stager:
    """`compute(step, args)` stages a segment or call. An argument that is constant is None there,
    and `constant(slot)` gives it as a value that the traced program can use.
    """

    def __init__(
        self,
        compute: Callable[[Run | Call, Sequence[Array | None]], Sequence[Array]],
        constant: Callable[[int], Array],
    ) -> None:
        self._compute, self._constant = compute, constant

    def body(
        self, body: Body, args: Sequence[Array], outer: dict[int, Array], extra: Sequence[int] = ()
    ) -> list[Array]:
        """A body's results, followed by the values of some `extra` slots."""
        env = outer | dict(zip(body.params, args, strict=True))
        for step in body.steps:
            env.update(zip(step.outputs, self._step(step, env), strict=True))
        return self._read([*body.results, *extra], env)

    def filled(self, step: Step, args: Sequence[Array | None]) -> list[Array]:
        """A step's arguments with the constants among them."""
        pairs = zip(step.inputs, args, strict=True)
        return [self._constant(slot) if x is None else x for slot, x in pairs]

    def _read(self, slots: Sequence[int], env: dict[int, Array]) -> list[Array]:
        return [env[slot] if slot in env else self._constant(slot) for slot in slots]

    def _step(self, step: Step, env: dict[int, Array]) -> Sequence[Array]:
        if isinstance(step, Run | Call):
            return self._compute(step, [env.get(slot) for slot in step.inputs])
        args = self._read(step.inputs, env)
        if isinstance(step, Repeat):
            return emit.loop(lambda *xs: self.body(step.body, xs, env), args, step)
        if isinstance(step, Switch):
            arms = [functools.partial(self.body, arm, (), env) for arm in step.bodies]
            return lax.switch(args[0], arms)
        return args if isinstance(step, Move) else ()
