"""Which operations of a flat program share a kernel.

A kernel starts from each operation that is worth one, or from a whole loop that holds such an
operation. It takes in the work around it that treats the same matrices independently. Values that
pass between them never leave the cache:

    lu, gather, triangular_solve, triangular_solve, transpose, fft   ->   kernel, fft
    scan, log, reduce_sum, scan in reverse                           ->   kernel

`schedule` gives the program again, as single steps for XLA and groups for kernels.
"""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence

from devplace._compat.types import Eqn
from devplace._core import fingerprint
from devplace._core.inflation import left_to_xla
from devplace._core.operations import Kind
from devplace._kernels import limits, members
from devplace._kernels.members import Member, Use
from devplace._kernels.ssa import Step, Value, kernel_inputs, live

_MOST_COPIES = 256
"""How many of the steps that lead to a group it may repeat."""


@dataclasses.dataclass(eq=False)
class Group:
    members: list[Member]
    takes: list[Use]
    gives: list[Use]
    batch: tuple[int, ...]

    @property
    def inputs(self) -> list[Value]:
        return [use.value for use in self.takes]

    @property
    def outputs(self) -> list[Value]:
        return [use.value for use in self.gives]

    @property
    def main(self) -> Eqn:
        """The operation that the kernel is named after: a factorization, if it has one."""
        inner = [m for member in self.members for m in member.walk()] or self.members
        return max(inner, key=_importance).step.eqn

    @property
    def flops(self) -> float:
        return sum(member.flops for member in self.members)

    def key(self) -> Hashable:
        """Groups with one key have the same code, and take their operands in the same order."""
        numbers: dict[Use, int] = {}

        def name(use: Use) -> Hashable:
            value = use.value
            is_written = value.is_pattern and value.constant is not None
            number = numbers.setdefault(use, len(numbers))
            return value if is_written else (number, value.aval, value.is_pattern, use.axes)

        steps = [
            (m if m.step.control else fingerprint.of_operation(m.step.eqn), *map(name, m.uses))
            for m in self.members
        ]
        return *steps, (*map(name, self.takes),), (*map(name, self.gives),)


def _is_factorization(step: Step) -> bool:
    return step.kind is Kind.DECOMPOSITION and step.name != "triangular_solve"


def _importance(member: Member) -> tuple[bool, bool, bool, float]:
    step = member.step
    return step.is_seed, _is_factorization(step), step.kind is Kind.DECOMPOSITION, member.flops


def _followers(steps: Sequence[Step]) -> dict[Step, Member]:
    """The seeds, and whatever can be computed from them matrix by matrix."""
    found: dict[Step, Member] = {}
    made: dict[Value, Use] = {}
    for step in steps:
        offers = [made[value] for value in kernel_inputs(step) if value in made]
        tried = (members.aligned(step, use) for use in offers[: 1 if step.control else None])
        if member := members.of_seed(step) or next(filter(None, tried), None):
            found[step] = member
            made.update((use.value, use) for use in member.outputs if use.axes)
    return found


def schedule(steps: Sequence[Step], results: Sequence[Value]) -> Iterator[Step | Group]:
    """The steps in an order that respects their needs, with groups in place of some."""
    steps = live(steps, results, lambda step: (*step.inputs, *kernel_inputs(step)))
    taken = _followers(steps)
    readers: dict[Value, list[Step | None]] = defaultdict(list, {v: [None] for v in results})
    # A loop's two forms read different values, so only now is it known which are needed.
    needed = list[Step]()
    for step in reversed(steps):
        if step.eqn.effects or any(value in readers for value in step.outputs):
            needed.append(step)
            for value in kernel_inputs(step) if step in taken else step.inputs:
                readers[value].append(step)
    steps = needed[::-1]
    makers = {value: (i, step) for i, step in enumerate(steps) for value in step.outputs}
    in_order = [step for step in steps if step in taken]
    for step in left_to_xla(in_order, lambda s: (r for v in s.outputs for r in readers[v])):
        del taken[step]

    for wave in _waves(steps, taken):
        yield from (step for step in wave if step not in taken)
        for part in _connected([taken[step] for step in wave if step in taken]):
            for piece in _pieces(part):
                if any(member.step.is_seed or member.step.control for member in piece):
                    yield _group(piece, makers, readers, taken)
                else:
                    yield from (member.step for member in piece)


