"""Tables on devices. All plans share one copy, which goes when the last of them does.

f = devplace.jit(lambda x: x @ table)
f(x)          # A NumPy table is copied now, unless it is read-only.
table += 1    # As under `jax.jit`, this does not change `f`.
"""

import jax
import numpy as np

from devplace._compat.types import Array, Aval, Device, HostArray
from devplace._core import avals, tables
from devplace._core.cache import Shared
from devplace._core.sites import Site
from devplace._run.move import pinned, routes


class PlacedTable:
    """A table's copy at a site. It holds the original, whose address identifies it."""

    def __init__(
        self, table: Array | HostArray, aval: Aval, site: Site, reader: Device | None
    ) -> None:
        self.original = table
        on_host = site.makes_views or any(d.device_kind == "cpu" for d in site.devices)
        if isinstance(table, np.ndarray) and on_host:
            must_align = site.is_local and not tables.is_aligned(table, aval.dtype)
            if must_align or tables.can_change(table):
                copy = tables.copied(np.asarray(table), aval.dtype)
                memory = pinned.copy(copy, avals.unsharded(aval), reader) if reader else None
                table = copy if memory is None else memory
        self.array = routes.bring(table, aval, site)
        if tables.can_change(self.original) and not site.is_remote:
            jax.block_until_ready(self.array)  # An upload reads its source for as long as it takes.


_placed = Shared()


def place(
    table: Array | HostArray, aval: Aval, site: Site, reader: Device | None = None
) -> PlacedTable:
    """If the table must be copied on the host, and a GPU will read it there, it is pinned."""
    key = tables.identity(table), tables.version(table), aval, site
    return _placed.get(key, lambda: PlacedTable(table, aval, site, reader))
