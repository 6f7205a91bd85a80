"""The data of `plan.to_dict()` as text and as HTML."""

import html
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from devplace._core.errors import printable
from devplace._format import repeats
from devplace._format.traffic import Data as Data
from devplace._format.words import WIDTH, plural, short_bytes, short_lines

COLOURS = ("#2a78d6", "#e08214", "#1b9e77", "#9467bd", "#c2417a", "#7f7f7f")


def each_row(rows: Sequence[Data]) -> Iterator[Data]:
    for row in rows:
        yield row
        for body in row.get("bodies", ()):
            yield from each_row(body)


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


def _summary(plan: Data) -> Iterator[str]:
    """What a budget keeps at home, and what a whole call moves."""

    def amount(side: Data, noun: str) -> str:
        return f"{plural(side['count'], noun)} ({short_bytes(side['nbytes'])})"

    if plan["max_bytes"]:
        yield f"budget: {short_bytes(plan['max_bytes'])} on {plan['home']}"
        for label, side in (("stays at home", "at_home"), ("waits on the CPU", "away")):
            amounts = [amount(plan["arguments"][side], "argument")]
            if plan["constants"][side]["count"]:
                amounts.append(amount(plan["constants"][side], "constant"))
            yield f"{label}: {', '.join(amounts)}"
    if plan["max_bytes"] or _loops_that_move(plan):
        into, out = (short_bytes(plan["traffic"][way]) for way in ("to_home", "from_home"))
        more = "".join(
            f", and {short_bytes(loop['each_trip']['nbytes'])} more {_each_trip(loop)}"
            for loop in _open_loops(plan)
        )
        yield f"a whole call moves: {_in_a_call(plan)} ({into} to home, {out} from it){more}"


def _looks(row: Data) -> Hashable:
    """All that is printed of a step but its segments' numbers."""
    fields = "kind", "device", "main", "threads", "kernels", "source", "destination", "types"
    shown = [row.get(field) for field in (*fields, "name", "trips")]
    bodies = tuple(tuple(map(_looks, body)) for body in row.get("bodies", ()))
    return repr(shown), row["kind"] == "transfer" or tuple(row["lines"]), bodies


def runs_in(rows: Sequence[Data]) -> Iterator[repeats.Run]:
    return repeats.runs([*map(_looks, rows)])


def _folded(rows: Sequence[Data]) -> list[Data]:
    """The rows, with each run of equal blocks as one row that holds the first block."""
    folded = []
    for run in runs_in(rows):
        if run.times == 1:
            row = rows[run.start]
            folded.append(row | {"bodies": [*map(_folded, row.get("bodies", ()))]})
            continue
        numbers = [row["number"] for row in each_row(rows[run.start : run.end]) if "number" in row]
        block = _folded(rows[run.start : run.start + run.length])
        folded.append({"kind": "repeat", "times": run.times, "numbers": numbers, "block": block})
    return folded


def outline(rows: Sequence[Data], depth: int = 0) -> Iterator[tuple[int, str, str, Data]]:
    """For each line of a view: its depth, its label, its text, and the row behind it."""
    for row in rows:
        kind = row["kind"]
        if kind == "segment":
            yield depth, f"{row['number']}. {row['device']}", _work(row), row
        elif kind == "transfer":
            what = (
                row["types"][0] if len(row["types"]) == 1 else f"{len(row['types'])} small arrays"
            )
            text = f"{what}  {short_bytes(row['nbytes'])}"
            yield depth, f"   {row['source']} -> {row['destination']}", text, row
        elif kind == "nojit":
            yield depth, f"-  {row['device']}", f"nojit {row['name']}", row
        elif kind == "repeat" and [inner["kind"] for inner in row["block"]] == ["transfer"]:
            _, label, text, inner = next(outline(row["block"]))
            yield depth, label, f"{row['times']:,} x {text} each", inner
        elif kind == "repeat":
            numbers = row["numbers"]
            which = f"segments {numbers[0]}-{numbers[-1]}" if numbers else ""
            yield depth, f"{row['times']:,} repeats:", which, row
            yield from outline(row["block"], depth + 1)
        for i, body in enumerate(row.get("bodies", ())):
            trips = row.get("trips")
            loop = "while true:" if trips is None else f"{trips:,} times:"
            yield depth, loop if kind == "loop" else _arm(i, len(row["bodies"])), "", row
            yield from outline(body, depth + 1)


def _work(segment: Data) -> str:
    notes = ["kernels"] if segment.get("kernels") else []
    if segment.get("threads", 1) > 1:
        notes.append(f"{segment['threads']} threads")
    return ", ".join(segment["main"]) + (f" ({', '.join(notes)})" if notes else "")


def _arm(index: int, count: int) -> str:
    """JAX makes a `cond` a switch of two cases, in which the false one comes first."""
    return ("if false:", "if true:")[index] if count == 2 else f"in case {index}:"


def _sections(plan: Data, folds: bool = True) -> list[tuple[int, str, str, Data]]:
    steps, setup = (_folded(plan[part]) if folds else plan[part] for part in ("steps", "setup"))
    once = [(0, "once:", "", {}), *outline(setup, 1)] if setup else []
    lines = [*outline(steps), *once]
    return [(depth, printable(label), printable(text), row) for depth, label, text, row in lines]


def _where(row: Data) -> str:
    return "" if row.get("kind") == "transfer" else short_lines(row.get("lines", ()))


def _reasons(row: Data) -> list[str]:
    names = defaultdict(list)
    for op in row.get("operations", ()):
        how = f", on kernels for {', '.join(op['kernels'])}" if op.get("kernels") else ""
        names[short_lines([op["line"]]), op["reason"] + how].append(op["name"])
    return [
        printable(f"{line} {', '.join(dict.fromkeys(ops))}: {why}")
        for (line, why), ops in names.items()
    ]


def as_text(plan: Data, reasons: bool = False, notes: Sequence[str] = ()) -> str:
    """With `reasons` nothing is folded, since steps that look alike may differ in those."""
    sections = _sections(plan, folds=not reasons)
    table = [("  " * (depth + 1) + label, text, row) for depth, label, text, row in sections]
    left = max((len(label) for label, _, _ in table), default=0) + 2
    middle = min(max((len(text) for _, text, _ in table), default=0), 44) + 2
    lines = [_headline(plan)]
    for label, text, row in table:
        line = f"{label:{left}}{text + ' ':{middle}}{_where(row)}"
        lines += textwrap.wrap(line, WIDTH, subsequent_indent=" " * left, break_on_hyphens=False)
        for reason in _reasons(row) if reasons else ():
            lines += textwrap.wrap(reason, WIDTH, initial_indent=" " * 7, subsequent_indent=" " * 9)
    for note in map(printable, [*_summary(plan), *notes]):
        lines += textwrap.wrap(note, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return "\n".join(lines)


def as_html(plan: Data, notes: Sequence[str] = ()) -> str:
    colours = defaultdict(itertools.cycle(COLOURS[1:]).__next__, {plan["home"]: COLOURS[0]})
    cell, rows = 'td style="text-align:left;vertical-align:top;padding-right:1.5em;', []
    for depth, label, text, row in _sections(plan):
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
            f'<{cell}">{text}</td><{cell}"><code>{html.escape(_where(row))}</code></td></tr>'
        )
    below = "".join(f"<p>{html.escape(printable(note))}</p>" for note in [*_summary(plan), *notes])
    return f"<p><b>{html.escape(_headline(plan))}</b></p><table>{''.join(rows)}</table>{below}"
