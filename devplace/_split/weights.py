"""The products that the kernel for few rows can do, and the work on weights that it takes in.

    row = ws[i];  w = row.astype(bfloat16) * scales;  y = h @ w

On a CPU that is one kernel, which reads a row of `ws` and makes neither `row` nor `w`. So passes
must not part those nodes, and should price them by what is stored.
"""

import functools
from collections.abc import Iterable

from devplace._core import avals, operations
from devplace._core.operations import Kind
from devplace._kernels import limits
from devplace._kernels.dot import formulas
from devplace._kernels.dot import tuning as few_rows
from devplace._split import rows
from devplace._split.graph import Graph, Node, Op, Take, Value
from devplace._split.walks import makers_of, walk

_PARTS = frozenset(name for name in operations.named(Kind.VIEW) if operations.of(name).indexes)


def is_matrix(value: Value) -> bool:
    """Whether a value is as large as the weights that get a kernel."""
    return avals.size(value.aval) >= few_rows.FEWEST_WEIGHTS


def operands(node: Node) -> list[Value]:
    """The weights of a node that is such a product, or is a call or a loop that has one."""
    if not isinstance(node, Op) or node.contents.primitives.isdisjoint(few_rows.PRODUCTS):
        return []
    if not any(few_rows.is_worth_a_kernel(eqn) for eqn, _ in limits.found_in(node.eqn)):
        return []
    if node.kind is Kind.PRODUCT and (shape := few_rows.shape_of(node.eqn)):
        return [node.inputs[shape.side]]
    return [v for v in node.inputs if 8 * avals.size(v.aval) >= few_rows.FEWEST_WEIGHTS]


def share_read(node: Node, value: Value) -> float:
    """How much of an input a node reads. A gather may read some of it several times."""
    if not isinstance(node, Op) or value.literal is not None:
        return 1
    if node.name == "ragged_dot_general" and value is node.inputs[1] and operands(node):
        return node.inputs[0].aval.shape[0] / value.aval.shape[0]
    if value is node.inputs[0] and node.is_light and node.contents.primitives & _PARTS:
        return sum(avals.size(v.aval) for v in node.outputs) / max(avals.size(value.aval), 1)
    return 1


class Unpacking:
    """The nodes that lead from what is stored to the weights of some products."""

    def __init__(self, graph: Graph, products: Iterable[Node]) -> None:
        self._makers = makers_of(walk(graph.nodes))
        self._shares = functools.cache(self._follow)
        self.nodes: set[Node] = set()
        self.sources = {node: self._sources(node) for node in products}
        """For each product, the arrays that it reads for its weights, and how much of each."""

    def _sources(self, product: Node) -> dict[Value, float]:
        found: dict[Value, float] = {}
        for value in operands(product):
            small = avals.size(value.aval) // formulas.SMALL
            _merge(found, self._shares(value, small, formulas.DEEPEST), share_read(product, value))
        return found

    def _follow(self, value: Value, small: int, depth: int) -> dict[Value, float]:
        node, found = self._makers.get(value), dict[Value, float]()
        if avals.size(value.aval) <= small:
            return found
        if not (depth and isinstance(node, Op) and _can_take_in(node)):
            return {value: 1}
        self.nodes.add(node)
        for operand in node.inputs:
            _merge(found, self._shares(operand, small, depth - 1), share_read(node, operand))
        return found


def _can_take_in(node: Op) -> bool:
    parts = rows.spelled_out(node) if isinstance(node, Take) else [node]
    return all(formulas.can_take_in(part.eqn) for part in parts)


def _merge(found: dict[Value, float], more: dict[Value, float], factor: float) -> None:
    """Two ways to one array, as to both halves of its bytes, read it once."""
    for value, share in more.items():
        found[value] = max(found.get(value, 0), factor * share)
