"""`orchestrate`: run the `jax.jit` calls of other code as `devplace.jit` would.

    with devplace.orchestrate():
        jax.jit(f)(x)    # If `f` holds a region or a transfer, its jaxpr is planned and run.

It is a layer, like `on`, so it sees each call of a jitted function on its way to XLA.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import jax
import numpy as np

from devplace._compat import hooks, jaxprs, jits, traces
from devplace._compat.types import Array, Params, Primitive
from devplace._core import avals, sizes, survey
from devplace._core.cache import Cache
from devplace._core.errors import error, explaining_recursion, printable
from devplace._core.options import JitOptions
from devplace._core.primitives import placed_p
from devplace._core.program import Program
from devplace._core.sizes import Size
from devplace._core.survey import Trait
from devplace._format import words
from devplace._jit import lowered
from devplace._jit.tracing import Call, Tracer, call_of
from devplace._on import binds, runner
from devplace._on.binds import Operation
from devplace._on.blocks import OpenBlocks
from devplace._on.layers import Function, Layer, Results, Shortcut, open_options
from devplace._on.on import refuse_lazy
from devplace._run import callers, launch
from devplace._run.move.copies import Keeper
from devplace._split.plan import Plan

P = ParamSpec("P")
R = TypeVar("R")


@functools.lru_cache(16)
def _shortcuts(options: JitOptions) -> Cache:
    return Cache(4096)


class _Thread(threading.local):
    """Generators can close their blocks in any order, so the last to close restores the runner."""

    def __init__(self) -> None:
        self.layers, self.runner = set[Layer](), contextlib.ExitStack()


_thread = _Thread()


class _Orchestrator(Layer):
    """Makes a program of each call or loop that holds a placement, and passes on the rest."""

    def __init__(
        self, options: JitOptions, keeper: Keeper | None = None, run: "Run | None" = None
    ) -> None:
        super().__init__()
        self.options, self.keeper, self._run = options, keeper, run
        self._as_caller = contextlib.ExitStack()

    def prepare(self) -> None:
        # A shortcut passes by the layers around this one, so it must ask for all that they do.
        self.options = self.options.within(open_options(traces.enclosing(self.parent_trace)))
        if self.is_eager and not any(layer.tag for layer in self.outer):
            self.shortcuts = _shortcuts(self.options)

    def __enter__(self) -> "_Orchestrator":
        hooks.instead_of_lowering(_lower)
        super().__enter__()
        if not self.is_staged:
            if not runner.is_orchestrated():
                _thread.runner.enter_context(runner.orchestrating())
            _thread.layers.add(self)
            plans = self._run._plans if self._run else None
            caller = callers.Caller(self.keeper, plans, lambda: self.applies)
            self._as_caller.enter_context(callers.opened(caller))
        return self

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        self._as_caller.close()
        if self._run and self.keeper:
            self.keeper.cache_clear()
        _thread.layers.discard(self)
        if not _thread.layers:
            _thread.runner.close()

    def place(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Results:
        if primitive is placed_p and self.options and not _is_for_the_cpu(params["program"]):
            return params["program"].within(self.options)(*args)
        found = self._operation(primitive, args, params)
        if found is None:
            return self.pass_on(primitive, args, params)
        results = found.program(*found.closed_over, *args)
        return results if primitive.multiple_results else results[0]

    def shortcut(
        self, primitive: Primitive, args: Sequence[Array], params: Params
    ) -> Shortcut | None:
        found = self._operation(primitive, args, params)
        if found is None or not primitive.multiple_results or found.program.jaxpr.is_high:
            return None
        closed_over = found.closed_over
        launcher = launch.load(found.program, [*closed_over, *args])
        return lambda _, args: launcher([*closed_over, *args])

    def _operation(
        self, primitive: Primitive, args: Sequence[Array], params: Params
    ) -> Operation | None:
        if primitive is placed_p:
            return None
        with explaining_recursion:
            bodies = [params["jaxpr"]] if primitive is jits.jit_p else jaxprs.in_params(params)
            traits = [survey.survey(body).traits for body in bodies]
            if not (self.options and traits) and all(map(self._wanted().isdisjoint, traits)):
                return None
            if primitive is jits.jit_p and not self.is_staged:
                binds.refuse_layouts(params)
            types = (*map(jax.typeof, args),)
            found = binds.operation(primitive, types, params, None, self.is_staged)
            return found._replace(program=found.program.within(self.options))

    def _wanted(self) -> set[Trait]:
        """What makes a program of a call."""
        if self.is_staged:
            return {Trait.TRANSFERS}  # A `jax.jit` finds regions, but ignores a `device_put`.
        # Under `grad` or `vmap`, a custom rule may yet bring a placement to light.
        return {Trait.PLACED} if self.is_eager else {Trait.PLACED, Trait.RULES}

    def within(self, funs: Sequence[Function]) -> Sequence[Function]:
        return [traces.within(fun, lambda: _Orchestrator(self.options)) for fun in funs]


def _is_for_the_cpu(program: Program) -> bool:
    """Whether a program is all in one region on the CPU, and so holds nothing at home."""
    is_there = program.tag is not None and program.tag.is_total and program.tag.site.is_cpu
    return is_there and Trait.PLACED not in survey.survey(program.jaxpr).traits


_Calls = list[tuple[Program, list[Any]]]
"""Programs with their operands. Those that the function itself computes are abstract."""


class _Rehearsal(Layer):
    """Notes the outermost jitted calls of a function while it is traced, as they would be run."""

    def __init__(self, originals: dict[int, Any], calls: _Calls) -> None:
        """`originals` has the array behind each traced argument, by that tracer's `id`."""
        super().__init__()
        self._originals, self.calls = originals, calls

    def place(self, primitive: Primitive, args: Sequence[Array], params: Params) -> Results:
        if not self._originals.keys().isdisjoint(map(id, args)):
            if primitive is placed_p:
                self.calls.append((params["program"], [*map(self._operand, args)]))
            elif primitive is jits.jit_p:
                types = (*map(jax.typeof, args),)
                program, closed_over = binds.operation(primitive, types, params, None, False)
                self.calls.append((program, [*map(self._operand, [*closed_over, *args])]))
        return self.pass_on(primitive, args, params)

    def _operand(self, x: Any) -> Any:
        if isinstance(x, traces.Tracer):
            return self._originals.get(id(x), avals.typed(jax.typeof(x), None))
        return x

    def within(self, funs: Sequence[Function]) -> Sequence[Function]:
        return funs


