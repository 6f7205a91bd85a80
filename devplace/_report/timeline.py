"""A profile's events as a picture, and as a Chrome trace."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from devplace._format import plans, words
from devplace._format.plans import COLOURS, Data
from devplace._report import display
from devplace._report.timing import short_time

_TRANSFERS = "transfers"
_MOST_DRAWN = 600


@dataclasses.dataclass(frozen=True)
class Event:
    lane: str
    name: str
    lines: str
    start: float
    seconds: float

    @classmethod
    def of(cls, row: Data, start: float, seconds: float) -> "Event":
        _, label, text, _ = next(plans.outline([row]))
        name = f"{row['number']}. {text}" if row["kind"] == "segment" else text
        name = f"{label.strip()} {text}" if row["kind"] == "transfer" else name
        return cls(
            row.get("device", _TRANSFERS), name, words.short_lines(row["lines"]), start, seconds
        )


def _lanes(events: Sequence[Event]) -> list[str]:
    return sorted(
        dict.fromkeys(event.lane for event in events), key=lambda lane: lane == _TRANSFERS
    )


def chrome_trace(events: Sequence[Event]) -> Data:
    """What Perfetto and chrome://tracing open."""
    lanes = _lanes(events)
    names = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": i, "args": {"name": lane}}
        for i, lane in enumerate(lanes)
    ]
    spans = [
        {
            "ph": "X",
            "name": e.name,
            "pid": 0,
            "tid": lanes.index(e.lane),
            "ts": 1e6 * e.start,
            "dur": 1e6 * e.seconds,
            "args": {"lines": e.lines},
        }
        for e in events
    ]
    return {
        "traceEvents": [*names, *spans],
        "otherData": {"version": 1, "stand_in": display.is_stand_in()},
    }


def figure(name: str, events: Sequence[Event]) -> Any:
    """One lane for each device, and one for transfers."""
    lanes, drawn = _lanes(events), events[:_MOST_DRAWN]
    end = max((e.start + e.seconds for e in drawn), default=1e-3)
    picture = display.new_figure(8, 1.4 + 0.6 * len(lanes))
    axes = picture.subplots()
    for row, lane in enumerate(lanes):
        colour = COLOURS[-1] if lane == _TRANSFERS else COLOURS[row % (len(COLOURS) - 1)]
        mine = [e for e in drawn if e.lane == lane]
        spans = [(1e3 * e.start, 1e3 * max(e.seconds, end / 800)) for e in mine]
        axes.broken_barh(spans, (row - 0.35, 0.7), color=colour, linewidth=0)
        for e in mine:
            room = int(85 * e.seconds / end)
            if room >= 2:
                text = (
                    e.name if len(e.name) <= room else e.name[:room].rpartition(" ")[0].rstrip(",")
                )
                axes.text(
                    1e3 * (e.start + e.seconds / 2),
                    row,
                    text,
                    ha="center",
                    va="center",
                    color="white",
                    size=9,
                )
    busy = {lane: short_time(sum(e.seconds for e in events if e.lane == lane)) for lane in lanes}
    axes.set_yticks(range(len(lanes)), [f"{lane}\n{busy[lane]}" for lane in lanes])
    axes.set(
        xlim=(0, 1e3 * end),
        ylim=(len(lanes) - 0.5, -0.5),
        xlabel="milliseconds, with each step waited for",
    )
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    notes = [f"first {len(drawn)} of {len(events):,} steps"] * (len(drawn) < len(events))
    notes += ["stand-in accelerator, not a GPU"] * display.is_stand_in()
    axes.set_title(name + (f" ({'; '.join(notes)})" if notes else ""), loc="left")
    return picture
