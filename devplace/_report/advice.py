"""What `autoplace` returns, and how it prints.

print(advice)    # A verdict, a table with a `Row` for each slow line, and the lines to paste.
"""

import dataclasses
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from devplace._core.errors import Line
from devplace._format.words import WIDTH, short_bytes, short_lines
from devplace._report import display
from devplace._report.stopwatch import short_time

NO_LINE = "", 0
"""For an operation that none of the user's own code leads to."""


@dataclasses.dataclass(frozen=True)
class Row:
    """The slow operations of one kind on one line. Times are seconds per call of the function."""

    names: tuple[str, ...]
    line: Line
    seconds: dict[str, float]
    """By device; infinite where it cannot be compiled."""
    transfer_seconds: dict[str, float]
    device: str
    """The choice."""


@dataclasses.dataclass(frozen=True)
class MemoryAdvice:
    """How a call can keep within `max_bytes` on its home device."""

    max_bytes: int | None
    """None if it was `"auto"`, and that gave no figure."""
    before: int
    """The peak with no budget."""
    after: int
    """The peak of `Advice.fun`."""
    arguments: list[str] = dataclasses.field(default_factory=list)
    """The arguments that wait on the CPU."""
    residuals: list[str] = dataclasses.field(default_factory=list)
    """The lines at which residuals, gradients or other large arrays leave for the CPU."""
    refusal: str | None = None
    """If the budget cannot be met, the text of the error that a call with it raises."""

    @property
    def fits(self) -> bool:
        return self.refusal is None

    @property
    def was_over(self) -> bool:
        """Whether the function needs the budget's help."""
        return not self.fits or self.before > (self.max_bytes or math.inf)


@dataclasses.dataclass(frozen=True, repr=False)
class Advice:
    """The result of `devplace.autoplace`."""

    fun: Callable[..., Any]
    """The placed function, as from `devplace.jit`."""
    table: list[Row]
    lines: list[str]
    """For each move, the annotation to paste, and where it goes."""
    home: str
    before: float
    """Seconds for a call as it was; infinite if it could not be compiled, or was over budget."""
    after: float
    rejected: float | None = None
    """The seconds of a placement that looked better in parts, but was not when timed whole."""
    memory: MemoryAdvice | None = None
    """If `max_bytes` was given."""
    accounted: float = 0.0
    """The share of the call's time that the lines in `table` take."""

    def __repr__(self) -> str:
        parts = list(self._on_memory(self.memory)) if self.memory else []
        if not self.memory or (not self.memory.was_over and math.isfinite(self.after)):
            parts += [display.paragraph(self._verdict()), self._table()]
        parts += ["\n".join(map(_within_width, self.lines))] * bool(self.lines)
        parts += [display.paragraph(display.STAND_IN)] * display.is_stand_in()
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        return display.preformatted(str(self))

    def _on_memory(self, memory: MemoryAdvice) -> Iterator[str]:
        limit = short_bytes(memory.max_bytes) if memory.max_bytes else "the free memory"
        before, after = short_bytes(memory.before), short_bytes(memory.after)
        if memory.refusal is not None:
            yield display.paragraph(
                f"This holds {before} on {self.home}, and cannot be made to fit in {limit}:"
            )
            # Its list of what is alive is set in columns, which filling would spoil.
            lines = memory.refusal.splitlines()
            yield "\n".join(x if len(x) <= WIDTH else display.paragraph(x) for x in lines)
        elif memory.was_over:
            timed = f", and a call takes {_show(self.after)}" if math.isfinite(self.after) else ""
            waiting = f" These arguments wait on the CPU: {_listed(memory.arguments)}."
            yield display.paragraph(
                f"This holds {before} on {self.home}, which is over {limit}. With the lines below"
                f" it holds {after}{timed}.{waiting if memory.arguments else ''}"
            )
        else:
            yield display.paragraph(f"This fits in {limit}: it holds {after} on {self.home}.")

    def _verdict(self) -> str:
        before, after = _show(self.before), _show(self.after)
        if self.lines and math.isfinite(self.before):
            return f"Placing is {self.before / self.after:.3g} times as fast: {before} -> {after}."
        if self.lines:
            return f"This runs only when placed, in {after}."
        tried = f" Placing took {_show(self.rejected)}." if self.rejected else ""
        return f"Leave everything on {self.home}: a call takes {before}.{tried}"

    def _table(self) -> str:
        if not self.table:
            return "There is no slow line that could go to another device."
        # Devices of one kind share their measurements, so only the first has columns.
        columns: dict[tuple[str, tuple[float, ...]], str] = {}
        for device in self.table[0].seconds:
            columns.setdefault(("on", tuple(r.seconds[device] for r in self.table)), device)
            if device != self.home:
                moving = tuple(r.transfer_seconds[device] for r in self.table)
                columns.setdefault(("to", moving), device)
        header = [
            "operation",
            "line",
            *(f"{word} {d}" for (word, _), d in columns.items()),
            "choice",
        ]
        rows = [
            [_listed(r.names, 2), line_text(r.line), *(_show(t[i]) for _, t in columns), r.device]
            for i, r in enumerate(self.table)
        ]
        key = display.paragraph(
            f'These lines take {self.accounted:.0%} of the call. "on" is the time to run there, and'
            ' "to" the price of the transfers there and back.'
        )
        return f"{display.table(header, rows, range(2, len(header) - 1), cut=0)}\n\n{key}"


def _listed(names: Sequence[str], most: int = 6) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def _within_width(line: str) -> str:
    """A line of code, with its comment above it if the two do not fit side by side."""
    code, _, comment = line.partition("  # ")
    above = textwrap.wrap(comment, WIDTH, initial_indent="# ", subsequent_indent="# ")
    return line if len(line) <= WIDTH else "\n".join([*above, code])


def _show(seconds: float) -> str:
    return short_time(seconds) if math.isfinite(seconds) else "cannot"


def line_text(line: Line | None) -> str:
    return short_lines(["{}:{}".format(*line)]) if line and line != NO_LINE else "the call"
