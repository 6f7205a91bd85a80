"""`with` blocks, which a generator or a coroutine can leave and come back to.

def batches():
    with devplace.on("cpu"):
        yield jnp.sin(x)    # The block applies here, but not to the caller's work meanwhile.
"""

import inspect
import itertools
import sys
import threading
import types
from collections.abc import Hashable
from typing import Generic, TypeVar

from devplace._compat import traces
from devplace._core.errors import error
from devplace._on.layers import Layer

L = TypeVar("L", bound=Layer)

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MAKE_BLOCKS_OF_GENERATORS = ("contextlib", "_pytest.fixtures")
_PROTOCOL = ("__enter__", "__exit__", "__aenter__", "__aexit__")


class OpenBlocks(Generic[L]):
    """The layers that `with` statements have opened, by the context manager and who entered it."""

    def __init__(self) -> None:
        self._layers: dict[tuple[int, Hashable], list[L]] = {}

    def open(self, manager: object, layer: L) -> None:
        layer.frame = _suspendable_caller()
        layer.__enter__()
        key = id(manager), layer.frame or threading.get_ident()
        self._layers.setdefault(key, []).append(layer)

    def close(self, manager: object, has_failed: bool) -> L:
        callers = _suspendable_caller(), threading.get_ident()
        # An `ExitStack` can be closed by other code than opened it. That closes the last one.
        others = (key for key in reversed([*self._layers]) if key[0] == id(manager))
        own = ((id(manager), caller) for caller in callers)
        key = next(filter(self._layers.__contains__, itertools.chain(own, others)))
        layer = self._layers[key].pop()
        if not self._layers[key]:
            del self._layers[key]
        trace = traces.current()
        while trace is not layer and isinstance(trace, Layer):
            trace = trace.parent_trace
        layer.__exit__()
        if trace is not layer and not has_failed:
            raise error(
                "this block was left by yield or await and then resumed in another thread or under"
                " another JAX transformation, where it placed nothing. Close the block before you"
                " yield, or decorate the functions that it calls."
            )
        return layer


def _suspendable_caller() -> types.FrameType | None:
    """The frame whose `with` statement is being entered or left, if it can yield or await.

    Context managers in between are passed over: a generator that stands for one yields on purpose.
    """
    frame: types.FrameType | None = sys._getframe(2)
    while frame is not None:
        suspends = frame.f_code.co_flags & _SUSPENDS
        is_manager = frame.f_code.co_name in _PROTOCOL or _makes_blocks(frame)
        is_generator = suspends and not frame.f_code.co_flags & inspect.CO_COROUTINE
        if not (is_manager or (is_generator and _makes_blocks(frame.f_back))):
            return frame if suspends else None
        if frame.f_globals.get("__name__") == "_pytest.fixtures":
            return None
        frame = frame.f_back
    return None


def _makes_blocks(frame: types.FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__") in _MAKE_BLOCKS_OF_GENERATORS
