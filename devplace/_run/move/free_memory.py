"""How much `max_bytes="auto"` may take: what the call can really get from a GPU's allocator.

XLA's `bytes_limit` is a cap, which knows nothing of a desktop or another process on the card. What
is free lies in two places: inside the pool that XLA has taken, and with the driver, from which the
pool can grow. No buffer can span the two, so only the larger counts:

    a card of 24 GB, with 18 in the pool and 2 held by others: 18 are free in the pool, 4 outside
    "auto" is nine tenths of 18

What the call itself already has on the GPU is added, since a plan's peak counts that too. So are
the copies that earlier calls have left there, which it may drop.
"""

import ctypes
import math
from collections.abc import Sequence

import jax
import numpy as np

from devplace._compat import arrays, traces
from devplace._compat.types import Device
from devplace._core import avals, sites, survey
from devplace._core.errors import error
from devplace._core.program import Program
from devplace._core.sites import Location
from devplace._run.move import copies
from devplace._split.policy import Policy
from devplace._split.split import split

_OF_THE_POOL = 0.9
"""The rest is for gaps, and for the buffers on which XLA tries out kernels as it compiles."""
_TO_COMPILE = 192 * 2**20
"""Those trials take about 140 MB even for a tiny product, which a tenth of a small card lacks."""
_OF_THE_DRIVER = 0.8
"""A pool that grows does so in regions, and each ends in a gap of its own."""
_GRANULE = 2**21
"""With no pool, each array comes from the driver, which rounds it up to a multiple of this."""


def auto_budget(program: Program, home: Location, arguments: Sequence[Location]) -> float:
    (device,) = home.site.devices
    if device.device_kind == "cpu":
        return math.inf
    with traces.top_level():  # XLA takes its pool when the first array arrives.
        jax.block_until_ready(jax.device_put(np.zeros(1, np.uint8), device))
    pairs = zip(program.jaxpr.in_avals, arguments, strict=True)
    own = sum(avals.nbytes(aval) for aval, at in pairs if at.site == home.site)
    own += _closed_over(program, home, arguments) + copies.nbytes_on(home.site)
    stats, outside = device.memory_stats() or {}, _free_by_the_driver(device)
    if "bytes_limit" in stats:
        return _from_a_pool(stats, outside, own)
    count = len(program.jaxpr.in_avals) + len(program.jaxpr.out_avals)
    free = _OF_THE_DRIVER * (outside or 0) - count * _GRANULE
    if free <= 0:
        raise error(
            f'max_bytes="auto" cannot tell how much would fit on {home.site.name}, whose allocator'
            ' keeps no count of its memory. Give a size instead, such as max_bytes="20GB", or leave'
            " XLA_PYTHON_CLIENT_ALLOCATOR unset."
        )
    return _OF_THE_POOL * own + free


def _from_a_pool(stats: dict[str, int], outside: int | None, own: int) -> float:
    """The budget, from the allocator's figures, the driver's free bytes and the call's own."""
    in_use, cap = stats["bytes_in_use"], stats["bytes_limit"]
    pool = stats.get("pool_bytes", cap)
    growth = cap - pool if outside is None else min(cap - pool, outside)
    free = max(_OF_THE_POOL * (pool - in_use), _OF_THE_DRIVER * growth)
    # Arguments that are only shapes may stand for arrays that do not exist yet.
    own = min(own, in_use)
    budget, left = _OF_THE_POOL * own + free, own + pool - in_use + growth - _TO_COMPILE
    # With less than that in all, XLA can only be compiling without its trials.
    return min(budget, max(left, budget / 2)) if left > 0 else budget


def _closed_over(program: Program, home: Location, arguments: Sequence[Location]) -> int:
    """The bytes of the constants that are at home already, and that a plan reads there."""
    if survey.Trait.TABLES not in survey.survey(program.jaxpr).traits:
        return 0
    plan = split(program, Policy(home), arguments)
    read = (plan.slots[slot] for slot in plan.main.free)
    return sum(s.nbytes for s in read if s.site == home.site == sites.locate(s.value.table).site)


def _free_by_the_driver(device: Device) -> int | None:
    """The bytes that no process holds on an NVIDIA GPU. JAX has loaded the driver already."""
    if arrays.lowering_platform(device) != "cuda":
        return None
    cuda, gpu, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    # Each call gives 0 if it succeeds.
    if cuda.cuDeviceGet(ctypes.byref(gpu), device.local_hardware_id):
        return None
    if cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu):
        return None
    failed = cuda.cuCtxPushCurrent_v2(context)
    if not failed:
        failed = cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
    cuda.cuDevicePrimaryCtxRelease_v2(gpu)
    return None if failed else free.value
