"""Which operations of a flat program share a kernel.

A kernel starts from each operation that is worth one, and takes in the work around it that treats
the same matrices independently. Values that pass between them never leave the cache:

    lu, gather, triangular_solve, triangular_solve, transpose, tanh   ->   kernel, tanh

`schedule` gives the program again, as single steps for XLA and groups for kernels.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devplace._compat.types import AnyArray, Aval, Eqn
from devplace._core import operations
from devplace._core.inflation import left_to_xla
from devplace._core.operations import Kind
from devplace._kernels import limits, rules

_MOST_STEPS = 128
"""A longer group is cut, since LLVM's time grows faster than the code."""

Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    aval: Aval
    constant: AnyArray | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    eqn: Eqn
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    in_region: bool


class Use(NamedTuple):
    """A value, and the axes along which its matrices lie. With none, all matrices share it."""

    value: Value
    axes: Axes

    @property
    def shape(self) -> tuple[int, ...]:
        """One matrix's part of the value."""
        return tuple(1 if i in self.axes else n for i, n in enumerate(self.value.aval.shape))

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(self.value.aval.shape[axis] for axis in self.axes)


class Member(NamedTuple):
    """A step as part of a kernel."""

    step: Step
    inputs: tuple[Use, ...]
    outputs: tuple[Use, ...]


@dataclasses.dataclass
class Group:
    members: list[Member]
    takes: list[Use]
    gives: list[Use]

    @property
    def inputs(self) -> list[Value]:
        return [use.value for use in self.takes]

    @property
    def outputs(self) -> list[Value]:
        return [use.value for use in self.gives]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.members[0].outputs[0].batch

    @property
    def main(self) -> Eqn:
        """The decomposition, or else the product, that the kernel is named after."""
        eqns = (m.step.eqn for m in self.members if _is_seed(m.step))
        return max(eqns, key=lambda e: (e.primitive.name in operations.DECOMPOSITIONS, _flops(e)))

    @property
    def flops(self) -> float:
        return sum(_flops(member.step.eqn) for member in self.members)


def _flops(eqn: Eqn) -> float:
    return operations.of(eqn.primitive.name).flops(eqn)


def _is_seed(step: Step) -> bool:
    return step.in_region and limits.is_worth_a_kernel(step.eqn)


def _kind(step: Step) -> Kind:
    return operations.of(step.eqn.primitive.name).kind


def _entries(uses: Sequence[Use]) -> int:
    return max(math.prod(use.shape) for use in uses)


def _aligned(step: Step, position: int, axes: Axes) -> Member | None:
    """The step as a member, if the matrices of one of its operands or results lie along `axes`."""
    if not rules.has_rule(step.eqn):
        return None
    if _kind(step) is Kind.DECOMPOSITION and not _is_seed(step):
        return None  # Its own types decide, whatever is next to it.
    known = {alignment[position]: alignment for alignment in operations.alignments(step.eqn)}
    if not known.keys() >= set(axes):
        return None
    uses, columns = [], zip(*(known[axis] for axis in axes), strict=True)
    for value, column in zip((*step.inputs, *step.outputs), columns, strict=True):
        if None in column and len(set(column)) > 1:
            return None
        uses.append(Use(value, tuple(axis for axis in column if axis is not None)))
    member = Member(step, tuple(uses[: len(step.inputs)]), tuple(uses[len(step.inputs) :]))
    fits = _entries(uses) <= limits.MOST_ENTRIES
    return member if fits and all(use.axes for use in member.outputs) else None


def _followers(steps: Sequence[Step]) -> dict[Step, Member]:
    """The seeds, and whatever can be computed from them matrix by matrix."""
    members: dict[Step, Member] = {}
    axes: dict[Value, Axes] = {}
    for step in steps:
        if _is_seed(step):
            offers = [(len(step.inputs), tuple(limits.batch_axes(step.eqn)))]
        else:
            offers = [(i, axes[value]) for i, value in enumerate(step.inputs) if value in axes]
        member = next(filter(None, (_aligned(step, *offer) for offer in offers)), None)
        if member:
            members[step] = member
            axes.update(member.outputs)
    return members


