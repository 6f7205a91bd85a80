"""The functions and blocks that are open around a call, as far as a launch must know of them.

with orchestrate(max_bytes="20GB") as run:    # It notes each plan, and keeps the copies.
    f(x)
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from devplace._run.move.copies import Keeper
from devplace._split.plan import Plan


class Caller(NamedTuple):
    keeper: Keeper | None
    """If it has a budget of its own."""
    plans: dict[Plan, None] | None = None
    """Where it notes the plans that run, the latest last."""
    applies: Callable[[], bool] = lambda: True
    """A block does not, while the generator that opened it is paused."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: dict[object, Caller] = {}


thread = _Thread()


@contextlib.contextmanager
def opened(caller: Caller) -> Iterator[None]:
    callers, key = thread.open, object()
    callers[key] = caller
    try:
        yield
    finally:
        del callers[key]


def is_innermost(keeper: Keeper) -> bool:
    return bool(thread.open) and next(reversed(thread.open.values())).keeper is keeper


def note(plan: Plan) -> Keeper | None:
    """Tell the callers that a plan runs. This gives the innermost keeper among them."""
    found = None
    for keeper, plans, applies in [*thread.open.values()]:
        if applies():
            found = keeper or found
            if plans is not None:
                plans.pop(plan, None)
                plans[plan] = None
    return found
