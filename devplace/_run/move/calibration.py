"""The speeds that nobody set: measured once, rounded coarsely, and remembered for this machine.

    speeds_of(gpu, {"link": 12e9})    # Speeds(link=12e9, latency=1.7e-4, home_flops=5e13, ...)

Rounding and remembering them give the next process the same plan, so that its programs are found
in JAX's compilation cache. `devplace bench` measures them anew.
"""

import contextlib
import json
import math
import pathlib
import platform
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import platformdirs
import xxhash

from devplace._compat import standin, traces
from devplace._compat.types import Array
from devplace._core import sites
from devplace._core.prices import DESKTOP, Speeds
from devplace._core.sites import Location, Site
from devplace._run.move import bandwidth, routes

PROBE_BYTES = 2**27
"""The most that measuring holds on a device, with the workspace of a product."""

_LONG_ENOUGH = 5e-4
"""A product that takes this many seconds is large enough to show a device's speed."""

_known: dict[Site, Speeds] = {}


def speeds_of(home: Site, given: Mapping[str, float], room: float = math.inf) -> Speeds:
    """The `given` figures, and the machine's own for the rest. Measuring stays within `room`."""
    if len(given) < len(Speeds._fields) and home.is_local and not standin.owns(home.devices[0]):
        if home not in _known:
            with contextlib.suppress(OSError, ValueError, TypeError):
                _known[home] = Speeds(**json.loads(_file(home).read_bytes()))
        if home not in _known and room >= PROBE_BYTES:
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # The device may be full.
                measure(home)
    return _known.get(home, DESKTOP)._replace(**given)


def measure(home: Site) -> None:
    """Measure a device and its link, and remember the figures."""
    if standin.owns(home.devices[0]):
        return
    cpu, tiny = sites.beside_host(), np.ones(1, np.float32)
    with traces.top_level():
        there_and_back = _seconds(lambda: _put(_put(tiny, home), cpu))
        figures = min(bandwidth.speed(home)), there_and_back / 2, _flops(home), _flops(cpu)
        _known[home] = Speeds(*map(_rounded, (*figures, _memory(home), _memory(cpu))))
    with contextlib.suppress(OSError):
        _file(home).parent.mkdir(parents=True, exist_ok=True)
        _file(home).write_text(json.dumps(_known[home]._asdict()))


def _file(home: Site) -> pathlib.Path:
    machine = xxhash.xxh64_hexdigest(f"{platform.node()} {home.devices[0].device_kind}".encode())
    return platformdirs.user_cache_path("devplace") / f"speeds-{machine}.json"


def _put(x: Any, site: Site) -> Array:
    return routes.move(x, Location(site, True))


def _seconds(call: Callable[[], object]) -> float:
    """The quickest of a few calls, of which the first may compile."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return min(times)


def _flops(site: Site) -> float:
    for side in (512, 2048):
        a = _put(np.ones((side, side), np.float32), site)
        if (seconds := _seconds(lambda a=a: a @ a)) >= _LONG_ENOUGH:  # type: ignore[misc]
            break
    return 2 * side**3 / seconds


def _memory(site: Site) -> float:
    x = _put(np.ones(PROBE_BYTES // 8, np.float32), site)
    return x.nbytes / _seconds(x.max)


def _rounded(figure: float) -> float:
    """To the nearest power of the square root of two, with two digits."""
    return float(f"{2 ** (round(2 * math.log2(figure)) / 2):.2g}")
