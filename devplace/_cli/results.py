"""The results of `devplace bench` as a table, as JSON or CSV, and as a plot."""

import csv
import io
import json
import pathlib
from collections import defaultdict
from collections.abc import Sequence

from devplace._cli import machine
from devplace._cli.measure import BY_QR, TOO_NOISY, VARIANTS, Result, judge
from devplace._format.plans import Data
from devplace._format.words import plural
from devplace._report import display

VERSION = 1
_SHORT = {"accelerator": "accel", "pure_callback": "pure_cb", "compute_on": "comp_on"}


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _milliseconds(seconds: float) -> str:
    ms = 1e3 * seconds
    return f"{ms:.0f}" if ms >= 100 else f"{ms:.1f}" if ms >= 10 else f"{ms:.2f}"


def _verdict(result: Result) -> str:
    kind, leaders, lead = judge(result.timings)
    names = "=".join(_SHORT.get(name, name) for name in leaders)
    if kind == "win" and lead:
        digits = 0 if lead.low >= 10 else 1 if lead.low >= 1.1 else 2
        return f"{names} {lead.low:.{digits}f}-{lead.high:.{digits}f}x"
    return kind if kind == TOO_NOISY else names or "-"


def as_table(results: Sequence[Result]) -> str:
    notes: dict[str, str] = {}
    sections: dict[tuple[str, str], list[list[str]]] = defaultdict(list)
    for result in results:
        case, timings = result.case, result.timings
        cells = [
            _milliseconds(timings[name].median)
            if name in timings
            else notes.setdefault(result.failures[name], f"[{len(notes) + 1}]")
            for name in case.variants
        ]
        spread = f"{max(t.spread for t in timings.values()):.0%}" if timings else ""
        rows, count = sections[case.mode, case.dtype], len(VARIANTS)
        rows.append(
            [case.operation, shape_text(case.shape), *cells[:count], spread, _verdict(result)]
        )
        rows += [["", BY_QR, cell, *[""] * (count + 1)] for cell in cells[count:]]
    header = ["", "shape", *(_SHORT.get(name, name) for name in VARIANTS), "+/-", "winner"]
    parts = [machine.summary(), machine.link_summary()]
    for (mode, dtype), rows in sections.items():
        title = f"{mode.capitalize()}, {dtype}, median milliseconds"
        parts.append(f"{title}\n{display.table(header, rows, range(2, 8))}")
    parts.append(
        display.paragraph(
            "accel and cpu run wholly there. placed (devplace), pure_cb (pure_callback) and comp_on"
            " (compute_on) start and end on the accelerator, transfers included. The winner is the"
            " fastest but for cpu, with a confidence interval for its lead over the next; = is a"
            " tie. +/- is the row's widest spread."
            + f" {BY_QR} is a QR and then a small SVD, wholly on the accelerator."
            * any(BY_QR in result.case.variants for result in results)
        )
    )
    if noisy := sum(judge(result.timings).kind == TOO_NOISY for result in results):
        advice = "Raise --seconds, or run it while the machine is idle."
        parts.append(display.paragraph(f"{plural(noisy, 'row')} had no clear winner. {advice}"))
    parts += [
        "\n".join(display.paragraph(f"{mark} {reason}") for reason, mark in notes.items())
    ] * bool(notes)
    parts += [display.paragraph(display.STAND_IN)] * display.is_stand_in()
    return "\n\n".join(parts)


def _records(results: Sequence[Result]) -> list[Data]:
    records = []
    for result in results:
        verdict = judge(result.timings)
        for variant in result.case.variants:
            case, timing = result.case, result.timings.get(variant)
            records.append(
                {
                    "operation": case.operation,
                    "shape": shape_text(case.shape),
                    "dtype": case.dtype,
                    "mode": case.mode,
                    "variant": variant,
                    "median_seconds": timing and timing.median,
                    "spread": timing and timing.spread,
                    "first_call_seconds": timing and timing.first,
                    "samples": timing and len(timing.samples),
                    "failure": result.failures.get(variant),
                    "winner": result.winner,
                    "verdict": verdict.kind,
                    "low_seconds": timing and timing.interval[0],
                    "high_seconds": timing and timing.interval[1],
                    "lead_low": verdict.lead and verdict.lead.low,
                    "lead_high": verdict.lead and verdict.lead.high,
                }
            )
    return records


def as_json(results: Sequence[Result]) -> str:
    about = machine.facts() | machine.link_facts()
    data = {"version": VERSION, "machine": about, "results": _records(results)}
    return json.dumps(data, indent=1) + "\n"


def as_csv(results: Sequence[Result]) -> str:
    about = machine.facts() | {"version": VERSION} | machine.link_facts()
    rows, out = [record | about for record in _records(results)], io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def write(path: pathlib.Path, text: str) -> None:
    """Replace a file in one step, so that an interruption leaves the old one whole."""
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
