"""`autoplace(max_bytes=)`: what a budget does to a call, read from the plan that `jit` makes.

    fit = fitted(call)             # `call` was traced with `max_bytes`.
    waiting_arguments(fit.plan)    # ["params['w']"]

The advice makes no choices of its own, so it cannot promise what a call would not keep.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from devplace._compat.types import Array
from devplace._core.errors import PlacementError, printable
from devplace._core.sites import Location, Site
from devplace._jit.tracing import Call
from devplace._run import launch
from devplace._split.plan import Plan
from devplace._split.policy import LARGE_BYTES


class Fit(NamedTuple):
    """A plan within the budget, and the arguments that it is for."""

    plan: Plan
    operands: Sequence[Array]
    needs_placing: bool
    """Whether the call is refused with its arguments where they are now."""


def peak_without_budget(call: Call, home: Site) -> int:
    options = call.program.options.replace(max_bytes=None)
    program = dataclasses.replace(call.program, options=options, home=Location(home, True))
    return launch.plan_of(program, call.args).peak_on(home.devices[0]).nbytes


def fitted(call: Call) -> Fit:
    """The plan for the arguments as they are, or else as `place` leaves them. It may be refused."""
    with contextlib.suppress(PlacementError):
        return Fit(launch.plan_of(call.program, call.args), call.args, False)
    operands = launch.place(call.program, call.args)
    return Fit(launch.plan_of(call.program, operands), operands, True)


def waiting_arguments(plan: Plan) -> list[str]:
    """The names of the arguments that are away from home when a call begins."""
    slots = zip(plan.names, (plan.slots[i] for i in plan.main.params), strict=True)
    return [printable(name) for name, at in slots if at.site != plan.home.site and at.aval.shape]


def leaving_lines(plan: Plan) -> list[str]:
    """The lines at which a call sends large arrays away from home."""
    leaving = (t for t in plan.transfers if t.start == plan.home.site and t.nbytes >= LARGE_BYTES)
    return [f"{file}:{number}" for file, number in sorted({t.needed_at.line for t in leaving})]
