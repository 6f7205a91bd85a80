"""Where a call waits for its devices: the rule of `_split/cut/pacing.py`, as lines and as jobs.

Without lanes, each device that has marks gets one more slot, for a *receipt*: a result of its last
segment, which is ready when that segment has ended.

    env[3] = upload(env[1])
    wait(env[9], env[3])    # For the segment before, and for the upload.
    [env[4]] = segment(env[2], env[3])
    env[9] = env[4]

The upload is waited for because XLA lets go of an upload's buffer on a thread of its own, which can
fall dozens of layers behind the GPU. Once that thread has reported one upload, it has let go of all
those before.
"""

from collections.abc import Sequence
from typing import Any

from devplace._compat import arrays
from devplace._core.codec import codec_for
from devplace._core.sites import Site
from devplace._run.script import Line
from devplace._split.cut import pacing
from devplace._split.cut.steps import Move, Run, Step, walk
from devplace._split.plan import Plan
from devplace._split.policy import LARGE_BYTES
from devplace._split.tune import overlap


class Waits:
    def __init__(self, plan: Plan) -> None:
        self._slots, self._marks = plan.slots, pacing.marks(plan.main, plan.slots)
        paced = {step.site for step in self._marks}
        self._receipts = {site: slot for slot, site in enumerate(paced, len(plan.slots))}
        self.slot_count = len(plan.slots) + len(paced)
        self.awaited = {slot for step, slot in self._marks.items() if not step.site.is_cpu}
        """The slots whose uploads are waited for, and so cannot be left to a launch."""

    def around(self, step: Step, lines: list[Line]) -> list[Line]:
        """A step's own lines, with those that pace it and that look for its failure."""
        if isinstance(step, Move):
            return [*lines, *self._after_download(step)]
        if not isinstance(step, Run):
            return lines
        before, after = list[Line](), list[Line]()
        result, receipt = self._smallest_result(step), self._receipts.get(step.site)
        if receipt is not None:
            if step in self._marks:
                text = f"{{}}(env[{receipt}], env[{self._marks[step]}])"
                before.append(Line(text, arrays.wait, step))
            before.append(Line(f"env[{receipt}] = None"))
        if result is not None and receipt is not None:
            after.append(Line(f"env[{receipt}] = env[{result}]"))
        if result is not None and self._may_run_out(step):
            after.append(Line(f"{{}}(env[{result}])", arrays.raise_if_failed, step))
        return [*before, *lines, *after]

    def _after_download(self, step: Move) -> list[Line]:
        """A result that has reached another client is no longer needed as a receipt."""
        start, end = step.start, step.end
        receipt = self._receipts.get(start)
        if receipt is None or (end.devices and end.devices[0].client is start.devices[0].client):
            return []
        return [Line(f"if env[{receipt}] is env[{s}]: env[{receipt}] = None") for s in step.inputs]

    def _smallest_result(self, step: Run) -> int | None:
        values = {slot: self._slots[slot].value for slot in step.outputs}
        with_data = (slot for slot, v in values.items() if codec_for(v.aval).has_data)
        return min(with_data, key=lambda slot: values[slot].nbytes, default=None)

    def _may_run_out(self, step: Run) -> bool:
        is_here = step.site.is_local or step.site.is_mesh
        return is_here and (pacing.writes_much(step, self._slots) or overlap.is_slow(step))

    def on_lanes(self, step: Step) -> dict[str, Any]:
        """The fields of a step's `lanes.Job` that pace it."""
        inner = [*walk([step])]
        times = 2 if step.bodies else 1
        marked = {s.site for s in inner if isinstance(s, Run) and s in self._marks}
        return {
            "fills": _sites([pacing.destination(s) for s in inner]),
            "marks": [*marked] * times,
            "is_awaited": not self.awaited.isdisjoint(step.outputs),
            "holds": _sites([pacing.source(s) for s in inner if self._is_large(s)]) * times,
            "writes_much": any(pacing.writes_much(s, self._slots) for s in inner),
        }

    def _is_large(self, step: Step) -> bool:
        slots = (*step.inputs, *step.outputs) if isinstance(step, Run) else step.inputs
        return sum(self._slots[slot].nbytes for slot in slots) >= LARGE_BYTES


def _sites(found: Sequence[Site | None]) -> list[Site]:
    return [site for site in dict.fromkeys(found) if site and site.devices]
