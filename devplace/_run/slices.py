"""Running a CPU segment in slices of its batch, on all the cores.

Each thread calls one executable of a private client that has no threads of its own, and BLAS is
held to one thread meanwhile, so the cores are never oversubscribed. The size of a slice depends on
the program alone, so the results are the same on any number of cores.

    eigh f32[256,64,64]    runs as    32 calls of eigh f32[8,64,64], which share one result
"""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.stages import Lowered

from devplace._compat import arrays, jaxprs, lowering, traces
from devplace._compat.types import AnyArray, Array, HostArray
from devplace._core import avals, cores, operations, sites, tables
from devplace._core.operations import Kind
from devplace._core.program import Program
from devplace._core.sites import HOST, Location, Site
from devplace._run import blas, routes, workers
from devplace._run.emit import emit_with_kernels
from devplace._run.executables import Executable, Launch, OnDevice, Options
from devplace._split.cut.steps import Run, Segment
from devplace._split.graph import Value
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
        program, policy = Program(jaxpr, "slices"), batches.SlicingPolicy(Location(segment.site))
    arguments = [Location(segment.site.keeping(aval)) for aval in types]
    with traces.top_level():
        return split(program, policy, arguments, step.donated, segment.source)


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
            _hops(self._part.inputs, site, worker),
            _hops(self._part.outputs, worker, site),
        )
        self.call = lambda *args: outward(self._inner.call(*inward(args)))


def _hops(
    values: Sequence[Value], start: Site, end: Site, route: Callable[..., Any] = routes.route
) -> Callable[[Iterable[AnyArray]], list[Array]]:
    """A function that moves an array for each of some values."""
    hops = [route(v.aval, start.keeping(v.aval), end.keeping(v.aval)) for v in values]
    return lambda xs: [hop(x) for hop, x in zip(hops, xs, strict=True)]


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
        self._inward = _hops(self._part.inputs, HOST, self._worker, routes.into_executable)
        self._outward, self.call = _hops(segment.outputs, HOST, segment.site), self._call

    def _call(self, *args: Array) -> Sequence[Array]:
        segment, rows, last = self.segment, self._rows, self._starts.stop - self._rows
        inputs = [*zip(map(np.asarray, args), map(self._axes.get, segment.inputs), strict=True)]
        outputs = {v: tables.empty(v.aval.shape, v.aval.dtype) for v in segment.outputs}

        def run(start: int) -> None:
            # The last slice reaches back into the one before, so that all have one shape.
            first = min(start, last)
            pieces = (_rows(x, axis, first, first + rows) for x, axis in inputs)
            with arrays.explicit_transfers(), blas.one_thread():
                results = self._inner.call(*self._inward(pieces))
                for (value, whole), y in zip(outputs.items(), results, strict=True):
                    axis = self._axes[value]
                    piece = _rows(np.asarray(y), axis, start - first, rows)
                    _rows(whole, axis, start, first + rows)[...] = piece

        with blas.one_thread():  # Otherwise the limit would be lifted between two slices.
            workers.for_each(self.watch(run) if self.watch else run, self._starts, cores.threads())
        return self._outward(outputs.values())


def _rows(x: HostArray, axis: int | None, start: int, stop: int) -> HostArray:
    return x if axis is None else x[(*[slice(None)] * axis, slice(start, stop))]


class OneAtATime(OnDevice):
    """A segment that waits for XLA's threads from one of them. Too many at once would deadlock."""

    _lock = threading.Lock()

    def _guarded(self, launch: Launch) -> Launch:
        def call(*args: Array) -> Sequence[Array]:
            arrays.wait(*args)  # Whatever makes them may need the lock too.
            with self._lock:
                arrays.wait(*(results := launch(*args)))
            return results

        return call


def kind_for(segment: Segment) -> type[Executable] | None:
    """How a segment on a CPU must be run, if not in the ordinary way."""
    if segment.batch_size:
        return InSlices
    if not (lowering.BATCHES_CAN_DEADLOCK and segment.site.is_local_cpu):
        return None
    waiting = hazards.pooled_calls(segment)
    if waiting > 1 or (waiting and segment.primitives & operations.named(Kind.CALLBACK)):
        return OnOneThread
    return OneAtATime if waiting else None
