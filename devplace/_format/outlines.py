"""The steps of `plan.to_dict()` as the lines of a table, in which what repeats is said once.

    upload w[0]; 1. tanh; upload w[1]; 2. tanh; upload w[2]; 3. tanh

    3 repeats:  segments 1-3
      upload w
      1. tanh

A row that stands for several has the sum of their measurements, and one name for their arrays.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from devplace._core.errors import printable
from devplace._format import modules, repeats
from devplace._format.traffic import Data
from devplace._format.words import short_bytes, short_lines

MOST_LINES = 48
"""A longer table is not read."""


class Line(NamedTuple):
    depth: int
    label: str
    text: str
    row: Data

    def where(self) -> str:
        """The name of what a transfer moves, or else the step's source lines."""
        if self.row.get("kind") == "transfer":
            return printable(self.row["argument"])
        return short_lines(self.row.get("lines", ()))

    def where_within(self, room: int) -> str:
        """The same, with the lines of one file only if they are too long."""
        if len(where := self.where()) > room and self.row.get("kind") != "transfer":
            file = self.row["lines"][0].rpartition(":")[0]
            where = short_lines([x for x in self.row["lines"] if x.startswith(f"{file}:")], 1)
        return end_of(where, room)


def each_row(rows: Sequence[Data]) -> Iterator[Data]:
    for row in rows:
        yield row
        for body in row.get("bodies", ()):
            yield from each_row(body)


def looks(row: Data) -> Hashable:
    """All that is printed of a step, but for its segments' numbers and its arrays' names."""
    fields = "kind", "device", "main", "threads", "kernels", "source", "destination", "name"
    shown = [*map(row.get, fields), row.get("trips"), sorted(row.get("types", ()))]
    bodies = tuple(tuple(map(looks, body)) for body in row.get("bodies", ()))
    return repr(shown), row["kind"] == "transfer" or tuple(row["lines"]), bodies


def runs_in(rows: Sequence[Data]) -> Iterator[repeats.Run]:
    return repeats.runs([*map(looks, rows)])


def folded(rows: Sequence[Data]) -> list[Data]:
    """The rows, with each run of equal blocks as one row that holds one block."""
    rows, found = [*_joined(rows)], []
    for run in runs_in(rows):
        part = rows[run.start : run.end]
        if run.times == 1:
            found.append(part[0] | {"bodies": [*map(folded, part[0].get("bodies", ()))]})
            continue
        numbers = [row["number"] for row in each_row(part) if "number" in row]
        block = folded([_merged(part[i :: run.length]) for i in range(run.length)])
        found.append({"kind": "repeat", "times": run.times, "numbers": numbers, "block": block})
    return found


def kinds(rows: Sequence[Data]) -> dict[Hashable, Data]:
    """By its `looks`, one row for each kind of segment, transfer or call, wherever they are."""
    alike = defaultdict(list)
    for row in each_row(rows):
        if "bodies" not in row:
            alike[looks(row)].append(row)
    return {key: _merged(found) for key, found in alike.items()}


def together(transfers: Sequence[Data]) -> Data:
    """One row for transfers that go the same way, one after another."""
    types = [name for row in transfers for name in row["types"]]
    whole = _merged(transfers) | {"types": types, "nbytes": sum(r["nbytes"] for r in transfers)}
    return whole | {field: transfers[0][field] for field in whole.keys() & {"calls"}}


def _joined(rows: Sequence[Data]) -> Iterator[Data]:
    for way, group in itertools.groupby(rows, lambda r: (r.get("source"), r.get("destination"))):
        found = [*group]
        yield from [together(found)] if any(way) and len(found) > 2 else found


def _merged(rows: Sequence[Data]) -> Data:
    merged = rows[0] | {f: sum(r[f] for r in rows) for f in rows[0].keys() & {"calls", "seconds"}}
    if "argument" in merged:
        merged["argument"] = modules.common(row["argument"] for row in rows)
    if "bodies" in merged:
        bodies = zip(*(row["bodies"] for row in rows), strict=True)
        merged["bodies"] = [[*map(_merged, zip(*alike, strict=True))] for alike in bodies]
    return merged


def outline(rows: Iterable[Data], depth: int = 0) -> Iterator[Line]:
    for row in rows:
        kind = row["kind"]
        if kind == "segment":
            yield Line(depth, f"{row['number']}. {row['device']}", printable(_work(row)), row)
        elif kind == "transfer":
            yield Line(depth, f"   {row['source']} -> {row['destination']}", _arrays(row), row)
        elif kind == "nojit":
            yield Line(depth, f"-  {row['device']}", f"nojit {printable(row['name'])}", row)
        elif kind == "repeat":
            numbers = row["numbers"]
            which = f"segments {numbers[0]}-{numbers[-1]}" if numbers else ""
            yield Line(depth, f"{row['times']:,} repeats:", which, row)
            yield from outline(row["block"], depth + 1)
        for i, body in enumerate(row.get("bodies", ())):
            trips = row.get("trips")
            loop = "while true:" if trips is None else f"{trips:,} times:"
            yield Line(depth, loop if kind == "loop" else _arm(i, len(row["bodies"])), "", row)
            yield from outline(body, depth + 1)


def end_of(text: str, room: int) -> str:
    """The end of a path says more than its beginning."""
    return text if len(text) <= room else f"..{text[2 - room :]}"


def _arrays(transfer: Data) -> str:
    first, *others = types = transfer["types"]
    what = f"{len(types):,} x {first}" if {*others} == {first} else f"{len(types):,} arrays"
    return f"{what if others else first}  {short_bytes(transfer['nbytes'])}"


def _work(segment: Data) -> str:
    notes = ["kernels"] if segment.get("kernels") else []
    if segment.get("threads", 1) > 1:
        notes.append(f"{segment['threads']} threads")
    return ", ".join(segment["main"]) + (f" ({', '.join(notes)})" if notes else "")


def _arm(index: int, count: int) -> str:
    """JAX makes a `cond` a switch of two cases, in which the false one comes first."""
    return ("if false:", "if true:")[index] if count == 2 else f"in case {index}:"
