"""What a `jit` or an `orchestrate` asks of a whole call.

    inner, outer = JitOptions(device="gpu:1", max_bytes=8), JitOptions(max_bytes=5)
    inner.within(outer)    # JitOptions(device="gpu:1", max_bytes=5)

A program carries this record to the planner, through every transformation. So a new field is part
of the key of each plan with no more ado. The options that go by position are in `boundary.py`.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

from devplace._core.sizes import AUTO, Budget
from devplace._core.targets import Target


@dataclasses.dataclass(frozen=True)
class JitOptions:
    """Each field is false where nothing was asked for, and the record is false if all are."""

    device: Target | None = None
    max_bytes: Budget | None = None
    """The most that a call may hold at home."""
    preserve_memory: bool = False
    compiler_options: tuple[tuple[str, Hashable], ...] = ()

    def __bool__(self) -> bool:
        return self != NO_OPTIONS

    def replace(self, **changes: Any) -> "JitOptions":
        return dataclasses.replace(self, **changes)

    def within(self, outer: "JitOptions") -> "JitOptions":
        """These options, and the outer ones where these say nothing. The smaller budget holds."""
        if outer is NO_OPTIONS:
            return self
        fields = {name: value or vars(outer)[name] for name, value in vars(self).items()}
        sizes = [size for size in (self.max_bytes, outer.max_bytes) if size and size != AUTO]
        fields["max_bytes"] = min(sizes, default=fields["max_bytes"])
        return JitOptions(**fields)

    def answers_for(self, inner: "JitOptions") -> bool:
        """Whether a call that keeps to this budget also keeps to that of a call inside it."""
        is_tight = self.within(inner).max_bytes == self.max_bytes
        return not inner.max_bytes or (is_tight and inner.device in (None, self.device))


NO_OPTIONS = JitOptions()
