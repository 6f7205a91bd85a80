"""Sizes as people write them.

parse("1.5 GiB")    # 1610612736
"""

import contextlib
import math
import numbers
from typing import Literal

import bitmath

from devplace._core.errors import error

Size = float | str
Budget = int | Literal["auto"]
AUTO: Literal["auto"] = "auto"


def parse(size: object, name: str = "max_bytes", least: int = 1) -> int:
    """A number of bytes, from a number or from text with a unit."""
    number = size
    if isinstance(size, str):
        with contextlib.suppress(ValueError):
            number = bitmath.parse_string(size.strip(), system=bitmath.SI, strict=False).bytes
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (is_number and least <= number < math.inf):  # type: ignore[operator]
        raise error(
            f'{name} must be a positive number of bytes, or text such as "20GB" or "1.5 GiB", but'
            f" got {size!r}."
        )
    return int(number)  # type: ignore[call-overload]


def budget(size: object) -> Budget | None:
    """The `max_bytes` of a `jit`."""
    if size is None:
        return None
    return AUTO if isinstance(size, str) and size == AUTO else parse(size)
