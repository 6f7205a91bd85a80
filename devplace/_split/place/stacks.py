"""Where a scan should stack a value that one device alone reads later, such as a residual.

Say that a loop sends `h` to the CPU on each trip, and the backward pass reads all the `h`s there.
Stacking them at home would send each a second time, so they are stacked on the CPU. So are large
rows that only the CPU reads later, such as gradients for its optimizer, which saves home the stack.

    forward:  on("cpu")(f)(h); hs[i] = h    # This stack is filled on the CPU,
    backward: on("cpu")(df)(hs[i])          # where alone it is read.
"""

from collections import defaultdict

from devplace._core import avals
from devplace._core.sites import UNPLACED, Site
from devplace._split.graph import Graph, Loop, Put, Role, RowOp, Take, Value
from devplace._split.policy import LARGE_BYTES
from devplace._split.walks import walk


def stack_sites(graph: Graph) -> dict[Value, Site]:
    """The stacks, as results of loop bodies, that are best filled where they are read."""
    nodes = list(walk(graph.nodes))
    readers: dict[Value, set[Site]] = defaultdict(set)
    for value in (*graph.results, *(v for n in nodes for b in n.bodies for v in b.results)):
        readers[value].add(UNPLACED)
    for node in reversed(nodes):
        is_slice = isinstance(node, Take) and node.role is Role.REBUILT
        sites = readers[node.outputs[0]] if is_slice else {node.site}
        if is_slice or not isinstance(node, RowOp):
            for value in node.inputs:
                readers[value] |= sites

    slices = {n.outputs[0]: [n.row] for n in nodes if isinstance(n, Put)}
    found = {}
    for loop in (node for node in nodes if isinstance(node, Loop)):
        for stack, output in zip(loop.body.results, loop.outputs, strict=True):
            site, *others = readers[output] or [UNPLACED]
            is_large = site.is_cpu and avals.total(slices.get(stack, ())) >= LARGE_BYTES
            visits = is_large or any(site in readers[v] for v in slices.get(stack, ()))
            # NumPy reads the indices for its views, but cannot fill in a stack of them.
            if visits and site is not UNPLACED and not (others or site.makes_views):
                found[stack] = site
    return found
