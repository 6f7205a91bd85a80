"""Which values may come from a fetch, that is, from a transfer to an accelerator.

`place/refetch.py` can make such a value again only where it sees it being read. So `flatten` opens
the derivative of a loop or a call that reads one, even if that holds no transfer of its own, as the
backward pass over frozen weights does not.
"""

from collections.abc import Sequence

from devplace._compat.types import Eqn
from devplace._core import avals, costs, operations
from devplace._core.errors import Source
from devplace._core.survey import Contents
from devplace._split.graph import Node, Op, Send, Value
from devplace._split.policy import LARGE_BYTES, Policy

_GROWTH = 4


def is_light(eqn: Eqn, contents: Contents) -> bool:
    """Whether an operation takes about as long as writing its results, and can be done twice.

    A product counts if it is much larger than its factors, as a low-rank update is.
    """
    if eqn.primitive.name != "dot_general":
        return not eqn.effects and contents.primitives <= operations.LIGHT
    read, written = (sum(avals.nbytes(v.aval) for v in vs) for vs in (eqn.invars, eqn.outvars))
    return _GROWTH * read <= written and contents.cost <= costs.FLOPS_PER_BYTE * written


class Fetched:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._values: set[Value] = set()
        self._leading: set[Value] = set()
        """Those that a forward call follows whole to a device, as its pieces might not."""

    def note(self, node: Node) -> None:
        """Follow the values through one more node, in program order."""
        if isinstance(node, Send) and node.to:
            site = self._policy.reach(node.to)
            if self._policy.holds_values and not site.is_cpu:
                self._values.update(node.outputs)
                self._leading.update(node.outputs if site != self._policy.home.site else ())
        elif _passes_on(node):
            for group in (self._values, self._leading):
                group.update(() if group.isdisjoint(node.inputs) else node.outputs)
        for body in node.bodies:
            pairs = zip(body.results, node.outputs, strict=True)
            self._values.update(output for result, output in pairs if result in self._values)

    def are_hidden_by(
        self, eqn: Eqn, contents: Contents, inputs: Sequence[Value], source: Source
    ) -> bool:
        """Whether a loop or a call could keep, or read, a large one as a residual."""
        large = [v for v in inputs if v in self._values and v.nbytes >= LARGE_BYTES]
        if not large or is_light(eqn, contents):
            return False
        return source.is_differentiated if self._leading.isdisjoint(large) else source.is_backward


def _passes_on(node: Node) -> bool:
    if not isinstance(node, Op):
        return isinstance(node, Send)
    return node.name == "dynamic_update_slice" or is_light(node.eqn, node.contents)
