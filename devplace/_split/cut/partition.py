"""Cut a graph's nodes into groups, one site each, in an order that has no cycle.

A node's *wave* is the number of changes of site on the longest path to it. Nodes of one wave and
site form a group. Light groups are then merged for as long as nothing waits for them, and heavy
ones that share a wave are launched together.

    a = sin(x) at home; b = log(a) on the CPU; c = cos(x) at home; d = b + c at home
    [a, c]    [b]    [d]
"""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from devplace._compat import jaxprs
from devplace._core import liveness, prices
from devplace._split import weights
from devplace._split.graph import Graph, Node, Role, Send, Value
from devplace._split.policy import LARGE_BYTES
from devplace._split.walks import recipe

SLACK_BYTES = 32 * 2**20
"""How much memory running ahead of program order may hold, even in a program that needs little."""


@dataclasses.dataclass(frozen=True, slots=True)
class _Task:
    node: Node
    key: Hashable
    """Tasks can share a group if they share this: their site, or for a driven node itself."""
    reads: tuple[Value, ...]
    needs: tuple[int, ...]


def partition(nodes: Sequence[Node], rebuilt: Mapping[Value, Node]) -> list[list[Node]]:
    """Groups in launch order. Rebuilt nodes are left out; a driven node is a group by itself."""
    stretches = _stretches(n for n in nodes if n.role is not Role.REBUILT)
    return [group for stretch in stretches for group in _groups(_tasks(stretch, rebuilt))]


def _stretches(nodes: Iterable[Node]) -> Iterator[list[Node]]:
    """Keep large transfers where they were written, each with the work that comes after it.

    Otherwise the weights of all layers would be fetched at once, since none waits for anything.
    A gradient that is small beside what its stretch has fetched does not end it. So the backward
    pass of a layer with several matrices is one segment.
    """
    stretch, sent, fetched, has_worked, stage = list[Node](), 0, 0, False, 0
    for node in nodes:
        is_written = isinstance(node, Send) and not node.is_paced
        is_gradient = is_written and node.backward and node.site.is_cpu
        if is_gradient and 2 * node.inputs[0].nbytes <= fetched:
            fetched -= node.inputs[0].nbytes
            stretch.append(node)
            continue
        if node.stage not in (0, stage) or (is_written and has_worked and sent >= LARGE_BYTES):
            yield stretch
            stretch, sent, fetched, stage = [], 0, 0, node.stage or stage
        if isinstance(node, Send):
            sent, has_worked = sent + node.inputs[0].nbytes, False
            fetched += node.inputs[0].nbytes * (is_written and not node.site.is_cpu)
        has_worked |= node.is_driven or not (isinstance(node, Send) or node.site.makes_views)
        stretch.append(node)
    yield stretch


def _groups(tasks: list[_Task]) -> list[list[Node]]:
    waves = _waves(tasks)
    aside = _side_work(tasks, waves)
    turns = [(wave + (i in aside), i not in aside) for i, wave in enumerate(waves)]
    for i, readers in _unpacking(tasks).items():
        turns[i] = min(turns[reader] for reader in readers)
    groups: dict[int, dict[tuple[Hashable, bool], list[int]]] = defaultdict(dict)
    for i, (task, (wave, is_main)) in enumerate(zip(tasks, turns, strict=True)):
        groups[wave].setdefault((task.key, not is_main), []).append(i)

    order = _Order(tasks)
    for wave in sorted(groups):
        order.add_wave(groups[wave])
    return [[tasks[i].node for i in sorted(group)] for group in order.finish()]


def _tasks(nodes: list[Node], rebuilt: Mapping[Value, Node]) -> list[_Task]:
    makers = {v: i for i, node in enumerate(nodes) for v in node.outputs}
    tasks: list[_Task] = []
    last_ordered: set[int] = set()
    for i, node in enumerate(nodes):
        reads = recipe(node.reads, rebuilt)[1]
        needs = {makers[v] for v in (*reads, *recipe(node.after, rebuilt)[1]) if v in makers}
        if any(map(jaxprs.is_ordered, node.effects)):
            needs, last_ordered = needs | last_ordered, {i}
        # A transfer that only splits an array anew can follow work at its own site.
        is_alone = node.is_driven or (isinstance(node, Send) and node.spec is not None)
        key = node if is_alone else (node.site, node.apart)
        tasks.append(_Task(node, key, tuple(reads), tuple(needs)))
    return tasks


