"""Moving a call's arguments to where a plan with a budget wants them.

    params = placed(plan, params)    # Some layers on the GPU, and the rest in pinned memory.

What leaves home goes first, so that home never holds more than the plan allows.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from devplace._compat import arrays
from devplace._core import avals, sites, tables
from devplace._core.sites import Site
from devplace._run import kernel_results, pinned, routes
from devplace._run.arguments import is_ref, moves
from devplace._split.cut.steps import Run, walk
from devplace._split.plan import Plan


def movable(args: Sequence[Any], donated: Collection[int]) -> set[int]:
    """A memory map stays a file, and a call uploads a small batch or a Python number by itself.

    What is donated is state however small it is, and the next call will get it as a JAX array.
    """

    def can_move(i: int, x: Any) -> bool:
        if isinstance(x, np.ndarray):
            return not isinstance(x, np.memmap) and (i in donated or x.nbytes >= avals.TABLE_BYTES)
        return isinstance(x, jax.Array | jax.ShapeDtypeStruct) and not is_ref(x)

    return {i for i, x in enumerate(args) if can_move(i, x)}


def placed(plan: Plan, args: Sequence[Any], donated: Collection[int]) -> list[Any]:
    """The arguments in their places. An abstract one gets the sharding that it should have."""
    moved, fetched = list(args), _fetched(plan)
    for i, to in moves(plan, args):
        x, site = args[i], to.site
        if site.is_mesh:
            continue
        if isinstance(x, jax.ShapeDtypeStruct):
            moved[i] = x.update(sharding=arrays.sharding_on(site.devices[0], site.memory))
        else:
            # XLA cannot update a pinned buffer in place, so only what is just read goes there.
            reader = None if i in donated else fetched.get(i)
            moved[i] = routes.move(_on_the_way(x, site, reader), to)
    return moved


def _on_the_way(x: Any, site: Site, reader: Site | None) -> Any:
    """Host data as it should go to the CPU: pinned if a GPU reads it, and never the user's own."""
    if not (site.is_cpu and sites.locate(x).site.is_cpu):
        return x  # A download lands in pinned memory by itself.
    aval = avals.unsharded(jax.typeof(x))
    if isinstance(x, np.ndarray):  # A CPU device would use its memory as it is.
        x = tables.copied(x, aval.dtype)
    memory = pinned.copy(np.asarray(x), aval, reader.devices[0]) if reader else None
    return x if memory is None else memory


def _fetched(plan: Plan) -> dict[int, Site]:
    """The arguments that are uploaded, whole or in parts, each with the device that they go to."""
    uploads = kernel_results.uploads(plan)
    for step in reversed([*walk(plan.main.steps)]):
        if isinstance(step, Run) and step.site.makes_views:
            for site in filter(None, map(uploads.get, step.outputs)):
                uploads.update(dict.fromkeys(step.inputs, site))
    return {i: uploads[slot] for i, slot in enumerate(plan.main.params) if slot in uploads}
