"""How the arrays of an eager region come and go: each operand once, and the results at the end.

@on("cpu")
def f(x):               # Eagerly, `x` crosses to the CPU once, though two operations read it.
    return x * sin(x)   # The sine stays there, and the product is sent home.
"""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from devplace._compat import arrays, jaxprs, traces, transforms
from devplace._compat.types import Array, Primitive
from devplace._core import avals, sites, support, survey
from devplace._core.cache import Cache
from devplace._core.errors import PlacementError
from devplace._core.program import Program
from devplace._core.sites import Location, Site
from devplace._core.survey import Trait
from devplace._core.tags import Tag
from devplace._run import homes, launch
from devplace._run.move import routes

Tree = TypeVar("Tree")

_WORTH_A_DERIVATIVE = 4096
"""Under `grad` or `vmap`, a smaller array is cheaper to move again than to fetch as a primitive."""


def _eager_move(name: str, impl: Callable[..., Array]) -> Primitive:
    """A primitive that moves a value and its tangent. In a jaxpr that is the splitter's job."""
    primitive = jaxprs.Primitive(name)
    primitive.def_impl(impl)
    primitive.def_abstract_eval(lambda x, **_: x)
    transforms.define_linear(primitive, lambda cotangent, x, **_: [cotangent])
    transforms.batchers[primitive] = lambda _, xs, dims, **kw: (primitive.bind(*xs, **kw), dims[0])
    traces.vanish_on_staging(primitive)
    return primitive


_routes = Cache(1024)


def _route(x: Array, end: Site) -> routes.Route | None:
    aval, start = jax.typeof(x), sites.locate(x).site
    is_direct = start.is_local and end.is_local and start != end and not avals.is_meshed(aval)
    return routes.route(aval, start, end) if is_direct and type(x) is arrays.Concrete else None


def _move(x: Array, to: Location) -> Array:
    """As `routes.move`, which finds the route anew each time."""
    route = _routes.get((to.site, *launch.signatures([x])), lambda: _route(x, to.site))
    if route is None:
        return routes.move(x, to)
    with arrays.explicit_transfers():
        moved = route(x)
    return routes.commit(moved) if to.committed else moved


def _return(x: Array, *, home: Location | None, from_mesh: bool = False) -> Array:
    if home is None:
        return routes.commit(x, False)
    # A committed array was transferred. But one on a mesh is committed wherever it came from.
    return x if x.committed and not from_mesh else _move(x, home)


def _fetch(x: Array, *, to: Site) -> Array:
    """The region that asks knows the array beneath a tracer too, which a custom rule may read."""
    return (_asking.copies or Copies()).copy_of(x, to, _download)


def _download(x: Array, to: Site) -> Array:
    # A copy may be a view of its source, so the source is another object than the user's.
    # But only the user's knows its host copy, which is all that a callback may read of a GPU array.
    is_aliased = type(x) is arrays.Concrete and not arrays.has_host_copy(x)
    return _move(arrays.alias(x, False) if is_aliased else x, Location(to))


return_p = _eager_move("return_home", _return)
"""Brings a result of a region home, or with no home lets it mix with any device's arrays."""

fetch_p = _eager_move("fetch", _fetch)
"""Brings an operand to a region's site."""


class Copies:
    """The operands that a region fetched. Each goes with its original, or with the region."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, Site], tuple[Array, object]] = {}
        self._transferred: dict[int, weakref.ref[Array]] = {}

    def note_transferred(self, values: Sequence[Array]) -> None:
        """Remember results that must not be sent home, though they are on the region's mesh."""
        self._transferred.update({id(x): weakref.ref(x) for x in values})

    def was_transferred(self, x: Array) -> bool:
        return id(x) in self._transferred and self._transferred[id(x)]() is x

    def of(self, args: Sequence[Array], far: Sequence[int], site: Site) -> list[Array]:
        """The arguments, with copies at a site in place of some."""
        args, fetch = list(args), _download if traces.is_eager() else self._bind
        for i in far:
            args[i] = self.copy_of(args[i], site, fetch)
        return args

    def copy_of(self, x: Array, site: Site, fetch: Callable[[Array, Site], Array]) -> Array:
        key = id(x), site
        near = self._found[key][0] if key in self._found else None
        if near is None or (type(near) is arrays.Concrete and near.is_deleted()):
            near, forget = fetch(x, site), functools.partial(_forget, weakref.ref(self), key)
            self._found[key] = near, weakref.ref(x, forget)
        return near

    def _bind(self, x: Array, site: Site) -> Array:
        _asking.copies = self
        try:
            return fetch_p.bind(x, to=site)
        finally:
            _asking.copies = None


class _Asking(threading.local):
    copies: Copies | None = None


_asking = _Asking()


