"""One call as it happened: a picture, or a Chrome trace."""

import dataclasses
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from devplace._core import targets
from devplace._core.errors import printable
from devplace._format import modules, words
from devplace._format.plans import COLOURS, Data
from devplace._report import display

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TRANSFERS = "transfers"

_MOST_DRAWN = 20_000
MOST_IN_KEY = 20
_LETTERS = 105
"""About how many letters of a label fit across the picture."""

Memory = Mapping[str, Sequence[tuple[float, int]]]
"""For each device, the seconds at which the bytes that it holds changed, and to what."""


@dataclasses.dataclass(frozen=True)
class Event:
    """One run of a segment, a transfer or a `nojit` call."""

    lane: str
    """The device, or "transfers"."""
    name: str
    lines: str
    start: float
    seconds: float
    mark: str = ""
    """A short name, which all bars of one kind share."""
    track: str = ""
    """The direction of a transfer."""
    argument: str = ""
    """The place among the arguments of what a transfer moves."""

    @property
    def end(self) -> float:
        return self.start + self.seconds


def _in_order(lanes: Iterable[str]) -> list[str]:
    """The machine's order of devices, whichever ran first. Transfers come last."""
    rank = {site.name: i for i, site in enumerate(targets.local_sites())}
    return sorted(set(lanes), key=lambda name: (name == TRANSFERS, rank.get(name, len(rank)), name))


def colour_of(lane: str) -> str:
    """A device has the same colour in every picture. The first of each backend has its own."""
    names = sorted((s.name for s in targets.local_sites()), key=lambda n: not n.endswith(":0"))
    return COLOURS[names.index(lane) % (len(COLOURS) - 1)] if lane in names else COLOURS[-1]


def chrome_trace(events: Sequence[Event], memory: Memory) -> Data:
    """What Perfetto and chrome://tracing open. A lane gets more rows where its events overlap."""
    trace: list[Data] = []
    rows = itertools.count()
    for lane in _in_order(e.lane for e in events):
        free_from: dict[int, float] = {}
        for e in sorted((e for e in events if e.lane == lane), key=lambda e: e.start):
            row = next((row for row, end in free_from.items() if end <= e.start), None)
            if row is None:
                row, name = next(rows), f"{lane} ({len(free_from) + 1})" if free_from else lane
                trace.append(dict(ph="M", name="thread_name", pid=0, tid=row, args={"name": name}))
            free_from[row] = e.end
            times, about = dict(ts=1e6 * e.start, dur=1e6 * e.seconds), {"lines": e.lines}
            about |= {"argument": e.argument} if e.argument else {}
            trace.append(dict(ph="X", name=e.name, pid=0, tid=row, **times, args=about))
    trace += [
        dict(ph="C", name=f"memory on {device}", pid=0, ts=1e6 * time, args={"bytes": held})
        for device, changes in memory.items()
        for time, held in changes
    ]
    return {"traceEvents": trace, "otherData": {"version": 1, "stand_in": display.is_stand_in()}}


def figure(
    name: str, events: Sequence[Event], memory: Memory, budget: tuple[str, int] | None = None
) -> "Figure":
    """A row for each device and direction of transfer; memory beneath; then a key.

    A device with a `budget` has a panel of its own, since the CPU may hold many times as much.
    """
    drawn = sorted(events, key=lambda e: e.start)[:_MOST_DRAWN]
    end = max((e.end for e in drawn), default=1e-3)
    rows: dict[tuple[str, str], list[Event]] = defaultdict(list)
    order = _in_order(e.lane for e in drawn)
    for e in sorted(drawn, key=lambda e: (order.index(e.lane), len(e.track), e.track)):
        rows[e.lane, e.track].append(e)
    key = _key(drawn)
    apart = {device: held for device, held in memory.items() if budget and device == budget[0]}
    others = {device: held for device, held in memory.items() if device not in apart}
    panels = [panel for panel in (apart, others) if panel] or [{}]
    heights = [0.2 + 0.5 * len(rows), *[1.3] * len(panels), 0.17 * len(key) + 0.05]
    picture = display.new_figure(9, sum(heights) + 1.0)
    lanes, *held, below = picture.subplots(len(heights), height_ratios=heights)
    for y, bars in enumerate(rows.values()):
        _draw_row(lanes, y, bars, end)
    lanes.set_yticks(range(len(rows)), [track or lane for lane, track in rows], size=9)
    lanes.set(ylim=(max(len(rows), 1) - 0.5, -0.7))
    lanes.tick_params(left=False, labelbottom=False)
    lanes.spines[["top", "right", "left"]].set_visible(False)
    for axes, panel in zip(held, panels, strict=True):
        _draw_memory(axes, panel, end, budget[1] if budget and panel is apart else None)
        axes.tick_params(labelbottom=axes is held[-1])
    held[-1].set_xlabel("milliseconds")
    for axes in (lanes, *held):
        axes.set_xlim(0, 1.01e3 * end)
    below.axis("off")
    _write(below, 0, 1, "\n".join(key), va="top", size=8)
    notes = [f"first {len(drawn)} of {len(events):,} bars"] * (len(drawn) < len(events))
    notes += ["stand-in accelerator, not a GPU"] * display.is_stand_in()
    title = f"One warm call of {words.shortened(printable(name), 40)}"
    title += f" ({'; '.join(notes)})" if notes else ""
    lanes.set_title(title, loc="left", size=11, parse_math=False, usetex=False)
    return picture


