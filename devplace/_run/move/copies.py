"""The copies of weights that stay on an accelerator from one call to the next.

Under a budget, a plan may want an array at home that its caller has on the CPU. If the array cannot
change, its copy serves every later call of any function:

    with orchestrate(max_bytes="20GB"):
        a.generate(...)    # Uploads as many of a's weights as fit.
        a.generate(...)    # Finds them there.
        b.generate(...)    # Drops those that its own peak leaves no room for, and uploads b's.

A copy goes when its array does, or when the last of the functions and blocks that used it lets go.
Dropping one only gives up a reference, so a call that is still running keeps what it reads.
"""

import dataclasses
import functools
import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from devplace._compat import arrays, traces
from devplace._compat.types import Array, Aval
from devplace._core import avals, sites, tables
from devplace._core.program import Program
from devplace._core.sites import HOST, Site
from devplace._run import one_device
from devplace._run.move import placed_tables, routes
from devplace._split.cut.steps import Move
from devplace._split.plan import Plan

_MOST_UNDER_WAY = 2**28
"""Each upload takes its staging memory when it is issued, so only so many bytes are at once."""


@dataclasses.dataclass
class _Copy:
    array: Array
    site: Site
    nbytes: int
    original: "weakref.ref[Any]"
    keepers: set[int]


_copies: dict[Hashable, _Copy] = {}
"""The most recently used is the last. The collector may take out any entry at any time."""


class Keeper:
    """Stands for a function or a block, whose copies go when it does."""

    def __init__(self) -> None:
        traces.clear_with_jax(self)

    def cache_clear(self, copies: dict[Hashable, _Copy] = _copies) -> None:
        for key, copy in copies.copy().items():
            copy.keepers.discard(id(self))
            if not copy.keepers:
                copies.pop(key, None)

    __del__ = cache_clear


def nbytes_on(site: Site) -> int:
    return sum(copy.nbytes for copy in _copies.copy().values() if copy.site == site)


def copyable(program: Program, args: Sequence[Any]) -> frozenset[int]:
    """The positions of the arguments on the CPU whose copies could be kept."""

    def is_fixed(x: Any) -> bool:
        if isinstance(x, np.ndarray):
            return not tables.can_change(x)
        is_array = isinstance(x, jax.Array) and not isinstance(x, jax.Ref | traces.Tracer)
        is_typed = isinstance(x, jax.ShapeDtypeStruct) and not x.is_ref
        return (is_array or is_typed) and one_device.site(sites.locate(x).site).is_local_cpu

    types, donated = program.jaxpr.in_avals, set(program.boundary.donated)
    fixed = (i for i, x in enumerate(args) if i not in donated and is_fixed(x))
    return frozenset(i for i in fixed if avals.is_numpy(types[i]))


def only_uploaded(plan: Plan) -> set[int]:
    """The arguments that a plan does nothing with but send them home, of its own accord."""
    sent, others, home = set[int](), set(plan.main.results), plan.home.site
    for step in plan.steps:
        is_upload = isinstance(step, Move) and step.end == home
        for i, slot in enumerate(step.inputs):
            is_wanted = is_upload and step.outputs[i] not in plan.main.results
            (sent if is_wanted and not step.transfers[i].is_asked else others).add(slot)  # type: ignore[attr-defined]
    return {i for i, slot in enumerate(plan.main.params) if slot in sent and slot not in others}


def constants_of(plan: Plan) -> list[int]:
    """The slots of the large constants that a budget's plan has at home as copies."""
    home, setup = plan.home.site, plan.setup.steps
    moved = {slot for step in setup if isinstance(step, Move) for slot in step.outputs}
    moved = moved.difference(*(step.reads for step in setup))
    return [
        i
        for i, slot in ((i, plan.slots[i]) for i in sorted(moved) if plan.max_bytes)
        if slot.site == home
        and not home.is_cpu
        and avals.is_numpy(slot.aval)
        and avals.is_table(slot.value.table, slot.aval)
        and sites.locate(slot.value.table).site.is_cpu
    ]


