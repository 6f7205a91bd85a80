"""Source lines and named scopes, as JAX records them for each equation.

with jax.named_scope("layer"):      # scope_names: {"layer"}
    jnp.linalg.solve(a, b)          # library_functions: {"solve"}; frames: this line
"""

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import source_info_util

from devplace._compat.private import source_info

current: Callable[[], Any] = source_info_util.current
current_name_stack = source_info_util.current_name_stack
no_names = source_info_util.NameStack
hide = source_info_util.register_exclusion


def frames(info: Any) -> Iterator[tuple[str, int]]:
    """The file and line of each frame outside JAX and devplace, innermost first."""
    return ((f.file_name, f.start_line) for f in source_info.user_frames(info.traceback))


def traced_function(info: Any) -> object:
    """The code of the function that JAX was tracing. Its record of the stack begins there."""
    codes = info.traceback.raw_frames()[0] if info.traceback else ()
    return next((code for code in reversed(codes) if is_users(code.co_filename)), None)


def is_users(file: str) -> bool:
    return source_info.is_user_filename(file)


def stack() -> Iterator[tuple[str, int]]:
    """The same for the code that is running."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_code.co_filename):
            yield frame.f_code.co_filename, line


def scope_names(name_stack: Any) -> frozenset[str]:
    return frozenset(s.name for s in name_stack.stack if isinstance(s, source_info.Scope))


def library_functions(info: Any) -> set[str]:
    """The functions of `jax.numpy.linalg` and `jax.scipy` that an equation was traced in.

    JAX often leaves the work of `f` to `_f`, and its derivative to `_f_jvp`. Those count as `f`.
    """
    codes = info.traceback.raw_frames()[0] if info.traceback else ()
    return {_public(code.co_name) for code in codes if _is_in_library(code.co_filename)}


def library_function_of(jaxpr: Any) -> set[str]:
    """The same for the function that a jaxpr was traced from. JAX may have lost its frame."""
    name, _, place = getattr(jaxpr, "jaxpr", jaxpr).debug_info.func_src_info.partition(" at ")
    return {_public(name)} if _is_in_library(place.rpartition(":")[0]) else set()


def _public(name: str) -> str:
    return name.lstrip("_").removesuffix("_jvp")


@functools.cache
def _is_in_library(file: str) -> bool:
    parts = "numpy/linalg.py", "ops/special.py", "scipy/", "third_party/scipy/"
    root = os.path.join(os.path.dirname(jax.__file__), "_src")
    return file.startswith(tuple(os.path.join(root, *part.split("/")) for part in parts))


def passes(name_stack: Any) -> tuple[int, int]:
    """The backward passes around an equation, and how many of them only recompute it."""
    transforms = [s.name for s in name_stack.stack if isinstance(s, source_info.Transform)]
    scopes = [s.name for s in name_stack.stack if isinstance(s, source_info.Scope)]
    return transforms.count("transpose"), scopes.count("rematted_computation")


def has_derivative(name_stack: Any) -> bool:
    transforms = (s.name for s in name_stack.stack if isinstance(s, source_info.Transform))
    return not {"jvp", "transpose"}.isdisjoint(transforms)
