"""Transfers: as in eager JAX, what is computed from a transferred value runs where that was sent.

This goes on until the next transfer or annotation. Nodes that are left over run at home.
"""

import enum
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from devplace._core.sites import UNPLACED, Location, Site
from devplace._split.graph import Branch, Graph, Loop, Node, Reason, Send, Value
from devplace._split.policy import Policy


class Pull(enum.IntEnum):
    """Whether a value draws the work that reads it to its own site."""

    NONE = 0
    COTANGENT = 1
    """It does, but as a result it still goes home: the user transferred its primal, not it."""
    SENT = 2
    """It does, and as a result it stays."""


class Whereabouts(NamedTuple):
    site: Site
    pull: Pull = Pull.NONE
    holds_on: bool = False
    """Whether a value that is sent to be beside this one pulls, though this one does not."""


def follow(
    graph: Graph, policy: Policy, arguments: Sequence[Location]
) -> tuple[Graph, Mapping[Value, Whereabouts]]:
    """The graph with a site on every node, and what was learned of each value."""
    follower = _Follower(policy)
    for param, at in zip(graph.params, arguments, strict=True):
        is_away = at.committed and at.site.processor != policy.home.site
        follower.found[param] = Whereabouts(at.site.processor, holds_on=is_away)
    return follower.graph(graph), follower.found


class _Follower:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._nowhere = policy, Whereabouts(policy.home.site)
        self.found: dict[Value, Whereabouts] = defaultdict(lambda: self._nowhere)

    def graph(self, graph: Graph) -> Graph:
        return graph.having(map(self._node, graph.nodes))

    def _node(self, node: Node) -> Node:
        if isinstance(node, Send):
            return self._send(node)
        node, pull = self._placed(node)
        if isinstance(node, Loop):
            return self._loop(node)
        if isinstance(node, Branch):
            return self._branch(node)
        self.found.update(dict.fromkeys(node.outputs, Whereabouts(node.site, pull)))
        return node

    def _placed(self, node: Node) -> tuple[Node, Pull]:
        """The node at its site, and the pull of its outputs."""
        if node.reason is Reason.TAG:
            return node, Pull.NONE
        pulling = [v for v in node.inputs if self.found[v].pull]
        if node.site is UNPLACED and not pulling:
            return node.replace(site=self._nowhere.site), Pull.NONE
        if node.site is UNPLACED:
            largest = max(pulling, key=lambda v: v.nbytes)
            node = node.replace(site=self.found[largest].site, reason=Reason.FOLLOWS)
        return node, Pull.COTANGENT if node.backward else max(self.found[v].pull for v in pulling)

    def _send(self, node: Send) -> Node:
        """Work out where a transfer goes. One that goes nowhere is left `UNPLACED`."""
        value, *beside = node.inputs
        pull = Pull.COTANGENT if node.backward else Pull.SENT
        like = self.found[beside[0]] if beside else self._nowhere
        if node.to:
            site = self._policy.reach(node.to)
        elif like.pull or like.holds_on:
            site, pull = like.site, min(pull, like.pull or pull)
        else:
            site, pull = UNPLACED, Pull.NONE
        self.found[node.outputs[0]] = Whereabouts(site if pull else self.found[value].site, pull)
        return node.replace(inputs=(value,), site=site)

    def _loop(self, node: Loop) -> Node:
        """A carry pulls as its first value does, unless the body leaves it otherwise."""
        found = self.found
        found.update({c: found[v] for c, v in zip(node.carries, node.inputs, strict=True)})
        body = self.graph(node.body)
        first, last = ([found[v] for v in values] for values in (node.carries, body.results))
        if any(a != b and (a.pull or b.pull) for a, b in zip(first, last, strict=True)):
            found.update(zip(node.carries, last, strict=True))
            body = self.graph(node.body)
        found.update({v: found[r] for v, r in zip(node.outputs, body.results, strict=True)})
        return node.replace(graphs=(body,))

    def _branch(self, node: Branch) -> Node:
        """An output pulls only if it pulls to the same site in all arms."""
        arms = tuple(map(self.graph, node.bodies))
        for i, output in enumerate(node.outputs):
            choices = [self.found[arm.results[i]] for arm in arms]
            agree = len({choice.site for choice in choices}) == 1
            self.found[output] = min(choices, key=lambda c: c.pull) if agree else self._nowhere
        return node.replace(graphs=arms)
