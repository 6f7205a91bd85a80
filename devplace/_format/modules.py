"""Arrays by their places in the arguments, so that a model's hundreds of them make a few rows.

    common(["p['mlp'][0]['w']", "p['mlp'][1]['w']"])    # "p['mlp'][*]['w']"

`summed` starts with a row for each argument. It then splits the largest row into its parts, for as
long as there is room. Numbered parts, such as layers, stay together.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from devplace._format.traffic import Data

_KEY = re.compile(r"^[^[.]+|\.[^[.]+|\[[^\]]*\]")
_ANY = "[*]"
_MOST_ROWS = 8
_FEWEST_ALIKE = 4
"""Fewer numbered parts than this are more likely a tuple of different things than layers."""


class Named(NamedTuple):
    name: str
    nbytes: int
    is_at_home: bool


def common(names: Iterable[str]) -> str:
    """One name for several arrays, with a star where theirs differ. Empty if they share nothing."""
    paths = [_KEY.findall(name) for name in dict.fromkeys(names)]
    keys = [column[0] if len({*column}) == 1 else _ANY for column in zip(*paths, strict=False)]
    while keys and keys[-1] == _ANY:
        keys.pop()
    return "" if keys[:1] == [_ANY] else "".join(keys)


def summed(arrays: Sequence[Named]) -> list[Data]:
    """A few rows, the largest first, each with its `name`, `count`, and bytes on either side."""
    paths = {array: _KEY.findall(array.name) for array in arrays}

    def parts(group: Sequence[Named], depth: int) -> list[tuple[list[Named], int]]:
        keys = ["".join(paths[array][depth : depth + 1]) for array in group]
        alike, found = defaultdict(set), defaultdict(list)
        for key in keys:
            alike[re.sub(r"\d+", "", key)].add(key)
        for key, array in zip(keys, group, strict=True):
            stem = re.sub(r"\d+", "", key)
            found[stem if len(alike[stem]) >= _FEWEST_ALIKE else key].append(array)
        return [(part, depth + 1) for part in found.values()]

    waiting, rows = parts(arrays, 0), list[list[Named]]()
    while waiting:
        waiting.sort(key=lambda entry: _bytes(entry[0]))
        group, depth = waiting.pop()
        finer = parts(group, depth)
        is_worth_it = 20 * _bytes(group) > _bytes(arrays) and any(paths[a][depth:] for a in group)
        if is_worth_it and len(rows) + len(waiting) + len(finer) <= _MOST_ROWS:
            waiting += finer
        else:
            rows.append(group)
    rows.sort(key=lambda group: -_bytes(group))
    if len(rows) > _MOST_ROWS:
        rows[_MOST_ROWS - 1 :] = [[array for group in rows[_MOST_ROWS - 1 :] for array in group]]
    return [
        {
            "name": common(array.name for array in group) or "others",
            "count": len(group),
            "at_home": _bytes(array for array in group if array.is_at_home),
            "away": _bytes(array for array in group if not array.is_at_home),
        }
        for group in rows
    ]


def _bytes(arrays: Iterable[Named]) -> int:
    return sum(array.nbytes for array in arrays)
