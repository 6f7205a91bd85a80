"""Keep a function as it was when `nojit` was called, with holes where it held tracers.

    for w in ws:
        x = nojit(lambda x: x @ w)(x)    # Each layer runs later, and must see its own `w`.

`nojit` cannot do this by tracing, because its function need not be traceable. So it walks the
Python objects: closures, globals, defaults, partials, bound methods, pytrees and plain instances.
The walk is a loop, not a recursion, and allows cycles, since users' objects can be of any shape.

There is one rule. Each place holds what it held at the call, unless a `nojit` function has changed
that place itself, as it would a counter, a log or a cache.

As little as possible is copied: an object that holds a tracer, one that other code has since
changed, and whatever holds those. What the function changes in such a copy goes to the original.
"""

import collections
import contextlib
import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax

from devplace._compat import traces
from devplace._compat.types import Array
from devplace._core import liveness
from devplace._core.errors import error
from devplace._nojit.parts import (
    LENGTH,
    Globals,
    Mutable,
    Parts,
    Recipe,
    globals_of,
    searched,
    take_apart,
)

T = TypeVar("T")

_Copies = dict[int, Any]
"""By the `id` of the original, as are all tables here."""


class _Record(NamedTuple):
    """An object as it was at the call."""

    key: int
    recipe: Recipe
    parts: dict[Hashable, tuple[int, object]]
    """Each part's key, and the part itself if it holds no tracer."""


class _OwnChanges(set[Hashable]):
    """The places in one object that `nojit` functions change themselves, as in `nonlocal n`."""


_own_changes = weakref.WeakValueDictionary[int, _OwnChanges]()
"""By object. It is shared, since one call of a function may be recorded before another has run."""


class _Watch:
    """An object that can change, and what it held at the call."""

    def __init__(self, x: object, parts: Parts, recipe: Mutable) -> None:
        self.object = x.namespace if isinstance(x, Globals) else x
        self.parts, self.recipe = parts, recipe
        self.own = _own_changes.setdefault(id(self.object), _OwnChanges())

    def is_stale(self, now: Parts) -> bool:
        return LENGTH not in self.own and not self.recipe.changed(self.parts, now) <= self.own

    def wanted(self, now: Parts) -> Parts:
        """What the function is to find in it."""
        return now if LENGTH in self.own else _taking(self.parts, now, self.own)

    def note(self, seen: object, before: Parts) -> None:
        """Learn what a run has changed in the object or its copy, and have the object show it."""
        after = self.recipe.read(seen)
        changed = self.recipe.changed(before, after)
        self.own.update(changed)
        if changed and seen is not self.object:
            now = self.recipe.read(self.object)
            if LENGTH not in changed:
                after = _taking(now, after, changed)
            elif not self.recipe.changed(
                before, dict(itertools.islice(after.items(), len(before)))
            ):
                after = dict(enumerate([*now.values(), *[*after.values()][len(before) :]]))
            self.recipe.write(self.object, after)


def _taking(parts: Parts, others: Parts, places: Container[Hashable]) -> Parts:
    """Some parts, but with the others in certain places."""
    sources = ((at, others if at in places else parts) for at in parts | others)
    return {at: source[at] for at, source in sources if at in source}


