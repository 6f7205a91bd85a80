"""Short forms of numbers and source lines."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable

from devplace._core.errors import printable

WIDTH = 80


def short_lines(lines: Iterable[str], most: int = 4) -> str:
    """`model.py:3,7` for lines 3 and 7 of a file."""
    files = defaultdict(list)
    for line in lines:
        file, _, number = line.rpartition(":")
        files[printable(_short_file(file))].append(number)
    return " ".join(
        f"{file}:{','.join(numbers) if len(numbers) <= most else f'{numbers[0]}-{numbers[-1]}'}"
        for file, numbers in files.items()
    )


def _short_file(file: str) -> str:
    """A file's own name. A notebook's cell is a file named by a hash, and is shown as `In[3]`."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    cell = shell and shell.compile.format_code_name(file)
    return cell[1] if cell else os.path.basename(file)


def short_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB", "PB"):
        if count < 999.5 or unit == "PB":
            break
        count /= 1000
    return f"{count:.3g} {unit}"


def short_time(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("us", 1e6)):
        if seconds * scale >= 0.9995 or unit == "us":
            break
    return f"{seconds * scale:.3g} {unit}" if seconds < 999 else f"{seconds:.0f} s"


def shortened(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: room - 3]}..."


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name_of(fun: object) -> str:
    """What to call a function, or any other callable."""
    return str(getattr(fun, "__name__", None) or type(fun).__name__)
