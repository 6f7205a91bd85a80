"""Tables on devices. All plans share one copy, which goes when the last of them does."""

import numpy as np

from devplace._compat.types import Array, Aval, HostArray
from devplace._core import tables
from devplace._core.cache import Shared
from devplace._core.sites import Site
from devplace._run import routes


class PlacedTable:
    """A table's copy at a site. It holds the original, whose address identifies it."""

    def __init__(self, table: Array | HostArray, aval: Aval, site: Site) -> None:
        self.original = table
        if isinstance(table, np.ndarray) and site.is_local and site.devices[0].platform == "cpu":
            table = tables.aligned(np.asarray(table), aval.dtype)
        self.array = routes.bring(table, aval, site)


_placed = Shared()


def place(table: Array | HostArray, aval: Aval, site: Site) -> PlacedTable:
    key = tables.identity(table), tables.version(table), aval, site
    return _placed.get(key, lambda: PlacedTable(table, aval, site))
