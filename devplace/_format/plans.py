"""The data of `plan.to_dict()` as text and as HTML: a summary, and then the steps."""

import html
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from devplace._core.errors import printable
from devplace._format import outlines
from devplace._format.outlines import MOST_LINES, Line, each_row
from devplace._format.traffic import Data as Data
from devplace._format.words import WIDTH, plural, short_bytes, short_lines, shortened

COLOURS = ("#2a78d6", "#e08214", "#1b9e77", "#9467bd", "#c2417a", "#7f7f7f")


def _headline(plan: Data) -> str:
    rows = list(each_row(plan["steps"]))
    hops = [row for row in rows if row["kind"] == "transfer"]
    transfers = plural(sum(len(row["types"]) for row in hops), "transfer")
    segments = plural(sum(row["kind"] == "segment" for row in rows), "segment")
    moved = ""
    if hops and _loops_that_move(plan):
        moved = " (see below)" if _open_loops(plan) else f" ({_in_a_call(plan)} in a call)"
    elif hops:
        moved = f" ({short_bytes(sum(row['nbytes'] for row in hops))})"
    return printable(f"{plan['name']}: {segments}, {transfers}{moved}, home {plan['home']}")


def _loops_that_move(plan: Data) -> list[Data]:
    return [row for row in each_row(plan["steps"]) if row["kind"] == "loop" and _moves(row)]


def _open_loops(plan: Data) -> list[Data]:
    """The loops that move something in each of an unknown number of trips."""
    loops = _loops_that_move(plan)
    return [row for row in loops if row["trips"] is None and row["each_trip"]["nbytes"]]


def _moves(row: Data) -> bool:
    return any(inner["kind"] == "transfer" for inner in each_row([row]))


def _in_a_call(plan: Data) -> str:
    has_choice = any(row["kind"] == "branch" and _moves(row) for row in each_row(plan["steps"]))
    return "at most " * has_choice + short_bytes(plan["traffic"]["nbytes"])


def _each_trip(loop: Data) -> str:
    return f"for each trip of the while loop at {short_lines(loop['lines'])}"


def _is_spread(plan: Data) -> bool:
    """Whether a call begins with arrays that are neither at home nor on the CPU."""
    return any(plan[arrays]["elsewhere"]["count"] for arrays in ("arguments", "constants"))


def _tiles(plan: Data, most: int = 4) -> Iterator[str]:
    """Each kind of loop over tiles, by its largest array."""
    kinds = defaultdict(list)
    for tiles in plan["tiles"]:
        kinds[tiles["type"], tiles["axis"], short_lines(tiles["lines"])].append(tiles["rows"])
    for (aval, axis, line), rows in [*kinds.items()][:most]:
        times = f", in {len(rows):,} loops" if len(rows) > 1 else ""
        yield f"tiled: {aval} at {line}, along axis {axis}, {max(rows):,} at a time{times}"
    if len(kinds) > most:
        yield f"tiled: {len(kinds) - most:,} more, which to_dict() lists"


def _summary(plan: Data) -> Iterator[str]:
    """What a budget keeps at home, and what a whole call moves."""

    def amount(side: Data, noun: str) -> str:
        return f"{plural(side['count'], noun)} ({short_bytes(side['nbytes'])})"

    if plan["max_bytes"]:
        yield f"budget: {short_bytes(plan['max_bytes'])} on {plan['home']}"
        sides = {"stays at home": "at_home", "waits on the CPU": "on_the_cpu"}
        if _is_spread(plan):
            sides["stays on other devices"] = "elsewhere"
        for label, side in sides.items():
            amounts = [amount(plan["arguments"][side], "argument")]
            if plan["constants"][side]["count"]:
                amounts.append(amount(plan["constants"][side], "constant"))
            yield f"{label}: {', '.join(amounts)}"
        yield from _tiles(plan)
    if plan["max_bytes"] or _loops_that_move(plan):
        into, out = (short_bytes(plan["traffic"][way]) for way in ("to_home", "from_home"))
        more = "".join(
            f", and {short_bytes(loop['each_trip']['nbytes'])} more {_each_trip(loop)}"
            for loop in _open_loops(plan)
        )
        yield f"a whole call moves: {_in_a_call(plan)} ({into} to home, {out} from it){more}"


