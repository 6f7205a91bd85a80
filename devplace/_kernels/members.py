"""Steps as parts of a kernel: along which axes of each value its matrices lie.

    dot_general f32[4096,7,64] f32[64,7] -> f32[4096,7,7]        (0,), (), (0,)

The table of operations says which axes of one step go together. In a loop or a branch they are
followed from step to step, both ways, and a value that they never reach is the same for all
matrices, as a counter is. If they meet a step that mixes matrices, XLA keeps that loop, unless the
step is a sum that can wait (`shares`).
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from devplace._core import operations
from devplace._core.operations import Kind
from devplace._kernels import limits, shares
from devplace._kernels.rules.arithmetic import BY_LANE
from devplace._kernels.ssa import Branch, Control, Loop, Step, Value, kernel_inputs

Axes = tuple[int, ...]


class Use(NamedTuple):
    """A value, and the axes along which its matrices lie. With none, all matrices share it."""

    value: Value
    axes: Axes
    is_share: bool = False
    """Whether each lane has only its matrix's term of it, so that XLA must add those up."""

    @property
    def varies(self) -> bool:
        """Whether it differs from lane to lane."""
        return bool(self.axes) or self.is_share

    @property
    def shape(self) -> tuple[int, ...]:
        """One matrix's part of the value."""
        return tuple(1 if i in self.axes else n for i, n in enumerate(self.value.aval.shape))

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(self.value.aval.shape[axis] for axis in self.axes)


@dataclasses.dataclass(frozen=True, eq=False)
class Member:
    """A step as part of a kernel."""

    step: Step
    inputs: tuple[Use, ...]
    outputs: tuple[Use, ...]
    inside: Mapping[Value, Use] = dataclasses.field(default_factory=dict)
    """For a loop or a branch, its values at any depth."""

    def use(self, value: Value) -> Use:
        return self.inside.get(value) or Use(value, ())

    def inner(self, step: Step) -> "Member":
        outputs = step.control.outputs if step.control else step.outputs
        uses = (tuple(map(self.use, values)) for values in (kernel_inputs(step), outputs))
        return Member(step, next(uses), next(uses), self.inside)

    def walk(self) -> Iterator["Member"]:
        """The members that have rules: itself, or all that are in it."""
        if not self.step.control:
            return iter([self])
        return (self.inner(step) for step in self.step.walk() if not step.control)

    @property
    def uses(self) -> tuple[Use, ...]:
        return *self.inputs, *self.outputs

    @property
    def batch(self) -> tuple[int, ...]:
        return next(use.batch for use in (*self.uses, *self.inside.values()) if use.axes)

    @property
    def flops(self) -> float:
        """For the whole batch, and with the trips of its own loops."""
        return sum(_flops(m.step) * m.step.trips for m in self.walk()) / self.step.trips


def _flops(step: Step) -> float:
    row = operations.of(step.name)
    return 0 if row.indexes or row.kind in (Kind.VIEW, Kind.FILL) else row.flops(step.eqn)


def entries(uses: Iterable[Use]) -> int:
    return max((math.prod(use.shape) for use in uses), default=0)


def _result_of(seed: Step) -> Use:
    return Use(seed.outputs[0], tuple(limits.batch_axes(seed.eqn)))


