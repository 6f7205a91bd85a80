"""Ahead of time: what `trace`, `lower` and `compile` give for a function that has placements.

lowered = devplace.jit(f).lower(x)    # A plan, and one lowered program for each of its segments.
lowered.compile()(x)                  # Runs that plan, for arguments of this type alone.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from devplace._compat import jits, traces
from devplace._compat.types import Array, Aval, Jaxpr, Tree
from devplace._core import avals
from devplace._core.errors import Source, error
from devplace._jit.tracing import Call
from devplace._run import ahead, arguments, launch
from devplace._split.plan import Plan

R = TypeVar("R")


class _Stage:
    """What all three stages know. It holds no array but closed-over `Ref`s."""

    def __init__(self, call: Call, plan: Plan) -> None:
        self._call, self._options = call, launch.options_of(call.program)
        self.plan = plan
        """What a call does."""

    @property
    def in_tree(self) -> Tree:
        return jits.in_tree(self._call.traced)

    @property
    def out_tree(self) -> Tree:
        return self._call.out_tree

    @property
    def args_info(self) -> Any:
        return self._call.traced.args_info

    @property
    def in_avals(self) -> Any:
        return self.in_tree.unflatten(self._own(self._call.program.jaxpr.in_avals))

    @property
    def out_info(self) -> Any:
        """A `jax.ShapeDtypeStruct` for each result, whose sharding says where it stays."""
        return self.out_tree.unflatten(self._results())

    def _results(self) -> list[jax.ShapeDtypeStruct | Aval]:
        return ahead.results(self._call.program, self.plan, self._call.args)

    def _own(self, items: Sequence[R]) -> Sequence[R]:
        """Those of the program's arguments that the caller passes."""
        return items[len(items) - self.in_tree.num_leaves :]


class Traced(_Stage, Generic[R]):
    """As `jax.stages.Traced`."""

    @classmethod
    def of(cls, call: Call) -> "Traced[R]":
        plan = ahead.plan(call.program, call.args)
        return cls(call._replace(args=ahead.abstract(call.program, call.args)), plan)

    @property
    def jaxpr(self) -> Jaxpr:
        return self._call.traced.jaxpr

    @property
    def fun_name(self) -> str:
        return self._call.program.name

    def lower(self, *, lowering_platforms: tuple[str, ...] | None = None, **private: Any) -> Any:
        """Lower each segment for its device.

        With `lowering_platforms`, as under `jax.export`, JAX is asked for one program instead. Its
        regions are then host callbacks.
        """
        if lowering_platforms is None and not private:
            return Lowered(self._call, self.plan)
        if self._call.program.options.max_bytes:
            raise error(
                "a function with max_bytes is several programs, so it cannot be exported or lowered"
                " for other platforms. Leave max_bytes out."
            )
        if self._call.program.tag and self._call.program.home:
            raise error(
                "a function with device= has its platform chosen already, so it cannot be exported"
                " or lowered for others. Leave device= out."
            )
        return self._call.traced.lower(lowering_platforms=lowering_platforms, **private)


class Lowered(_Stage, Generic[R]):
    """As `jax.stages.Lowered`, with one XLA program or more for each segment."""

    def __init__(self, call: Call, plan: Plan) -> None:
        super().__init__(call, plan)
        self._segments = ahead.lower(plan, call.args, self._options)

    def as_text(self, dialect: str | None = None, *, debug_info: bool = False) -> str:
        """The text of each segment, under the name of its device."""
        return _titled(self._segments, lambda low: low.as_text(dialect, debug_info=debug_info))

    def compiler_ir(self, dialect: str | None = None) -> list[object]:
        """The module of each XLA program, in the order of `as_text`."""
        return [low.compiler_ir(dialect) for s in self._segments for low in s.programs]

    def cost_analysis(self) -> dict[str, float] | None:
        """XLA's estimates, added over the segments. One in a loop counts once."""
        return _added(low.cost_analysis() for s in self._segments for low in s.programs)

    def compile(self, compiler_options: Mapping[str, Hashable] | None = None) -> "Compiled[R]":
        program = self._call.program
        merged = dict(program.options.compiler_options) | dict(compiler_options or {})
        options = program.options.replace(compiler_options=tuple(merged.items()))
        program = program if options == program.options else program.changed(options=options)
        return Compiled(self._call._replace(program=program), self.plan)


