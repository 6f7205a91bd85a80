"""The sites that depend on other sites: those of bookkeeping, and of control flow.

A loop or branch whose work is all at one site stays XLA's, inside a segment there. Any other is
driven by Python, and each of its outputs needs a site to wait at.
"""

from collections.abc import Iterable, Mapping, Sequence

from devplace._core.sites import HOST, UNPLACED, Location, Site
from devplace._split.assign.follow import Whereabouts
from devplace._split.assign.stacks import stack_sites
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
    Send,
    Value,
)
from devplace._split.policy import Policy


def settle(
    graph: Graph,
    policy: Policy,
    arguments: Sequence[Location],
    found: Mapping[Value, Whereabouts],
) -> tuple[Graph, Mapping[Value, Site]]:
    """The graph, and where each value is made. Constants and host data are made nowhere."""
    stacks = stack_sites(graph) if policy.holds_values else {}
    settler = _Settler(policy, found, stacks)
    for param, at in zip(graph.params, arguments, strict=True):
        settler.record([param], None if at.site == HOST else at.site.processor)
    return settler.graph(graph), settler.made_at


class _Settler:
    def __init__(
        self, policy: Policy, found: Mapping[Value, Whereabouts], stacks: Mapping[Value, Site]
    ) -> None:
        self._policy, self._home = policy, policy.home.site
        self._found, self._stacks = found, stacks
        self.made_at: dict[Value, Site] = {}

    def record(self, values: Iterable[Value], site: Site | None) -> None:
        for value in values:
            self.made_at.update({value: site}) if site else self.made_at.pop(value, None)

    def _waits_at(self, value: Value) -> Site:
        found = self._found[value]
        return found.site if found.pull else self.made_at.get(value, self._home)

    def graph(self, graph: Graph) -> Graph:
        return graph.having(map(self._node, graph.nodes))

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
        self.record(node.outputs, None if site is UNPLACED else site)
        return node

    def _with_input(self, node: Op) -> Node:
        """For a rebuilt node, the site only says where to make it if no segment reads it."""
        sites = {self.made_at.get(v, UNPLACED) for v in node.leaders or node.inputs} - {UNPLACED}
        site = sites.pop() if len(sites) == 1 else UNPLACED
        if node.role is Role.REBUILT:
            site = site if node.reason is Reason.HOME or node.stacks else node.site
            return node.replace(site=site, reason=Reason.REBUILT)
        if node.reason is Reason.FOLLOWS:
            return node
        if node.outputs[0] in self._stacks:
            return node.replace(site=self._stacks[node.outputs[0]], reason=Reason.STACKED)
        return node if site is UNPLACED else node.replace(site=site, reason=Reason.WITH_INPUT)

    def _loop(self, node: Loop) -> Node:
        """Guess that each carry stays where it starts, and try again if the body moves one."""
        values = node.inputs
        for _ in range(2):
            sites = [self.made_at.get(v) for v in values]
            for carry, site in zip(node.carries, sites, strict=True):
                self.record([carry], site)
            body = self.graph(node.body)
            values = body.results
            if sites == [self.made_at.get(v) for v in values]:
                break
        used = _sites_used(body)
        if len(used) <= 1 and HOST not in used:
            return self._whole(node, [body], used.pop() if used else node.site)
        if self._policy.holds_values:
            return self._driven(node, [body], [*map(self._waits_at, body.results)])
        body = body.having(map(self._stack_at_home, body.nodes))
        return self._driven(node, [body], [self._home] * len(node.outputs))

    def _stack_at_home(self, node: Node) -> Node:
        """Where values cannot wait at other sites, a stack would cross whole on every trip."""
        is_stacking = isinstance(node, Op) and node.stacks and node.name.startswith("dynamic_")
        if not is_stacking or any(v.table is not None for v in node.inputs):
            return node
        return node.replace(role=Role.WORK, site=self._home, reason=Reason.HOME)

    def _branch(self, node: Branch) -> Node:
        arms = [*map(self.graph, node.bodies)]
        if set().union(*map(_sites_used, arms)) <= {node.site}:
            return self._whole(node, arms, node.site)
        choices = zip(*(map(self._waits_at, arm.results) for arm in arms), strict=True)
        sites = [first if set(rest) <= {first} else node.site for first, *rest in choices]
        return self._driven(node, arms, sites)

    def _whole(self, node: Control, bodies: list[Graph], site: Site) -> Node:
        self.record(node.outputs, site)
        reason = node.reason if site == node.site else Reason.BODY
        return node.replace(graphs=tuple(bodies), site=site, reason=reason)

    def _driven(self, node: Control, bodies: list[Graph], sites: list[Site]) -> Node:
        self.made_at.update(zip(node.outputs, sites, strict=True))
        first = sites if isinstance(node, Loop) else [node.site]
        return node.replace(
            graphs=tuple(bodies), site=HOST, sites=tuple(sites), first_sites=tuple(first)
        )


def _sites_used(body: Graph) -> set[Site]:
    """The sites of the work in a body, and of its transfers."""
    working = (node for node in body.nodes if node.role is Role.WORK)
    return {HOST if node.is_driven else node.site for node in working} - {UNPLACED}
