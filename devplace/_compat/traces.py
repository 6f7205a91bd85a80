"""JAX's tracing state: the current trace, its configuration, and the jaxpr under construction.

with using(eval_trace, False):    # Run something now, even in the middle of a `jax.jit`'s trace.
    jnp.sin(x)
"""

import contextlib
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.extend.backend
import jax.extend.core
from jax.extend import linear_util as lu
from jax.interpreters.partial_eval import DynamicJaxprTracer

from devplace._compat import private
from devplace._compat.private import config, core, pe
from devplace._compat.types import Mesh, Params

mesh = private.Module("jax._src.mesh")

if TYPE_CHECKING:

    class Trace:
        """One level of tracing. JAX's class differs by version, so it is not type-checked."""

        def __getattr__(self, name: str) -> Any: ...

else:
    Trace = jax.core.Trace

Tracer = jax.core.Tracer
with jax.core.eval_context():
    eval_trace = jax.extend.core.find_top_trace(())
set_current = jax.extend.core.set_current_trace
configuration: Callable[[], Hashable] = config.trace_context

_state = core.trace_ctx
_mesh_settings = mesh if private.has(mesh, "device_context") else config
_concrete_mesh = _mesh_settings.device_context
_debugging = config.disable_jit, jax.debug_nans, jax.debug_infs
_guards = "host_to_device", "device_to_host", "device_to_device"
_checks = *_debugging, *(getattr(jax, f"transfer_guard_{way}") for way in _guards)
_key_reuse: Any = jax.debug_key_reuse
_NO_MESH = jax.sharding.AbstractMesh((), ())
NO_DEVICES: Mesh = mesh.empty_concrete_mesh
_value_of = operator.attrgetter("value")

# `jax.jit` skips the current trace when its C++ cache has the call. This flag is part of that
# cache's key but, unlike `jax.make_user_context`, not of the tracing caches', so nothing retraces.
_intercepting = config.config_ext.Config("devplace_scope", False, include_in_jit_key=True)


def current() -> Trace:
    return _state.trace


def pose_as(trace: Any, parent: Any) -> None:
    """Make a trace that has no tracers look like its parent to those who compare traces.

    Flax does so, to tell whether an object is being changed from another level of tracing.
    """
    trace.requires_low, trace._weakref = parent.requires_low, parent._weakref


def is_eager() -> bool:
    return _state.trace is eval_trace


def enclosing(trace: Any = None) -> Iterator[Any]:
    """A trace, by default the current one, and those around it, innermost first."""
    trace = trace or _state.trace
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def is_stager(trace: Trace) -> bool:
    return isinstance(trace, pe.DynamicJaxprTrace)


def is_staging() -> bool:
    """Whether operations go into a jaxpr, as opposed to running under eager `grad` or `vmap`."""
    return any(map(is_stager, enclosing()))


def settings() -> Hashable:
    """All of JAX's configuration that a plan depends on."""
    return configuration(), _concrete_mesh.value


def eager_settings() -> Hashable | None:
    """The `settings`, or None if a jitted function would now be traced, or not compiled at all,
    or have its keys checked.
    """
    if _state.trace is not eval_trace or _debugging[0].value or _key_reuse.value:
        return None
    return configuration(), _concrete_mesh.value


def switch(trace: Trace, intercepts: bool) -> tuple[Trace, bool]:
    """Make a trace current. If it `intercepts`, every call of a jitted function reaches it.

    Returns the arguments that undo this.
    """
    before = _state.trace
    _state.set_trace(trace)
    return before, _intercepting.swap_local(intercepts)


@contextlib.contextmanager
def using(trace: Trace, intercepts: bool) -> Iterator[None]:
    before = switch(trace, intercepts)
    try:
        yield
    finally:
        switch(*before)


def bind_on(trace: Trace, primitive: Any, args: Sequence[Any], params: Params) -> Any:
    return primitive.bind_with_trace(trace, args, tuple(map(jax.typeof, args)), params)


def refuse_leaked(values: Sequence[object]) -> None:
    """Raise JAX's own error for a tracer whose transformation has ended."""
    refuse_tracers([x for x in values if not is_live(x)])


def refuse_tracers(values: Sequence[object]) -> None:
    core.check_eval_args(values)


@contextlib.contextmanager
def ambient_mesh(concrete: Mesh | None = None) -> Iterator[None]:
    """`jax.set_mesh`, but allowed while tracing. None clears the mesh."""
    abstract = _NO_MESH if concrete is None else concrete.abstract_mesh
    devices = _concrete_mesh.swap_local(concrete or NO_DEVICES)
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
            using(eval_trace, False),
            ambient_mesh(None),
            not_debugging(),
            jax.debug_key_reuse(False),
            config.eager_constant_folding(False),
        ):
            yield
    finally:
        _state.set_axis_env(axes)


def is_debugging() -> bool:
    """Whether `disable_jit`, `debug_nans` or `debug_infs` is on."""
    return any(map(_value_of, _debugging))


def is_checking() -> bool:
    """Whether JAX is debugging, or has a transfer guard set."""
    return any(map(_value_of, _checks))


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

    return around(fun, call)


def around(fun: Any, call: Callable[..., Any]) -> Any:
    """A function that JAX handed to a trace, made to run as `call(inner, *args)`."""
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
        if stager := next(filter(is_stager, enclosing(trace)), None):
            stager.frame.__class__ = Frame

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
