"""The speed of the link between the CPU and an accelerator, by the routes that plans take.

    speed(gpu)    # Speed(upload=24e9, download=22e9), in bytes a second.

`devplace bench` reports it, and `calibration.py` prices plans by it.
"""

import functools
import statistics
import time
from typing import Any

import jax
import numpy as np

from devplace._compat import traces
from devplace._compat.types import Array
from devplace._core import sites
from devplace._core.sites import Location, Site
from devplace._format.traffic import Speed
from devplace._run.move import routes

PROBE_BYTES = 2**24
_ROUNDS = 5


@functools.cache
def speed(site: Site) -> Speed:
    """Measured once in a process."""

    def timed(x: Array, to: Site, times: list[float]) -> Array:
        start = time.perf_counter()
        x = jax.block_until_ready(routes.move(x, Location(to, True)))
        times.append(time.perf_counter() - start)
        return x

    x: Any = np.ones(PROBE_BYTES, np.uint8)
    ups, downs = list[float](), list[float]()
    with traces.using(traces.eval_trace, False):
        for _ in range(1 + _ROUNDS):
            x = timed(timed(x, site, ups), sites.beside_host(), downs)
    # The first round warms the routes up, and leaves the array in pinned memory as `place` would.
    return Speed(*(PROBE_BYTES / statistics.median(times[1:]) for times in (ups, downs)))
