"""Keep a function as it was when `nojit` was called, with holes where it held tracers.

    for w in ws:
        x = nojit(lambda x: x @ w)(x)    # Each layer runs later, and must see its own `w`.

`nojit` cannot do this by tracing, because its function need not be traceable. So it walks the
Python objects: closures, globals, defaults, partials, bound methods, pytrees and plain instances.
The walk is a loop, not a recursion, and allows cycles, since users' objects can be of any shape.

As little as possible is copied: an object that holds a tracer, one in which other code has since
replaced a variable, and whatever holds those. So a cache or a counter goes on working.
"""

import collections
import contextlib
import copy
import dataclasses
import dis
import functools
import inspect
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from operator import is_
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from devplace._compat import traces
from devplace._compat.types import Array
from devplace._core import liveness
from devplace._core.errors import error, is_library
from devplace._jit.jit import jit_parts

T = TypeVar("T")

_ATOMS = int | float | complex | str | bytes | None | type | types.ModuleType | np.ndarray
"""What has no parts."""
_VALUES = (jax.Array, np.ndarray, np.generic, int, float, complex)
_MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict, collections.Counter)


class _Recipe(NamedTuple):
    """How to make an object again from its parts."""

    assemble: Callable[..., object]
    """Takes the parts. If there is a `blank`, it takes that first, and fills it in."""
    blank: Callable[[], object] | None = None
    """Makes an empty object, which its own parts can refer to before it is filled in."""
    is_foreign: bool = False
    """Whether a library made the object's class. Its state, as a logger's, is its own affair."""


class _Record(NamedTuple):
    """An object as it was at the call. Objects are named by their `id`."""

    key: int
    recipe: _Recipe
    parts: list[tuple[int, object]]
    """Each part's key, and the part itself if it holds no tracer."""


@dataclasses.dataclass(eq=False)
class _Globals:
    """The globals that one function names, as an object with parts."""

    namespace: dict[str, object]
    names: list[str]


class _OwnChanges(set[object]):
    """The places in one object that `nojit` functions change themselves, as in `nonlocal n`."""


_own_changes = weakref.WeakValueDictionary[int, _OwnChanges]()
"""By object. It is shared, since one call of a function may be recorded before another has run."""


class _Watch:
    """Tells whether the variables in an object are still those that it had at the call."""

    def __init__(self, x: object, parts: list[object]) -> None:
        self.object, self.parts = x, parts
        owner = x.namespace if isinstance(x, _Globals) else x
        self.places: Sequence[object] = x.names if isinstance(x, _Globals) else range(len(parts))
        self.own = _own_changes.setdefault(id(owner), _OwnChanges())

    def now(self) -> list[object]:
        if type(self.object) is dict:  # A model has thousands, and each is read at every run.
            return [*self.object.values()]
        try:
            return _take_apart(self.object)[0]
        except ValueError:  # The variable of a closure has been deleted.
            return [None] * len(self.parts)

    def replaced(self, before: list[object]) -> set[object]:
        """The places that hold something else than before. A list that has shrunk has none."""
        after = self.now()
        if len(after) < len(before) or all(map(is_, before, after)):
            return set()
        changed = (i for i, old in enumerate(before[: len(self.places)]) if old is not after[i])
        return {self.places[i] for i in changed if _is_variable(self.object, before[i])}


def _is_variable(holder: object, part: object) -> bool:
    """Any variable of a closure counts. Elsewhere, only arrays and numbers can be taken for one."""
    return isinstance(holder, types.CellType) or issubclass(type(part), _VALUES)


