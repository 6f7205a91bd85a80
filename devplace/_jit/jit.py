"""`jit`: trace once, and run through the orchestrator.

f = devplace.jit(loss)
f(w, x)    # Traces, plans and compiles, and keeps a launcher for arguments like these.
f(w, x)    # Looks the launcher up and calls it.
"""

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import jax

from devplace._compat import jits, traces
from devplace._compat.types import Array, Tree
from devplace._core import sizes, targets
from devplace._core.cache import Cache
from devplace._core.errors import error
from devplace._core.options import NO_OPTIONS, JitOptions
from devplace._core.sizes import Size
from devplace._core.targets import Target
from devplace._jit import lowered
from devplace._jit.tracing import Call, NotPlain, Tracer
from devplace._on import layers
from devplace._on.on import on, refuse_lazy
from devplace._run import callers, launch
from devplace._run.execute import exhaustion, heap
from devplace._run.move import copies
from devplace._split.plan import Plan

P = ParamSpec("P")
R = TypeVar("R")


_Warm = tuple[launch.Launcher, list[Array], Tree]
"""A launcher, the arrays that it takes before the arguments, and the results' structure."""


@dataclasses.dataclass(slots=True)
class _Caches:
    """All that a jitted function has learned from its calls."""

    tracer: Tracer
    plain: Callable[..., Any] | None
    warm: dict[Hashable, _Warm]


_by_function = Cache(2048)


def _shared_by(
    fun: object, options: JitOptions, for_jax: Mapping[str, object]
) -> list[_Caches] | None:
    """A box for the caches of all equal jits of one function, which lasts as long as it does.

    So `jit(f)(x)` in a loop traces once. None for a function or options that cannot be a key.
    """
    try:
        weakref.ref(fun)
        leaves, tree = jax.tree.flatten(for_jax)
        return _by_function.get((options, tree, *leaves), list, [fun])
    except TypeError:
        return None


