"""Source lines and named scopes, as JAX records them."""

import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend import source_info_util

from devplace._compat.private import source_info

current: Callable[[], Any] = source_info_util.current
current_name_stack = source_info_util.current_name_stack
no_names = source_info_util.NameStack
hide = source_info_util.register_exclusion


def frames(info: Any) -> Iterator[tuple[str, int]]:
    """The file and line of each frame outside JAX and devplace, innermost first."""
    return ((f.file_name, f.start_line) for f in source_info.user_frames(info.traceback))


def is_users(file: str) -> bool:
    return source_info.is_user_filename(file)


def stack() -> Iterator[tuple[str, int]]:
    """The same for the code that is running."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_code.co_filename):
            yield frame.f_code.co_filename, line


def scope_names(name_stack: Any) -> frozenset[str]:
    return frozenset(s.name for s in name_stack.stack if isinstance(s, source_info.Scope))


def passes(name_stack: Any) -> tuple[int, int]:
    """The backward passes around an equation, and how many of them only recompute it."""
    transforms = [s.name for s in name_stack.stack if isinstance(s, source_info.Transform)]
    scopes = [s.name for s in name_stack.stack if isinstance(s, source_info.Scope)]
    return transforms.count("transpose"), scopes.count("rematted_computation")


def has_derivative(name_stack: Any) -> bool:
    transforms = (s.name for s in name_stack.stack if isinstance(s, source_info.Transform))
    return not {"jvp", "transpose"}.isdisjoint(transforms)