def of_seed(step: Step) -> Member | None:
    """The step as a member, if it is worth a kernel or holds something that is."""
    seed = next((inner for inner in step.walk() if inner.is_seed), None)
    if seed is None:
        return None
    whole = _result_of(seed)
    # Under two `vmap`s some values may lack one axis. Then the other stays within each matrix.
    parts = [Use(whole.value, (axis,)) for axis in whole.axes if len(whole.axes) > 1]
    parts = [use for use in parts if use.batch[0] >= limits.FEWEST_ROWS // 2]
    parts.sort(key=lambda use: use.batch, reverse=True)
    return next(filter(None, (aligned(step, use) for use in (whole, *parts))), None)


def aligned(step: Step, known: Use) -> Member | None:
    """The step as a member, given how the matrices lie in one of its values."""
    if step.control:
        return _whole(step, known)
    if step.name in BY_LANE or not _can_join(step):
        return None
    values = (*step.inputs, *step.outputs)
    found = _axes_of(step, values.index(known.value), known.axes)
    if found is None:
        return None
    uses, count = tuple(map(Use, values, found)), len(step.inputs)
    member = Member(step, uses[:count], uses[count:])
    return member if _fits(member, entries([known])) else None


def shared(step: Step) -> Member | None:
    """The step as a member that does the same in all lanes."""
    return Member(step, (), ()).inner(step) if _can_join(step) else None


def _can_join(step: Step) -> bool:
    if step.kind is Kind.DECOMPOSITION and not step.is_seed:
        return step.in_region and limits.may_follow(step.eqn)
    return step.has_rule


def _fits(member: Member, beside: int) -> bool:
    """Whether its arrays stay in the cache, or are no larger than those that it works beside."""
    step, largest = member.step, entries(member.uses)
    if largest <= limits.MOST_ENTRIES:
        return True
    if step.kind is Kind.DECOMPOSITION or step.is_seed:  # It has passed limits of its own.
        return {*limits.batch_axes(step.eqn)} <= {*member.outputs[0].axes}
    return largest <= beside and (step.name != "dot_general" or limits.reuses_little(step.eqn))


def _axes_of(step: Step, position: int, axes: Axes, is_sum: bool = False) -> list[Axes] | None:
    """The axes of all of a step's values, given those of one. With `is_sum` it adds along them."""
    ways = operations.reductions(step.eqn) if is_sum else operations.alignments(step.eqn)
    known = {way[position]: way for way in ways}
    if not known.keys() >= set(axes):
        return None
    columns = [*zip(*(known[axis] for axis in axes), strict=True)]
    if any(None in column and len(set(column)) > 1 for column in columns):
        return None
    found = [tuple(axis for axis in column if axis is not None) for column in columns]
    return found if is_sum or all(found[len(step.inputs) :]) else None


def _links(control: Control) -> Iterator[tuple[Value, Value, int]]:
    """Pairs of values whose axes go together, and how many more the first has in front."""
    if isinstance(control, Branch):
        for _, results in control.bodies:
            yield from ((a, b, 0) for a, b in zip(control.outputs, results, strict=True))
        return
    answers = [v for v in (control.test.results if control.test else ()) if v.aval.shape]
    for carry in control.carries:
        yield from ((carry.param, other, 0) for other in (*carry, *answers))
    yield from ((whole, row, 1) for whole, row in (*control.scanned, *control.stacked))


def _spread(steps: Sequence[Step], starts: Iterable[Use]) -> dict[Value, Use] | None:
    """The uses of all values that some starts reach. A start that was reached is passed over."""
    links = [link for step in steps if step.control for link in _links(step.control)]
    linked: dict[Value, list[tuple[Value, int]]] = defaultdict(list)
    for a, b, more in links:
        linked[a].append((b, -more))
        linked[b].append((a, more))
    places: dict[Value, list[tuple[Step, int]]] = defaultdict(list)
    for step in (step for step in steps if not step.control):
        for position, value in enumerate((*step.inputs, *step.outputs)):
            places[value].append((step, position))
    found, seen, sums = dict[Value, Use](), set[Step](), list[Step]()
    for start in starts:
        todo = [] if start.value in found else [start]
        while todo:
            value, axes, _ = use = todo.pop()
            is_new = value not in found
            has_them = all(0 <= axis < value.aval.ndim for axis in axes)
            if found.setdefault(value, use) != use or not has_them:
                return None
            if not (is_new and axes):
                continue
            todo += [Use(other, tuple(i + more for i in axes)) for other, more in linked[value]]
            for step, position in places[value]:
                others = () if step in seen else _axes_of(step, position, axes)
                if others is None and step.name in ("dot_general", "reduce_sum"):
                    others = _axes_of(step, position, axes, is_sum=True)
                    sums.append(step)
                if others is None:
                    return None
                seen.add(step)
                todo += map(Use, (*step.inputs, *step.outputs), others)
    summed = shares.find(steps, sums, links)
    if summed is None or any(found[value].axes for value in summed & found.keys()):
        return None
    return found | {value: Use(value, (), is_share=True) for value in summed}


def _whole(step: Step, start: Use) -> Member | None:
    """A loop or a branch as one member."""
    steps = [*step.walk()]
    if not all(inner.control or _can_join(inner) for inner in steps):
        return None
    seeds = (_result_of(inner) for inner in steps if inner.is_seed)
    inside = _spread(steps, [start, *(use for use in seeds if use.batch == start.batch)])
    if inside is None or limits.code_size(s.eqn for s in steps) > limits.MOST_CODE_IN_A_LOOP:
        return None
    member = Member(step, (), (), inside).inner(step)
    tests = (s.control.test for s in steps if isinstance(s.control, Loop) and s.control.test)
    if entries(member.use(test.results[0]) for test in tests) > 1:
        return None  # It is a batch of loops along some other axis.
    if any(use.is_share for use in member.inputs):
        return None  # Each lane would add all of it.
    return member if any(use.varies for use in member.outputs) and _pays(member) else None


def _pays(whole: Member) -> bool:
    """Whether a loop or a branch does well in lanes."""
    members = [m for m in whole.walk() if not operations.of(m.step.name).indexes]
    beside = entries(use for m in members if m.step.is_seed for use in m.uses)
    if not all(_fits(member, beside) for member in members):
        return False
    # A share takes room for each matrix, where XLA has one sum for all.
    room = max(limits.MOST_IN_A_SHARE, entries(use for use in whole.inputs if use.axes))
    inner = entries(use for member in members for use in member.outputs if use.is_share)
    if inner > limits.MOST_IN_A_SHARE or entries(u for u in whole.outputs if u.is_share) > room:
        return False
    # Each block repeats what all matrices have in common, so that must be the lesser part.
    work = [(m.flops * m.step.trips, any(use.axes for use in m.uses)) for m in members]
    own = sum(flops for flops, is_own in work if is_own) / math.prod(whole.batch)
    common = sum(flops for flops, is_own in work if not is_own)
    return common <= own + limits.MOST_ENTRIES * max(step.trips for step in whole.step.walk())
