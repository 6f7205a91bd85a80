"""Where a call without lanes waits for its devices, so as to obey `_split/cut/order.py`.

It issues the steps as written, which meets every edge but those from an upload to earlier marks.
For these, each device that has marks gets one more slot, for a *receipt*: a result of its last
segment, which is ready when that segment has ended.

    env[3] = upload(env[1])
    wait(env[9], env[3])    # For the segment before, and for the upload.
    [env[4]] = segment(env[2], env[3])
    env[9] = env[4]

The upload is waited for because XLA lets go of an upload's buffer on a thread of its own, which can
fall dozens of layers behind the GPU. Once that thread has reported one upload, it has let go of all
those before.
"""

from devplace._compat import arrays
from devplace._core.codec import codec_for
from devplace._run.execute.script import Line
from devplace._split.cut.steps import Move, Run, Step
from devplace._split.plan import Plan


class Waits:
    def __init__(self, plan: Plan) -> None:
        self._slots, self._pacing, self._marks = plan.slots, plan.pacing, plan.pacing.marks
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
        traits = self._pacing.traits(step)
        return is_here and (traits.writes_much or bool(traits.works))