def _forget(copies: "weakref.ref[Copies]", key: tuple[int, Site], _: object) -> None:
    if (alive := copies()) is not None:
        alive._found.pop(key, None)


def operands_to_fetch(program: Program, args: Sequence[Array]) -> tuple[Program, list[int]]:
    """The operands of an eager operation that are on another device, by position.

    The program that is returned keeps the home that they give it, though it will get their copies.
    """
    tag, jaxpr = program.tag, program.jaxpr
    if not (tag and tag.is_total and tag.site.is_local) or program.boundary or jaxpr.effects:
        return program, []
    locations = [sites.locate(traces.concrete(x)) for x in args]
    far = [
        i
        for i, (x, (site, _)) in enumerate(zip(args, locations, strict=True))
        if site.is_local and site != tag.site and not site.memory and isinstance(x, jax.Array)
        if not isinstance(x, traces.Tracer) or avals.nbytes(jax.typeof(x)) >= _WORTH_A_DERIVATIVE
    ]
    if not far or not survey.survey(jaxpr).traits.isdisjoint({Trait.PLACED, Trait.MESHED}):
        return program, []
    read = program.memo("read", lambda: jaxprs.used_inputs(jaxpr))
    return program.changed(home=homes.of_call(program, locations)), [i for i in far if read[i]]


_homes = Cache(1024)


def home_of(args: Sequence[object], target: Site) -> Location | None:
    """The home of an eager call of a decorated function, or None if its arguments disagree."""
    values = [traces.concrete(x) for x in _arrays_in(args)]
    if not all(type(x) is arrays.Concrete for x in values):
        return _choose(values, target)
    key: Hashable = target, traces.settings(), *launch.signatures(values)
    return _homes.get(key, lambda: _choose(values, target))


def _choose(values: Sequence[object], target: Site) -> Location | None:
    try:
        return homes.choose([*map(sites.locate, values)], (target,))
    except PlacementError:
        return None


def send_home(results: Tree, args: Sequence[object], tag: Tag, copies: Copies) -> Tree:
    """A decorated function's results, with their arrays at home.

    Only the containers of arrays that move are copied, and they keep their order. An object that
    the caller passed in goes back as itself. An array whose dtype home lacks stays where it is.
    """
    is_simple = tag.only is None and not tag.site.is_mesh
    if type(results) is arrays.Concrete and traces.is_eager() and is_simple:
        home = home_of(args, tag.site)
        return results if home is None else _return(results, home=home)  # type: ignore[return-value, arg-type]
    find_home = functools.cache(lambda: home_of(args, tag.site))
    done = {id(x): (x, x) for x in args if not isinstance(x, tuple | jax.Array)}

    def sent(x: Any) -> Any:
        if id(x) not in done:
            done[id(x)] = x, x  # A container may hold itself.
            done[id(x)] = x, sent_array(x) if isinstance(x, jax.Array) else _mapped(sent, x)
        return done[id(x)][1]

    def sent_array(x: Array) -> Array:
        value = traces.concrete(x)
        # Without one home, uncommitted results mix with all of the arguments.
        if value is None or (home := find_home()) is None:
            return x
        if support.keeps_away(tag, home.site, jax.typeof(x)):
            return x
        if tag.site.is_mesh and sites.locate(value).site == tag.site != home.site:
            return return_p.bind(x, home=home, from_mesh=not copies.was_transferred(x))
        return x if x is value and sites.locate(x) == home else return_p.bind(x, home=home)

    try:
        return sent(results)
    finally:
        done.clear()  # `sent` refers to itself, so only the collector would free these.


def _parts(x: Any) -> tuple[list[Any], Callable[[list[Any]], object]]:
    """What a pytree holds directly, and how to make a like one. A leaf holds nothing."""
    if isinstance(x, dict) and type(x).__module__ in ("builtins", "collections"):
        # JAX would sort the keys, which changes their order and can fail.
        def like(parts: list[Any]) -> object:
            new = copy.copy(x)
            dict.update(new, zip(x, parts, strict=True))
            return new

        return list(x.values()), like
    parts, tree = jax.tree.flatten(x, is_leaf=lambda part: part is not x)
    return [] if len(parts) == 1 and parts[0] is x else parts, tree.unflatten


def _mapped(change: Callable[[object], object], x: object) -> object:
    parts, like = _parts(x)
    changed = list(map(change, parts))
    return x if all(a is b for a, b in zip(parts, changed, strict=True)) else like(changed)


def _arrays_in(trees: Sequence[object]) -> Iterator[object]:
    for tree in trees:
        if type(tree) is arrays.Concrete:
            yield tree
            continue
        for leaf in jax.tree.leaves(tree, is_leaf=lambda x: type(x) is dict):
            yield from _arrays_in(list(leaf.values())) if type(leaf) is dict else [leaf]