class Supply:
    """Makes room for each call of one plan, and gives it its copies."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._keeper = plan, Keeper()
        self._snapshots: list[placed_tables.PlacedTable] = []
        self.constants = {i: self._constant(i) for i in constants_of(plan)}
        """By slot, what each is copied from."""

    def _constant(self, slot: int) -> Any:
        """As under `jax.jit`, writing to a closed-over array does not change the function."""
        value = self._plan.slots[slot].value
        if value.table is None or not tables.can_change(value.table):
            return value.table
        self._snapshots.append(placed_tables.place(value.table, value.aval, HOST, None))
        return self._snapshots[-1].array

    @functools.cached_property
    def _room(self) -> int:
        return room_beside(self._plan)

    def prepare(self, arguments: Mapping[int, Any]) -> dict[int, tuple[Any, Hashable]]:
        """Drop what a call has no room for. For each slot, this gives its array and its key."""
        wanted = {slot: (x, self._key(slot, x)) for slot, x in self.constants.items()}
        for slot, x in arguments.items():
            version = _version(x)
            wanted[slot] = x, version and (self._key(slot, x), version)
        keys = {key for _, key in wanted.values()}
        if not keys.issuperset(_copies.copy()):
            make_room(self._plan.home.site, self._room, keys)
        return wanted

    def _key(self, slot: int, x: Any) -> Hashable:
        return tables.identity(x), self._plan.slots[slot].aval, self._plan.home.site

    def fill(
        self, env: list[Any], wanted: Mapping[int, tuple[Any, Hashable]], keeper: Keeper | None
    ) -> None:
        """Put each copy in its slot. With no `keeper`, they last as long as the plan is loaded."""
        site, under_way = self._plan.home.site, 0
        for slot, (x, key) in wanted.items():
            copy = _copies.pop(key, None)
            if copy is None or copy.original() is None or _is_deleted(x):
                copy = _upload(x, self._plan.slots[slot].aval, site, key)
                if (under_way := under_way + copy.nbytes) > _MOST_UNDER_WAY:
                    arrays.wait(copy.array)
                    under_way = 0
            copy.keepers.add(id(keeper or self._keeper))
            env[slot] = copy.array
            if key:
                _copies[key] = copy


def room_beside(plan: Plan) -> int:
    return (plan.max_bytes or 0) - plan.peak_on(plan.home.site.devices[0]).nbytes


def make_room(site: Site, room: int, but: Collection[Hashable] = ()) -> None:
    """Drop the copies that were used the longest ago, until the rest hold at most `room` bytes."""
    for key, copy in reversed(_copies.copy().items()):
        if copy.site == site and key not in but:
            if copy.nbytes > room or _is_deleted(copy.original()):
                _copies.pop(key, None)
            else:
                room -= copy.nbytes


def _version(x: Any) -> Hashable:
    """False for an array whose copy must not be kept.

    An array that owns its memory can be made writable for a while, so its contents are compared.
    """
    if not isinstance(x, np.ndarray):
        return isinstance(x, jax.Array)
    if tables.can_change(x):
        return False
    return tables.version(x) if _owner(x).flags.owndata else True


def _owner(x: Any) -> Any:
    """The object that a copy lives no longer than. JAX makes new views of a NumPy array."""
    while isinstance(x, np.ndarray) and isinstance(x.base, np.ndarray):
        x = x.base
    return x


def _is_deleted(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.is_deleted()


def _upload(x: Any, aval: Aval, site: Site, key: Hashable) -> _Copy:
    with arrays.explicit_transfers():
        array = routes.commit(routes.bring(one_device.array(x), aval, site), False)
        if site.devices[0].device_kind == "cpu":  # It may share the original, and keep that alive.
            array = routes.route(aval, site, site, copy=True)(array)
    original = weakref.ref(_owner(x) if key else array, lambda _, pop=_copies.pop: pop(key, None))  # type: ignore[misc]
    return _Copy(array, site, avals.nbytes(aval), original, set())
