"""Running a CPU segment in slices of its batch, on all the cores.

Each thread calls one executable of a private client that has no threads of its own, and BLAS is
held to one thread meanwhile, so the cores are never oversubscribed. The size of a slice depends on
the program alone, so the results are the same on any number of cores.
"""

import dataclasses
import threading
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.stages import Lowered

from devplace._compat import arrays, jaxprs, lowering, traces
from devplace._compat.types import Array, HostArray
from devplace._core import avals, cores, sites, tables
from devplace._core.program import Program
from devplace._core.sites import HOST, Location
from devplace._run import blas, routes, workers
from devplace._run.executables import Executable, Launch, OnDevice, Options
from devplace._run.kernels import emit_with_kernels
from devplace._split.cut.steps import Run, Segment
from devplace._split.plan import Plan
from devplace._split.split import split
from devplace._split.tune import batches, hazards


def divide(step: Run) -> Plan:
    """The plan within a plan: a segment's sliced parts, and the rest of it between them.

    Kernels are chosen here, for the whole batch. They use XLA's threads, and are never sliced.
    """
    segment = step.segment
    types = [avals.unsharded(v.aval) for v in segment.inputs]
    with traces.top_level(), jax.enable_x64(segment.needs_x64):
        jaxpr = jaxprs.trace(lambda *args: emit_with_kernels(segment, args), types)
        program = Program(jaxpr, "slices")
    home = Location(segment.site)
    arguments = [Location(segment.site.keeping(aval)) for aval in types]
    with traces.top_level():
        return split(
            program, batches.SlicingPolicy(home), arguments, step.donated, source=segment.source
        )


class OnOneThread(Executable):
    """A whole segment on the client that has no threads, with its arrays viewed from there."""

    def __init__(self, step: Run, options: Options, part: Segment | None = None) -> None:
        super().__init__(step, options)
        self._worker = sites.at(arrays.private_cpu(one_thread=True))
        self._part = dataclasses.replace(part or step.segment, site=self._worker)
        self._inner = OnDevice(Run(segment=self._part), Options(compiler=options.compiler))

    def lower(self) -> list[Lowered]:
        return self._inner.lower()

    def compile(self) -> None:
        self._inner.compile()
        self.compiled, site, worker = self._inner.compiled, self.segment.site, self._worker
        inward, outward = (
            [routes.route(v.aval, a.keeping(v.aval), b.keeping(v.aval)) for v in values]
            for values, a, b in (
                (self._part.inputs, site, worker),
                (self._part.outputs, worker, site),
            )
        )

        def call(*args: Array) -> Sequence[Array]:
            results = self._inner.call(*(hop(x) for hop, x in zip(inward, args, strict=True)))
            return [hop(y) for hop, y in zip(outward, results, strict=True)]

        self.call = call


class InSlices(OnOneThread):
    watch: Callable[[Callable[[int], None]], Callable[[int], None]] | None = None
    """`profile` sets this to wrap the function that runs one slice, given its first row."""

    def __init__(self, step: Run, options: Options) -> None:
        part, self._rows, self._axes = batches.one_slice(step.segment)
        super().__init__(step, options, part)
        self._starts = range(0, step.segment.batch_size or 0, self._rows)

    def scratch_bytes(self) -> int:
        usage = self.compiled and self.compiled.memory_analysis()
        each = usage.temp_size_in_bytes + usage.output_size_in_bytes if usage else 0
        return each * min(cores.threads(), len(self._starts))

    def compile(self) -> None:
        self._inner.compile()
        self.compiled, segment = self._inner.compiled, self.segment
        self._inward = [
            routes.into_executable(v.aval, HOST, self._worker) for v in self._part.inputs
        ]
        self._outward = [routes.route(v.aval, HOST, segment.site) for v in segment.outputs]
        self.call = self._call

    def _call(self, *args: Array) -> Sequence[Array]:
        segment, rows, last = self.segment, self._rows, self._starts.stop - self._rows
        inputs = [
            (np.asarray(x), self._axes.get(v)) for x, v in zip(args, segment.inputs, strict=True)
        ]
        outputs = [
            (tables.empty(v.aval.shape, v.aval.dtype), self._axes[v]) for v in segment.outputs
        ]

        def run(start: int) -> None:
            # The last slice reaches back into the one before, so that all have one shape.
            first = min(start, last)
            pieces = (_rows(x, axis, first, first + rows) for x, axis in inputs)
            with arrays.explicit_transfers(), blas.one_thread():
                results = self._inner.call(
                    *(hop(x) for hop, x in zip(self._inward, pieces, strict=True))
                )
                for (whole, axis), y in zip(outputs, results, strict=True):
                    piece = _rows(np.asarray(y), axis, start - first, rows)
                    _rows(whole, axis, start, first + rows)[...] = piece

        with blas.one_thread():  # Otherwise the limit would be lifted between two slices.
            workers.for_each(self.watch(run) if self.watch else run, self._starts, cores.threads())
        return [hop(whole) for hop, (whole, _) in zip(self._outward, outputs, strict=True)]


def _rows(x: HostArray, axis: int | None, start: int, stop: int) -> HostArray:
    return x if axis is None else x[(*[slice(None)] * axis, slice(start, stop))]


class OneAtATime(OnDevice):
    """A segment that waits for XLA's threads from one of them. Too many at once would deadlock."""

    _lock = threading.Lock()

    def _guarded(self, launch: Launch) -> Launch:
        def call(*args: Array) -> Sequence[Array]:
            _wait_for(args)  # Whatever makes them may need the lock too.
            with self._lock:
                return _wait_for(launch(*args))

        return call


def _wait_for(values: Sequence[Array]) -> Sequence[Array]:
    for x in values:
        if isinstance(x, jax.Array):
            x.block_until_ready()
    return values


def kind_for(segment: Segment) -> type[Executable] | None:
    """How a segment on a CPU must be run, if not in the ordinary way."""
    if segment.batch_size:
        return InSlices
    if not (lowering.BATCHES_CAN_DEADLOCK and segment.site.is_local_cpu):
        return None
    waiting = hazards.pooled_calls(segment)
    has_python = any("callback" in name or "debug" in name for name in segment.primitives)
    return None if not waiting else OnOneThread if waiting > 1 or has_python else OneAtATime
