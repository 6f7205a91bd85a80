"""What the passes need to know about whoever will run the plan."""

import dataclasses

from devplace._compat.types import Eqn
from devplace._core.sites import HOME, Location, Site
from devplace._core.survey import Contents
from devplace._split.graph import Graph, Node

LARGE_BYTES = 64 * 1024
"""From this size on, when an array moves and how long it is held is worth some trouble."""


@dataclasses.dataclass(frozen=True)
class Policy:
    """The orchestrator's answers. The bridge, which runs inside a foreign jit, has others."""

    home: Location

    holds_values = True
    """Whether arrays can wait at any site between segments, in buffers that the plan manages."""

    streams = False
    """Whether transfers will be added to the program, so that it must be ready for them."""

    def reach(self, target: Site) -> Site:
        """The site that does the work for a target."""
        return self.home.site if target == HOME else target

    def site_for_python(self, call: Node) -> Site:
        """Where an uncompiled call gets its arrays."""
        return call.site

    def keeps_constants(self, site: Site) -> bool:
        """Whether what a site computes from tables alone can be kept from call to call."""
        return True

    def opens(self, eqn: Eqn, contents: Contents) -> bool:
        """Whether to look inside a call or a loop even though it holds no annotation or table."""
        return False

    def refine(self, graph: Graph) -> Graph:
        """A last pass, when every node has its site."""
        return graph
