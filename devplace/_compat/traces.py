"""JAX's tracing state: the current trace, its configuration, and the jaxpr under construction."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.backend
import jax.extend.core
from jax.extend import linear_util as lu
from jax.interpreters.partial_eval import DynamicJaxprTracer

from devplace._compat import private
from devplace._compat.private import config, core, pe
from devplace._compat.types import Mesh

mesh = private.Module("jax._src.mesh")

Trace: Any = jax.core.Trace
Tracer = jax.core.Tracer
eval_trace = core.eval_trace
set_current = jax.extend.core.set_current_trace
configuration: Callable[[], Hashable] = config.trace_context

_state = core.trace_ctx
_mesh_settings = mesh if private.has(mesh, "device_context") else config
_concrete_mesh = _mesh_settings.device_context
_debugging = config.disable_jit, config.debug_nans, config.debug_infs

# `jax.jit` skips the current trace when its C++ cache has the call. This flag is part of that
# cache's key but, unlike `jax.make_user_context`, not of the tracing caches', so nothing retraces.
_intercepting = config.config_ext.Config("devplace_scope", False, include_in_jit_key=True)


def current() -> Any:
    return _state.trace


def pose_as(trace: Any, parent: Any) -> None:
    """Make a trace that has no tracers look like its parent to those who compare traces.

    Flax does so, to tell whether an object is being changed from another level of tracing.
    """
    trace.requires_low, trace._weakref = parent.requires_low, parent._weakref


def is_eager() -> bool:
    return _state.trace is eval_trace


def enclosing(trace: Any) -> Iterator[Any]:
    """A trace and those around it, innermost first."""
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def is_staging() -> bool:
    """Whether operations go into a jaxpr, as opposed to running under eager `grad` or `vmap`."""
    return any(isinstance(trace, pe.DynamicJaxprTrace) for trace in enclosing(current()))


class intercepting:
    """While on, every call of a jitted function reaches the current trace."""

    def __init__(self, on: bool) -> None:
        self._on = on

    def __enter__(self) -> None:
        self._before = _intercepting.swap_local(self._on)

    def __exit__(self, *_: object) -> None:
        _intercepting.set_local(self._before)


@contextlib.contextmanager
def ambient_mesh(concrete: Mesh | None = None) -> Iterator[None]:
    """`jax.set_mesh`, but allowed while tracing. None clears the mesh."""
    abstract = mesh.empty_abstract_mesh if concrete is None else concrete.abstract_mesh
    devices = _concrete_mesh.swap_local(concrete or mesh.empty_concrete_mesh)
    types = _mesh_settings.abstract_mesh_context_manager.swap_local(abstract)
    try:
        yield
    finally:
        _mesh_settings.abstract_mesh_context_manager.set_local(types)
        _concrete_mesh.set_local(devices)


def current_mesh() -> Mesh | None:
    """The mesh of an enclosing `jax.set_mesh`, or None."""
    found = _concrete_mesh.value
    return None if found is None or found.empty else found


@contextlib.contextmanager
def top_level() -> Iterator[None]:
    """Leave whatever is being traced or lowered, in order to compile or run something else."""
    axes = _state.axis_env
    _state.set_axis_env(core.top_axis_env)
    try:
        with (
            set_current(eval_trace),
            intercepting(False),
            ambient_mesh(None),
            not_debugging(),
            config.eager_constant_folding(False),
        ):
            yield
    finally:
        _state.set_axis_env(axes)


def is_debugging() -> bool:
    """Whether `disable_jit`, `debug_nans` or `debug_infs` is on."""
    uncompiled, nans, infs = _debugging
    return uncompiled.value or nans.value or infs.value


@contextlib.contextmanager
def not_debugging() -> Iterator[None]:
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        yield


def clear_with_jax(cache: Any) -> None:
    """Have `jax.clear_caches()` call `cache.cache_clear()`. The cache is held weakly."""
    jax.extend.backend.register_backend_cache(cache, "devplace")


def concrete(x: Any) -> Any:
    """The array beneath eager `grad` and `vmap`; None where it is being staged."""
    while isinstance(x, Tracer):
        if isinstance(x, DynamicJaxprTracer):
            return None
        x = getattr(x, "primal", getattr(x, "val", None))
    return x


def is_live(x: Any) -> bool:
    """Whether this is a tracer of a transformation that is still going on."""
    return isinstance(x, Tracer) and x._trace.is_valid()


def within(fun: Any, context: Callable[[], Any]) -> Any:
    """A function that JAX handed to a trace, made to run in a fresh `context()` at each call."""

    def call(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context():
            return inner(*args, **kwargs)

    if isinstance(fun, lu.WrappedFun):
        return lu.transformation2(call)(fun)
    return lambda *args, **kwargs: call(fun, *args, **kwargs)


Rewrite = Callable[[list[Any], Sequence[Any], dict[Any, Any] | None], list[Any]]


def rewriter(rewrite: Rewrite) -> Callable[[Any], None]:
    """Make `watch(trace)`, which has the jaxpr that a trace is staging rewritten when complete.

    `rewrite(eqns, outputs, consts)` returns the new equations. `consts` maps variables to
    closed-over values; it is None for the linear half of a derivative, whose constants are
    residuals. Only frames that are watched change, and only in this one method.
    """

    base: Any = pe.JaxprStackFrame

    class Frame(base):
        __slots__ = ()

        def to_jaxpr(self: Any, trace: Any, out_tracers: Any, *args: Any, **kwargs: Any) -> Any:
            # The tracers in the old equations keep the frame's constants alive.
            staged, consts = self.tracing_eqns, self.constvar_to_val
            outputs = [t.val for t in out_tracers]
            with set_current(eval_trace):
                eqns = rewrite(self.get_eqns(), outputs, None if self.auto_dce else dict(consts))
            used = {id(v) for eqn in eqns for v in eqn.invars} | set(map(id, outputs))
            self.tracing_eqns = eqns
            self.constvar_to_val = {v: c for v, c in consts.copy().items() if id(v) in used}
            try:
                return super().to_jaxpr(trace, out_tracers, *args, **kwargs)
            finally:
                self.tracing_eqns, self.constvar_to_val = staged, consts

    def watch(trace: Any) -> None:
        while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
            trace = getattr(trace, "parent_trace", None)
        if trace is not None:
            trace.frame.__class__ = Frame

    return watch


def on_staging(primitive: Any, before: Callable[[Any], None]) -> None:
    """Call `before(trace)` whenever the primitive is added to a jaxpr."""

    def rule(trace: Any, source_info: Any, *tracers: Any, **params: Any) -> Any:
        before(trace)
        return trace.default_process_primitive(primitive, tracers, params, source_info)

    pe.custom_staging_rules[primitive] = rule


def vanish_on_staging(primitive: Any) -> None:
    """Leave a unary identity out of jaxprs."""
    pe.custom_staging_rules[primitive] = lambda trace, source_info, x, **params: x
