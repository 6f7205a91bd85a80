"""The data of `plan.to_dict()` as text and as HTML."""

import html
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from devplace._core.text import printable
from devplace._format.words import WIDTH, plural, short_bytes, short_lines

Data = dict[str, Any]
"""A JSON object."""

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
    moved = f" ({short_bytes(sum(row['nbytes'] for row in hops))})" if hops else ""
    return printable(f"{plan['name']}: {segments}, {transfers}{moved}, home {plan['home']}")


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


def _sections(plan: Data) -> list[tuple[int, str, str, Data]]:
    once = [(0, "once:", "", {}), *outline(plan["setup"], 1)] if plan["setup"] else []
    lines = [*outline(plan["steps"]), *once]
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


def as_text(plan: Data, reasons: bool = False) -> str:
    table = [("  " * (depth + 1) + label, text, row) for depth, label, text, row in _sections(plan)]
    left = max((len(label) for label, _, _ in table), default=0) + 2
    middle = min(max((len(text) for _, text, _ in table), default=0), 44) + 2
    lines = [_headline(plan)]
    for label, text, row in table:
        line = f"{label:{left}}{text + ' ':{middle}}{_where(row)}"
        lines += textwrap.wrap(line, WIDTH, subsequent_indent=" " * left, break_on_hyphens=False)
        for reason in _reasons(row) if reasons else ():
            lines += textwrap.wrap(reason, WIDTH, initial_indent=" " * 7, subsequent_indent=" " * 9)
    return "\n".join(lines)


def as_html(plan: Data) -> str:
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
    return f"<p><b>{html.escape(_headline(plan))}</b></p><table>{''.join(rows)}</table>"