@dataclasses.dataclass(frozen=True)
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
    _restored: dict[tuple[int, ...], T] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround a run of the user's code. What it changes itself is never put back."""
        before = [(watch, watch.now()) for watch in self.watches.values()]
        try:
            yield
        finally:
            for watch, parts in before:
                watch.own.update(watch.replaced(parts))

    def fill(self, values: Sequence[object]) -> T:
        """The object as it was, with values in its holes. What is unchanged is not copied."""
        stale = [key for key, w in self.watches.items() if w.replaced(w.parts) - w.own]
        if self.holes:
            return self._copy(stale, values)
        # The copy is kept, since a jitted function in it would be compiled again each time.
        if tuple(stale) not in self._restored:
            self._restored[tuple(stale)] = self._copy(stale, values)
        return self._restored[tuple(stale)]

    def _copy(self, stale: list[int], values: Sequence[object]) -> T:
        changed = _reaching(self.holes, self.holders) | _reaching(stale, self.holders, self.foreign)
        waiting = [record for key, record in self.records.items() if key in changed]
        made: dict[int, Any] = dict(zip(self.holes, values, strict=True))
        made |= {c.key: c.recipe.blank() for c in waiting if c.recipe.blank}
        while waiting:
            unmade, later = {c.key for c in waiting} - made.keys(), []
            for c in waiting:
                if any(key in unmade for key, _ in c.parts):
                    later.append(c)
                    continue
                parts = [made.get(key, part) for key, part in c.parts]
                if c.recipe.blank:
                    c.recipe.assemble(made[c.key], parts)
                else:
                    made[c.key] = c.recipe.assemble(parts)
                    unmade.remove(c.key)
            if len(later) == len(waiting):
                raise error(
                    "nojit cannot pass in a value that is held by a pytree which contains itself."
                    " Make that array an argument."
                )
            waiting = later
        return made.get(*self.root)


def lift(root: T) -> tuple[list[Array], Template[T]]:
    """The tracers in an object, and a template of it."""
    found: dict[int, tuple[object, list[object], _Recipe | None]] = {}
    holders, finished, of_classes = collections.defaultdict(list), [], list[_Globals]()

    def enter(x: object) -> tuple[int, Iterator[object]]:
        parts, recipe, behind = list[object](), None, None
        # A proxy may raise anything when it is looked at. It is then passed on as it is.
        with contextlib.suppress(Exception):
            parts, recipe = _take_apart(x)
            behind = _globals_of(inspect.getattr_static(type(x), "__call__", None))
        found[id(x)] = x, parts, recipe
        inner = [part for part in parts if not issubclass(type(part), _ATOMS)]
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

    records, watches = {}, {}
    for key in finished:
        x, parts, recipe = found[key]
        if recipe is None:
            continue
        records[key] = _Record(key, recipe, [*map(kept, parts)])
        # Only what can be filled in after it is made can be changed after it is made.
        if recipe.blank and key not in traced and any(_is_variable(x, part) for part in parts):
            watches[key] = _Watch(x, parts)
    holes = [*map(id, tracers)]
    foreign = {key for key, record in records.items() if record.recipe.is_foreign}
    hides_tracer = not traced.isdisjoint(map(id, of_classes))
    fields = kept(root), holes, records, holders, foreign, watches, arrays, hides_tracer
    return [*tracers], Template[T](*fields)


def _reaching(
    keys: Iterable[int], holders: dict[int, list[int]], but: Container[int] = ()
) -> set[int]:
    """Some objects, and all that hold them at any depth, `but` not by way of certain ones."""
    found = liveness.reachable(keys, lambda key: () if key in but else holders.get(key, ()))
    return {key for key in found if key not in but}


def _globals_of(function: object) -> _Globals | None:
    """A library's own globals are not searched: they are many, and not the user's to change."""
    if not isinstance(function, types.FunctionType) or is_library(function.__code__.co_filename):
        return None
    names = dict.fromkeys(_names_in(function.__code__))
    return _Globals(function.__globals__, [name for name in names if name in function.__globals__])


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> list[str]:
    """The globals that some code reads, with those of the functions that it defines."""
    own = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    nested = [c for c in code.co_consts if isinstance(c, types.CodeType)]
    return [*own, *(name for c in nested for name in _names_in(c))]


