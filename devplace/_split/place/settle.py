"""The sites that depend on other sites: those of bookkeeping, and of control flow.

A loop or branch whose work is all at one site stays XLA's, inside a segment there. Any other is
driven by Python, and each of its outputs needs a site to wait at.

    scan(lambda h, x: (tanh(h), on("cpu")(log)(x)), ...)
    # Python drives it. `h` waits at home between trips, and the stack of logarithms on the CPU.
"""

from collections.abc import Iterable, Mapping, Sequence

from devplace._core import sites
from devplace._core.sites import HOST, UNPLACED, Location, Site
from devplace._split.graph import (
    Branch,
    Control,
    Graph,
    Loop,
    Node,
    Op,
    Python,
    Reason,
    Role,
    RowOp,
    Send,
    Take,
    Value,
)
from devplace._split.place.stacks import stack_sites
from devplace._split.place.whereabouts import Whereabouts
from devplace._split.policy import LARGE_BYTES, Policy


def settle(
    graph: Graph,
    policy: Policy,
    arguments: Sequence[Location],
    kept: Whereabouts,
) -> tuple[Graph, Mapping[Value, Site]]:
    """The graph, and where each value is made. Constants and host data are made nowhere."""
    stacks = stack_sites(graph) if policy.holds_values else {}
    settler = _Settler(policy, kept, stacks)
    for param, at in zip(graph.params, arguments, strict=True):
        settler.record([param], None if at.site == HOST else at.site.processor)
    return settler.graph(graph), settler.made_at


