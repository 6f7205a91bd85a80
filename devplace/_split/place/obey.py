"""Annotations: place the nodes that a tag names. The innermost tag that applies wins.

with on("gpu:1"), on("cpu", only="svd"):
    s = svd(x)      # cpu
    y = tanh(s)     # gpu:1
"""

from collections import defaultdict

from devplace._compat.types import Eqn
from devplace._core import support
from devplace._core.sites import Site
from devplace._core.tags import UNSUPPORTED, Tag
from devplace._split.graph import Graph, Node, Op, Reason, Send
from devplace._split.place import collectives
from devplace._split.policy import Policy
from devplace._split.walks import each_node, walk


def obey_tags(graph: Graph, policy: Policy) -> Graph:
    def obey(node: Node) -> Node:
        node = collectives.tag_each_shard(node)
        tag = next((tag for tag in reversed(node.tags) if _applies(tag, node)), None)
        return _placed(node, tag, policy) if tag and not isinstance(node, Send) else node

    return each_node(graph, obey)


def candidates(node: Node) -> list[Tag]:
    """The tags that may have the last word on a node, given that only a trial can tell whether
    `only="unsupported"` applies. The list is empty if none of them has to.
    """
    found: list[Tag] = []
    for tag in reversed(node.tags):
        if _applies(tag, node):
            return [tag, *found]
        if UNSUPPORTED in (tag.only or ()):
            found.append(tag)
    return []


def _applies(tag: Tag, node: Node) -> bool:
    if tag.is_total or not isinstance(node, Op):
        return tag.is_total
    # A call that is still closed here cannot be opened, so it moves whole.
    return tag.names(node.contents.names, node.source)


def move_unsupported(graph: Graph, policy: Policy) -> Graph:
    """Obey `only="unsupported"`. This comes later, as it depends on where a node would run."""

    def asking(node: Node) -> list[Tag]:
        return [tag for tag in node.inner_tags if UNSUPPORTED in (tag.only or ())]

    # Each backend is first asked about all of its operations at once, and remembers its answers.
    waiting: dict[Site, list[Eqn]] = defaultdict(list)
    for node in walk(graph.nodes):
        if isinstance(node, Op) and asking(node):
            waiting[node.site] += support.operations([node.eqn])
    doubted = {site for site, eqns in waiting.items() if support.unsupported(eqns, site)}

    def move(node: Node) -> Node:
        if not isinstance(node, Op) or node.site not in doubted:
            return node
        eqns = list(support.operations([node.eqn]))
        for tag in asking(node):
            if support.unsupported(eqns, node.site):
                node = _placed(node, tag, policy)
        return node

    return each_node(graph, move) if doubted else graph


def _placed(node: Node, tag: Tag, policy: Policy) -> Node:
    return node.replace(site=policy.reach(tag.site), reason=Reason.TAG, obeyed=tag)
