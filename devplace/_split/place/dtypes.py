"""Keep a dtype away from home, when `only` names it or home cannot hold it.

Placing the operations on such values is not enough, because a plan also handles values on its
own account: it rebuilds cheap ones beside their readers, adds up cotangents, holds the results of
branches, and sends results home.
"""

from collections.abc import Sequence

from devplace._core import support
from devplace._core.sites import Site
from devplace._core.tags import UNSUPPORTED, Tag
from devplace._split.graph import Graph, Node, Op, Reason, Role, Send, Value
from devplace._split.policy import Policy
from devplace._split.walks import each_node, walk


class Refuge:
    """Where the values that must not be at home go instead, by the `only` tags of a program."""

    def __init__(self, graph: Graph, policy: Policy) -> None:
        self._policy = policy
        every = dict.fromkeys(tag for node in walk(graph.nodes) for tag in node.tags)
        self._tags = [tag for tag in every if tag.only]

    def _tag_for(self, values: Sequence[Value], site: Site) -> Tag | None:
        pairs = ((tag, value) for tag in self._tags for value in values)
        return next((tag for tag, v in pairs if support.keeps_away(tag, site, v.aval)), None)

    def instead_of(self, site: Site, value: Value) -> Site:
        """Where a result goes that is wanted at a site."""
        tag = self._tag_for([value], site)
        return self._policy.reach(tag.site) if tag else site

    def sheltered(self, graph: Graph) -> Graph:
        return each_node(graph, self._shelter) if self._tags else graph

    def _shelter(self, node: Node) -> Node:
        if isinstance(node, Send):
            return node
        # A loop or a branch only holds its outputs. Its body's nodes read the inputs.
        values = node.outputs if node.bodies else (*node.inputs, *node.outputs)
        names = {str(getattr(v.aval, "dtype", "")) for v in values}
        tag = None
        if node.reason is not Reason.TAG:
            tag = next((t for t in reversed(node.tags) if names & (t.only or set())), None)
        if tag is None and any(UNSUPPORTED in (t.only or ()) for t in self._tags):
            tag = self._tag_for(values, node.site)
        if tag:
            node = node.replace(site=self._policy.reach(tag.site), reason=Reason.TAG, obeyed=tag)
        only = node.obeyed.only if node.obeyed else None
        if only and only & {UNSUPPORTED, *names} and type(node) is Op:
            # Rebuilt beside its reader, a conversion from float64 would be compiled at home.
            return node.replace(role=Role.WORK) if node.role is Role.REBUILT else node
        return node
