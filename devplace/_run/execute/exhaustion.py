"""The error for running out of memory, which names the device and the lines that really failed.

    y = segment_on_gpu(x)    # It has no room for `y`, but only `y` carries that error.
    np.asarray(y)            # So it is this move to the CPU that raises it.

Each later executable writes its own name over the one in XLA's message. The allocator and the size
that was asked for stay, so those say which step it was.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from devplace._compat import arrays
from devplace._core import sites
from devplace._core.errors import PlacementError, Source, printable
from devplace._format import words
from devplace._split import describe
from devplace._split.cut.steps import Move, Run, Step, walk
from devplace._split.plan import Measured, Plan


class OutOfMemory(jax.errors.JaxRuntimeError, PlacementError):
    """It is JAX's error too, so that code which retries with a smaller batch still catches it."""

    __module__ = "devplace"


_TRY_A_BUDGET = (
    'Give devplace.jit or orchestrate a budget, such as max_bytes="auto", to keep what does not fit'
    " on the CPU."
)


def _is_exhaustion(failure: Exception) -> bool:
    """Whether XLA ran out of memory, and devplace has not explained that yet."""
    is_so = "RESOURCE_EXHAUSTED" in str(failure) or "Out of memory" in str(failure)
    return is_so and not isinstance(failure, OutOfMemory)


def raise_if_carried(results: object) -> None:
    """Raise the error of a launch that found no memory, without waiting for one that runs.

    On a GPU such a launch returns as usual, with results that are ready and fail when they are
    read. Looking costs time, so it is done only after the first call with each signature.
    """
    first = next((x for x in jax.tree.leaves(results) if type(x) is arrays.Concrete), None)
    try:
        if first is not None:
            arrays.raise_if_failed(first)
    except (jax.errors.JaxRuntimeError, ValueError) as failure:
        if _is_exhaustion(failure):
            raise


def explain_plain(name: str, failure: Exception) -> None:
    """As `explain`, for a function that `jax.jit` ran whole, and which so has no plan."""
    message = str(failure)
    if not _is_exhaustion(failure) or sites.default().is_cpu:
        return
    if _is_about(message, jax.local_devices()):
        raise OutOfMemory(
            f"{Source.here()}: {printable(name)} ran out of memory. {_TRY_A_BUDGET} Or try a"
            f" smaller batch, or donate arguments. XLA said: {message.partition(chr(10))[0]}"
        ) from failure


def explain(
    plan: Plan, compiled: Mapping[Run, Measured], failure: Exception, seen_at: Step
) -> None:
    """If a step was stopped by a lack of memory, raise an error that says what was in it."""
    message = str(failure)
    if not _is_exhaustion(failure):
        return
    step = _culprit(message, plan, seen_at, compiled)
    if step is None:
        return  # An argument brought the error along.
    if isinstance(step, Run):
        source = step.segment.source
        what = f"running the segment at {words.short_lines(describe.lines_of(step.segment))}"
    else:
        source = step.transfers[0].needed_at
        what = f"receiving {words.short_bytes(sum(t.nbytes for t in step.transfers))}"
    site = _site_of(step)
    moment = plan.replay.peak(site.devices[0], lambda step: 0, at=step)
    first = "Try"
    if site == plan.home.site and site.is_local and not site.is_cpu:
        lower = "Lower max_bytes, to leave room for the rest of the process."
        first = f"{lower if plan.max_bytes else _TRY_A_BUDGET} Or try"
    raise OutOfMemory(
        f"{source}: {site.name} ran out of memory while {what}. Besides XLA's temporaries and"
        f" whatever else the process holds, this call had there:\n{moment}\n{first} a smaller batch"
        " or devplace.chunked; keep large arguments on the CPU and transfer each part where it is"
        ' used; park activations with on(..., residuals="cpu"); or donate arguments. Check'
        f" plan.peak_bytes beforehand. XLA said: {message.partition(chr(10))[0]}"
    ) from failure


def _site_of(step: Run | Move) -> sites.Site:
    site = step.site if isinstance(step, Run) else step.end
    return site if site.devices and not site.memory else sites.beside_host()


def _culprit(
    message: str, plan: Plan, seen_at: Step, compiled: Mapping[Run, Measured]
) -> Run | Move | None:
    """The step that asked for the memory: the one that saw the error, or one that led up to it."""
    suspects = [s for s in _leading_to(seen_at, plan) if _is_about(message, _site_of(s).devices)]
    asked = _bytes_asked(message)

    def asks_for_that(step: Run | Move) -> bool:
        sizes = [plan.slots[slot].nbytes for slot in step.outputs]
        if isinstance(step, Run) and step in compiled:
            sizes.append(compiled[step].scratch_bytes())
        return any(math.isclose(size, asked, rel_tol=0.01, abs_tol=256) for size in sizes)

    # On a mesh each device asks for its share alone, so there no size may fit.
    return next(filter(asks_for_that, suspects), suspects[0] if suspects else None)


def _leading_to(last: Step, plan: Plan) -> list[Run | Move]:
    """The segments and moves from one step backwards, and then the rest, for a loop's last trip."""
    steps = plan.steps
    end = steps.index([*walk([last])][-1]) + 1
    return [s for s in [*steps[end:], *steps[:end]][::-1] if isinstance(s, Run | Move)]


def _is_about(message: str, devices: Sequence[Any]) -> bool:
    """Whether XLA's message may come from the allocator of one of these devices."""
    if gpu := re.search(r"allocator GPU_\w+ on device (\d+)", message):
        return any(d.device_kind != "cpu" and d.local_hardware_id == int(gpu[1]) for d in devices)
    is_the_hosts = re.search(r"Out of (host memory|memory allocating)", message)
    return any(d.device_kind == "cpu" or not is_the_hosts for d in devices)


def _bytes_asked(message: str) -> float:
    found = re.search(r"allocat\w+ (\d[\d.]*) ?([KMGTP]?)(?:i?B|bytes)", message)
    return float(found[1]) * 1024 ** " KMGTP".index(found[2] or " ") if found else math.nan
