"""The library's error, and the user's line that it names.

raise error("a target is a string.")              # model.py:12: a target is a string.
raise error("this needs a mesh.", node.source)    # The line at which that node was traced.
"""

import dataclasses
import functools
import itertools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import TracebackType

from devplace._compat import sources
from devplace._compat.types import SourceInfo

Line = tuple[str, int]

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = ("<frozen", *{sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")})

# An error names the user's line, so JAX is told to skip devplace's. The commands are the
# exception: the demo is a user's program like any other.
_COMMANDS = os.path.join(_PACKAGE, "_cli")
for _entry in os.scandir(_PACKAGE):
    if _entry.path != _COMMANDS:
        sources.hide(_entry.path)


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) and not file.startswith(_COMMANDS)


def _best(frames: Iterable[Line]) -> Line | None:
    fallback = None
    for frame in frames:
        if not is_library(frame[0]):
            return frame
        fallback = fallback or frame
    return fallback


class PlacementError(ValueError):
    """An annotation cannot be obeyed. The message names the line, the cause and the fix."""

    __module__ = "devplace"


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Where an equation came from: what JAX recorded for it, then for the calls around it."""

    info: SourceInfo | None
    caller: "Source | None" = None
    frame: Line | None = None
    is_entry: bool = False
    """Whether this stands between a placed program's equations and the call of it."""

    @classmethod
    def here(cls) -> "Source":
        """The running code. JAX's own record ends at the nearest trace, so Python's is added."""
        return cls(sources.current(), cls(None, frame=_best(sources.stack())))

    def detached(self) -> "Source":
        """Just the line, which can be pickled and keeps no code alive."""
        return Source(None, frame=self.line)

    def _chain(self) -> Iterator["Source"]:
        source: Source | None = self
        while source is not None:
            yield source
            source = source.caller

    @functools.cached_property
    def line(self) -> Line:
        """The innermost line of the user's own code, or failing that of a library's."""
        found = (sources.frames(s.info) if s.info else [s.frame] for s in self._chain())
        return _best(filter(None, itertools.chain.from_iterable(found))) or ("<unknown>", 0)

    @property
    def functions(self) -> set[object]:
        """The traced functions that the equation was written in, such as the body of a scan."""
        return {sources.traced_function(s.info) for s in self._chain() if s.info} - {None}

    @property
    def is_backward(self) -> bool:
        return self._passes[0] > self._passes[1]

    @property
    def passes(self) -> int:
        """How many backward passes the equation runs in: two in the gradient of a gradient."""
        return self._passes[0]

    @functools.cached_property
    def _passes(self) -> tuple[int, int]:
        """Those passes, and how many of them it only repeats forward work for.

        JAX's only record of that is the list of transformations in an equation's source
        information.
        """
        backward = recomputing = 0
        for source in self._chain():
            if source.is_entry and backward:
                break  # A transposed program's equations and its call tell of the same pass.
            found = sources.passes(source.info.name_stack) if source.info else (0, 0)
            backward, recomputing = backward + found[0], recomputing + found[1]
        return backward, recomputing

    @functools.cached_property
    def is_differentiated(self) -> bool:
        """Whether the equation belongs to a derivative, or to the forward pass of one."""
        return any(s.info and sources.has_derivative(s.info.name_stack) for s in self._chain())

    def __str__(self) -> str:
        return f"{self.line[0]}:{self.line[1]}"


def error(message: str, source: Source | None = None) -> PlacementError:
    message = "\n".join(map(printable, message.split("\n")))  # It may hold users' names.
    failure = PlacementError(f"{printable(str(source or Source.here()))}: {message}")
    vars(failure)["reason"] = message
    return failure


class _ExplainingRecursion:
    """A context that explains a `RecursionError`, unless it is the user's own recursion."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, cause: object, trace: TracebackType | None) -> None:
        if not isinstance(cause, RecursionError):
            return
        limit = sys.getrecursionlimit()
        inner = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(trace))
        if sum(map(sources.is_users, inner)) + len([*sources.stack()]) < limit / 2:
            raise error(
                "this program nests calls, loops or annotations too deeply for Python's recursion"
                f" limit of {limit}. Nest fewer, or raise the limit with sys.setrecursionlimit."
            ) from cause


explaining_recursion = _ExplainingRecursion()


def printable(text: str) -> str:
    """Users' text with whatever a terminal would obey spelled out, as `\\x1b` is in Python."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
