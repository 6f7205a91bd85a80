"""Segments whose results a vector kernel writes, and where it writes them.

An upload from ordinary memory is first copied into pinned memory by one thread, which takes
several times as long as the link. So a result that is bound for a GPU starts there:

    y = an array that views a pinned buffer
    kernel(x, y)        # It fills y in, and returns nothing else of note.
    upload(y)           # The GPU reads it where it is.
"""

from collections.abc import Sequence

import jax

from devplace._compat import arrays, jaxprs, traces
from devplace._compat.types import Array, Aval
from devplace._core import avals
from devplace._core.sites import Site
from devplace._kernels.rewrite import Rewritten
from devplace._run.compile.emit import marked
from devplace._run.compile.executables import Launch, OnDevice, Options
from devplace._run.move import pinned
from devplace._split.cut.steps import Move, Run, Segment, walk
from devplace._split.plan import Plan

_WORTH_PINNING = 2**19
"""For a smaller result, the copy takes less time than handing out a buffer."""


def uploads(plan: Plan) -> dict[int, Site]:
    """The large slots that are sent to a device with pinned memory, and that device."""
    found = {}
    for move in (step for step in walk(plan.main.steps) if isinstance(step, Move)):
        if move.end.is_local and not move.end.memory and pinned.is_used_by(move.end.devices[0]):
            large = (slot for slot in move.inputs if plan.slots[slot].nbytes >= _WORTH_PINNING)
            found.update(dict.fromkeys(large, move.end))
    return found


def suits(segment: Segment) -> bool:
    types = [v.aval for v in (*segment.inputs, *segment.outputs)]
    is_odd = any(not avals.is_array(aval) or avals.is_offloaded(aval) for aval in types)
    return bool(segment.kernels) and not is_odd


class WithKernels(OnDevice):
    def __init__(self, step: Run, options: Options) -> None:
        super().__init__(step, options)
        types = [avals.unsharded(v.aval) for v in self.segment.inputs]
        with traces.top_level(), jax.enable_x64(self.x64):
            self._program = Rewritten(jaxprs.trace(marked(self.segment), types))
        direct = self._program.direct_results()
        self._pinned = {i: site for i, site in options.uploads if i in direct}

        # A kernel never works in place. XLA would honour a donation to it by copying the result.
        others = [v.nbytes for i, v in enumerate(self.segment.outputs) if i not in direct]
        donated, self._declined_bytes = [], 0
        for i in step.donated:
            size = self.segment.inputs[i].nbytes
            if size in others:
                others.remove(size)
                donated.append(i)
            else:
                self._declined_bytes += size
        self.step = step.replace(donated=tuple(donated))

    def scratch_bytes(self) -> int:
        return super().scratch_bytes() + self._declined_bytes

    def _parameters(self) -> list[Aval]:
        return [*super()._parameters(), *(self.segment.outputs[i].aval for i in self._pinned)]

    def _emit(self, args: Sequence[Array]) -> list[Array]:
        count = len(self.segment.inputs)
        return self._program(*args[:count], into=dict(zip(self._pinned, args[count:], strict=True)))

    def _guarded(self, launch: Launch) -> Launch:
        if not self._pinned:
            return launch
        (cpu,), makers = self.segment.site.devices, {}
        for i, site in self._pinned.items():
            aval = avals.unsharded(self.segment.outputs[i].aval)
            makers[i] = arrays.putter(aval, cpu, None), pinned.Lender(aval, site.devices[0])

        def call(*args: Array) -> Sequence[Array]:
            targets = {i: put(lender.lend()) for i, (put, lender) in makers.items()}
            results = launch(*args, *targets.values())
            # XLA does not know that the targets are being written, so nothing else would wait.
            jax.block_until_ready(results)
            # A result in place of a stub means that its kernel could not be loaded.
            return [targets.get(i, y) if y.size == 1 else y for i, y in enumerate(results)]

        return call
