"""Moving a call's arguments to where a plan with a budget wants them.

    params = placed(plan, params)    # Some layers on the GPU, and the rest in pinned memory.

What leaves home goes first, so that home never holds more than the plan allows.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from devplace._compat import arrays
from devplace._compat.types import Device
from devplace._core import avals, sites, tables
from devplace._core.sites import Site
from devplace._format.progress import progress
from devplace._run.arguments import is_ref, move, moves
from devplace._run.move import copies, pinned
from devplace._split.plan import Plan


def movable(args: Sequence[Any], donated: Collection[int]) -> set[int]:
    """A call uploads a small batch or a Python number by itself.

    What is donated is state however small it is, and the next call will get it as a JAX array.
    """

    def can_move(i: int, x: Any) -> bool:
        if isinstance(x, np.ndarray):
            return i in donated or x.nbytes >= avals.TABLE_BYTES
        return isinstance(x, jax.Array | jax.ShapeDtypeStruct) and not is_ref(x)

    return {i for i, x in enumerate(args) if can_move(i, x)}


def is_left_alone(x: Any, is_donated: bool) -> bool:
    """Whether an array that does not go home stays as it is. It may be a file larger than RAM."""
    is_read_only = isinstance(x, np.ndarray) and not (tables.can_change(x) or is_donated)
    return is_read_only or isinstance(x, np.memmap)


def placed(plan: Plan, args: Sequence[Any], donated: Collection[int]) -> list[Any]:
    """The arguments in their places. An abstract one gets the sharding that it should have."""
    moved, home = list(args), plan.home.site
    todo = {i: to for i, to in moves(plan, args) if not _stays_on_a_mesh(args[i], to.site)}
    for i in [i for i in todo if isinstance(args[i], jax.ShapeDtypeStruct)]:
        site = todo.pop(i).site
        moved[i] = args[i].update(sharding=arrays.sharding_on(site.devices[0], site.memory))
    if todo:
        # This also compiles the plan, for which XLA needs room too.
        copies.make_room(home, copies.room_beside(plan))

    # XLA cannot update a pinned buffer in place, so only what is just read goes there.
    readers = pinned.readers(plan)
    settled = {*donated, *pinned.among({i: args[i] for i in todo if _is_jax(args[i])})}
    sizes = {i: plan.slots[plan.main.params[i]].nbytes for i in todo}
    with progress(f"placing the arguments of {plan.name}", sum(sizes.values())) as advance:
        for i in (i for i in todo if todo[i].site != home):
            reader = None if i in settled else readers.get(plan.main.params[i])
            moved[i] = move(_on_the_way(args[i], todo[i].site, reader), todo[i])
            advance(sizes[i])
        for i in _with_room(plan, args, [i for i in todo if todo[i].site == home], donated):
            moved[i] = move(_on_the_way(args[i], home, None), todo[i])
            advance(sizes[i])
    return moved


def _with_room(
    plan: Plan, args: Sequence[Any], wanted: list[int], donated: Collection[int]
) -> list[int]:
    """Of the arguments that are wanted at home, those that fit beside the ones that have left.

    The caller still holds these there. If that is too much, the donated ones are deleted, as a call
    would have them, and whatever does not fit even then stays where it is.
    """
    home = plan.home.site
    here = {i: x for i, x in enumerate(args) if _is_jax(x) and sites.locate(x).site == home}
    sizes = [plan.slots[slot].nbytes for slot in plan.main.params]
    room = (plan.max_bytes or math.inf) - sum({id(x): sizes[i] for i, x in here.items()}.values())
    if room < 0 or sum(sizes[i] for i in wanted if i not in here) <= room:
        return wanted  # With less than none, there is no budget left to keep.
    needed = {id(x) for i, x in here.items() if i not in donated or plan.starts[i] == home}
    for i, x in here.items():
        if id(x) not in needed and not x.is_deleted():
            x.delete()
            room += sizes[i]
    fitting = []
    for i in wanted:
        size = 0 if i in here else sizes[i]
        if size <= room:
            fitting.append(i)
            room -= size
    return fitting


def _stays_on_a_mesh(x: Any, site: Site) -> bool:
    here = sites.locate(x).site
    return here.is_mesh and here.devices == site.devices


def _is_jax(x: Any) -> bool:
    return isinstance(x, jax.Array) and not is_ref(x)


def _on_the_way(x: Any, site: Site, reader: Device | None) -> Any:
    """Host data as it should go to the CPU: pinned if a GPU reads it, and never the user's own."""
    if not (site.is_cpu and sites.locate(x).site.is_cpu):
        return x  # A download lands in pinned memory by itself.
    aval = avals.unsharded(jax.typeof(x))
    if isinstance(x, np.ndarray):  # A CPU device would use its memory as it is.
        x = tables.copied(x, aval.dtype)
    memory = pinned.copy(np.asarray(x), aval, reader) if reader and avals.is_numpy(aval) else None
    return x if memory is None else memory
