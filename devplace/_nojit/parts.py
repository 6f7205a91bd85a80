"""Taking any Python object apart, and making it again from its parts.

    parts, recipe = take_apart((f, 3))        # {0: f, 1: 3}, and a function that makes a tuple.
    parts, recipe = take_apart(settings)      # {"mode": "add"}, and a `Mutable`.

A *place* is where an object holds a part: a key, an index, or the name of a variable.
"""

import collections
import contextlib
import copy
import dataclasses
import dis
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from devplace._compat import sources, traces
from devplace._core.errors import is_library
from devplace._jit.jit import jit_parts

Parts = dict[Hashable, Any]
"""By place."""

ATOMS = int | float | complex | str | bytes | None | np.ndarray
"""What has no parts."""
_MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict, collections.Counter)
_MISSING = object()
LENGTH = object()
"""The place that changes when a list grows or shrinks, and with it all of its indices."""


class Mutable(NamedTuple):
    """The recipe of an object whose places can be given other parts."""

    blank: Callable[[], object]
    """Makes one that is yet to be filled in, and to which its own parts can already refer."""
    read: Callable[[Any], Parts]
    put: Callable[[Any, Any, Any], object] | None
    """Takes the object, a place and a part. A list has none."""
    remove: Callable[[Any, Any], object] | None = None
    is_foreign: bool = False
    """Whether a library made the object's class. Its state, as a logger's, is its own affair."""

    def changed(self, before: Parts, after: Parts) -> set[Hashable]:
        if [*before] == [*after] and all(map(operator.is_, before.values(), after.values())):
            return set()
        if self.put is None and len(before) != len(after):
            return {LENGTH}
        places = before | after
        return {at for at in places if before.get(at, _MISSING) is not after.get(at, _MISSING)}

    def write(self, x: Any, parts: Parts) -> None:
        """Have an object hold just these parts."""
        held = self.read(x)
        changed = self.changed(held, parts)
        if changed and not (self.put and self.remove):
            x.clear()
            x.extend(parts.values())
        elif self.put and self.remove:
            for at in filter(changed.__contains__, held | parts):
                self.put(x, at, parts[at]) if at in parts else self.remove(x, at)


Recipe = Mutable | Callable[[list[Any]], object]
"""A function takes the parts of an object that cannot change. No recipe refers to an instance."""


@dataclasses.dataclass(eq=False)
class Globals:
    """The globals that one function names, as an object with parts."""

    namespace: dict[str, object]
    names: list[str]


def is_users(file: str) -> bool:
    return sources.is_users(file) and not is_library(file)


def globals_of(function: object) -> Globals | None:
    """A library's own globals are not searched: they are many, and not the user's to change."""
    if not (isinstance(function, types.FunctionType) and is_users(function.__code__.co_filename)):
        return None
    names = dict.fromkeys(_names_in(function.__code__))
    return Globals(function.__globals__, [name for name in names if name in function.__globals__])


@functools.lru_cache(1024)
def _names_in(code: types.CodeType) -> list[str]:
    """The globals that some code uses, with those of the functions that it defines."""
    own = [op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")]
    nested = [c for c in code.co_consts if isinstance(c, types.CodeType)]
    return [*own, *(name for c in nested for name in _names_in(c))]


def searched(x: object, parts: Parts) -> list[object]:
    """The parts to take apart in turn. The code in a class or a module would lead everywhere."""
    found = [part for part in parts.values() if not issubclass(type(part), ATOMS)]
    if issubclass(type(x), type | types.ModuleType):
        return [part for part in found if not (callable(part) or type(part) is types.ModuleType)]
    return found


def take_apart(x: object) -> tuple[Parts, Recipe | None]:
    if isinstance(x, (ATOMS, jax.Array, traces.Tracer)):
        return {}, None
    if isinstance(x, type | types.ModuleType):
        mutable = _namespace(x) if _is_defined_by_user(x) else None
        return mutable.read(x) if mutable else {}, mutable
    if not (mutable := _container(x)):
        if found := _immutable(x):
            return dict(enumerate(found[0])), found[1]
        mutable = _instance(type(x))
    return mutable.read(x.namespace if isinstance(x, Globals) else x), mutable


def _container(x: Any) -> Mutable | None:
    by_key = operator.setitem, operator.delitem
    if isinstance(x, Globals):
        return Mutable(x.namespace.copy, functools.partial(_named, x.names), *by_key)
    if type(x) is types.CellType:
        return Mutable(types.CellType, _contents, setattr, delattr)
    if type(x) in _MAPPINGS:  # As pytrees, they would need sortable keys.
        empty = copy.copy(x)
        empty.clear()
        return Mutable(empty.copy, dict, *by_key)
    if type(x).__base__ is dict and _is_defined_by_user(type(x)) and not getattr(x, "__dict__", 0):
        blank: Any = functools.partial(dict.__new__, type(x))
        return Mutable(blank, lambda x: dict(dict.items(x)), dict.__setitem__, dict.__delitem__)
    if type(x) is set:
        return Mutable(set, lambda x: {k: k for k in x}, lambda x, _, v: x.add(v), set.discard)
    if type(x) in (list, collections.deque):
        blank = list if type(x) is list else functools.partial(collections.deque, (), x.maxlen)
        return Mutable(blank, lambda x: dict(enumerate(x)), None)
    return None


def _named(names: list[str], namespace: dict[str, object]) -> Parts:
    return {name: namespace[name] for name in names if name in namespace}


def _contents(cell: types.CellType) -> Parts:
    with contextlib.suppress(ValueError):
        return {"cell_contents": cell.cell_contents}
    return {}


def _immutable(x: object) -> tuple[list[Any], Recipe] | None:
    if isinstance(x, types.FunctionType):
        parts = [globals_of(x), x.__defaults__, x.__closure__, x.__kwdefaults__, vars(x)]
        return parts, functools.partial(_function, x.__code__, x.__globals__, x.__name__)
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__], lambda p: types.MethodType(*p)
    if type(x) is functools.partial:
        return [x.func, x.args, x.keywords], lambda p: functools.partial(p[0], *p[1], **p[2])
    if jitted := jit_parts(x):
        inner, wrap = jitted
        return [inner], lambda p: wrap(*p)
    if _is_plain(type(x)):
        return None  # A pytree of the user's may have attributes that are no children, or change.
    with contextlib.suppress(Exception):  # A pytree that does not flatten may still be an instance.
        visits = itertools.count()
        children, tree = jax.tree.flatten(x, is_leaf=lambda _: next(visits) > 0)
        if tree.node_data() is not None:
            return children, tree.unflatten
    return None