def _waves(tasks: list[_Task]) -> list[int]:
    """Each node as early as it can be, until that keeps too much memory alive."""
    uses = [liveness.Use([*task.reads], [*task.node.outputs]) for task in tasks]
    budget = max([SLACK_BYTES, *liveness.held(uses, lambda value: value.nbytes)])
    waves: list[int] = []
    early: dict[Value, int] = {}
    floor = top = held = 0
    for task in tasks:
        wave = max([floor, *(waves[j] + (tasks[j].key != task.key) for j in task.needs)])
        for value in task.reads:
            if early.get(value, wave) < wave:
                held += value.nbytes
                del early[value]
        if wave < top:
            early.update(dict.fromkeys(task.node.outputs, wave))
        waves.append(wave)
        top = max(top, wave)
        if held > budget:
            floor, held = top, 0
    return waves


def _unpacking(tasks: list[_Task]) -> dict[int, list[int]]:
    """The work on weights that a product's kernel takes in, the last first, with its readers.

    It waits for nothing, but in a group of its own it would make the whole matrix.
    """
    nodes = [task.node for task in tasks]
    products = [node for node in nodes if node.site.is_cpu and weights.operands(node)]
    if not products:
        return {}
    taken_in = weights.Unpacking(Graph(nodes=(*nodes,), results=()), products).nodes
    readers = defaultdict[int, list[int]](list)
    for i, task in enumerate(tasks):
        for j in task.needs:
            readers[j].append(i)
    return {
        j: readers[j]
        for j in sorted(readers, reverse=True)
        if nodes[j] in taken_in and all(tasks[i].key == tasks[j].key for i in readers[j])
    }


def _side_work(tasks: list[_Task], waves: list[int]) -> set[int]:
    """Heavy work that would hold up another site's heavy next wave, which does not need it."""
    urgent: set[int] = set()
    for i in reversed(range(len(tasks))):
        for j in tasks[i].needs:
            crosses = tasks[j].key != tasks[i].key
            if waves[i] == waves[j] + crosses and (crosses or i in urgent):
                urgent.add(j)
    groups = defaultdict(list)
    for i, task in enumerate(tasks):
        groups[waves[i], task.key].append(i)
    busy: dict[int, set[Hashable]] = defaultdict(set)
    for (wave, key), group in groups.items():
        busy[wave].update([key] if isinstance(key, Node) or _is_heavy(tasks, group) else ())
    awaited = {(waves[i], tasks[i].key) for i in urgent}
    awaited = {(w, key) for w, key in awaited if busy[w + 1] - {key}}
    rest = ([i for i in groups[label] if i not in urgent] for label in awaited)
    return {i for group in rest if _is_heavy(tasks, group) for i in group}


def _is_heavy(tasks: list[_Task], group: list[int]) -> bool:
    return prices.is_slow(sum(tasks[i].node.contents.cost for i in group))


class _Order:
    """Holds one open group for each key, and launches it when something needs its results."""

    def __init__(self, tasks: list[_Task]) -> None:
        self._tasks = tasks
        self._open: dict[Hashable, set[int]] = {}
        self._launched: list[set[int]] = []

    def add_wave(self, groups: Mapping[tuple[Hashable, bool], list[int]]) -> None:
        together = len({key for key, _ in groups}) > 1
        heavy = {k for k, group in groups.items() if together and _is_heavy(self._tasks, group)}
        if heavy:
            for (key, _), group in groups.items():
                self._launch_needs(key, group)

        # Side work needs no hop, and a driven node blocks the host.
        def priority(label: tuple[Hashable, bool]) -> tuple[bool, ...]:
            key, is_aside = label
            return not is_aside, isinstance(key, Node), key not in self._open

        for label in sorted(groups, key=priority):
            key, group = label[0], groups[label]
            self._launch_needs(key, group)
            self._open.setdefault(key, set()).update(group)
            if label in heavy or isinstance(key, Node):
                self._launched.append(self._open.pop(key))

    def _launch_needs(self, key: Hashable, group: list[int]) -> None:
        for j in sorted({j for i in group for j in self._tasks[i].needs}):
            other = self._tasks[j].key
            if other != key and j in self._open.get(other, ()):
                self._launched.append(self._open.pop(other))

    def finish(self) -> list[set[int]]:
        return self._launched + list(self._open.values())