def _take_apart(x: object) -> tuple[list[object], _Recipe | None]:
    """An object's parts, and its recipe. The recipe must not refer to the object."""
    if isinstance(x, (_ATOMS, jax.Array, traces.Tracer)):
        return [], None
    if isinstance(x, types.FunctionType):
        parts = [_globals_of(x), x.__defaults__, x.__closure__, x.__kwdefaults__, vars(x)]
        recipe = _Recipe(functools.partial(_function, x.__code__, x.__globals__, x.__name__))
        return list(parts), recipe
    if isinstance(x, _Globals):
        values = [x.namespace.get(name) for name in x.names]
        return values, _Recipe(functools.partial(_set_items, x.names), x.namespace.copy)
    if isinstance(x, types.CellType):
        fill = _Recipe(lambda cell, p: setattr(cell, "cell_contents", *p), types.CellType)
        return [x.cell_contents], fill
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__], _Recipe(lambda p: types.MethodType(*p))
    if type(x) is functools.partial:
        bind = _Recipe(lambda p: functools.partial(p[0], *p[1], **p[2]))
        return [x.func, x.args, x.keywords], bind
    if jitted := jit_parts(x):
        inner, wrap = jitted
        return [inner], _Recipe(lambda p: wrap(*p))
    if type(x) in _MAPPINGS and isinstance(x, dict):  # As pytrees, they would need sortable keys.
        keys, empty = list(x), copy.copy(x)
        empty.clear()
        return list(x.values()), _Recipe(functools.partial(_set_items, keys), empty.copy)
    if type(x) is list:
        return list(x), _Recipe(list.extend, list)
    if type(x) is collections.deque:
        blank = functools.partial(collections.deque[object], (), x.maxlen)
        return list(x), _Recipe(collections.deque.extend, blank)
    with contextlib.suppress(Exception):  # A pytree that does not flatten may still be an instance.
        visits = itertools.count()
        children, tree = jax.tree.flatten(x, is_leaf=lambda _: next(visits) > 0)
        if tree.node_data() is not None:
            return children, _Recipe(tree.unflatten)
    return _attributes(x)


def _function(
    code: types.CodeType, namespace: dict[str, Any], name: str, parts: list[Any]
) -> types.FunctionType:
    if isinstance(parts[0], dict):  # Its globals had to be copied.
        namespace = parts[0]
    function = types.FunctionType(code, namespace, name, *parts[1:3])
    function.__kwdefaults__, function.__dict__ = parts[3:]
    return function


def _set_items(keys: Sequence[object], mapping: dict[object, object], values: list[object]) -> None:
    for key, value in zip(keys, values, strict=True):
        mapping[key] = value


def _attributes(x: object) -> tuple[list[object], _Recipe]:
    """An instance's `__dict__` and slots, read without running any code of its class."""
    values: dict[str, object] = {}
    classes = (vars(kind) for kind in type(x).__mro__ if "__slots__" in vars(kind))
    slots = [
        k for own in classes for k, v in own.items() if isinstance(v, types.MemberDescriptorType)
    ]
    for name in ("__dict__", *slots):
        with contextlib.suppress(AttributeError):
            values[name] = object.__getattribute__(x, name)
    names = list(values)

    def fill(instance: object, parts: list[object]) -> None:
        for name, part in zip(names, parts, strict=True):
            object.__setattr__(instance, name, part)

    if type(x) is types.SimpleNamespace:
        return list(values.values()), _Recipe(lambda new, p: new.__dict__.update(*p), type(x))
    blank = functools.partial(object.__new__, type(x))
    file = getattr(sys.modules.get(type(x).__module__), "__file__", None)
    is_foreign = type(x).__new__ is not object.__new__ or bool(file and is_library(file))
    return list(values.values()), _Recipe(fill, blank, is_foreign)
