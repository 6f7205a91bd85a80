"""Transfers: as in eager JAX, what is computed from a transferred value runs where that was sent.

This goes on until the next transfer or annotation. Nodes that are left over run at home.
"""

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devplace._core import sites
from devplace._core.errors import error
from devplace._core.sites import HOST, UNPLACED, Location, Site
from devplace._split.graph import Branch, Graph, Loop, Node, Op, Reason, Send, Value, walk
from devplace._split.policy import Policy


class Pull(enum.IntEnum):
    """Whether a value draws the work that reads it to its own site."""

    NONE = 0
    COTANGENT = 1
    """It does, but as a result it still goes home: the user transferred its primal, not it."""
    SENT = 2
    """It does, and as a result it stays."""
    RETURNED = 3
    """The same, for the cotangent of a value that was fetched from the CPU, once it is back."""


class Whereabouts(NamedTuple):
    site: Site
    """Where the value is kept. For a view, that is where the array behind it is."""
    pull: Pull = Pull.NONE
    holds_on: bool = False
    """Whether this is an argument or a stack that lives away from home, or a view of one."""


VIEWS = frozenset("dynamic_slice gather reshape rev slice split squeeze transpose unstack".split())
_UNDO_VIEWS = VIEWS.union(
    "add_any broadcast_in_dim concatenate dynamic_update_slice pad scatter-add stack".split()
)


def is_view(node: Op, whole: Whereabouts) -> bool:
    """Whether a node only picks out elements of an array, and may do so where that is kept."""
    is_free = node.reason is not Reason.TAG or node.is_left_home or node.stacks
    return node.name in VIEWS and (is_free or (node.is_on_accelerator and whole.site.is_cpu))


def follow(
    graph: Graph, policy: Policy, arguments: Sequence[Location]
) -> tuple[Graph, dict[Value, Whereabouts]]:
    """The graph with a site on every node, and what was learned of each value."""
    follower = _Follower(policy, _transferred(graph))
    for param, at in zip(graph.params, arguments, strict=True):
        is_away = at.committed and at.site.processor != policy.home.site
        follower.found[param] = Whereabouts(at.site.processor, holds_on=is_away)
    return follower.graph(graph), follower.found


def _transferred(graph: Graph) -> set[Value]:
    """The values that are transferred, or of which a view is."""
    found = set[Value]()
    for node in reversed([*walk(graph.nodes)]):
        is_view = isinstance(node, Op) and node.name in VIEWS and not found.isdisjoint(node.outputs)
        found.update(node.inputs[:1] if is_view or (isinstance(node, Send) and node.to) else ())
    return found