class Memory(NamedTuple):
    """What `Compiled.memory_analysis` gives. `plan.peak_bytes` has the peak of each device."""

    argument_size_in_bytes: int
    output_size_in_bytes: int
    temp_size_in_bytes: int
    """The most that XLA needs within any one segment."""
    generated_code_size_in_bytes: int


class Compiled(_Stage, Generic[R]):
    """As `jax.stages.Compiled`. It takes the arguments that are not static."""

    def __init__(self, call: Call, plan: Plan) -> None:
        super().__init__(call, plan)
        self._segments = ahead.lower(plan, call.args, self._options, compile=True)
        self._launcher = launch.launcher_for(call.program, plan, call.args, self._options)
        self._closed_over = call.args[: len(call.args) - self.in_tree.num_leaves]
        self._warm: dict[Hashable, launch.Launcher] = {}

    def __call__(self, *args: object, **kwargs: object) -> R:
        leaves, tree = jits.flatten((args, kwargs))
        if any(isinstance(x, traces.Tracer) for x in leaves):
            raise TypeError(
                f"{Source.here()}: a compiled function cannot be transformed, but it got a tracer."
                " Transform the function first, and compile that."
            )
        operands, key = [*self._closed_over, *leaves], (tree, *launch.signatures(leaves))
        with traces.using(traces.eval_trace, False):
            if key not in self._warm:
                self._check(tree, leaves)
                self._warm[key] = self._launcher_for(operands)
            return self.out_tree.unflatten(self._warm[key](operands))

    def _launcher_for(self, operands: Sequence[Array]) -> launch.Launcher:
        program, plan = self._call.program, self.plan
        if program.options.max_bytes and arguments.misfit(program, plan, operands):
            return launch.load(program, operands)  # Another plan may have room for them.
        return self._launcher.given(program, self._call.args, operands)

    def _check(self, tree: Tree, leaves: Sequence[Array]) -> None:
        wanted = [*map(avals.describe, self._own(self._call.program.jaxpr.in_avals))]
        given = [avals.describe(jax.typeof(x)) for x in leaves]
        if tree != self.in_tree or given != wanted:
            raise TypeError(
                f"{Source.here()}: {self.plan.name} was compiled for the arguments"
                f" {self.in_tree} of {', '.join(wanted)}, but got {tree} of {', '.join(given)}."
                " Leave out static arguments, and compile again for other types."
            )

    @property
    def input_shardings(self) -> Any:
        shardings = ahead.input_shardings(self._call.program, self.plan, self._call.args)
        return self.in_tree.unflatten(self._own(shardings))

    @property
    def output_shardings(self) -> Any:
        return self.out_tree.unflatten(getattr(x, "sharding", None) for x in self._results())

    def as_text(self) -> str:
        """The optimized text of each segment, under the name of its device."""
        return _titled(self._segments, lambda low: low.compile().as_text() or "")

    def cost_analysis(self) -> dict[str, float] | None:
        """XLA's estimates, added over the segments. One in a loop counts once."""
        return _added(ready.cost_analysis() for ready in self._executables())

    def memory_analysis(self) -> Memory:
        found = [stats for ready in self._executables() if (stats := ready.memory_analysis())]
        jaxpr = self._call.program.jaxpr
        return Memory(
            sum(map(avals.nbytes, jaxpr.in_avals)),
            sum(map(avals.nbytes, jaxpr.out_avals)),
            max((stats.temp_size_in_bytes for stats in found), default=0),
            sum(stats.generated_code_size_in_bytes for stats in found),
        )

    def runtime_executable(self) -> list[object]:
        """The backend's own object for each XLA program, in the order of `as_text`."""
        return [ready.runtime_executable() for ready in self._executables()]

    def _executables(self) -> list[jax.stages.Compiled]:
        return [low.compile() for segment in self._segments for low in segment.programs]


def _titled(segments: Sequence[ahead.Segment], text: Callable[[jax.stages.Lowered], str]) -> str:
    return "\n".join(f"// {s.title}\n" + "\n".join(map(text, s.programs)) for s in segments)


def _added(analyses: Iterable[Mapping[str, float] | None]) -> dict[str, float] | None:
    total = Counter[str]()
    for analysis in analyses:
        total.update(analysis or {})
    return dict(total) or None
