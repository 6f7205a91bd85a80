"""Prices: how many seconds an operation takes at a site, and a move on the link.

Every choice that weighs one thing against another asks here. With a desktop's speeds, it is much
quicker to repeat the product that made an 8 MB activation than to send it to the CPU and back:

    DESKTOP.work(1e9, 10e6, on_cpu=False)    # 20 microseconds
    2 * DESKTOP.crossing(8e6)                # 1 millisecond
"""

import contextlib
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax

from devplace._core.errors import error

_VARIABLE = "DEVPLACE_SPEEDS"
_CROSSINGS_FOR_A_BYTE = 16


class Speeds(NamedTuple):
    """The figures by which plans are priced."""

    link: float
    """Bytes a second between the CPU's pinned memory and home, each way."""
    latency: float
    """Seconds for one crossing, however small."""
    home_flops: float
    """Of matrix products."""
    cpu_flops: float
    home_memory: float
    """Bytes a second."""
    cpu_memory: float

    def work(self, flops: float, nbytes: float, on_cpu: bool) -> float:
        """The seconds for some arithmetic that reads and writes so many bytes."""
        if on_cpu:
            return max(flops / self.cpu_flops, nbytes / self.cpu_memory)
        return max(flops / self.home_flops, nbytes / self.home_memory)

    def crossing(self, nbytes: float, is_pinned: bool = True) -> float:
        """The seconds for one move. Memory that is not pinned is first copied to some that is."""
        return self.latency + nbytes / self.link + (0 if is_pinned else nbytes / self.cpu_memory)

    def holding(self, nbytes: float) -> float:
        """What it is worth not to hold some bytes, where there is no budget to say."""
        return _CROSSINGS_FOR_A_BYTE * nbytes / self.link


DESKTOP = Speeds(25e9, 2e-4, home_flops=50e12, cpu_flops=5e11, home_memory=900e9, cpu_memory=60e9)
"""A GPU on PCIe 4. The stand-in has these figures, as has a device that cannot be timed. They also
say what a program with no budget computes again, so that it has one plan everywhere."""

MODEST = Speeds(1e10, 0, home_flops=1e10, cpu_flops=1e10, home_memory=4e10, cpu_memory=4e10)
"""One core, on either side. These say which steps are worth overlapping. They err towards that,
since a needless thread costs microseconds and a missing one can double a call's time."""

SLOW_SECONDS = 1e-3
"""The time from which work is worth running beside other work."""


def is_slow(flops: float) -> bool:
    return MODEST.work(flops, 0, on_cpu=True) >= SLOW_SECONDS


# A user context is part of JAX's cache keys, and so of a plan's.
_figures = jax.make_user_context(())


def speeds(**figures: float) -> "contextlib._GeneratorContextManager[None]":
    """A block, or a decorator, that sets the figures by which plans are priced.

    ```python
    with devplace.speeds(link=12e9):  # What would this take over a slower link?
        devplace.jit(loss, max_bytes="1GB").plan(w, x).seconds
    ```

    The figures are `link` (bytes a second, each way), `latency` (seconds for a crossing),
    `home_flops` and `cpu_flops` (of matrix products), and `home_memory` and `cpu_memory` (bytes a
    second). An inner block adds to an outer one, and both add to the environment variable
    `DEVPLACE_SPEEDS="link=25e9,latency=2e-4"`. A figure that nobody set is measured, once for each
    machine. Under `max_bytes` they decide what stays, what crosses and what is computed again.
    """
    return _setting(_checked(figures, "speeds"))


@contextlib.contextmanager
def _setting(figures: dict[str, float]) -> Iterator[None]:
    with _figures(tuple(sorted((dict(_figures.value) | figures).items()))):
        yield


def given() -> dict[str, float]:
    """The figures that the user has set here."""
    written: dict[str, object] = {}
    for entry in filter(str.strip, os.environ.get(_VARIABLE, "").split(",")):
        name, _, text = map(str.strip, entry.partition("="))
        written[name] = text
        with contextlib.suppress(ValueError):
            written[name] = float(text)
    return _checked(written, _VARIABLE) | dict(_figures.value)


def _checked(figures: Mapping[str, object], origin: str) -> dict[str, float]:
    checked = {}
    for name, value in figures.items():
        if name not in Speeds._fields:
            raise error(f"{origin} has no figure {name!r}. It takes {', '.join(Speeds._fields)}.")
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        checked[name] = float(value) if is_number else math.nan  # type: ignore[arg-type]
        if not (0 < checked[name] < math.inf or (name == "latency" and checked[name] == 0)):
            raise error(
                f"{origin} got {name}={value!r}. Give it a positive number, as in"
                f" {name}={getattr(DESKTOP, name):g}."
            )
    return checked