def schedule(steps: Sequence[Step], results: Sequence[Value]) -> Iterator[Step | Group]:
    """The steps in an order that respects their needs, with groups in place of some."""
    readers: dict[Value, list[Step | None]] = defaultdict(list)
    for step in steps:
        for value in step.inputs:
            readers[value].append(step)
    for value in results:
        readers[value].append(None)
    makers = {value: step for step in steps for value in step.outputs}
    members = _followers(steps)
    for step in left_to_xla([*members], lambda s: (r for v in s.outputs for r in readers[v])):
        del members[step]

    for wave in _waves(steps, members):
        yield from (step for step in wave if step not in members)
        for part in _connected([members[step] for step in wave if step in members]):
            for start in range(0, len(part), _MOST_STEPS):
                piece = part[start : start + _MOST_STEPS]
                if any(_is_seed(member.step) for member in piece):
                    yield _group(piece, makers, readers, members)
                else:
                    yield from (member.step for member in piece)


def _waves(steps: Sequence[Step], members: dict[Step, Member]) -> list[list[Step]]:
    """Number the steps by how often a value has left a kernel on the way to them.

    No path then leaves the members of one wave and comes back, so they can run as one.
    """
    waves: dict[int, list[Step]] = defaultdict(list)
    wave_of: dict[Value, int] = {}
    made: dict[Value, Use] = {}
    last_effect = 0
    for step in steps:
        uses = members[step].inputs if step in members else [Use(v, ()) for v in step.inputs]
        needs = [wave_of.get(use.value, 0) + (made.get(use.value, use) != use) for use in uses]
        wave = max(needs, default=0)
        if step.eqn.effects:
            wave = last_effect = max(wave, last_effect)
        waves[wave].append(step)
        wave_of.update(dict.fromkeys(step.outputs, wave))
        if step in members:
            made.update((use.value, use) for use in members[step].outputs)
    return [waves[wave] for wave in sorted(waves)]


def _connected(members: Sequence[Member]) -> list[list[Member]]:
    """Members that pass no value between them get kernels of their own, which may be equal."""
    parent: dict[Step, Step] = {}
    makers = {use.value: member.step for member in members for use in member.outputs}

    def root(step: Step) -> Step:
        while step in parent:
            parent[step] = parent.get(parent[step], parent[step])
            step = parent[step]
        return step

    for member in members:
        for maker in filter(None, (makers.get(use.value) for use in member.inputs)):
            if root(maker) is not root(member.step):
                parent[root(maker)] = root(member.step)
    parts: dict[Step, list[Member]] = defaultdict(list)
    for member in members:
        parts[root(member.step)].append(member)
    return list(parts.values())


def _group(
    core: list[Member],
    makers: dict[Value, Step],
    readers: dict[Value, list[Step | None]],
    taken: dict[Step, Member],
) -> Group:
    """A group, with copies of the light steps that lead to it. The originals may then be dead."""
    inside: set[Step | None] = {member.step for member in core}
    outputs = [u for m in core for u in m.outputs if not inside.issuperset(readers[u.value])]
    known = {use for member in core for use in member.outputs}
    leading, inputs = list[Member](), list[Use]()

    def provide(use: Use) -> None:
        if use in known:
            return
        known.add(use)
        step, member = makers.get(use.value), None
        if use.axes and step and step not in taken and len(inside) < len(core) + _MOST_STEPS // 2:
            member = _aligned(step, len(step.inputs) + step.outputs.index(use.value), use.axes)
        if member and _is_worth_copying(member, inside.issuperset(readers[use.value])):
            inside.add(member.step)
            known.update(member.outputs)
            for operand in member.inputs:
                provide(operand)
            leading.append(member)
        else:
            inputs.append(use)

    for member in core:
        for use in member.inputs:
            provide(use)
    return Group(leading + core, inputs, outputs)


def _is_worth_copying(member: Member, has_no_other_reader: bool) -> bool:
    """Whether the kernel then reads no more than it would, and no arithmetic is done twice."""
    is_free = _kind(member.step) in (Kind.VIEW, Kind.FILL)
    batched = [use for use in member.inputs if use.axes]
    is_smaller = not batched or _entries(batched) <= _entries(member.outputs)
    return is_smaller and (is_free or has_no_other_reader)
