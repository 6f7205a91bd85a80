"""Writing a list of members as code, with the loops and branches among them.

Most values are only rules for their entries, which read the memory of others. The writer counts
the reads that each value has left, and knows what memory it reads. So it can store a value that
would be computed twice, and overwrite a value that has no further reader:

    for t in range(length):                 # A scan runs whole, for one block of matrices.
        x = f(x, scanned[t])                # Its carry is updated in place,
        stacked[t] = x                      # and its stacks stay in lanes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from devplace._kernels import code, rules
from devplace._kernels.matrix import Array, Dense, copy_into, stored
from devplace._kernels.members import Member, Use
from devplace._kernels.ssa import Body, Branch, Loop
from devplace._kernels.vector import where

_DEEPEST = 12
"""An array that reads through more steps than this is stored, which keeps Python's stack short."""


class Held(NamedTuple):
    array: Array
    memory: frozenset[str] = frozenset()
    """The names of the `Dense` arrays that it may read."""
    depth: int = 0
    """Through how many steps it does so."""

    @staticmethod
    def of(array: Array, sources: Iterable["Held"] = ()) -> "Held":
        if isinstance(array, Dense):
            return Held(array, frozenset({array.name}))
        sources = [*sources]
        memory = frozenset[str]().union(*(source.memory for source in sources))
        return Held(array, memory, 1 + max((source.depth for source in sources), default=0))