def _function(
    code: types.CodeType, namespace: dict[str, Any], name: str, parts: list[Any]
) -> types.FunctionType:
    if isinstance(parts[0], dict):  # Its globals had to be copied.
        namespace = parts[0]
    function = types.FunctionType(code, namespace, name, *parts[1:3])
    function.__kwdefaults__, function.__dict__ = parts[3:]
    return function


def _is_defined_by_user(x: type | types.ModuleType) -> bool:
    module = sys.modules.get(x.__module__) if isinstance(x, type) else x
    if module is None or module.__name__ == "__main__":
        return True
    file = vars(module).get("__file__")
    return bool(file and is_users(file))


def _public(x: type | types.ModuleType) -> Parts:
    """The attributes of a module, or of a class with those that it inherits from the user's."""
    owners = filter(_is_defined_by_user, x.__mro__[::-1]) if isinstance(x, type) else [x]
    return {k: v for owner in owners for k, v in vars(owner).items() if not k.startswith("__")}


class _StandIn(type):
    """The class of a class's copy, which has the same instances as the class itself."""

    def __call__(cls, *args: object, **kwargs: object) -> object:
        return cls.__mro__[1](*args, **kwargs)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, cls.__mro__[1])


def _namespace(x: type | types.ModuleType) -> Mutable | None:
    """A class or a module. Only the attributes that it has now are places."""

    def blank() -> object:
        if isinstance(x, type):
            return _StandIn(x.__name__, (x,), {"__module__": x.__module__})
        module = types.ModuleType(x.__name__)
        vars(module).update(vars(x))
        return module

    if isinstance(x, type) and type(x) is not type:
        return None
    names = [*map(str, _public(x))]
    return Mutable(blank, lambda x: _named(names, _public(x)), setattr, lambda *_: None)  # type: ignore[arg-type]


def _is_plain(kind: type) -> bool:
    """Whether a class is the user's, and all that its instances hold is in their attributes."""
    return kind.__new__ is object.__new__ and _is_defined_by_user(kind)


def _instance(kind: type) -> Mutable:
    """An instance's attributes, with the data of its class. No code of that class is run."""
    classes = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    slots = {k: v for own in classes for k, v in own.items() if inspect.ismemberdescriptor(v)}
    is_plain = _is_plain(kind)
    shared = _public(kind) if is_plain and kind.__dictoffset__ else {}
    inherited = [str(name) for name, value in shared.items() if not hasattr(type(value), "__get__")]

    def own(x: object) -> Parts:
        return object.__getattribute__(x, "__dict__") if kind.__dictoffset__ else {}

    def read(x: object) -> Parts:
        parts: Parts = {name: getattr(kind, name, None) for name in inherited}
        for name, slot in slots.items():
            with contextlib.suppress(AttributeError):
                parts[name] = slot.__get__(x)
        return {**parts, **own(x)}

    def put(x: object, name: str, part: object) -> None:
        slots[name].__set__(x, part) if name in slots else own(x).update({name: part})

    def remove(x: object, name: str) -> None:
        slots[name].__delete__(x) if name in slots else own(x).pop(name, None)

    if kind is types.SimpleNamespace:
        return Mutable(kind, read, put, remove)
    return Mutable(functools.partial(object.__new__, kind), read, put, remove, not is_plain)
