"""For tests of programs that use devplace, on machines without a GPU."""

import math
from typing import Literal

from devplace._compat import standin
from devplace._core import avals, sites, sizes, targets
from devplace._core.errors import error
from devplace._core.sites import HOME, Site
from devplace._core.sizes import Size
from devplace._core.targets import Target
from devplace._format import words
from devplace._split.cut.steps import Body, Call, Move, Repeat, walk
from devplace._split.plan import Plan

__all__ = ["assert_memory", "assert_runs_on", "assert_transfers", "simulate_accelerator"]


def simulate_accelerator(devices: int = 2, like: Literal["cuda", "metal"] | None = None) -> None:
    """Make a stand-in accelerator JAX's default backend. Call it before JAX uses any device.

    ```python
    # conftest.py
    devplace.testing.simulate_accelerator(like="cuda")
    ```

    The stand-in is a second CPU client, named `"sim"`; the target `"gpu"` finds it too. As with
    CUDA, one `jax.jit` cannot mix it with `"cpu"`, and it lacks `schur` and `hessenberg`. It says
    nothing about a GPU's speed. `like` makes it stricter:

    - `"cuda"`: its devices say `"gpu"`, a launch holds the calling thread, reading its memory
      copies, a callback may not use it, `jax.export` sees an accelerator, and float32 products at
      default precision round as TF32.
    - `"metal"`: it has no callbacks, float64, complex numbers or LAPACK, like Apple's former
        `jax-metal` plugin. It is for testing code against a backend that lacks much.

    Calling this again does nothing, unless it asks for another `like`, which is an error.
    """
    if not (like is None or (isinstance(like, str) and like in standin.LIKES)):
        raise error(f'like must be "cuda", "metal" or None, but got {like!r}.')
    if standin.is_installed():
        if like not in (None, standin.like()):
            raise error(
                f"this asks for like={like!r}, but the stand-in was already made with"
                f" like={standin.like()!r}, and a process can have only one. Change the first call"
                " of simulate_accelerator, or run this in a process of its own."
            )
        return
    if not isinstance(devices, int) or devices < 1:
        raise error(f"devices must be a positive whole number, but got {devices!r}.")
    if standin.is_too_late():
        raise error(
            "simulate_accelerator() was called too late: JAX has already started its backends. Call"
            " it before anything makes an array or lists devices, such as at the top of"
            " conftest.py."
        )
    standin.install(devices, like)


def assert_runs_on(plan: Plan, primitive: str, target: Target) -> None:
    """Fail, with the plan, unless a primitive is in it and runs on the target alone.

    ```python
    assert_runs_on(loss.plan(w, x), "svd", "cpu")
    ```
    """
    __tracebackhide__ = True
    site = _site(plan, target)
    segments = [*_checked(plan).segments, *plan.setup_segments]
    found = {segment.site for segment in segments if primitive in segment.primitives}
    if primitive == "nojit":
        found = {step.site for step in walk(plan.main.steps) if isinstance(step, Call)}
    if found != {site}:
        actual = f"runs on {', '.join(sorted(at.name for at in found))}"
        if not found:
            names = sorted({name for segment in segments for name in segment.primitives})
            actual = f"is not in the plan. Name one of its primitives: {', '.join(names)}"
        raise AssertionError(
            f"{primitive} should run on {site.name} alone, but it {actual}.\n{plan}"
        )


def assert_transfers(
    plan: Plan, *, max_count: int | None = None, max_bytes: Size | None = None
) -> None:
    """Fail, with the plan, if a call moves more arrays or bytes than this.

    Every trip of a loop counts, and the arm of a branch that moves the most. So a `while` loop
    that moves anything fails, since its trips have no limit.
    """
    __tracebackhide__ = True
    if max_count is None and max_bytes is None:
        raise error("assert_transfers needs a budget: give max_count= or max_bytes=.")
    most = None if max_bytes is None else sizes.parse(max_bytes, least=0)
    for limit, noun in ((max_count, "array"), (most, "byte")):
        actual = _moved(_checked(plan).main, noun == "byte")
        if limit is not None and actual > limit:
            amount = f"{noun}s in each trip of a while loop, and so may go"
            amount = amount if actual == math.inf else f"{words.plural(int(actual), noun)},"
            raise AssertionError(f"the plan moves {amount} over the budget of {limit:,}.\n{plan}")


def _moved(body: Body, in_bytes: bool) -> float:
    """The most bytes, or else arrays, that some steps can move."""
    total = 0.0
    for step in body.steps:
        if isinstance(step, Move):
            hops = (hop for hop in step.transfers if hop.crosses)
            types = [aval for hop in hops for aval in hop.parts or [hop.aval]]
            total += sum(map(avals.nbytes, types)) if in_bytes else len(types)
        elif inside := max((_moved(inner, in_bytes) for inner in step.bodies), default=0):
            trips = step.length if isinstance(step, Repeat) else 1
            total += inside * (math.inf if trips is None else trips)
    return total


def _site(plan: Plan, target: Target) -> Site:
    site = targets.resolve(target)
    return _checked(plan).home.site if site == HOME else site


def assert_memory(plan: Plan, target: Target, *, max_bytes: Size) -> None:
    """Fail, with the plan and what is alive at the peak, if a call holds more on a target.

    ```python
    assert_memory(loss.plan(w, x), "default", max_bytes="1 GiB")
    ```

    The plan's segments are compiled for this, and nothing is run. On a mesh the budget is that of
    each device.
    """
    __tracebackhide__ = True
    most = sizes.parse(max_bytes, least=0)
    for device in _site(plan, target).devices:
        peak = _checked(plan).peak_on(device)
        if peak.nbytes > most:
            raise AssertionError(
                f"the plan holds {words.plural(peak.nbytes, 'byte')} on {sites.at(device).name},"
                f" over the budget of {most:,}. At the peak these are alive:\n{peak}\n{plan}"
            )


def _checked(plan: Plan) -> Plan:
    if not isinstance(plan, Plan):
        raise error(
            f"expected a plan, but got {plan!r}. Pass f.plan(*args), where f is from devplace.jit."
        )
    return plan