_lowered = Cache(256)


def _lower(traced: jax.stages.Traced) -> "lowered.Lowered[object] | None":
    """What a `jax.jit` that holds a placement lowers to inside `orchestrate`."""
    around = traces.enclosing()
    layers = [x for x in around if isinstance(x, _Orchestrator) and x.applies and not x.is_staged]
    has_budget = any(layer.options.max_bytes for layer in layers)
    if not (has_budget or (layers and Trait.PLACED in survey.survey(traced.jaxpr).traits)):
        return None
    args = [
        avals.typed(aval, sharding if is_committed or has_budget else None)
        for aval, sharding, is_committed in jits.traced_arguments(traced)
    ]
    call = call_of(traced, args, None, _lowered).in_open_blocks()
    with traces.using(traces.eval_trace, False):
        return lowered.Traced.of(call).lower()


_open_blocks = OpenBlocks[_Orchestrator]()


class Orchestrated(Generic[P, R]):
    """A function wrapped by `devplace.orchestrate`. It has that function's attributes too."""

    __wrapped__: Callable[P, R]

    def __init__(
        self, fun: Callable[P, R], options: JitOptions, keeper: Keeper | None = None
    ) -> None:
        refuse_lazy(fun, "orchestrate")
        functools.update_wrapper(self, fun, updated=())
        self._options, self._keeper = options, keeper or _keeper_for(options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        with _Orchestrator(self._options, self._keeper):
            return self.__wrapped__(*args, **kwargs)

    def clear_cache(self) -> None:
        """Give up the copies that calls have kept, and clear the function's own cache."""
        if self._keeper:
            self._keeper.cache_clear()
        if hasattr(self.__wrapped__, "clear_cache"):
            self.__wrapped__.clear_cache()

    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """The plan of all that a call does, as one program. Nothing is run or changed."""
        with runner.deciding():
            call = self.as_run(args, kwargs)
            return launch.plan_of(call.program, call.args)

    def place(self, *args: P.args, **kwargs: P.kwargs) -> tuple[Any, ...]:
        """The arguments, each moved to where that plan wants it, as by `devplace.jit`'s `place`."""
        with runner.deciding():  # As in a call, since plans and executables are kept by runner.
            return self.as_run(args, kwargs).placed(args, kwargs)

    def as_run(self, args: Sequence[object], kwargs: dict[str, Any]) -> Call:
        """Under a budget, the program that a call will run, if one jit takes all the large arrays.

        It has that jit's donation, and the call then finds its plan made and compiled.
        """
        calls: _Calls = []
        whole = self.traced(args, kwargs, calls if self._options.max_bytes else None)
        large = {id(x) for x in whole.args if avals.nbytes(jax.typeof(x)) >= avals.TABLE_BYTES}
        takers = [call for call in calls if large and large <= {*map(id, call[1])}]
        if len(takers) != 1:
            return whole
        program, operands = takers[0]
        return whole._replace(program=program, args=operands).within(self._options)

    def traced(
        self, args: Sequence[object], kwargs: dict[str, Any], calls: _Calls | None = None
    ) -> Call:
        """The whole function as a program of the arrays in its arguments.

        It works on a copy of them. What it changes there, such as a module's weights, is a result.
        """
        leaves, tree = jax.tree.flatten((args, kwargs))
        dynamic = [i for i, x in enumerate(leaves) if isinstance(x, _ARRAYS)]

        def whole(*arrays: Array) -> list[Array]:
            given = dict(zip(dynamic, arrays, strict=True))
            own = tree.unflatten(given.get(i, x) for i, x in enumerate(leaves))
            originals = {id(x): leaves[i] for i, x in given.items()}
            with contextlib.nullcontext() if calls is None else _Rehearsal(originals, calls):
                results = jax.tree.leaves(self.__wrapped__(*own[0], **own[1]))
            old = set(map(id, arrays))
            changed = [x for x in jax.tree.leaves(own) if id(x) not in old]
            return [x for x in results + changed if isinstance(x, jax.Array)]

        whole.__name__ = words.name_of(self.__wrapped__)
        tracer = Tracer(whole, self._options, {})
        with _explaining_untraceable(whole.__name__):
            call = tracer.trace([leaves[i] for i in dynamic], {})
        names = jits.leaf_names(self.__wrapped__, args, kwargs)
        jaxpr = jaxprs.with_argument_names(call.program.jaxpr, [names[i] for i in dynamic])
        return call._replace(program=dataclasses.replace(call.program, jaxpr=jaxpr))

    def __get__(self, instance: object, owner: type | None = None) -> "Orchestrated[..., R]":
        bind = getattr(type(self.__wrapped__), "__get__", None)
        if instance is None or bind is None:
            return self
        return Orchestrated(bind(self.__wrapped__, instance, owner), self._options, self._keeper)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self.__wrapped__, name)
        if name == "trace":
            trace = Orchestrated(found, self._options)
            return lambda *args, **kwargs: _Traced(trace(*args, **kwargs), self._options)
        return Orchestrated(found, self._options) if name in ("lower", "eval_shape") else found

    def __repr__(self) -> str:
        return f"devplace.orchestrate({self.__wrapped__!r})"


