"""A trace without tracers, which sees each operation on its way to the trace around it.

`on` and `orchestrate` are both such layers.

    with layer:
        lax.sin(x)    # JAX calls `layer.place(sin_p, [x], params)`, which may bind something else.
"""

import itertools
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self

from devplace._compat import hooks, traces
from devplace._compat.types import Array, Params, Primitive
from devplace._core.cache import Cache
from devplace._core.options import NO_OPTIONS, JitOptions
from devplace._core.tags import Tag
from devplace._on import binds
from devplace._run.launch import signatures

Results = Array | Sequence[Array]
"""What binding a primitive gives: a list only if it has `multiple_results`."""

Function = Callable[..., object]
"""A function that JAX hands to a trace, such as the rule of a `custom_jvp`."""

Shortcut = Callable[[Any, Sequence[Array]], Results]
"""Runs an operation that has been seen before, given the layer and the operands."""


class Layer(traces.Trace):
    """A context manager that is entered once. Subclasses say what becomes of an operation."""

    tag: Tag | None = None
    options = NO_OPTIONS
    """What the layer asks of each call that it sees."""
    is_open = False
    frame: types.FrameType | None = None
    """The generator or coroutine that opened the layer, which applies only while that runs."""
    shortcuts: Cache | None = None
    """Set where operations can be launched from here, without passing through other traces."""

    def __enter__(self) -> Self:
        # All that can fail comes before the switch: `__exit__` is not called if this raises.
        hooks.count_as_top_level(is_eager)
        self.parent_trace = parent = _still_open(traces.current())
        traces.pose_as(self, parent)
        around = [] if parent is traces.eval_trace else list(traces.enclosing(parent))
        self.outer = [trace for trace in around if isinstance(trace, Layer)]
        self.is_staged = any(map(traces.is_stager, around))
        self.is_eager = all(isinstance(t, Layer) or t is traces.eval_trace for t in around)
        self.prepare()
        self.is_open = True
        traces.switch(self, True)
        return self

    def prepare(self) -> None:
        """Called when the traces around the layer are known, just before it becomes current."""

    def __exit__(self, *_: object) -> None:
        # A generator or a task can close its layer while another is current, which then stays so.
        self.is_open, self.frame = False, None
        current = _still_open(traces.current())
        around = () if current is traces.eval_trace else traces.enclosing(current)
        traces.switch(current, any(isinstance(trace, Layer) for trace in around))

    @property
    def applies(self) -> bool:
        return self.is_open and (self.frame is None or self.frame.f_back is not None)

    def process_primitive(
        self, primitive: Primitive, args: Sequence[Array], params: Params, /
    ) -> Results:
        before = traces.switch(self.parent_trace, bool(self.outer))
        try:
            if not self.applies:
                return self.pass_on(primitive, args, params)
            known = self.shortcuts
            shortcut = self._shortcut(known, primitive, args, params) if known else None
            if shortcut is None:
                return self.place(primitive, args, params)
            if self.outer:
                traces.switch(traces.eval_trace, False)
            return shortcut(self, args)
        finally:
            traces.switch(*before)

    def _shortcut(
        self, known: Cache, primitive: Primitive, args: Sequence[Array], params: Params
    ) -> Shortcut | None:
        identity, owners = binds.identify(primitive, params)
        key: Hashable = identity, traces.settings(), *signatures(args)

        def build() -> Shortcut | None:
            # A tracer here has escaped its transformation. The longer way raises JAX's error.
            has_tracer = any(isinstance(x, traces.Tracer) for x in args)
            return None if has_tracer else self.shortcut(primitive, args, params)

        try:
            return known.get(key, build, owners)
        except TypeError:
            if binds.is_hashable(key):
                raise
            return None

    def place(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Results:
        """Carry out an operation. The trace around the layer is current."""
        raise NotImplementedError

    def shortcut(
        self, primitive: Primitive, args: Sequence[Array], params: Params
    ) -> Shortcut | None:
        """What does the same as `place` for all operands like these, if anything does."""
        raise NotImplementedError

    def within(self, funs: Sequence[Function]) -> Sequence[Function]:
        """The functions of a call, made to run in a layer like this one whenever JAX calls them."""
        raise NotImplementedError

    def pass_on(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Results:
        return traces.bind_on(self.parent_trace, primitive, args, params)

    def stage_value(self, value: Array) -> Array:
        with traces.using(self.parent_trace, bool(self.outer)):
            return self.parent_trace.stage_value(value)

    def cur_qdd(self, x: Array) -> object:
        return self.parent_trace.cur_qdd(x)

    def _hand_over(
        self, primitive: Primitive, funs: Sequence[Function], args: Sequence[Array], params: Params
    ) -> Results:
        """Give the parent a call whose functions it may run now or later."""
        funs = tuple(self.within(funs) if self.applies else funs)
        with traces.using(self.parent_trace, bool(self.outer)):
            return self.pass_on(primitive, args, dict(params, subfuns=funs))

    def process_custom_jvp_call(
        self, primitive: Primitive, /, *given: Any, **params: object
    ) -> Results:
        """JAX passes the function, its rules if it has any, and then the operands."""
        return self._hand_over(primitive, given[:-1], given[-1], params)

    process_custom_vjp_call = process_shard_map = process_custom_jvp_call

    def process_call(
        self, primitive: Primitive, fun: Any, args: Sequence[Array], params: Params, /
    ) -> Results:
        with traces.using(self, True):
            return fun.call_wrapped(*args)


def _still_open(trace: traces.Trace) -> traces.Trace:
    while isinstance(trace, Layer) and not trace.is_open:
        trace = trace.parent_trace
    return trace


def open_options(around: Iterable[traces.Trace]) -> JitOptions:
    """What some traces ask of a call. Those outside a jit ask it of that jit's call instead."""
    options = NO_OPTIONS
    for trace in itertools.takewhile(lambda trace: not traces.is_stager(trace), around):
        if isinstance(trace, Layer) and trace.applies:
            options = options.within(trace.options)
    return options


def is_eager() -> bool:
    """Whether nothing but layers is between the running code and the devices."""
    trace = traces.current()
    return trace is traces.eval_trace or (isinstance(trace, Layer) and trace.is_eager)
