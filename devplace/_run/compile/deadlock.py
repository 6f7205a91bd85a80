"""The guard against a deadlock of batched LAPACK calls, which `tune/hazards.py` describes.

At most one such call may wait for XLA's pool at a time. So segments that have one take turns, and
a segment that could have several runs on a private client that has no pool.
"""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Sequence

from jax.stages import Lowered

from devplace._compat import arrays, lowering
from devplace._compat.types import AnyArray, Array
from devplace._core import operations, sites
from devplace._core.operations import Kind
from devplace._core.sites import Site
from devplace._run.compile.executables import Executable, Launch, OnDevice, Options
from devplace._run.move import routes
from devplace._split.cut.steps import Run, Segment
from devplace._split.graph import Value
from devplace._split.tune import hazards


class OnOneThread(Executable):
    """A whole segment on the client that has no threads, with its arrays viewed from there."""

    def __init__(self, step: Run, options: Options) -> None:
        super().__init__(step, options)
        self._worker = sites.at(arrays.private_cpu(one_thread=True))
        self._part = dataclasses.replace(step.segment, site=self._worker)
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
    values: Sequence[Value], start: Site, end: Site
) -> Callable[[Iterable[AnyArray]], list[Array]]:
    """A function that moves an array for each of some values."""
    hops = [routes.route(v.aval, start.keeping(v.aval), end.keeping(v.aval)) for v in values]
    return lambda xs: [hop(x) for hop, x in zip(hops, xs, strict=True)]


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
    if not (lowering.BATCHES_CAN_DEADLOCK and segment.site.is_local_cpu):
        return None
    waiting = hazards.pooled_calls(segment)
    if waiting > 1 or (waiting and segment.primitives & operations.named(Kind.CALLBACK)):
        return OnOneThread
    return OneAtATime if waiting else None