@contextlib.contextmanager
def _explaining_untraceable(name: str) -> Iterator[None]:
    try:
        yield
    except jax.errors.JAXTypeError as cause:
        raise error(
            f"{name} needs the values of its arrays, as a function with NumPy at its ends does, so"
            " it cannot be traced. Just call it, inside `with devplace.orchestrate(max_bytes=...)"
            " as run:`. The weights that fit then stay on the device from call to call with no"
            " place(), and run.plans has the plans."
        ) from cause


class _Traced:
    """What an orchestrated jit's own `trace` gave, but with a `lower` that is orchestrated too."""

    def __init__(self, traced: Any, options: JitOptions) -> None:
        self._traced, self.lower = traced, Orchestrated(traced.lower, options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._traced, name)


_ARRAYS = jax.Array | np.ndarray | jax.ShapeDtypeStruct | jax.Ref


def _keeper_for(options: JitOptions) -> Keeper | None:
    return Keeper() if options.max_bytes else None


class Run:
    """What `with orchestrate() as run` gives."""

    def __init__(self) -> None:
        self._plans: dict[Plan, None] = {}

    @property
    def plans(self) -> list[Plan]:
        """The plans that the block's calls have used, each once, the latest last."""
        return [*self._plans]

    def __repr__(self) -> str:
        names = ", ".join(printable(plan.name) for plan in self.plans)
        return f"<devplace.orchestrate with the plans [{names}]>"


class Block:
    """What `orchestrate()` gives: a context manager, which also decorates."""

    def __init__(self, options: JitOptions) -> None:
        self._options = options

    def __enter__(self) -> Run:
        run = Run()
        _open_blocks.open(self, _Orchestrator(self._options, _keeper_for(self._options), run))
        return run

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        _open_blocks.close(self, failure is not None)

    def __call__(self, fun: Callable[P, R]) -> Orchestrated[P, R]:
        return Orchestrated(fun, self._options)


@overload
def orchestrate(fun: Callable[P, R], *, max_bytes: Size | None = None) -> Orchestrated[P, R]: ...
@overload
def orchestrate(*, max_bytes: Size | None = None) -> Block: ...
def orchestrate(
    fun: Callable[P, R] | None = None, *, max_bytes: Size | None = None
) -> Orchestrated[P, R] | Block:
    """Run a library's own `jax.jit` calls as `devplace.jit` would. A decorator, or a block.

    ```python
    @devplace.orchestrate
    @jax.jit  # Or nnx.jit, or eqx.filter_jit.
    def step(w):
        return devplace.transfer(loss(w), "cpu")

    with devplace.orchestrate():
        jax.jit(loss)(w)
    ```

    A `jax.jit` call that holds a region or a transfer is cut into segments, with that jit's own
    shardings, donation and compiler options. So it needs no host callbacks, and its results can
    stay on several devices. The same goes for an eager `scan`, `while_loop` or `cond`. Anything
    else is left alone. Put it around the outermost `jax.jit`: inside one, a budget is refused, and
    so is a transfer that only `orchestrate` could carry out.

    With `max_bytes`, as in `devplace.jit`, every such call is kept within that budget, whether it
    holds an annotation or not. The weights that fit stay on the device between calls, until the
    block ends or the decorated function goes.

    **Returns:** as a decorator, a callable that also has `plan` and `place`. If the
    function has `lower` or `trace`, these are orchestrated too. As a block, an object whose `plans`
    are those that its calls have used.
    """
    block = Block(JitOptions(max_bytes=sizes.budget(max_bytes)))
    return block if fun is None else block(fun)
