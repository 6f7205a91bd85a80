"""The speed of the link between the CPU and an accelerator, by the routes that plans take.

    speed(gpu)    # Speed(upload=24e9, download=22e9), in bytes a second.

`devplace bench` reports it, and a printed plan with a budget estimates its streaming from it.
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
from devplace._run import routes

PROBE_BYTES = 2**24
_ROUNDS = 5


def speed(site: Site, max_bytes: int | None = None) -> Speed:
    """Measured once in a process. Under a small budget the probe is small too, to stay in it."""
    most = PROBE_BYTES if max_bytes is None else max(max_bytes // 4, 1)
    return _measured(site, min(PROBE_BYTES, 2 ** (most.bit_length() - 1)))


@functools.cache
def _measured(site: Site, size: int) -> Speed:
    def timed(x: Array, to: Site, times: list[float]) -> Array:
        start = time.perf_counter()
        x = jax.block_until_ready(routes.move(x, Location(to, True)))
        times.append(time.perf_counter() - start)
        return x

    x: Any = np.ones(size, np.uint8)
    ups, downs = list[float](), list[float]()
    with traces.using(traces.eval_trace, False):
        for _ in range(1 + _ROUNDS):
            x = timed(timed(x, site, ups), sites.beside_host(), downs)
    # The first round warms the routes up, and leaves the array in pinned memory as `place` would.
    return Speed(*(size / statistics.median(times[1:]) for times in (ups, downs)))