@dataclasses.dataclass
class Template(Generic[T]):
    """An object with holes where its tracers were. It holds none, so it can outlive their trace."""

    root: tuple[int, object]
    holes: list[int]
    records: dict[int, _Record]
    """Parts come before what holds them, as far as cycles allow."""
    holders: dict[int, list[int]]
    foreign: set[int]
    watches: dict[int, _Watch]
    arrays: list[weakref.ref[Array]]
    """The concrete arrays that the object can reach."""
    hides_tracer: bool
    """Whether a class's `__call__` has a tracer among its globals, which no copy can replace."""
    _stale: frozenset[int] = frozenset()
    _copies: _Copies = dataclasses.field(default_factory=dict)
    """These are kept, since a jitted function among them would be compiled again each time."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround a run of the user's code, in which `fill` gives things as they were."""
        before = {key: watch.recipe.read(watch.object) for key, watch in self.watches.items()}
        stale = frozenset(key for key, watch in self.watches.items() if watch.is_stale(before[key]))
        if not stale <= self._stale:
            changed = _reaching(stale | self._stale, self.holders, self.foreign)
            self._copies = self._made(changed - _reaching(self.holes, self.holders), {})
            self._stale |= stale
        copies = self._copies
        seen = [(watch, watch.object, before[key]) for key, watch in self.watches.items()]
        for key in copies.keys() & self.watches.keys():
            watch = self.watches[key]
            parts = {at: copies.get(id(x), x) for at, x in watch.wanted(before[key]).items()}
            watch.recipe.write(copies[key], parts)
            seen.append((watch, copies[key], parts))
        try:
            yield
        finally:
            for watch, x, parts in seen:
                watch.note(x, parts)

    def fill(self, values: Sequence[object]) -> T:
        """The object, with values in its holes."""
        given = self._copies | dict(zip(self.holes, values, strict=True))
        return self._made(_reaching(self.holes, self.holders), given).get(*self.root)

    def _made(self, keys: set[int], made: _Copies) -> _Copies:
        """Add copies of some objects to those that are made already."""
        waiting = [record for key, record in self.records.items() if key in keys] if keys else []
        made |= {c.key: c.recipe.blank() for c in waiting if isinstance(c.recipe, Mutable)}
        while waiting:
            unmade, later = {c.key for c in waiting} - made.keys(), []
            for c in waiting:
                if any(key in unmade for key, _ in c.parts.values()):
                    later.append(c)
                    continue
                parts = {at: made.get(*part) for at, part in c.parts.items()}
                if isinstance(c.recipe, Mutable):
                    c.recipe.write(made[c.key], parts)
                else:
                    made[c.key] = c.recipe([*parts.values()])
                    unmade.remove(c.key)
            if len(later) == len(waiting):
                raise error(
                    "nojit cannot pass in a value that is held by a pytree which contains itself."
                    " Make that array an argument."
                )
            waiting = later
        return made


def lift(root: T) -> tuple[list[Array], Template[T]]:
    """The tracers in an object, and a template of it."""
    found: dict[int, tuple[object, Parts, Recipe | None]] = {}
    holders, finished, of_classes = collections.defaultdict(list), [], list[Globals]()

    def enter(x: object) -> tuple[int, Iterator[object]]:
        parts, recipe, behind = Parts(), None, None
        # A proxy may raise anything when it is looked at. It is then passed on as it is.
        with contextlib.suppress(Exception):
            parts, recipe = take_apart(x)
            behind = globals_of(inspect.getattr_static(type(x), "__call__", None))
        found[id(x)], inner = (x, parts, recipe), searched(x, parts)
        for part in inner:
            holders[id(part)].append(id(x))
        if behind:
            of_classes.append(behind)
            inner.append(behind)
        return id(x), iter(inner)

    path = [enter(root)]
    while path:
        for part in path[-1][1]:
            if id(part) not in found:
                path.append(enter(part))
                break
        else:
            finished.append(path.pop()[0])

    tracers, arrays = [], []
    for x, _, _ in found.values():
        with contextlib.suppress(Exception):
            if isinstance(x, traces.Tracer):
                tracers += [x] if traces.is_live(x) else []
            elif isinstance(x, jax.Array):
                arrays.append(weakref.ref(x))
    traced = _reaching(map(id, tracers), holders)

    def kept(x: object) -> tuple[int, object]:
        return id(x), None if id(x) in traced else x

    records, watches, foreign = {}, {}, set()
    for key in finished:
        x, parts, recipe = found[key]
        if recipe is None:
            continue
        # A class's or a module's code is not searched, so it is not replaced either.
        entered = {*map(id, searched(x, parts))}
        held = {at: kept(p) if id(p) in entered else (0, p) for at, p in parts.items()}
        records[key] = _Record(key, recipe, held)
        if isinstance(recipe, Mutable) and recipe.is_foreign:
            foreign.add(key)
        elif isinstance(recipe, Mutable) and key not in traced:
            watches[key] = _Watch(x, parts, recipe)

    def parts_of(key: int) -> list[int]:
        is_open = key in records and key not in foreign
        return [part for part, _ in records[key].parts.values()] if is_open else []

    watches = {k: watches[k] for k in liveness.reachable([id(root)], parts_of) if k in watches}
    hides_tracer = not traced.isdisjoint(map(id, of_classes))
    fields = kept(root), [*map(id, tracers)], records, holders, foreign, watches, arrays
    return [*tracers], Template[T](*fields, hides_tracer)


def _reaching(
    keys: Iterable[int], holders: dict[int, list[int]], but: Container[int] = ()
) -> set[int]:
    """Some objects, and all that hold them at any depth, `but` not by way of certain ones."""
    found = liveness.reachable(keys, lambda key: () if key in but else holders.get(key, ()))
    return {key for key in found if key not in but}
