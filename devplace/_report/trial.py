"""A call that can be made many times and watched, which `profile` and `autoplace` both study.

trial = Trial(program, operands)
trial.seconds     # By step, as they ran side by side.
trial.pieces()    # By piece of a line, as they ran alone.
"""

import functools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from devplace._compat.types import Array
from devplace._core.program import Program
from devplace._report.pieces import Cutter, Piece
from devplace._report.recording import Recorder, Recording
from devplace._run import arguments, callers, launch
from devplace._run.move import copies
from devplace._split.cut.steps import Run, Step

T = TypeVar("T")

_RUNS = 3


class Trial:
    """It is compiled afresh. What the program donates or writes to is a copy in each call."""

    def __init__(self, program: Program, operands: Sequence[Array]) -> None:
        self.plan, self._donated = launch.plan_of(program, operands), program.donated
        self._operands: list[Any] = [
            jax.new_ref(x[...]) if isinstance(x, jax.Ref) else x for x in operands
        ]
        expected = arguments.as_sharded(program, self._operands)
        options = launch.options_of(program, apart=object())
        self._arrange = arguments.arrangement(program, self.plan, expected, self._operands)
        self.loader = launch.loader_for(self.plan, expected, Recorder, options)
        self._launcher = launch.Launcher(self.loader, expected, self._donated)
        self._given = functools.partial(self._launcher.given, program, expected)
        self.cutter, self.keeper = Cutter(options), copies.Keeper()

    def prepared(self) -> Callable[[], object]:
        """One call, with its arguments where a call before it would have left them."""
        args = [*self._operands]
        for i in self._donated:
            args[i] = launch.copied(args[i]) if isinstance(args[i], jax.Array) else args[i]
        args = [*self._arrange(args)] if self._arrange else args
        jax.block_until_ready([x for x in args if isinstance(x, jax.Array)])
        return functools.partial(self._launch, self._given(args), args)

    def _launch(self, launcher: launch.Launcher, args: Sequence[Array]) -> list[Array]:
        with callers.opened(callers.Caller(self.keeper)):
            return launcher(args)

    @functools.cached_property
    def runs(self) -> list[Recording]:
        """A few warm calls, from the quickest to the slowest."""
        jax.block_until_ready(self.prepared()())
        runs = [self.loader.record(self.prepared()) for _ in range(_RUNS)]
        return sorted(runs, key=lambda run: run.end - run.start)

    @functools.cached_property
    def calls(self) -> Counter[Step]:
        return Counter(lap.step for lap in self.runs[0].laps)

    @functools.cached_property
    def seconds(self) -> dict[Step, float]:
        """For all the calls of each step that ran."""
        totals: dict[Step, list[float]] = defaultdict(lambda: [0.0] * _RUNS)
        for i, run in enumerate(self.runs):
            for step, start, end in run.laps:
                totals[step][i] += end - start
        return {step: statistics.median(times) for step, times in totals.items()}

    def measure(self, measure: Callable[[Piece, list[Array]], T]) -> dict[Run, dict[Piece, T]]:
        """A measurement of each piece, given its operands, for the segments that can be cut."""
        found, calls = dict[Run, dict[Piece, T]](), self.calls

        def each(step: Run, args: Sequence[Array]) -> None:
            site = step.site
            if not (site.is_local or (site.mesh and not site.mesh.is_multi_process)):
                return
            try:
                pieces = self.cutter.each(step, args, calls[step], self.loader.scratch(step))
                found[step] = {piece: measure(piece, operands) for piece, operands in pieces}
            except jax.errors.JaxRuntimeError as failure:
                if "RESOURCE_EXHAUSTED" not in str(failure):  # Pieces can hold more than the whole.
                    raise

        self.loader.visit(self.prepared(), each)
        return {
            s: found[s] for s in self.plan.steps if isinstance(s, Run) and s in found and calls[s]
        }

    def pieces(self) -> dict[Run, dict[Piece, float]]:
        """For each segment that could be cut, the seconds that its pieces take alone."""
        return self.measure(
            lambda piece, args: self.cutter.seconds(piece, args, piece.segment.site)
        )
