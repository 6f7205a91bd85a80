"""A progress bar on the terminal, for whatever turns out to take long.

    with progress("placing step", total=3e9) as advance:
        advance(1e9)

Nothing is drawn in the first two seconds, and the bar is erased at the end. A block inside another
adds a bar below the first.
"""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from devplace._core.errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress

PATIENCE_SECONDS = 2.0

_bars: contextvars.ContextVar["Progress"] = contextvars.ContextVar("bars")


@contextlib.contextmanager
def progress(label: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Gives the function that advances the bar. With no `total`, it only shows the time."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    with contextlib.ExitStack() as stack:
        bars = _bars.get(None) or stack.enter_context(_shown_later())
        task = bars.add_task(f"devplace: {printable(label)[:50]}", total=total)
        stack.callback(bars.remove_task, task)
        yield lambda amount: bars.advance(task, amount)


@contextlib.contextmanager
def _shown_later() -> Iterator["Progress"]:
    from rich import console, progress

    label = progress.TextColumn("{task.description}", markup=False)
    bars = progress.Progress(
        *(label, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    token, timer = _bars.set(bars), threading.Timer(PATIENCE_SECONDS, bars.start)
    timer.start()
    try:
        yield bars
    finally:
        timer.cancel()
        timer.join()
        _bars.reset(token)
        bars.live.stop()
