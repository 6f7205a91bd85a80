"""Transfers: as in eager JAX, what is computed from a transferred value runs where that was sent.

This goes on until the next transfer or annotation. Nodes that are left over run at home.

    y = jnp.sin(transfer(x, "cpu"))    # On the CPU.
    z = jnp.tanh(transfer(y, "gpu"))   # On the GPU.
    return z + jnp.cos(x)              # The cosine at home, and the sum on the GPU.

A fetch also says that what it fetches is on the CPU. So the light work that leads to it from an
array there runs there, and in `transfer(ws[i].astype(bfloat16), "gpu")` only the result crosses.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devplace._core import avals, sites
from devplace._core.errors import error
from devplace._core.operations import Kind
from devplace._core.sites import HOST, UNPLACED, Location, Site
from devplace._core.survey import Trait
from devplace._keep import fetches
from devplace._split.graph import (
    Branch,
    Control,
    Graph,
    Loop,
    Node,
    Op,
    Put,
    Reason,
    Send,
    Take,
    Value,
)
from devplace._split.place import rebuild
from devplace._split.place.whereabouts import is_view
from devplace._split.policy import LARGE_BYTES, Policy
from devplace._split.walks import upstream, walk


class Pull(enum.IntEnum):
    """Whether a value draws the work that reads it to its own site."""

    NONE = 0
    COTANGENT = 1
    """It does, but as a result it still goes home: the user transferred its primal, not it."""
    SENT = 2
    """It does, and as a result it stays."""
    RETURNED = 3
    """The same, for the cotangent of a value that was fetched from the CPU, once it is back."""


class Trail(NamedTuple):
    """What the transfers so far say of a value."""

    site: Site
    """Where the value is kept. For a view, that is where the array behind it is."""
    pull: Pull = Pull.NONE
    holds_on: bool = False
    """Whether this is an argument or a stack that lives away from home, or a view of one."""
    waits: bool = False
    """Whether it is on the CPU in order to save an accelerator's memory, and so should stay."""


def follow(
    graph: Graph, policy: Policy, arguments: Sequence[Location]
) -> tuple[Graph, list[Trail]]:
    """The graph with a site on every node, and the trail of each of its results."""
    follower = _Follower(policy, graph)
    for param, at in zip(graph.params, arguments, strict=True):
        is_away = at.committed and at.site.processor != policy.home.site
        follower.found[param] = Trail(at.site.processor, holds_on=is_away)
    return follower.graph(graph), [follower.found[result] for result in graph.results]


def bound_for_fetches(graph: Graph, policy: Policy, by_any_work: bool = False) -> set[Value]:
    """The values from which light work alone, or any work, leads to a fetch that the user wrote."""

    def is_fetch(node: Node) -> bool:
        if not isinstance(node, Send) or node.transposed or node.parking:
            return False
        return fetches.is_fetch(None, node.to and policy.reach(node.to))

    def through(node: Node) -> Sequence[Value]:
        if isinstance(node, Send):
            return node.inputs[:1] if node.to is None or node.parking else ()
        if isinstance(node, Op) and (by_any_work or node.is_light):
            return node.inputs[:1] if node.kind is Kind.VIEW else node.inputs
        return ()

    fetched = [node.inputs[0] for node in walk(graph.nodes) if is_fetch(node)]
    return upstream(graph, fetched, through) if fetched else set()


class _Trails(dict[Value, Trail]):
    """Each value gets its trail from the node that makes it. A constant counts as at home."""

    def __init__(self, home: Site) -> None:
        self._constant = Trail(home)

    def __missing__(self, value: Value) -> Trail:
        if value.literal is None and value.table is None:
            raise KeyError(value)
        return self._constant


