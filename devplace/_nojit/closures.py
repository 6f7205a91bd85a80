"""Find the tracers that a function closes over, and make copies of it with other values instead.

`nojit` cannot do this by tracing, because its function need not be traceable. So it walks the
Python objects: closures, defaults, partials, bound methods, pytrees and plain instances. The walk
is a loop, not a recursion, and allows cycles, since users' objects can be of any shape.
"""

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from devplace._compat import traces
from devplace._compat.types import Array
from devplace._core.errors import error, is_library
from devplace._jit.jit import jit_parts

T = TypeVar("T")

_WITHOUT_PARTS = (
    int,
    float,
    complex,
    str,
    bytes,
    types.NoneType,
    type,
    types.ModuleType,
    np.ndarray,
)
_MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict, collections.Counter)


class _Recipe(NamedTuple):
    """How to make an object again from its parts."""

    assemble: Callable[..., object]
    """Takes the parts. If there is a `blank`, it takes that first, and fills it in."""
    blank: Callable[[], object] | None = None
    """Makes an empty object, which its own parts can refer to before it is filled in."""


class _Copy(NamedTuple):
    """An object that holds a tracer, so that each call needs a copy. Objects are named by `id`."""

    key: int
    recipe: _Recipe
    parts: list[tuple[int, object]]
    """Each part's key, and the part itself if it holds no tracer."""


@dataclasses.dataclass(frozen=True)
class Template(Generic[T]):
    """An object with holes where its tracers were. It holds none, so it can outlive their trace."""

    root: tuple[int, object]
    holes: list[int]
    copies: list[_Copy]
    """Parts come before what holds them, as far as cycles allow."""
    arrays: list[weakref.ref[Array]]
    """The concrete arrays that the object can reach."""
    hides_tracer: bool
    """Whether it reaches a tracer through a global, which no copy can replace."""

    def fill(self, values: Sequence[object]) -> T:
        """The object with values in its holes. What holds none is shared with the original."""
        made: dict[int, Any] = dict(zip(self.holes, values, strict=True))
        made |= {c.key: c.recipe.blank() for c in self.copies if c.recipe.blank}
        waiting = self.copies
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
                    "nojit cannot pass in a traced value that is held by a pytree which contains"
                    " itself. Make that array an argument."
                )
            waiting = later
        return made.get(*self.root)


def lift(root: T, with_globals: bool) -> tuple[list[Array], Template[T]]:
    """The tracers in an object, and a template of it.

    `with_globals` also searches the globals that the user's functions name.
    """
    found: dict[int, tuple[object, list[object], _Recipe | None]] = {}
    holders, named, finished = collections.defaultdict(list), set[int](), []

    def enter(x: object) -> tuple[int, Iterator[object]]:
        parts, recipe, in_globals = list[object](), None, []
        # A proxy may raise anything when it is looked at. It is then passed on as it is.
        with contextlib.suppress(Exception):
            parts, recipe = _take_apart(x)
            in_globals = _globals_of(x) if with_globals else []
        found[id(x)] = x, parts, recipe
        inner = [part for part in parts if not issubclass(type(part), _WITHOUT_PARTS)]
        for part in inner:
            holders[id(part)].append(id(x))
        named.update(map(id, in_globals))
        return id(x), iter([*inner, *in_globals])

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
    changed = _reaching(map(id, tracers), holders)

    def kept(x: object) -> tuple[int, object]:
        return id(x), None if id(x) in changed else x

    copies = [
        _Copy(key, recipe, [*map(kept, found[key][1])])
        for key in finished
        if key in changed and (recipe := found[key][2])
    ]
    hides_tracer = not changed.isdisjoint(named)
    return [*tracers], Template(kept(root), [*map(id, tracers)], copies, arrays, hides_tracer)


def _reaching(keys: Iterable[int], holders: dict[int, list[int]]) -> set[int]:
    """Some objects, and all that hold them at any depth."""
    reached, todo = set[int](), list(keys)
    while todo:
        if (key := todo.pop()) not in reached:
            reached.add(key)
            todo += holders[key]
    return reached


def _globals_of(x: object) -> list[object]:
    functions = x, inspect.getattr_static(type(x), "__call__", None)
    return [
        f.__globals__.get(name)
        for f in functions
        if isinstance(f, types.FunctionType) and not is_library(f.__code__.co_filename)
        for name in _names_in(f.__code__)
    ]


def _names_in(code: types.CodeType) -> list[str]:
    nested = [c for c in code.co_consts if isinstance(c, types.CodeType)]
    return [*code.co_names, *(name for c in nested for name in _names_in(c))]


def _take_apart(x: object) -> tuple[list[object], _Recipe | None]:
    """An object's parts, and its recipe. The recipe must not refer to the object."""
    if isinstance(x, (*_WITHOUT_PARTS, jax.Array, traces.Tracer)):
        return [], None
    if isinstance(x, types.FunctionType):
        make = functools.partial(types.FunctionType, x.__code__, x.__globals__, x.__name__)
        parts = [x.__defaults__, x.__closure__, x.__kwdefaults__, vars(x)]
        return list(parts), _Recipe(functools.partial(_function, make))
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


def _function(make: Callable[..., types.FunctionType], parts: list[Any]) -> types.FunctionType:
    function = make(*parts[:2])
    function.__kwdefaults__, function.__dict__ = parts[2:]
    return function


def _set_items(keys: list[object], mapping: dict[object, object], values: list[object]) -> None:
    for key, value in zip(keys, values, strict=True):
        mapping[key] = value


def _attributes(x: object) -> tuple[list[object], _Recipe]:
    """An instance's `__dict__` and slots, read without running any code of its class."""
    values: dict[str, object] = {}
    slots = [
        name
        for kind in type(x).__mro__
        for name, member in (vars(kind).items() if "__slots__" in vars(kind) else ())
        if isinstance(member, types.MemberDescriptorType)
    ]
    for name in ("__dict__", *slots):
        with contextlib.suppress(AttributeError):
            values[name] = object.__getattribute__(x, name)
    names = list(values)

    def fill(instance: object, parts: list[object]) -> None:
        for name, part in zip(names, parts, strict=True):
            object.__setattr__(instance, name, part)

    return list(values.values()), _Recipe(fill, functools.partial(object.__new__, type(x)))