class _Settler:
    def __init__(self, policy: Policy, kept: Whereabouts, stacks: Mapping[Value, Site]) -> None:
        self._policy, self._home = policy, policy.home.site
        self._kept, self._stacks = kept, stacks
        self.made_at: dict[Value, Site] = {}
        self._moved_carries: dict[Value, Site | None] = {}

    def record(self, values: Iterable[Value], site: Site | None) -> None:
        for value in values:
            if site:
                self.made_at[value] = site
            else:
                self.made_at.pop(value, None)

    def _waits_at(self, value: Value) -> Site:
        return self.made_at.get(value, self._home)

    def graph(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        for node in map(self._node, graph.nodes):
            if isinstance(node, Loop) and not node.is_driven:
                # Nothing moves in XLA's own loop. So its fetch stands in front of it, where it
                # takes its turn among the other layers'.
                first = [s for s in self._fetches(node.body) if s.inputs[0] in node.body.free]
                body = node.body.having(n for n in node.body.nodes if n not in first)
                nodes += [*first, node.replace(graphs=(body,))]
            else:
                nodes.append(node)
        return graph.having(nodes)

    def _node(self, node: Node) -> Node:
        if isinstance(node, Loop):
            return self._loop(node)
        if isinstance(node, Branch):
            return self._branch(node)
        if isinstance(node, Python):
            node = node.replace(site=self._policy.site_for_python(node))
        elif isinstance(node, Op) and node.role is not Role.WORK:
            node = self._with_input(node)
        stays = isinstance(node, Send) and node.site is UNPLACED
        site = self.made_at.get(node.inputs[0], UNPLACED) if stays else node.site
        if site.makes_views:
            site = sites.at(site.handle) if site.handle else UNPLACED
        self.record(node.outputs, None if site is UNPLACED else site)
        return node

    def _with_input(self, node: Op) -> Node:
        """For a rebuilt node, the site only says where to make it if no segment reads it."""
        leaders = node.inputs if node.leader is None else [node.inputs[node.leader]]
        sites = {self.made_at.get(v, UNPLACED) for v in leaders} - {UNPLACED}
        site = sites.pop() if len(sites) == 1 else UNPLACED
        if node.role is Role.REBUILT:
            site = site if node.reason is Reason.HOME or isinstance(node, Take) else node.site
            return node.replace(site=site, reason=Reason.REBUILT)
        if node.reason is Reason.FOLLOWS:
            return node
        if node.outputs[0] in self._stacks:
            return node.replace(site=self._stacks[node.outputs[0]], reason=Reason.STACKED)
        return node if site is UNPLACED else node.replace(site=site, reason=Reason.WITH_INPUT)

    def _loop(self, node: Loop) -> Node:
        """Guess that each carry stays where it starts, and try again if the body moves one."""
        # As in `follow`, a loop inside another starts from what was learned the last time.
        firsts = zip(node.carries, node.inputs, strict=True)
        guess = [self._moved_carries.get(c, self.made_at.get(first)) for c, first in firsts]
        for _ in range(2):
            for carry, site in zip(node.carries, guess, strict=True):
                self.record([carry], site)
            body = self.graph(node.body)
            before, guess = guess, [self.made_at.get(v) for v in body.results]
            if guess == before:
                break
            changes = zip(node.carries, before, guess, strict=True)
            self._moved_carries.update({c: new for c, old, new in changes if new != old})
        used = _sites_used(body)
        is_streaming = _is_paced(body) or len(self._fetches(body)) > 1
        if len(used) <= 1 and HOST not in used and not is_streaming:
            return self._in_one_segment(node, [body], used.pop() if used else node.site)
        if self._policy.holds_values:
            waits = [node.pinned(i) or self._waits_at(v) for i, v in enumerate(body.results)]
            return self._driven(node, [body], waits)
        body = body.having(map(self._stack_at_home, body.nodes))
        return self._driven(node, [body], [self._home] * len(node.outputs))

    def _stack_at_home(self, node: Node) -> Node:
        """Where values cannot wait at other sites, a stack would cross whole on every trip."""
        if not isinstance(node, RowOp) or any(v.table is not None for v in node.inputs):
            return node
        return node.replace(role=Role.WORK, site=self._home, reason=Reason.HOME)

    def _branch(self, node: Branch) -> Node:
        arms = [*map(self.graph, node.bodies)]
        waits = [self._meeting_place(node, arms, i) for i in range(len(node.outputs))]
        is_one_site = set().union(*map(_sites_used, arms), waits) <= {node.site}
        if is_one_site and not any(_is_paced(arm) or self._fetches(arm) for arm in arms):
            return self._in_one_segment(node, arms, node.site)
        return self._driven(node, arms, waits)

    def _meeting_place(self, node: Branch, arms: list[Graph], i: int) -> Site:
        """Where the arms leave an output. State that an arm passes through stays where it is."""
        first, *rest = (self._waits_at(arm.results[i]) for arm in arms)
        if self._policy.holds_values and (pinned := node.pinned(i)):
            return pinned
        real = {self._waits_at(a.results[i]) for a in arms if a.results[i] not in a.blanks}
        if self._policy.holds_values and len(real) == 1 and node.source.is_differentiated:
            return real.pop()  # One arm's residual stays where it is.
        passed = (arm.results[i] for arm in arms if arm.results[i] in arm.free)
        away = [self.made_at[v] for v in passed if self.made_at.get(v, node.site) != node.site]
        if set(rest) <= {first}:
            return first
        return away[0] if away and self._policy.holds_values else node.site

    def _fetches(self, body: Graph) -> list[Node]:
        """The fetches of large arrays in a body. XLA's own control flow would need all at once."""
        if not self._policy.holds_values:
            return []
        sent = ((node, node.inputs[0]) for node in body.nodes if self._kept.is_fetch(node))
        return [node for node, value in sent if value.nbytes >= LARGE_BYTES and value.table is None]

    def _in_one_segment(self, node: Control, bodies: list[Graph], site: Site) -> Node:
        self.record(node.outputs, site)
        reason = node.reason if site == node.site else Reason.BODY
        return node.replace(graphs=tuple(bodies), site=site, sites=(), reason=reason)

    def _driven(self, node: Control, bodies: list[Graph], waits: list[Site]) -> Node:
        self.made_at.update(zip(node.outputs, waits, strict=True))
        node = node.replace(asked_at=node.site) if isinstance(node, Branch) else node
        return node.replace(graphs=tuple(bodies), site=HOST, sites=tuple(waits))


def _sites_used(body: Graph) -> set[Site]:
    """The sites of the work in a body, and of its transfers."""
    working = (node for node in body.nodes if node.role is Role.WORK)
    return {HOST if node.is_driven else node.site for node in working} - {UNPLACED}


def _is_paced(body: Graph) -> bool:
    """Whether a budget added transfers to a body, which must then happen where they stand."""
    return any(isinstance(n, Send) and n.is_paced for n in body.nodes)
