"""Which values of a graph stand for a fetch, by the rule in `_keep/fetches.py`.

    w = transfer(ws[i], "gpu")    # found[w].fetches has w
    stack = ...                   # So has a scan's stack of `w.T`, and each row of that.

`place/refetch.py` makes such a value again where it is read, so it must see it being read. That is
why `flatten` opens the derivative of a loop or a call that reads one, even if that holds no
transfer of its own, as the backward pass over frozen weights does not.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from devplace._compat.types import Eqn
from devplace._core.errors import Source
from devplace._core.sites import Site
from devplace._core.survey import Contents
from devplace._keep import fetches
from devplace._keep.fetches import FREE, Makeup
from devplace._split.graph import Graph, Loop, Node, Op, Send, Value
from devplace._split.policy import LARGE_BYTES, Policy

PATIENCE = 4
"""A copy serves later readers until this many times the largest fetch has arrived since its use."""


def are_few(values: Iterable[Value]) -> bool:
    """Whether some values can be held at once, as the weights of one layer can."""
    sizes = [v.nbytes for v in values]
    return sum(sizes) <= max(LARGE_BYTES, PATIENCE * max(sizes, default=0))


class Fetched:
    """The makeup of values, learned from one node at a time in program order.

    `site_of` says where a value is kept, or gives None if that is not known yet.
    """

    def __init__(
        self, policy: Policy, site_of: Callable[[Value], Site | None] = lambda _: None
    ) -> None:
        self._policy, self._site_of = policy, site_of
        self._found: dict[Value, tuple[Makeup, int]] = {}
        """Each makeup, and the number of loops around its value."""
        self._loops = 0
        self._leading: set[Value] = set()
        """The fetches that lead the work on them away from home."""

    def __getitem__(self, value: Value) -> Makeup:
        makeup, loops = self._found.get(value, (FREE, 0))
        # What a loop reads from outside is held once, which is nothing beside a stack.
        return FREE if loops < self._loops and not makeup.fetches else makeup

    def is_large(self, value: Value) -> bool:
        """Whether a value stands for a fetch that is worth some trouble."""
        return self[value].largest_fetch >= LARGE_BYTES

    @contextlib.contextmanager
    def in_loop(self, carries: Iterable[Value]) -> Iterator[None]:
        """Surround the nodes of a loop's body."""
        self._loops += 1
        for carry in carries:
            self._record(carry, Makeup(needs=carry.nbytes))
        yield
        self._loops -= 1

    def note_all(self, graph: Graph) -> None:
        for node in graph.nodes:
            with self.in_loop(node.carries) if isinstance(node, Loop) else contextlib.nullcontext():
                for body in node.bodies:
                    self.note_all(body)
            self.note(node)

    def note(self, node: Node) -> None:
        """Learn the makeup of a node's outputs, once those inside its bodies are known."""
        for output, makeup in zip(node.outputs, self._of_outputs(node), strict=True):
            self._record(output, makeup)

    def _record(self, value: Value, makeup: Makeup) -> None:
        if self._on_cpu(value):
            makeup = Makeup(steps=makeup.steps)
        self._found[value] = makeup, self._loops

    def _of_outputs(self, node: Node) -> list[Makeup]:
        if isinstance(node, Op):
            operands = [self[v] for v in node.inputs]
            made = fetches.of_results(node.eqn, node.contents, operands)
            if node.name == "dynamic_update_slice" and not made[0].steps:
                # A stack stands for what its rows do, though it is never made again as a whole.
                return [made[0]._replace(fetches=operands[1].fetches)]
            return made
        if isinstance(node, Send):
            return [self._of_sent(node)]
        made = [Makeup(needs=v.nbytes) for v in node.outputs]
        for body in node.bodies:
            for i, result in enumerate(body.results):
                if self[result].largest_fetch > made[i].largest_fetch:
                    made[i] = Makeup(self[result].fetches)
        return made

    def _of_sent(self, send: Send) -> Makeup:
        value, (sent,) = send.inputs[0], send.outputs
        end = self._site_of(sent) or (send.to and self._policy.reach(send.to))
        if self._policy.holds_values and fetches.is_fetch(self._site_of(value), end):
            if end != self._policy.home.site:
                self._leading.add(sent)
            return fetches.fetched(sent, sent.nbytes)
        makeup, is_leaving = self[value], self._on_cpu(sent) and not self._on_cpu(value)
        if is_leaving or makeup.needs >= sent.nbytes:
            return Makeup(needs=sent.nbytes)
        return makeup._replace(steps=makeup.steps + 1)

    def _on_cpu(self, value: Value) -> bool:
        site = self._site_of(value)
        return site is not None and site.is_cpu

    def are_hidden_by(
        self, eqn: Eqn, contents: Contents, inputs: Sequence[Value], source: Source
    ) -> bool:
        """Whether a loop or a call could keep, or read, a large one as a residual."""
        large = [fetch for v in inputs if self.is_large(v) for fetch, _ in self[v].fetches]
        if not large or fetches.is_light(eqn, contents):
            return False
        made = fetches.of_results(eqn, contents, [self[v] for v in inputs])
        if not source.is_backward and any(makeup.fetches for makeup in made):
            return False  # It is work on the weights, and is repeated whole.
        # A forward call follows a fetch to its device as a whole, which its pieces might not.
        return source.is_differentiated if self._leading.isdisjoint(large) else source.is_backward