def _waves(steps: Sequence[Step], taken: dict[Step, Member]) -> list[list[Step]]:
    """Number the steps by how often a value has left a kernel on the way to them.

    No path then leaves the members of one wave and comes back, so they can run as one.
    """
    waves: dict[int, list[Step]] = defaultdict(list)
    wave_of: dict[Value, int] = {}
    made: dict[Value, tuple[Use, tuple[int, ...]]] = {}
    last_effect = 0
    for step in steps:
        if member := taken.get(step):
            reads = [(use.value, (use, member.batch)) for use in member.inputs]
            needs = [wave_of.get(v, 0) + (made.get(v, how) != how) for v, how in reads]
            made.update((use.value, (use, member.batch)) for use in member.outputs)
        else:
            needs = [wave_of.get(value, 0) + (value in made) for value in step.inputs]
        wave = max(needs, default=0)
        if step.eqn.effects:
            wave = last_effect = max(wave, last_effect)
        waves[wave].append(step)
        wave_of.update(dict.fromkeys(step.outputs, wave))
    return [waves[wave] for wave in sorted(waves)]


def _connected(wave: Sequence[Member]) -> list[list[Member]]:
    """Members that pass no value between them get kernels of their own, which may be equal."""
    parent: dict[Step, Step] = {}
    makers = {use.value: member.step for member in wave for use in member.outputs}

    def root(step: Step) -> Step:
        while step in parent:
            parent[step] = parent.get(parent[step], parent[step])
            step = parent[step]
        return step

    for member in wave:
        for maker in filter(None, (makers.get(use.value) for use in member.inputs)):
            if root(maker) is not root(member.step):
                parent[root(maker)] = root(member.step)
    parts: dict[Step, list[Member]] = defaultdict(list)
    for member in wave:
        parts[root(member.step)].append(member)
    return list(parts.values())


def _pieces(part: list[Member]) -> Iterator[list[Member]]:
    """Cut what is too long to compile as one.

    If a factorization comes again and again, a piece starts at each. Most are then equal, and
    compiled once.
    """
    sizes = [limits.code_size([member.step.eqn]) for member in part]
    kinds = [
        _is_factorization(m.step) and (m.step.name, *(use.shape for use in m.uses)) for m in part
    ]
    counts = Counter(filter(None, kinds))
    repeated = [i for i, kind in enumerate(kinds) if counts[kind] > 1]
    starts = set[int]()
    if repeated and sum(sizes) > limits.MOST_CODE:
        chosen = kinds[max(repeated, key=sizes.__getitem__)]
        starts.update([i for i in repeated if kinds[i] == chosen][1:])
    total = 0
    for i, size in enumerate(sizes):
        total += size
        if i in starts or total > limits.MOST_CODE:
            starts.add(i)
            total = size
    return (part[i:j] for i, j in itertools.pairwise(sorted({0, *starts, len(part)})))


def _group(
    core: list[Member],
    makers: dict[Value, tuple[int, Step]],
    readers: dict[Value, list[Step | None]],
    taken: dict[Step, Member],
) -> Group:
    """A group, with copies of the light steps that lead to it. The originals may then be dead."""
    inside: set[Step | None] = {member.step for member in core}
    outputs = [u for m in core for u in m.outputs if not inside.issuperset(readers[u.value])]
    known = {use for member in core for use in member.outputs}
    wanted = dict.fromkeys(use for member in core for use in member.inputs if use not in known)
    leading, inputs = list[Member](), list[Use]()
    while wanted:
        # The latest comes first, so that all of its readers have been decided.
        use = max(wanted, key=lambda use: makers.get(use.value, (-1,))[0])
        del wanted[use]
        _, step = makers.get(use.value, (None, None))
        member = None
        if step and step not in taken and len(leading) < _MOST_COPIES:
            has_no_other_reader = inside.issuperset(readers[use.value])
            member = _copy(step, use, has_no_other_reader, wanted)
        if member:
            inside.add(step)
            leading.append(member)
            known.update(member.outputs)
            wanted = {use: None for use in (*wanted, *member.inputs) if use not in known}
        else:
            known.add(use)
            inputs.append(use)
    return Group(leading[::-1] + core, inputs, outputs, core[0].batch)


def _copy(step: Step, use: Use, has_no_other_reader: bool, anyway: Container[Use]) -> Member | None:
    """A step as a member, if the kernel then reads no more, and no arithmetic is done twice.

    It has some values `anyway`.
    """
    if step.kind in (Kind.LOOP, Kind.BRANCH):
        return None
    if not use.axes:
        is_filled = step.kind is Kind.FILL and not any(v.aval.shape for v in step.inputs)
        is_short = step.kind is not Kind.ASSEMBLY or use.value.aval.size <= 16
        return members.shared(step) if is_filled or (use.value.is_pattern and is_short) else None
    is_free = step.kind in (Kind.VIEW, Kind.FILL) or use.value.is_pattern
    member = members.aligned(step, use) if is_free or has_no_other_reader else None
    if member is None:
        return None
    read = members.entries(use for use in member.inputs if use.axes and use not in anyway)
    return member if read <= members.entries(member.outputs) else None