def _reasons(row: Data) -> list[str]:
    names = defaultdict(list)
    for op in row.get("operations", ()):
        how = f", on kernels for {', '.join(op['kernels'])}" if op.get("kernels") else ""
        names[short_lines([op["line"]]), op["reason"] + how].append(op["name"])
    return [
        printable(f"{line} {', '.join(dict.fromkeys(ops))}: {why}")
        for (line, why), ops in names.items()
    ]


def _modules(plan: Data) -> list[list[str]]:
    """Under a budget, a table of where each part of the arguments is."""
    rows = [
        [
            outlines.end_of(printable(row["name"]), 44),
            f"{row['count']:,}",
            *(short_bytes(row[side]) if row[side] else "-" for side in ("at_home", "away")),
        ]
        for row in plan["modules"]
    ]
    header = ["", "arrays", "at home", "away" if _is_spread(plan) else "on the CPU"]
    return [header, *rows] if plan["max_bytes"] and rows else []


def _lines(plan: Data, folds: bool = True) -> list[Line]:
    steps, setup = (outlines.folded(plan[p]) if folds else plan[p] for p in ("steps", "setup"))
    once = [Line(0, "once:", "", {}), *outlines.outline(setup, 1)] if setup else []
    lines = [*outlines.outline(steps), *once]
    if folds and len(lines) > MOST_LINES:
        first, last = 2 * MOST_LINES // 3, MOST_LINES // 4
        text = f"{len(lines) - first - last:,} more rows, which explain() lists"
        lines[first:-last] = [Line(0, "...", text, {})]
    return lines


def as_text(plan: Data, reasons: bool = False, notes: Sequence[str] = ()) -> str:
    """With `reasons` nothing is folded, since steps that look alike may differ in those."""
    lines = [_headline(plan)]
    for note in map(printable, [*notes, *_summary(plan)]):
        lines += textwrap.wrap(note, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    if modules := _modules(plan):
        width = max(len(row[0]) for row in modules)
        lines += ["  {:{width}}{:>8}{:>10}{:>12}".format(*row, width=width) for row in modules]
        lines.append("steps:")
    table = [("  " * (x.depth + 1) + x.label, x) for x in _lines(plan, folds=not reasons)]
    left = max((len(label) for label, _ in table), default=0) + 2
    middle = min(max((len(x.text) for _, x in table), default=0), max(WIDTH - left - 22, 20)) + 2
    for label, x in table:
        text = x.text if reasons else shortened(x.text, middle - 2)
        line, where = f"{label:{left}}{text + ' ':{middle}}", x.where()
        if len(line + where) > WIDTH and not reasons:
            where = x.where_within(max(WIDTH - len(line), 20))
        indent = " " * left
        lines += textwrap.wrap(
            line + where, WIDTH, subsequent_indent=indent, break_on_hyphens=False
        )
        for reason in _reasons(x.row) if reasons else ():
            lines += textwrap.wrap(reason, WIDTH, initial_indent=" " * 7, subsequent_indent=" " * 9)
    return "\n".join(lines)


def as_html(plan: Data, notes: Sequence[str] = ()) -> str:
    colours = defaultdict(itertools.cycle(COLOURS[1:]).__next__, {plan["home"]: COLOURS[0]})
    cell, rows = 'td style="text-align:left;vertical-align:top;padding-right:1.5em;', []
    for line in _lines(plan):
        depth, label, text, row = line
        label, text = html.escape(label.strip()).replace("-&gt;", "&rarr;"), html.escape(text)
        if "device" in row:
            badge = (
                f"background:{colours[row['device']]};color:white;padding:1px 8px;border-radius:4px"
            )
            label = f'<span style="{badge}">{label}</span>'
        if why := _reasons(row):
            text = (
                f"<details><summary>{text}</summary>{'<br>'.join(map(html.escape, why))}</details>"
            )
        rows.append(
            f'<tr><{cell}white-space:nowrap;padding-left:{0.5 + 1.5 * depth}em">{label}</td>'
            f'<{cell}">{text}</td><{cell}"><code>{html.escape(line.where())}</code></td></tr>'
        )
    summary = "".join(f"<br>{html.escape(printable(note))}" for note in [*notes, *_summary(plan)])
    modules = [
        "<tr>" + "".join(f"<td>{html.escape(text)}</td>" for text in row) + "</tr>"
        for row in _modules(plan)
    ]
    tables = "".join(f"<table>{''.join(table)}</table>" for table in (modules, rows) if table)
    return f"<p><b>{html.escape(_headline(plan))}</b>{summary}</p>{tables}"