class _Follower:
    def __init__(self, policy: Policy, transferred: set[Value]) -> None:
        self._transferred, self._parked = transferred, set[Value]()
        self._policy, self._nowhere = policy, Whereabouts(policy.home.site)
        self._loops = 0
        self.found: dict[Value, Whereabouts] = defaultdict(lambda: self._nowhere)

    def graph(self, graph: Graph) -> Graph:
        return graph.having(self._nodes(graph))

    def _nodes(self, graph: Graph) -> Iterator[Node]:
        for node in graph.nodes:
            if not (isinstance(node, Branch) and node.platforms):
                yield self._node(node)
                continue
            platform, arms = (
                self._placed(node)[0].site.platform,
                zip(node.bodies, node.platforms, strict=True),
            )
            arm = next((arm for arm, names in arms if names is None or platform in names), None)
            if arm is None:
                raise error(
                    f"lax.platform_dependent has no branch for {platform}, where this runs."
                    " Add one, or a default.",
                    node.source,
                )
            yield from self._nodes(arm)
            for result, output in zip(arm.results, node.outputs, strict=True):
                self.found[output] = self.found[result]
                yield Send(inputs=(result,), outputs=(output,), source=node.source)

    def _node(self, node: Node) -> Node:
        if isinstance(node, Send):
            return self._send(node)
        node, pull = self._placed(node)
        if isinstance(node, Loop):
            return self._loop(node)
        if isinstance(node, Branch):
            return self._branch(node)
        found = self._of_op(node, pull) if isinstance(node, Op) else Whereabouts(node.site, pull)
        self.found.update(dict.fromkeys(node.outputs, found))
        return node

    def _of_op(self, node: Op, pull: Pull) -> Whereabouts:
        if node.stacks and node.leaders:
            return self.found[node.leaders[0]]  # A stack is filled where its slices are.
        whole = self._where(node.inputs[0]) if node.name in VIEWS else self._nowhere
        # In `transfer(ws[i])` only the slice moves, even if `i` follows another transfer.
        is_transferred = not self._transferred.isdisjoint(node.outputs)
        is_streamed = whole.site.is_cpu and not whole.pull and is_transferred
        if not is_view(node, whole) or (pull and not node.stacks and not is_streamed):
            return Whereabouts(node.site, pull)
        is_part = self._loops or node.outputs[0].nbytes < node.inputs[0].nbytes
        if is_part and whole.site.is_cpu and not whole.pull:
            return whole._replace(holds_on=True)
        return whole._replace(pull=min(whole.pull, pull) if node.backward else whole.pull)

    def _where(self, value: Value) -> Whereabouts:
        if value.table is not None:
            self.found[value] = Whereabouts(sites.locate(value.table).site.processor)
        return self.found[value]

    def _placed(self, node: Node) -> tuple[Node, Pull]:
        """The node at its site, and the pull of its outputs."""
        pulling = [v for v in node.inputs if self.found[v].pull]
        if _is_join(node):
            pulling = [*node.inputs[1:]] if self._joined(node.inputs[1:]).pull else []
        returned = [v for v in pulling if self.found[v].pull is Pull.RETURNED]
        is_free = node.reason is not Reason.TAG or node.is_left_home or node.is_on_accelerator
        if (
            returned
            and is_free
            and node.backward
            and isinstance(node, Op)
            and node.name in _UNDO_VIEWS
        ):
            # The cotangent of a stack is put together where the stack lives.
            return node.replace(
                site=self.found[returned[0]].site, reason=Reason.FOLLOWS, obeyed=None
            ), Pull.RETURNED
        if node.reason is Reason.TAG:
            return node, Pull.NONE
        if node.site is UNPLACED and not pulling:
            return node.replace(site=self._nowhere.site), Pull.NONE
        if node.site is UNPLACED:
            largest = max(pulling, key=lambda v: v.nbytes)
            node = node.replace(site=self.found[largest].site, reason=Reason.FOLLOWS)
        pull = max((self.found[v].pull for v in pulling), default=Pull.NONE)
        return node, Pull.COTANGENT if node.backward else min(pull, Pull.SENT)

    def _send(self, node: Send) -> Node:
        """Work out where a transfer goes. One that goes nowhere is left `UNPLACED`."""
        value, *beside = node.inputs
        self._parked.update(node.outputs if node.parking == "out" else ())
        here, like = self._where(value), self._where(beside[0]) if beside else None
        pull = Pull.COTANGENT if node.backward else Pull.SENT
        if node.to:
            there = Whereabouts(self._policy.reach(node.to), pull)
        elif like and (like.pull or like.holds_on):
            site = self._policy.reach(sites.beside_host()) if like.site == HOST else like.site
            was_fetched = node.transposed and like.holds_on and site.is_cpu and not here.site.is_cpu
            pull = Pull.RETURNED if was_fetched else min(pull, like.pull or pull)
            there = Whereabouts(site, pull, like.holds_on)
        elif like and like.site.is_local and like.site.is_cpu and node.transposed:
            there = like  # It leaves the accelerator at once, though nothing follows it.
        else:
            # An anchor, which is an empty literal, stands for the value that it is beside.
            self.found[node.outputs[0]] = Whereabouts(
                (like if like and not value.nbytes else here).site
            )
            return node.replace(inputs=(value,), site=UNPLACED)
        self.found[node.outputs[0]] = there
        return node.replace(inputs=(value,), site=there.site)

    def _loop(self, node: Loop) -> Node:
        """A carry pulls as its first value does, unless the body leaves it otherwise."""
        found = self.found
        found.update({c: found[v] for c, v in zip(node.carries, node.inputs, strict=True)})
        self._loops += 1
        body = self.graph(node.body)
        first, last = ([found[v] for v in values] for values in (node.carries, body.results))
        if any(a != b and (a.pull or b.pull) for a, b in zip(first, last, strict=True)):
            found.update(zip(node.carries, last, strict=True))
            body = self.graph(node.body)
        self._loops -= 1
        found.update({v: found[r] for v, r in zip(node.outputs, body.results, strict=True)})
        return node.replace(graphs=(body,))

    def _branch(self, node: Branch) -> Node:
        arms = tuple(map(self.graph, node.bodies))
        for i, output in enumerate(node.outputs):
            results = [arm.results[i] for arm in arms]
            real = [arm.results[i] for arm in arms if arm.results[i] not in arm.blanks] or results
            # These belong where they are, though other arms give a blank or share the output.
            if parked := [v for v in results if v in self._parked]:
                results = parked
                self._parked.add(output)
            elif self._joined(real).pull is Pull.RETURNED or not output.nbytes:  # Or an anchor.
                results = real
            self.found[output] = self._joined(results)
        return node.replace(graphs=arms)

    def _joined(self, results: Sequence[Value]) -> Whereabouts:
        """A branch's output pulls only if it pulls to the same site in all arms."""
        choices = [self.found[result] for result in results]
        agree = len({choice.site for choice in choices}) == 1
        return min(choices, key=lambda c: c.pull) if agree else self._nowhere


def _is_join(node: Node) -> bool:
    """Under `vmap`, all arms of a `cond` run, and a `select_n` on its index picks the results."""
    return isinstance(node, Op) and node.name == "select_n" and node.inputs[0].aval.dtype != bool