class Jitted(Generic[P, R]):
    """A function wrapped by `devplace.jit`."""

    def __init__(
        self,
        fun: Callable[P, R],
        options: JitOptions,
        for_jax: Mapping[str, object],
        shares: bool = False,
    ) -> None:
        """`for_jax` has the keywords that `jax.jit` takes as they are."""
        refuse_lazy(fun, "jit")
        if options.device is not None:
            targets.check(options.device)
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._options, self._for_jax = fun, options, for_jax
        # Preserved memory is given back when this very object goes, so that is not shared.
        shares = shares and not options.preserve_memory
        shared = _shared_by(fun, options, for_jax) if shares else None
        self._caches: list[_Caches] = shared if shared is not None else []
        self._is_shared = shared is not None
        self._lease: heap.Lease | None = None
        self._keeper = copies.Keeper() if options.max_bytes else None
        if not self._caches:
            self.clear_cache()
        traces.clear_with_jax(self)

    def clear_cache(self) -> None:
        """Forget every trace, executable and kept copy, and give preserved memory back."""
        tracer = Tracer(self._fun, self._options, self._for_jax, self._is_shared)
        # Until it shows an annotation or a table, a function is dispatched by `jax.jit` itself.
        self._caches[:] = [_Caches(tracer, None if self._options else tracer.plain(), {})]
        self._lease = None
        if self._keeper:
            self._keeper.cache_clear()

    cache_clear = clear_cache

    @property
    def _tracer(self) -> Tracer:
        return self._caches[0].tracer

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._keeper and not callers.is_innermost(self._keeper):
            with callers.opened(callers.Caller(self._keeper)):
                return self(*args, **kwargs)
        settings, caches = traces.eager_settings(), self._caches[0]
        if settings is None:
            return self._call_traced(args, kwargs)
        if caches.plain is not None:
            try:
                results = caches.plain(*args, **kwargs)
                if caches.tracer.has_new_trace:
                    caches.tracer.has_new_trace = False
                    exhaustion.raise_if_carried(results)
                return results
            except (NotPlain, NotImplementedError):
                caches.plain = None
            except (jax.errors.JaxRuntimeError, ValueError) as failure:  # XLA raises either.
                exhaustion.explain_plain(caches.tracer.jitted.__name__, failure)
                raise
        try:
            structure, leaves = caches.tracer.parse(args, kwargs)
            key = structure, settings, *launch.signatures(leaves)
        except (TypeError, ValueError):
            caches.tracer.trace(args, kwargs)  # For JAX's own account of a bad argument.
            raise
        if (warm := caches.warm.get(key)) is None:
            call = caches.tracer.trace(args, kwargs)
            if call.has_high_types:
                return call.out_tree.unflatten(call.program(*call.args))
            warm = caches.warm[key] = self._load(call)
        launcher, closed_over, out_tree = warm
        if self._lease is not None:
            self._lease.sweep()
        return out_tree.unflatten(launcher(closed_over + leaves))

    def _call_traced(self, args: Any, kwargs: Any) -> R:
        if jax.config.jax_disable_jit:
            device = self._options.device
            return (self._fun if device is None else on(device)(self._fun))(*args, **kwargs)
        call = self._tracer.trace(args, kwargs)
        # An eager `grad` or `vmap` would apply custom rules, and hand what is in them to XLA.
        may_change = call.has_rules and not (traces.is_staging() or layers.is_eager())
        if call.is_plain and not (self._options.preserve_memory or may_change):
            return self._tracer.jitted(*args, **kwargs)
        if call.program.options.compiler_options and traces.is_staging():
            raise error(
                f"{call.program.name} has compiler_options, but it is being traced into another"
                " program. As with jax.jit, give them to the outermost jit."
            )
        return call.out_tree.unflatten(call.program(*call.args))

    def _load(self, call: Call) -> _Warm:
        program, operands, traced, out_tree = call
        if any(isinstance(x, jax.ShapeDtypeStruct | traces.Tracer) for x in operands):
            traces.refuse_tracers(operands)
            raise TypeError(
                f"{program.name} got a ShapeDtypeStruct, but a call needs real arrays. For shapes"
                " alone use its plan(), eval_shape() or lower()."
            )
        if self._options.preserve_memory and self._lease is None:
            self._lease = heap.lease(launch.plan_of(program, operands))
        launcher = launch.load(program, operands, on_caller=self._lease is not None)
        closed_over = operands[: len(operands) - jits.in_tree(traced).num_leaves]
        return launcher, closed_over, out_tree

    def plan(self, *args: object, **kwargs: object) -> Plan:
        """What a call with these arguments does. Nothing is compiled or run.

        Here and in the other methods, an argument may be a `jax.ShapeDtypeStruct`.
        """
        call = self._tracer.trace(args, kwargs).in_open_blocks()
        return launch.plan_of(call.program, call.args)

    def place(self, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """The arguments, each moved to where the plan for `max_bytes` wants it between calls.

        They come back as a tuple, with the values of keywords last. Leaves that are no arrays pass
        through, and a `jax.ShapeDtypeStruct` gets the sharding that its array should have.
        """
        return self._tracer.trace(args, kwargs).in_open_blocks().placed(args, kwargs)

    def trace(self, *args: object, **kwargs: object) -> "lowered.Traced[R] | jax.stages.Traced":
        """As in `jax.jit`. A function that places nothing gives JAX's own object."""
        call = self._tracer.trace(args, kwargs).in_open_blocks()
        if call.is_plain:
            return call.traced
        return lowered.Traced.of(call)

    def lower(self, *args: object, **kwargs: object) -> "lowered.Lowered[R] | jax.stages.Lowered":
        """As in `jax.jit`. Its `as_text()` has each segment under the name of its device."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, *args: object, **kwargs: object) -> Any:
        """As in `jax.jit`. The sharding of each result says where it stays."""
        return self.trace(*args, **kwargs).out_info

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else Method(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self._fun, self._options, self._for_jax))

    def __repr__(self) -> str:
        return f"devplace.jit({self._tracer.jitted.__name__})"


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["__self__"], meta_fields=["__func__"]
)
@dataclasses.dataclass(frozen=True)
class Method:
    """A jitted method, bound to its object."""

    __func__: Jitted[..., Any]
    __self__: object

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def plan(self, *args: object, **kwargs: object) -> Plan:
        return self.__func__.plan(self.__self__, *args, **kwargs)

    def place(self, *args: object, **kwargs: object) -> tuple[Any, ...]:
        """As `Jitted.place`. The object is the first result, since it may hold arrays."""
        return self.__func__.place(self.__self__, *args, **kwargs)

    def trace(
        self, *args: object, **kwargs: object
    ) -> "lowered.Traced[object] | jax.stages.Traced":
        return self.__func__.trace(self.__self__, *args, **kwargs)

    def lower(self, *args: object, **kwargs: object) -> lowered.Lowered[Any] | jax.stages.Lowered:
        return self.__func__.lower(self.__self__, *args, **kwargs)

    def eval_shape(self, *args: object, **kwargs: object) -> Any:
        return self.__func__.eval_shape(self.__self__, *args, **kwargs)

    def clear_cache(self) -> None:
        self.__func__.clear_cache()


Indices = int | Sequence[int] | None
Names = str | Iterable[str] | None


class Keywords(TypedDict, total=False):
    """The keywords of `jit`, for type checkers."""

    device: Target | None
    in_shardings: object
    out_shardings: object
    static_argnums: Indices
    static_argnames: Names
    donate_argnums: Indices
    donate_argnames: Names
    keep_unused: bool
    inline: object
    compiler_options: Mapping[str, object] | None
    preserve_memory: bool
    max_bytes: Size | None


@overload
def jit(fun: Callable[P, R], **keywords: Unpack[Keywords]) -> Jitted[P, R]: ...
@overload
def jit(**keywords: Unpack[Keywords]) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    fun: Callable[P, R] | None = None,
    *,
    device: Target | None = None,
    in_shardings: object = jits.UNSPECIFIED,
    out_shardings: object = jits.UNSPECIFIED,
    static_argnums: Indices = None,
    static_argnames: Names = None,
    donate_argnums: Indices = None,
    donate_argnames: Names = None,
    keep_unused: bool = False,
    inline: object = False,
    compiler_options: Mapping[str, object] | None = None,
    preserve_memory: bool = False,
    max_bytes: Size | None = None,
) -> Jitted[P, R] | Callable[[Callable[P, R]], Jitted[P, R]]:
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
    - `max_bytes`: the most that a call may hold on the home device, as a number, as text such as
        `"20GB"`, or `"auto"` for what the device has free. The rest waits on the CPU, and is
        fetched when it is needed. Home is then `device` or the default device.
    - `preserve_memory`: keep the CPU's pages between calls instead of faulting them in again.
        This changes the process's allocator for as long as the function lives.
    - The others are as in `jax.jit`. `compiler_options` go to every segment. A sharding may be on
        one of the program's targets, and then says that the argument or result is kept there.

    **Returns:** a callable with `jax.jit`'s methods `trace`, `lower`, `eval_shape` and
    `clear_cache`, and with `plan(*args, **kwargs)` and `place(*args, **kwargs)`.
    """
    for_jax = dict(
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        donate_argnums=donate_argnums,
        donate_argnames=donate_argnames,
        keep_unused=keep_unused,
        inline=inline,
        compiler_options=compiler_options,
    )
    shardings = dict(in_shardings=in_shardings, out_shardings=out_shardings)
    for_jax |= {name: s for name, s in shardings.items() if s is not jits.UNSPECIFIED}
    options = JitOptions(device, sizes.budget(max_bytes), preserve_memory)

    def wrap(fun: Callable[P, R]) -> Jitted[P, R]:
        return Jitted(fun, options, for_jax, shares=True)

    return wrap if fun is None else wrap(fun)


def jit_parts(fun: object) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The function inside a `devplace.jit` or `jax.jit`, and a `devplace.jit` with its options.

    The latter takes a new function, and as keywords any options that are to change.
    """
    parts = (fun._fun, fun._for_jax) if isinstance(fun, Jitted) else jits.jit_parts(fun)
    if parts is None:
        return None
    options = fun._options if isinstance(fun, Jitted) else NO_OPTIONS
    return parts[0], lambda new, **changes: Jitted(new, options.replace(**changes), parts[1])
