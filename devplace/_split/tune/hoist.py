"""Take out what depends on tables alone, so that it is computed once and not at each call.

def f(x):
    return x * jnp.cumsum(table)    # The sum is made when the plan is loaded, and then kept.
"""

from devplace._core import avals, operations
from devplace._split import weights
from devplace._split.cut.steps import may_use_kernels
from devplace._split.graph import Graph, Loop, Node, Role, Send, Value, variables
from devplace._split.policy import Policy
from devplace._split.walks import inside, walk

_AT_EACH_CALL = operations.named(operations.Kind.CALLBACK) | operations.UNREPEATABLE
"""Such as a draw from XLA's own generator, which each call must make anew."""
_GROWTH = 4
"""A result this many times its operands' size is cheaper to compute again than to keep."""


def hoist(graph: Graph, policy: Policy) -> tuple[tuple[Node, ...], Graph]:
    """The nodes to run once, and the rest of the graph."""
    # First all that could run early; then, of that, what is worth it and what this needs.
    constant: dict[Node, None] = {}
    known: set[Value] = set()
    from_tables: set[Value] = set()
    # A kernel reads weights as they are stored, which is quicker than reading them unpacked.
    on_kernels = (n for n in walk(graph.nodes) if n.site.is_local_cpu and may_use_kernels(n))
    unpacking = weights.Unpacking(graph, filter(weights.operands, on_kernels)).nodes

    def is_table(value: Value) -> bool:
        return value in from_tables or avals.is_table(value.table, value.aval)

    def find(graph: Graph, always_runs: bool) -> None:
        for node in graph.nodes:
            is_fixed = all(v in known or v.table is not None for v in variables(node.reads))
            can_keep = policy.keeps_constants(node.site) or node.role is Role.REBUILT
            if (
                is_fixed
                and can_keep
                and node not in unpacking
                and _can_run_early(node, always_runs)
            ):
                constant[node] = None
                known.update(node.outputs)
                if any(map(is_table, node.reads)):
                    from_tables.update(node.outputs)
            else:
                for inner in node.bodies:
                    find(inner, always_runs and isinstance(node, Loop) and node.length is not None)

    find(graph, True)
    early: dict[Node, None] = {}
    needed: set[Value] = set()
    for node in reversed(constant):
        worthwhile = node.role is not Role.REBUILT and any(map(is_table, node.outputs))
        if worthwhile or not needed.isdisjoint(node.outputs):
            early[node] = None
            needed.update(node.reads)

    def without_early(graph: Graph) -> Graph:
        return graph.having(inside(n, without_early) for n in graph.nodes if n not in early)

    return tuple(reversed(early)), without_early(graph) if early else graph


def _can_run_early(node: Node, always_runs: bool) -> bool:
    if node.effects or node.is_driven or isinstance(node, Send):
        return False
    if not always_runs and "while" in node.contents.primitives:
        return False  # It may never end where the program would not have reached it.
    if node.contents.primitives & _AT_EACH_CALL:
        return False
    read, written = avals.total(node.reads), avals.total(node.outputs)
    return node.role is Role.REBUILT or written <= _GROWTH * max(read, avals.TABLE_BYTES)
