"""The error for running out of memory."""

import jax

from devplace._core import sites
from devplace._core.errors import PlacementError
from devplace._format import words
from devplace._split import describe
from devplace._split.cut.steps import Move, Run
from devplace._split.plan import Plan


class OutOfMemory(jax.errors.JaxRuntimeError, PlacementError):
    """It is JAX's error too, so that code which retries with a smaller batch still catches it."""

    __module__ = "devplace"


def explain(failure: Exception, plan: Plan, step: Run | Move) -> None:
    """If a step failed for lack of memory, raise an error that says what was in it."""
    if "RESOURCE_EXHAUSTED" not in str(failure) and "Out of memory" not in str(failure):
        return
    if isinstance(step, Run):
        site, source = step.site, step.segment.source
        what = f"running the segment at {words.short_lines(describe.lines_of(step.segment))}"
    else:
        site, source = step.transfers[0].end, step.transfers[0].needed_at
        what = f"receiving {words.short_bytes(sum(t.nbytes for t in step.transfers))}"
    site = site if site.devices else sites.beside_host()
    moment = plan.replay.peak(site.devices[0], lambda step: 0, at=step)
    raise OutOfMemory(
        f"{source}: {site.name} ran out of memory while {what}. Besides XLA's temporaries and"
        f" whatever else the process holds, this call had there:\n{moment}\nTry a smaller batch or"
        " devplace.chunked; keep large arguments on the CPU and transfer each part where it is"
        ' used; park activations with on(..., residuals="cpu"); or donate arguments. Check'
        f" plan.peak_bytes beforehand. XLA said: {str(failure).partition(chr(10))[0]}"
    ) from failure