def _write(axes: "Axes", x: float, y: float, text: str, **style: str | int) -> None:
    """Users' names are not formulas, whatever `$` signs they hold."""
    axes.text(x, y, text, dict(style), parse_math=False, usetex=False, in_layout=False)


def _draw_row(axes: "Axes", y: int, bars: Sequence[Event], end: float) -> None:
    """Name each bar inside it, or else by its mark above it, unless that would cover another."""
    spans = [(1e3 * e.start, 1e3 * max(e.seconds, end / 500)) for e in bars]
    colour = colour_of(bars[0].lane)
    edges = [0.5 * (e.seconds > end / 200) for e in bars]
    axes.broken_barh(spans, (y - 0.27, 0.54), fc=colour, ec="white", lw=edges)
    written_to = -float("inf")
    for e in bars:
        room, middle = _LETTERS * e.seconds / end, e.start + e.seconds / 2
        name = f"{e.mark}. {printable(_what(e).removeprefix(f'{e.track} '))}"
        forms = name, re.split(r", | \(|  ", name)[0], e.mark
        fitting = next((form for form in forms if len(form) + 0.3 <= room), "")
        at = _LETTERS * middle / end
        if fitting:
            _write(axes, 1e3 * middle, y, fitting, ha="center", va="center", color="white", size=8)
        elif at - len(e.mark) / 2 >= written_to:
            _write(axes, 1e3 * middle, y - 0.28, e.mark, ha="center", va="bottom", size=7)
            written_to = at + len(e.mark) / 2 + 1


def _draw_memory(axes: "Axes", memory: Memory, end: float, budget: int | None) -> None:
    from matplotlib import ticker

    for device in _in_order(memory):
        times, held = zip(*memory[device], strict=True)
        xs, ys = [1e3 * t for t in (*times, max(end, times[-1]))], [*held, held[-1]]
        label = f"{device}, at most {words.short_bytes(max(held))}"
        axes.step(xs, ys, where="post", color=colour_of(device), label=label)
    if budget:
        label = f"budget, {words.short_bytes(budget)}"
        axes.axhline(budget, color="black", linestyle="--", linewidth=0.8, label=label)
    axes.set(ylabel="memory", ylim=(0, 1.08 * max(axes.dataLim.ymax, 1) if memory else None))
    axes.yaxis.set_major_formatter(ticker.FuncFormatter(lambda y, _: words.short_bytes(y)))
    axes.spines[["top", "right"]].set_visible(False)
    if memory:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 0.97), ncols=4, frameon=False, fontsize=8)


def _what(event: Event) -> str:
    """An event's name without its number or letter."""
    return event.name if event.lane == TRANSFERS else event.name.partition(". ")[2]


def _key(events: Sequence[Event]) -> list[str]:
    """What each mark stands for. If there are too many, those of the longest kinds of bar."""
    kinds = defaultdict(list)
    for e in events:
        kinds[e.mark].append(e)
    spent = {mark: sum(e.seconds for e in bars) for mark, bars in kinds.items()}
    longest, lines = sorted(kinds, key=lambda mark: -spent[mark]), []
    for mark in sorted(longest[:MOST_IN_KEY], key=lambda m: (not m.isdigit(), len(m), m)):
        bars = kinds[mark]
        where = modules.common(e.argument for e in bars if e.argument)
        where = where or (bars[0].lines if len({e.lines for e in bars}) == 1 else "several lines")
        whats = Counter(map(_what, bars))
        what = whats.most_common(1)[0][0] + " and others" * (len(whats) > 1)
        total = f": {len(bars):,} bars, {words.short_time(spent[mark])}" * (len(bars) > 1)
        text = printable(f"{mark}. {what} ({where})")
        lines.append(words.shortened(text, 120 - len(total)) + total)
    if rest := longest[MOST_IN_KEY:]:
        total = words.short_time(sum(spent[mark] for mark in rest))
        lines.append(f"{words.plural(len(rest), 'shorter kind')}, {total} in all")
    return lines