class _Follower:
    def __init__(self, policy: Policy, graph: Graph) -> None:
        self._policy, self._nowhere = policy, Trail(policy.home.site)
        self._bound = bound_for_fetches(graph, policy)
        self._can_wait = policy.holds_values and not policy.home.site.is_cpu
        self._fills = rebuild.fills(graph) if self._bound else {}
        self._moved_carries: dict[Value, Trail] = {}
        self._loops = 0
        self.found = _Trails(policy.home.site)

    def graph(self, graph: Graph) -> Graph:
        return graph.having(self._nodes(graph))

    def _nodes(self, graph: Graph) -> Iterator[Node]:
        for node in graph.nodes:
            if not (isinstance(node, Branch) and node.platforms):
                yield self._node(node)
                continue
            platform = self._placed(node)[0].site.platform
            arms = zip(node.bodies, node.platforms, strict=True)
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
        is_bound = not self._bound.isdisjoint(node.outputs)
        if is_bound and isinstance(node, Op) and (there := self._before_fetch(node)):
            self.found.update(dict.fromkeys(node.outputs, there))
            return node.replace(site=there.site, reason=Reason.WAITS, obeyed=None)
        node, pull = self._placed(node)
        if isinstance(node, Loop):
            return self._loop(node)
        if isinstance(node, Branch):
            return self._branch(node)
        found = self._of_op(node, pull) if isinstance(node, Op) else Trail(node.site, pull)
        self.found.update(dict.fromkeys(node.outputs, found))
        return node

    def _before_fetch(self, node: Op) -> Trail | None:
        """Where a node's results wait, if it is light work between the CPU's array and a fetch."""
        is_free = self._can_wait and (node.site is UNPLACED or node.is_left_home)
        if not is_free or isinstance(node, Put) or node.kind is Kind.VIEW or not node.is_light:
            return None
        inputs = {v: self._where(v) for v in node.inputs}
        stored = [v for v, at in inputs.items() if at.waits and not at.pull]
        is_drawn = any(at.pull and at.site.is_cpu for at in inputs.values())
        is_odd = Trait.MESHED in node.contents.traits or any(
            avals.is_offloaded(v.aval) for v in stored
        )
        if not stored or is_drawn or is_odd:
            return None
        brought = max((self._crossing(v) for v in inputs if v not in stored), default=0)
        if brought > max(v.nbytes for v in stored):
            return None
        return Trail(self._computing(inputs[stored[0]].site), holds_on=True, waits=True)

    def _crossing(self, value: Value) -> int:
        """The bytes that go to another site if a node there reads this value."""
        return 0 if value.literal is not None else self._fills.get(value, value.nbytes)

    def _computing(self, site: Site) -> Site:
        """The site that works on arrays which are kept at a site. For NumPy's, that is the CPU."""
        return self._policy.reach(sites.beside_host()) if site == HOST else site

    def _of_op(self, node: Op, pull: Pull) -> Trail:
        if isinstance(node, Put):
            return self.found[node.row]  # A stack is filled where its rows are.
        whole = self._where(node.inputs[0]) if node.kind is Kind.VIEW else self._nowhere
        is_on_cpu = whole.site.is_cpu and not whole.pull
        # In `transfer(ws[i])` only the slice moves, even if `i` follows another transfer.
        is_streamed = is_on_cpu and not self._bound.isdisjoint(node.outputs)
        if not is_view(node, whole.site) or (
            pull and not (isinstance(node, Take) or is_streamed or whole.waits)
        ):
            return Trail(node.site, pull, waits=bool(pull) and self._goes_on_waiting(node))
        if is_on_cpu and (self._loops or node.outputs[0].nbytes < node.inputs[0].nbytes):
            return whole._replace(holds_on=True, waits=whole.waits or is_streamed)
        return whole._replace(pull=min(whole.pull, pull) if node.backward else whole.pull)

    def _goes_on_waiting(self, node: Op) -> bool:
        """Whether the result of a node that followed a transfer waits where that was sent.

        It does if an operand waits, or if a loop is filling it with transferred values.
        """
        if not node.site.is_cpu:
            return False
        is_filled = self._loops and node.is_update
        return bool(is_filled) or any(self.found[v].waits for v in node.inputs)

    def _where(self, value: Value) -> Trail:
        if value.table is not None:
            self.found[value] = Trail(sites.locate(value.table).site.processor)
        at = self.found[value]
        if value in self._bound and at.site.is_cpu and not at.pull and value.nbytes >= LARGE_BYTES:
            return at._replace(waits=True)
        return at

    def _placed(self, node: Node) -> tuple[Node, Pull]:
        """The node at its site, and the pull of its outputs."""
        pulling = [v for v in node.inputs if self.found[v].pull]
        if _is_join(node):
            pulling = [*node.inputs[1:]] if self._joined(node.inputs[1:]).pull else []
        returned = [v for v in pulling if self.found[v].pull is Pull.RETURNED]
        if returned and isinstance(node, Op) and node.backward and _undoes_light_work(node):
            there = self.found[returned[0]].site
            return node.replace(site=there, reason=Reason.FOLLOWS, obeyed=None), Pull.RETURNED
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
        here, like = self._where(value), self._where(beside[0]) if beside else None
        pull = Pull.COTANGENT if node.backward else Pull.SENT
        if node.to:
            there = Trail(self._policy.reach(node.to), pull, waits=node.parking == "out")
        elif like and (like.pull or like.holds_on):
            site = self._computing(like.site)
            was_fetched = node.transposed and like.holds_on and site.is_cpu and not here.site.is_cpu
            pull = Pull.RETURNED if was_fetched else min(pull, like.pull or pull)
            there = Trail(site, pull, like.holds_on, waits=pull is Pull.RETURNED)
        elif like and like.site.is_local_cpu and node.transposed:
            there = like  # It leaves the accelerator at once, though nothing follows it.
        else:
            # An anchor, which is an empty literal, stands for the value that it is beside.
            place = like if like and not value.nbytes else here
            self.found[node.outputs[0]] = Trail(place.site)
            return node.replace(inputs=(value,), site=UNPLACED)
        self.found[node.outputs[0]] = there
        stays = beside == [value] and there.site == here.site  # It only makes work follow it.
        return node.replace(inputs=(value,), site=UNPLACED if stays else there.site)

    def _loop(self, node: Loop) -> Node:
        """A carry pulls as its first value does, unless the body leaves it otherwise."""
        found = self.found
        found.update(dict.fromkeys(node.body.params, self._nowhere))
        found.update({c: found[v] for c, v in zip(node.carries, node.inputs, strict=True)})
        # A loop inside another is followed again with it. Starting from what was learned the last
        # time saves its own second try, so the work does not double with each level.
        found.update({c: self._moved_carries[c] for c in node.carries if c in self._moved_carries})
        self._loops += 1
        body = self.graph(node.body)
        last = {c: found[r] for c, r in zip(node.carries, body.results, strict=True)}
        moved = {c: at for c, at in last.items() if at != found[c] and (at.pull or found[c].pull)}
        if moved:
            found.update(last)
            self._moved_carries.update(moved)
            body = self.graph(node.body)
        self._loops -= 1
        found.update({v: found[r] for v, r in zip(node.outputs, body.results, strict=True)})
        return self._pinning(node.replace(graphs=(body,)))

    def _branch(self, node: Branch) -> Node:
        arms = tuple(map(self.graph, node.bodies))
        for i, output in enumerate(node.outputs):
            results = [arm.results[i] for arm in arms]
            # These belong where they are, though other arms give a blank or pass a buffer on.
            waits = [v for v in results if self.found[v].waits and self.found[v].pull]
            real = [arm.results[i] for arm in arms if arm.results[i] not in arm.blanks]
            is_stored = all(self.found[v].waits for v in real) or not output.nbytes  # Or an anchor.
            self.found[output] = self._joined(waits or (is_stored and real) or results)
        return self._pinning(node.replace(graphs=arms))

    def _pinning(self, node: Control) -> Node:
        """An output that pulls waits where it pulls to."""
        trails = (self.found[v] for v in node.outputs)
        return node.replace(sites=tuple(at.site if at.pull else UNPLACED for at in trails))

    def _joined(self, results: Sequence[Value]) -> Trail:
        """A branch's output pulls only if it pulls to the same site in all arms."""
        choices = [self.found[result] for result in results]
        agree = len({choice.site for choice in choices}) == 1
        return min(choices, key=lambda c: c.pull) if agree else self._nowhere


def _undoes_light_work(node: Op) -> bool:
    """Whether a node that reads a returned cotangent is still on the way to the stored array's.

    So the gradient of a stack is put together where the stack lives. In a region on an accelerator
    only views were taken there, and only their derivatives are exempt from it.
    """
    if node.reason is Reason.TAG and not node.is_left_home:
        is_undoing = node.kind in (Kind.VIEW, Kind.FILL, Kind.ASSEMBLY)
        return node.is_on_accelerator and (is_undoing or node.name == "add_any")
    # A sum over the cotangent is the gradient of something else, such as a scale at home.
    written = max((avals.size(v.aval) for v in node.outputs), default=0)
    is_sum = written < avals.size(node.inputs[0].aval) and node.kind is not Kind.VIEW
    return node.is_light and not is_sum


def _is_join(node: Node) -> bool:
    """Under `vmap`, all arms of a `cond` run, and a `select_n` on its index picks the results."""
    return isinstance(node, Op) and node.name == "select_n" and node.inputs[0].aval.dtype != bool