class Scope:
    """The values of one list of members. `outside` gives those that it does not make."""

    def __init__(
        self, members: Sequence[Member], results: Iterable[Use], outside: Callable[[Use], Held]
    ) -> None:
        self._members, self._outside = members, outside
        self._left = Counter([*(use for member in members for use in member.inputs), *results])
        self._values: dict[Use, Held] = {}
        self.borrowed: set[str] = set()
        """The memory that must outlast it, and so cannot be overwritten."""

    def run(self) -> Iterator[Use]:
        """Write the members. Yields each value that has a reader, as soon as it is made."""
        for member in self._members:
            code.current().stage += 1
            control = member.step.control
            if isinstance(control, Loop):
                results = self._loop(member, control)
            elif isinstance(control, Branch):
                results = self._branch(member, control)
            else:
                results = self._apply(member)
            for use, held in zip(member.outputs, results, strict=True):
                if held is not None and self._left[use]:
                    self._define(use, held)
                    yield use

    def take(self, use: Use) -> Held:
        """A value, for one of its reads."""
        held = self._values.get(use) or self._outside(use)
        self._left[use] -= 1
        self._values[use] = held
        if not self._left[use]:
            del self._values[use]
        return held

    def _define(self, use: Use, held: Held) -> None:
        if use.value.is_pattern:
            held.array.computes = False
        if held.depth > _DEEPEST or (held.array.computes and self._left[use] > 1):
            held = Held.of(stored(held.array))
        self._values[use] = held

    def _writable(self, use: Use) -> Dense:
        """A value in memory that nothing else will read: its own if possible, or else a copy."""
        a = self.take(use).array
        if not isinstance(a, Dense) or a.name in self.borrowed:
            return stored(a)
        others = {other: held for other, held in self._values.items() if a.name in held.memory}
        if sum(math.prod(other.shape) for other in others) >= math.prod(a.shape):
            return stored(a)
        self._values |= {other: Held.of(stored(held.array)) for other, held in others.items()}
        return a

    def _apply(self, member: Member) -> list[Held | None]:
        rule, first = rules.RULES[member.step.name], member.inputs[:1]
        operands = [Held.of(self._writable(use)) for use in first if rule.overwrites]
        operands += map(self.take, member.inputs[len(operands) :])
        call = rules.Call(
            member.step.eqn.params,
            [held.array for held in operands],
            [not use.varies for use in member.inputs],
            [use.shape for use in member.outputs],
            member.outputs[0].value.aval.dtype,
            [self._left[use] > 0 for use in member.outputs],
        )
        return [Held.of(y, operands) if y else None for y in rule.write(call)]

    def _lent(self, uses: Iterable[Use]) -> dict[Use, Held]:
        """Values for the bodies of a loop or a branch, which may read them many times."""
        lent = {use: self.take(use) for use in uses}
        return {u: Held.of(stored(x.array)) if x.array.computes else x for u, x in lent.items()}

    @staticmethod
    def _body(
        member: Member, body: Body, lent: dict[Use, Held], own: dict[Use, Held], is_last: bool
    ) -> list[Held]:
        """A body's results. It may overwrite its `own` values, if it `is_last` to need them."""
        results = [*map(member.use, body.results)]
        scope = Scope([*map(member.inner, body.steps)], results, lent.__getitem__)
        scope.borrowed.update(*(x.memory for x in (lent if is_last else lent | own).values()))
        for use, held in own.items():
            if scope._left[use]:
                scope._define(use, held)
        for _ in scope.run():
            pass
        return [*map(scope.take, results)]

    def _loop(self, member: Member, loop: Loop) -> list[Held | None]:
        use, function = member.use, code.current()
        carries = [self._writable(use(carry.start)) for carry in loop.carries]
        scanned = [self.take(use(stack.whole)) for stack in loop.scanned]
        lent = self._lent(map(use, loop.free))
        stacks = {
            i: Dense(use(whole).shape, whole.aval.dtype)
            for i, (whole, _) in enumerate(loop.stacked, len(carries))
            if self._left[use(whole)]
        }
        own = {use(c.param): Held.of(a) for c, a in zip(loop.carries, carries, strict=True)}
        entered, going = function.stage, None
        with code.Exit() as done:
            for trip in code.repeat(0, 2**62 if loop.length is None else loop.length):
                at = (loop.length or 0) - 1 - trip if loop.reverse else trip
                if loop.test:
                    (answer,) = self._body(member, loop.test, lent, own, is_last=False)
                    lanes = answer.array.reshape(())[()]
                    done.unless(lanes.any())
                    going = lanes if use(loop.test.results[0]).axes else None
                for stack, held in zip(loop.scanned, scanned, strict=True):
                    own[use(stack.row)] = Held.of(_row(held.array, at), [held])
                ends = self._body(member, loop.bodies[0], lent, own, is_last=going is None)
                for i, stack_memory in stacks.items():
                    copy_into(ends[i].array, _row(stack_memory, at))
                moves = [(a, end) for a, end in zip(carries, ends, strict=False) if not _is(end, a)]
                # The carries change all at once, so an end must not read one that has changed.
                changing = {a.name for a, _ in moves}
                news = [stored(x.array) if x.memory & changing else x.array for _, x in moves]
                for (a, _), new in zip(moves, news, strict=True):
                    for k in code.entries(a.shape):
                        a[k] = new[k] if going is None else where(going, new[k], a[k])
        # What one trip reads from before the loop, the next reads too.
        for buffer in function.buffers.values():
            if buffer.first <= entered <= buffer.last:
                buffer.last = function.stage
        made = [*carries, *map(stacks.get, range(len(carries), len(member.outputs)))]
        return [Held.of(a) if a else None for a in made]

    def _branch(self, member: Member, branch: Branch) -> list[Held | None]:
        index = self.take(member.use(branch.index)).array[()]
        lent, last = self._lent(map(member.use, branch.free)), len(branch.bodies) - 1
        outputs = [Dense(use.shape, use.value.aval.dtype) for use in member.outputs]
        chosen = where((index >= 0) & (index < last), index, last)
        for number, body in enumerate(branch.bodies):
            with code.when(chosen.equals(number).any()):
                results = self._body(member, body, lent, {}, is_last=False)
                for result, output in zip(results, outputs, strict=True):
                    copy_into(result.array, output)
        return [*map(Held.of, outputs)]


def _row(stack: Array, at: code.Whole) -> Array:
    return stack.view(stack.shape[1:], lambda *rest: (at, *rest))


def _is(held: Held, a: Dense) -> bool:
    return isinstance(held.array, Dense) and held.array.name == a.name
