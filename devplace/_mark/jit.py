"""`jit`: trace once, and run through the orchestrator."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import jax

from devplace._compat import jaxprs, jits, traces
from devplace._core import overrides, sites, survey, targets
from devplace._core.cache import Cache
from devplace._core.errors import explaining_recursion
from devplace._core.program import Program
from devplace._core.sites import HOME, Location
from devplace._core.surgery import lift_variables
from devplace._core.survey import Trait
from devplace._core.tags import Tag
from devplace._core.targets import Target
from devplace._mark import runner
from devplace._mark.on import on, refuse_lazy
from devplace._run import bridge, heap, launch
from devplace._run.executables import Options
from devplace._split.plan import Plan

P = ParamSpec("P")
R = TypeVar("R")


class Traced(NamedTuple):
    """A function traced for one call."""

    program: Program
    args: list[Any]
    """The program's arguments: closed-over tracers and `Ref`s, then the call's own."""
    donated: tuple[int, ...]
    out_tree: Any


class _NotPlain(Exception):
    """The function has something in it that `jax.jit` alone would get wrong."""


class Jitted(Generic[P, R]):
    """A function wrapped by `devplace.jit`."""

    def __init__(
        self,
        fun: Callable[P, R],
        device: Target | None,
        preserve_memory: bool,
        options: dict[str, Any],
    ) -> None:
        refuse_lazy(fun, "jit")
        if device is not None:
            targets.check(device)
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._device, self._preserve_memory, self._options = (
            fun,
            device,
            preserve_memory,
            options,
        )
        self._name = getattr(fun, "__name__", None) or type(fun).__name__
        self.clear_cache()
        traces.clear_with_jax(self)

    def clear_cache(self) -> None:
        """Forget every trace, executable and placed table, and give preserved memory back."""
        self._tracer = _Tracer(self._fun, self._name, self._device, self._options)
        self._parse = jits.argument_parser(self._tracer.jitted)
        self._warm: dict[Hashable, tuple[launch.Launcher, list[Any], Any]] = {}
        self._lease: heap.Lease | None = None
        # Until it shows an annotation or a table, a function is dispatched by `jax.jit` itself.
        is_plain = self._device is None and not self._preserve_memory
        self._plain = self._tracer.plain() if is_plain else None

    cache_clear = clear_cache

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if traces.is_eager():
            if self._plain is not None:
                try:
                    return self._plain(*args, **kwargs)
                except (_NotPlain, NotImplementedError):
                    self._plain = None
            if not jax.config.jax_disable_jit:
                return self._run(args, kwargs)
        if jax.config.jax_disable_jit:
            return (self._fun if self._device is None else on(self._device)(self._fun))(
                *args, **kwargs
            )
        traced = self._tracer.trace(args, kwargs)
        return traced.out_tree.unflatten(traced.program(*traced.args))

    def _run(self, args: Any, kwargs: Any) -> Any:
        try:
            structure, leaves = self._parse(args, kwargs)
            key = (
                structure,
                traces.configuration(),
                traces.current_mesh(),
                *map(launch.signature, leaves),
            )
        except (TypeError, ValueError):
            self._tracer.trace(args, kwargs)  # For JAX's own account of a bad argument.
            raise
        warm = self._warm.get(key)
        if warm is None:
            traced = self._tracer.trace(args, kwargs)
            if self._preserve_memory and self._lease is None:
                self._lease = heap.lease(
                    launch.plan_for(
                        traced.program, [*map(sites.locate, traced.args)], traced.donated
                    )
                )
            launcher = launch.load(
                traced.program, traced.args, traced.donated, Options(self._lease is not None)
            )
            warm = self._warm[key] = (
                launcher,
                traced.args[: len(traced.args) - len(leaves)],
                traced.out_tree,
            )
        launcher, closed_over, out_tree = warm
        if self._lease is not None:
            self._lease.sweep()
        return out_tree.unflatten(launcher(closed_over + leaves))

    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """What a call with these arguments does. Nothing is compiled or run.

        An argument may be a `jax.ShapeDtypeStruct`.
        """
        traced = self._tracer.trace(args, kwargs)
        return launch.plan_for(traced.program, [*map(sites.locate, traced.args)], traced.donated)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else Method(self, instance)

    def __reduce__(self) -> Any:
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        return (
            name
            if found is self
            else (Jitted, (self._fun, self._device, self._preserve_memory, self._options))
        )

    def __repr__(self) -> str:
        return f"devplace.jit({self._name})"


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["__self__"], meta_fields=["__func__"]
)
@dataclasses.dataclass(frozen=True)
class Method:
    """A jitted method, bound to its object."""

    __func__: Jitted[..., Any]
    __self__: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        return self.__func__.plan(self.__self__, *args, **kwargs)

    def clear_cache(self) -> None:
        self.__func__.clear_cache()


class _Tracer:
    """Traces by `jax.jit`, so that arguments mean just what they mean there."""

    def __init__(
        self, fun: Callable[..., Any], name: str, device: Target | None, options: dict[str, Any]
    ) -> None:
        self._name, self._device, self._options = name, device, options
        self._programs = Cache(2048)

        # A function of our own, so that JAX's caches let go of the traces when we do.
        @functools.wraps(fun, updated=())
        def traced(*args: Any, **kwargs: Any) -> Any:
            return fun(*args, **kwargs)

        self._fun, self.jitted = traced, jax.jit(traced, **options)

    def trace(self, args: Any, kwargs: Any) -> Traced:
        with explaining_recursion, runner.deciding():
            traced = self.jitted.trace(*args, **kwargs)
        jaxpr, tracers, out_tree = jits.traced_parts(traced)
        device = (
            None
            if self._device is None
            else bridge.reachable(targets.resolve(overrides.renamed(self._device)))
        )

        def build() -> tuple[Program, list[Any]]:
            own, refs = lift_variables(jaxprs.duplicate(jaxpr))
            written = overrides.as_written(self._device) if self._device else None
            tag = Tag(device, written=written) if device else None
            home = Location(device, True) if device and device is not HOME else None
            return Program(own, self._name, (False,) * len(own.outvars), tag, home), refs

        program, refs = self._programs.get(device, build, owners=[jaxpr])
        leading = [*refs, *tracers]
        infos = jax.tree.leaves(traced.args_info)
        donated = tuple(i for i, info in enumerate(infos, len(leading)) if info.donated)
        return Traced(
            program,
            leading + jits.argument_parser(self.jitted)(args, kwargs)[1],
            donated,
            out_tree,
        )

    def plain(self) -> Callable[..., Any]:
        @functools.wraps(self._fun)
        def plain(*args: Any, **kwargs: Any) -> Any:
            if jax.config.jax_disable_jit:
                return self._fun(*args, **kwargs)
            with runner.orchestrating():
                traced = self.trace(args, kwargs)
            if not survey.survey(traced.program.jaxpr).traits.isdisjoint(
                {Trait.PLACED, Trait.TABLES}
            ):
                raise _NotPlain
            return traced.out_tree.unflatten(jaxprs.evaluate(traced.program.jaxpr, *traced.args))

        return jax.jit(plain, **self._options)


def rewrap(fun: Callable[..., Any], change: Callable[[Any], Any] = lambda f: f) -> Any:
    """`devplace.jit` of a changed function, with new caches and the options that it had."""
    if isinstance(fun, Method):
        return Method(rewrap(fun.__func__, change), fun.__self__)
    inner, wrap = jit_parts(fun) or (fun, jit)
    return wrap(change(inner))


def jit_parts(fun: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """The function inside a `devplace.jit` or `jax.jit`, and a `devplace.jit` with its options."""
    if isinstance(fun, Jitted):
        return fun._fun, jit(
            device=fun._device, preserve_memory=fun._preserve_memory, **fun._options
        )
    inner, options = jits.jit_parts(fun)
    return None if inner is fun else (inner, jit(**options))


def trace(fun: Jitted[..., Any] | Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
    if isinstance(fun, Method):
        return trace(fun.__func__, (fun.__self__, *args), kwargs)
    return fun._tracer.trace(args, kwargs)


Indices = int | Sequence[int] | None
Names = str | Iterable[str] | None


@overload
def jit(
    fun: Callable[P, R],
    *,
    device: Target | None = None,
    static_argnums: Indices = None,
    static_argnames: Names = None,
    donate_argnums: Indices = None,
    donate_argnames: Names = None,
    preserve_memory: bool = False,
) -> Jitted[P, R]: ...


@overload
def jit(
    *,
    device: Target | None = None,
    static_argnums: Indices = None,
    static_argnames: Names = None,
    donate_argnums: Indices = None,
    donate_argnames: Names = None,
    preserve_memory: bool = False,
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...


def jit(
    fun: Any = None,
    *,
    device: Target | None = None,
    static_argnums: Indices = None,
    static_argnames: Names = None,
    donate_argnums: Indices = None,
    donate_argnames: Names = None,
    preserve_memory: bool = False,
) -> Any:
    """`jax.jit` for programs that span devices.

    The function is traced once for each signature and cut into segments, one device each. These
    are compiled and then chained with transfers. It works under every JAX transformation.

    ```python
    @devplace.jit
    @jax.grad
    def loss(w, x):
        h = jnp.tanh(x @ w)
        with devplace.on("cpu"):
            s = jnp.linalg.svd(h, compute_uv=False)
        return s.sum()

    print(loss.plan(w, x))
    ```

    **Arguments:**

    - `device`: the home, where unannotated work runs and results arrive. By default it is the
        device that `jax.jit` would pick. Inside another jit this acts as `on(device)`.
    - `static_argnums`, `static_argnames`, `donate_argnums`, `donate_argnames`: as in `jax.jit`.
    - `preserve_memory`: keep the CPU's pages between calls instead of faulting them in again.
        This changes the process's allocator for as long as the function lives.

    **Returns:** a callable that also has `plan(*args, **kwargs)` and `clear_cache()`.
    """
    options = dict(
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        donate_argnums=donate_argnums,
        donate_argnames=donate_argnames,
    )
    wrap = functools.partial(
        Jitted, device=device, preserve_memory=preserve_memory, options=options
    )
    return wrap if fun is None else wrap(fun)
