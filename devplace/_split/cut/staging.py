"""Which memory each upload reads. From any but pinned memory, XLA first makes a copy that is.

w = weights[i]          # A view, so its upload reads the memory of the argument `weights`.
w = weights[:, :100]    # Its rows lie apart, so it is staged wherever `weights` is.
h = download(h)         # It is in pinned memory, and goes back from there.
"""

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

from devplace._split.cut.order import Turn, Version
from devplace._split.cut.steps import Move, Run, Transfer
from devplace._split.cut.unrolled import Unrolled
from devplace._split.graph import Node, Op, Put, Take, Value


class Memory(enum.Enum):
    PINNED = enum.auto()
    STAGED = enum.auto()


Origin = Memory | int
"""A number is the slot of an argument or a constant, whose memory only the caller knows."""


class Upload(NamedTuple):
    turn: Turn
    transfer: Transfer
    origin: Origin


def uploads(call: Unrolled) -> Iterator[Upload]:
    """Each array that a call sends from the CPU to an accelerator."""
    origins: dict[Version, Origin] = {x: slot for slot, x in call.given.items()}
    for turn in call.turns:
        step = turn.step
        given = [origins.get(turn.inputs[slot], Memory.STAGED) for slot in step.inputs]
        if isinstance(step, Move):
            if not step.start.is_cpu:
                given = [Memory.PINNED] * len(given)
            elif not step.end.is_cpu:
                yield from (Upload(turn, *pair) for pair in zip(step.transfers, given, strict=True))
            if not step.transfers[0].copy:
                origins.update(zip(turn.outputs, given, strict=True))
        elif isinstance(step, Run) and step.site.makes_views:
            found = dict(zip(step.segment.inputs, given, strict=True))
            for node in step.segment.nodes:
                found.update(dict.fromkeys(node.outputs, _viewed(node, found)))
            origins.update(zip(turn.outputs, [found[v] for v in step.segment.outputs], strict=True))


def _viewed(node: Node, origins: dict[Value, Origin]) -> Origin:
    """The memory behind the results of a node that NumPy runs."""
    if not (isinstance(node, Op) and node.inputs):
        return Memory.STAGED
    if isinstance(node, Put):  # A row list holds its rows where they are.
        return origins.get(node.row, Memory.STAGED)
    return origins.get(node.inputs[0], Memory.STAGED) if _is_in_one_piece(node) else Memory.STAGED


def _is_in_one_piece(node: Op) -> bool:
    whole, part, params = node.inputs[0].aval.shape, node.outputs[0].aval.shape, node.eqn.params
    if node.name in ("slice", "dynamic_slice", "split"):
        first = next((axis for axis, size in enumerate(part) if size > 1), len(part))
        return part[first + 1 :] == whole[first + 1 :] and {*(params.get("strides") or ())} <= {1}
    if node.name == "unstack":
        return params["axis"] == 0
    is_reshaped = node.name in ("reshape", "squeeze", "broadcast_in_dim")
    return isinstance(node, Take) or (is_reshaped and math.prod(whole) == math.prod(part))
