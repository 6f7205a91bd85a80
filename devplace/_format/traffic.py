"""The bytes that cross in a whole call, from the rows of `plan.to_dict()`, and what they cost.

    48 times: (cpu -> gpu, 1 MB)    # A whole call moves 48 MB.

The trips of a `while` loop are not known beforehand, so its bytes are given for each trip.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

Data = dict[str, Any]
"""A JSON object."""

_FIELDS = "nbytes", "to_home", "from_home"


class Speed(NamedTuple):
    """Of a link, in bytes a second."""

    upload: float
    download: float


def of(rows: Sequence[Data], home: str) -> Data:
    """What some steps move, without any trip of a `while` loop. A branch counts at its most."""
    total = Counter[str]()
    for row in rows:
        if row["kind"] == "transfer":
            counts = True, row["destination"] == home, row["source"] == home
            total.update(
                {f: row["nbytes"] for f, is_so in zip(_FIELDS, counts, strict=True) if is_so}
            )
        elif row["kind"] == "loop":
            total.update({f: size * (row["trips"] or 0) for f, size in row["each_trip"].items()})
        elif row["kind"] == "branch":
            arms = [of(body, home) for body in row["bodies"]]
            total.update({f: max(arm[f] for arm in arms) for f in _FIELDS})
    return {field: total[field] for field in _FIELDS}
