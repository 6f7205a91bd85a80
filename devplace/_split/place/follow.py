"""Transfers: as in eager JAX, what is computed from a transferred value runs where that was sent.

This goes on until the next transfer or annotation. Light work on arrays that wait on the CPU runs
there (`waiting.py`). Nodes that are left over run at home.

    y = jnp.sin(transfer(x, "cpu"))    # On the CPU.
    z = jnp.tanh(transfer(y, "gpu"))   # On the GPU.
    return z + jnp.cos(x)              # The cosine at home, and the sum on the GPU.
"""

import enum
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devplace._core import avals, sites
from devplace._core.errors import error
from devplace._core.operations import Kind
from devplace._core.sites import HOST, UNPLACED, Location, Site
from devplace._keep import fetches
from devplace._split.fetched import are_few
from devplace._split.graph import Branch, Graph, Loop, Node, Op, Reason, Send, Value
from devplace._split.place import rebuild, waiting
from devplace._split.policy import LARGE_BYTES, Policy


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
    waits: bool = False
    """Whether it is on the CPU in order to save an accelerator's memory, and so should stay."""
    feeds: bool = False
    """Whether work of any kind leads from it, or from the array behind it, to a fetch."""

    @property
    def is_stored(self) -> bool:
        """Whether it waits, and draws no work there but what `waiting.py` allows."""
        return self.waits and not self.pull


Found = dict[Value, Whereabouts]
"""What has been learned of each value. A pass that makes new values adds them."""


def is_fetch(node: Node, found: Found) -> bool:
    """Whether a node that has its site takes a value from the CPU to an accelerator."""
    is_move = isinstance(node, Send) and node.site is not UNPLACED
    return is_move and fetches.is_fetch(found[node.inputs[0]].site, node.site)


def is_view(node: Op, whole: Whereabouts) -> bool:
    """Whether a node only picks out elements of an array, and may do so where that is kept."""
    is_free = node.reason is not Reason.TAG or node.is_left_home or node.stacks
    return node.kind is Kind.VIEW and (is_free or (node.is_on_accelerator and whole.site.is_cpu))


def follow(graph: Graph, policy: Policy, arguments: Sequence[Location]) -> tuple[Graph, Found]:
    """The graph with a site on every node, and what was learned of each value."""
    follower = _Follower(policy, graph)
    for param, at in zip(graph.params, arguments, strict=True):
        is_away = at.committed and at.site.processor != policy.home.site
        follower.found[param] = Whereabouts(at.site.processor, holds_on=is_away)
    return follower.graph(graph), follower.found


