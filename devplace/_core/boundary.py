"""What a `jit` promises about its own arguments and results, and the shardings asked for inside.

Boundary.of_jit(params)              # From `jax.jit(f, donate_argnums=0, out_shardings=rows)`.
boundary.written_into(jaxpr, home)   # The jaxpr, with a sharding constraint on its result.
boundary.donations(jaxpr)            # ((0,), []), if a result has the first argument's size.
"""

import dataclasses
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from functools import partial

import jax
from jax import lax
from jax.sharding import Sharding

from devplace._compat import jaxprs
from devplace._compat.types import Array, Aval, Eqn, Jaxpr, Params
from devplace._core import avals, sites, surgery
from devplace._core.errors import error
from devplace._core.primitives import placed_p, transfer_p
from devplace._core.sites import HOST, Site

Shardings = tuple[tuple[int, Sharding], ...]
"""Some positions among the arguments or the results, each with its sharding."""


@dataclasses.dataclass(frozen=True)
class Boundary:
    """The options of a `jit` that go by position. They hold only where it is the outermost call."""

    donated: tuple[int, ...] = ()
    in_shardings: Shardings = ()
    out_shardings: Shardings = ()
    keep_unused: bool = False

    @classmethod
    def of_jit(cls, params: Params) -> "Boundary":
        """From the parameters of JAX's `jit` primitive."""
        donated = tuple(i for i, is_donated in enumerate(params["donated_invars"]) if is_donated)
        shardings = _given(params["in_shardings"]), _given(params["out_shardings"])
        return cls(donated, *shardings, params["keep_unused"])

    def __bool__(self) -> bool:
        return bool(self.donated or self.in_shardings or self.out_shardings)

    def after(self, count: int) -> "Boundary":
        """The same, for a program that takes `count` more arguments first."""
        shardings = tuple((i + count, sharding) for i, sharding in self.in_shardings)
        donated = tuple(i + count for i in self.donated)
        return dataclasses.replace(self, donated=donated, in_shardings=shardings)

    def home(self, targets: Collection[Site]) -> Site | None:
        """The site that the shardings name, not counting the program's targets."""
        named = (sites.of_sharding(s).processor for _, s in self.in_shardings + self.out_shardings)
        found = [site for site in dict.fromkeys(named) if site != HOST and site not in targets]
        if len({frozenset(site.devices) for site in found}) > 1:
            raise error(
                f"in_shardings and out_shardings name {' and '.join(s.name for s in found)}, so it"
                " is not clear where unannotated work should run. Give them the same devices, or"
                " choose with devplace.jit(..., device=...)."
            )
        return max(found, key=lambda site: site.is_mesh, default=None)

    def written_into(self, jaxpr: Jaxpr, home: Site | None) -> Jaxpr:
        """The jaxpr with the shardings as equations, so that XLA plans for them."""
        here = [(i, s) for i, s in self.in_shardings if sites.of_sharding(s) in (home, HOST)]
        inputs = {i: partial(_constrained, sharding=s) for i, s in here}
        outputs = {i: partial(_delivered, sharding=s, home=home) for i, s in self.out_shardings}
        return surgery.wrapped(jaxpr, inputs, outputs)

    def donations(self, jaxpr: Jaxpr) -> tuple[tuple[int, ...], list[Aval]]:
        """The arguments that `jax.jit` would give up, and the types of those that it would warn of.

        It drops an argument that nothing reads. It gives up one of the others for each result of
        the same type, and then for each of the same size.
        """
        if not self.donated:
            return (), []
        types, read = jaxpr.in_avals, jaxprs.used_inputs(jaxpr)
        given = {i: types[i] for i in self.donated if read[i] or self.keep_unused}
        left = {i: aval for i, aval in given.items() if avals.is_array(aval)}
        results, taken = [*filter(avals.is_array, jaxpr.out_avals)], list[int]()
        kinds: list[Callable[[Aval], Hashable]] = [lambda a: (a.shape, a.dtype), avals.size]
        for kind in kinds:
            free = defaultdict(list)
            for aval in results:
                free[kind(aval)].append(aval)
            taken += [i for i, aval in left.items() if free[kind(aval)] and free[kind(aval)].pop()]
            left = {i: left[i] for i in sorted(left.keys() - taken)}
            results = [*itertools.chain(*free.values())]
        return tuple(sorted(taken)), [*left.values()]


def _given(shardings: Sequence[object]) -> Shardings:
    return tuple((i, s) for i, s in enumerate(shardings) if isinstance(s, Sharding))


def _constrained(x: Array, sharding: Sharding) -> Array:
    """With explicit axes the type already says how a value is split."""
    is_auto = isinstance(sharding, jax.NamedSharding) and sharding.mesh.are_all_axes_auto
    can_be = is_auto and avals.is_array(jax.typeof(x)) and not avals.is_float0(jax.typeof(x))
    return lax.with_sharding_constraint(x, sharding) if can_be else x


def _delivered(x: Array, sharding: Sharding, home: Site | None) -> Array:
    site = sites.of_sharding(sharding)
    if not isinstance(sharding, jax.NamedSharding):
        return jax.device_put(x, sharding) if len(site.devices) == 1 else x
    if site == HOST or (home and set(site.devices) == set(home.devices)):
        return _constrained(x, sharding) if site in (home, HOST) else x
    return transfer_p.bind(x, to=site, spec=sharding.spec)


_demands: weakref.WeakKeyDictionary[Jaxpr, tuple[Site, ...]] = weakref.WeakKeyDictionary()


def demanded(jaxpr: Jaxpr) -> tuple[Site, ...]:
    """The sites that a jaxpr's unannotated work names. `jax.jit` would run all of it there."""
    if jaxpr not in _demands:
        found = (site for eqn in jaxpr.eqns for site in _demands_of(eqn))
        _demands[jaxpr] = tuple(site for site in dict.fromkeys(found) if site != HOST)
    return _demands[jaxpr]


def _demands_of(eqn: Eqn) -> Iterator[Site]:
    name, params = eqn.primitive.name, eqn.params
    if eqn.primitive is placed_p:
        program = params["program"]
        yield from () if program.tag and program.tag.is_total else demanded(program.jaxpr)
        return
    if name == "jit":
        given = _given([*params["in_shardings"], *params["out_shardings"]])
        yield from (sites.of_sharding(sharding).processor for _, sharding in given)
    elif name == "sharding_constraint":
        yield sites.of_sharding(params["sharding"]).processor
    elif name == "shard_map" and isinstance(params["mesh"], jax.sharding.Mesh):
        yield sites.at(params["mesh"])
    for body in jaxprs.in_params(params):
        yield from demanded(body)