class _Follower:
    def __init__(self, policy: Policy, graph: Graph) -> None:
        self._policy, self._whole, self._nowhere = policy, graph, Whereabouts(policy.home.site)
        self._bound = waiting.bound_for_fetches(graph, policy)
        self._feeding = waiting.bound_for_fetches(graph, policy, by_any_work=True)
        self._can_wait = policy.holds_values and not policy.home.site.is_cpu
        self._fills = rebuild.fills(graph) if self._bound else {}
        self._moved_carries: Found = {}
        self._loops = 0
        self.found: Found = defaultdict(lambda: self._nowhere)

    def graph(self, graph: Graph) -> Graph:
        nodes = list(self._nodes(graph))
        if self._bound and self._can_wait:
            if graph is self._whole:
                given = graph.params
            elif are_few(filter(self._is_streamed, graph.free)):
                given = ()  # They cross once, and serve all of a loop's trips.
            else:
                given = graph.free
            nodes = list(waiting.with_fetches(nodes, given, self._is_streamed))
            fetched = (n for n in nodes if isinstance(n, Send) and n.outputs[0] not in self.found)
            self.found.update({send.outputs[0]: Whereabouts(send.site) for send in fetched})
        return graph.having(nodes)

    def _is_streamed(self, value: Value) -> bool:
        """Whether a value is on the CPU, and should visit an accelerator only while it is read."""
        at = self.found[value]
        is_weight = at.holds_on and not at.pull and (at.feeds or value in self._feeding)
        return value.nbytes >= LARGE_BYTES and (at.is_stored or (is_weight and at.site.is_cpu))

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
        if isinstance(node, Op) and self._bound and (there := self._beside_waiting(node)):
            self.found.update(dict.fromkeys(node.outputs, there))
            return node.replace(site=there.site, reason=Reason.WAITS, obeyed=None)
        node, pull = self._placed(node)
        if isinstance(node, Loop):
            return self._loop(node)
        if isinstance(node, Branch):
            return self._branch(node)
        found = self._of_op(node, pull) if isinstance(node, Op) else Whereabouts(node.site, pull)
        self.found.update(dict.fromkeys(node.outputs, found))
        return node

    def _beside_waiting(self, node: Op) -> Whereabouts | None:
        """Where a node's results wait, if it is light work that should run on the CPU."""
        is_bound = not self._bound.isdisjoint(node.outputs)
        is_free = node.site is UNPLACED or (is_bound and node.is_left_home)
        if not (self._can_wait and is_free) or node.stacks or node.kind is Kind.VIEW:
            return None
        inputs = [(v, self._where(v)) for v in node.inputs]
        stored = [v for v, at in inputs if at.is_stored]
        is_drawn = any(at.pull and at.site.is_cpu for _, at in inputs)
        if not stored or is_drawn:
            return None
        if not waiting.can_run_there(node, stored, is_bound, self._crossing):
            return None
        return Whereabouts(self._computing(self.found[stored[0]].site), holds_on=True, waits=True)

    def _crossing(self, value: Value) -> int:
        """The bytes that go to another site if a node there reads this value."""
        return 0 if value.literal is not None else self._fills.get(value, value.nbytes)

    def _computing(self, site: Site) -> Site:
        """The site that works on arrays which are kept at a site. For NumPy's, that is the CPU."""
        return self._policy.reach(sites.beside_host()) if site == HOST else site

    def _of_op(self, node: Op, pull: Pull) -> Whereabouts:
        if node.stacks and node.leaders:
            return self.found[node.leaders[0]]  # A stack is filled where its slices are.
        whole = self._where(node.inputs[0]) if node.kind is Kind.VIEW else self._nowhere
        is_on_cpu = whole.site.is_cpu and not whole.pull
        # In `transfer(ws[i])` only the slice moves, even if `i` follows another transfer.
        is_streamed = is_on_cpu and not self._bound.isdisjoint(node.outputs)
        if not is_view(node, whole) or (pull and not (node.stacks or is_streamed or whole.waits)):
            return Whereabouts(node.site, pull, waits=bool(pull) and self._goes_on_waiting(node))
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

    def _where(self, value: Value) -> Whereabouts:
        if value.table is not None:
            self.found[value] = Whereabouts(sites.locate(value.table).site.processor)
        at = self.found[value]
        if at.holds_on and value in self._feeding:
            at = at._replace(feeds=True)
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
            there = Whereabouts(self._policy.reach(node.to), pull, waits=node.parking == "out")
        elif like and (like.pull or like.holds_on):
            site = self._computing(like.site)
            was_fetched = node.transposed and like.holds_on and site.is_cpu and not here.site.is_cpu
            pull = Pull.RETURNED if was_fetched else min(pull, like.pull or pull)
            there = Whereabouts(site, pull, like.holds_on, waits=pull is Pull.RETURNED)
        elif like and like.site.is_local_cpu and node.transposed:
            there = like  # It leaves the accelerator at once, though nothing follows it.
        else:
            # An anchor, which is an empty literal, stands for the value that it is beside.
            place = like if like and not value.nbytes else here
            self.found[node.outputs[0]] = Whereabouts(place.site)
            return node.replace(inputs=(value,), site=UNPLACED)
        self.found[node.outputs[0]] = there
        stays = beside == [value] and there.site == here.site  # It only makes work follow it.
        return node.replace(inputs=(value,), site=UNPLACED if stays else there.site)

    def _loop(self, node: Loop) -> Node:
        """A carry pulls as its first value does, unless the body leaves it otherwise."""
        found = self.found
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
        return node.replace(graphs=(body,))

    def _branch(self, node: Branch) -> Node:
        arms = tuple(map(self.graph, node.bodies))
        for i, output in enumerate(node.outputs):
            results = [arm.results[i] for arm in arms]
            # These belong where they are, though other arms give a blank or pass a buffer on.
            waits = [v for v in results if self.found[v].waits and self.found[v].pull]
            real = [arm.results[i] for arm in arms if arm.results[i] not in arm.blanks]
            is_stored = all(self.found[v].waits for v in real) or not output.nbytes  # Or an anchor.
            self.found[output] = self._joined(waits or (is_stored and real) or results)
        return node.replace(graphs=arms)

    def _joined(self, results: Sequence[Value]) -> Whereabouts:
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
    return waiting.is_light(node) and not is_sum


def _is_join(node: Node) -> bool:
    """Under `vmap`, all arms of a `cond` run, and a `select_n` on its index picks the results."""
    return isinstance(node, Op) and node.name == "select_n" and node.inputs[0].aval.dtype != bool
