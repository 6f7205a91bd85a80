"""Choosing the home of a call: where its unannotated work runs, and its results arrive.

f = devplace.jit(lambda w, x: jnp.sin(x) @ devplace.transfer(w, "gpu"))
f(weights_on_the_cpu, numpy_batch)    # `jax.jit` would pick the CPU, but `w` only waits there.
"""

import functools
from collections.abc import Collection, Sequence

from devplace._compat import traces
from devplace._compat.types import Atom, Jaxpr
from devplace._core import boundary, operations, sites, survey
from devplace._core.device_puts import puts_of
from devplace._core.errors import error
from devplace._core.primitives import transfer_p
from devplace._core.program import Program
from devplace._core.sites import HOME, HOST, Location, Site
from devplace._core.survey import Trait
from devplace._keep.fetches import is_fetch
from devplace._run import one_device


def choose(arguments: Sequence[Location], targets: Collection[Site] = ()) -> Location:
    """The home that `jax.jit` would pick, not counting arguments that are on a target."""
    mesh = traces.current_mesh()
    committed = list(dict.fromkeys(at.site.processor for at in arguments if at.committed))
    if mesh:
        return Location(sites.at(mesh), True)
    candidates = committed
    if len({at.site.processor for at in arguments} - {HOST}) > 1:
        # A program that names home itself, beside an accelerator, uses the CPU for storage.
        stores = HOME in targets and not sites.default().is_cpu
        candidates = [s for s in committed if s not in targets and not (stores and s.is_cpu)]
    # With nothing else to go by, a mesh around the default device is home though it is a target.
    around = (site for site in committed if site.is_mesh and sites.default().handle in site.devices)
    sharded = next((site for site in candidates or around if site.is_mesh), None)
    if sharded:
        return Location(sharded, True)
    if len(candidates) > 1:
        raise error(
            f"the arguments are committed to {' and '.join(site.name for site in candidates)}, so"
            " it is not clear where unannotated work should run. Move them to one device, or choose"
            " with devplace.jit(..., device=...)."
        )
    site = candidates[0] if candidates else sites.default()
    return Location(site, site in committed)


def of_call(program: Program, arguments: Sequence[Location]) -> Location:
    """As for `jax.jit`, a sharding that the program asks for counts as a committed argument."""
    if program.options.max_bytes:
        return _under_a_budget(program, arguments)
    if program.home:
        return program.home
    targets = targets_of(program)
    demanded = () if program.tag and program.tag.is_total else boundary.demanded(program.jaxpr)
    asked = [Location(site, True) for site in demanded if site not in targets]
    if Trait.TRANSFERS not in survey.survey(program.jaxpr).traits:
        return choose([*arguments, *asked], targets)
    fetched = program.memo("fetched", lambda: _fetched(program.jaxpr))

    def counted(i: int, at: Location) -> Location:
        """What is on its way to an accelerator counts as an uncommitted array there."""
        is_fetched = at.site.is_cpu and i in fetched
        # The program fetches to home, so a NumPy batch must not leave the CPU as home.
        is_batch = at.site == HOST and HOME in targets
        return Location(sites.default()) if is_fetched or is_batch else at

    return choose([*(counted(i, at) for i, at in enumerate(arguments)), *asked], targets)


def _under_a_budget(program: Program, arguments: Sequence[Location]) -> Location:
    """Arguments may wait anywhere, so they do not choose. But those on a mesh are not gathered."""
    home = program.home
    if home is None or (home.site.is_local_cpu and program.options.device is None):
        targets = targets_of(program)
        sharded = [at.site for at in arguments if len(at.site.devices) > 1]
        named = [*sharded, *boundary.demanded(program.jaxpr)]
        home = choose([Location(s, True) for s in named if s.is_mesh and s not in targets])
        home = Location(home.site, home.committed or Location(home.site, True) in arguments)
    home = one_device.location(home)
    if not home.site.is_local:
        raise error(
            f"max_bytes is a budget for one local device, but the home of {program.name} is"
            f" {home.site.name}. To run it all on one device, name that with devplace.jit(...,"
            " device=...). Otherwise leave max_bytes out."
        )
    return home


def _fetched(jaxpr: Jaxpr) -> set[int]:
    """The arguments that reach a transfer to an accelerator by way of light work alone."""

    def fetches_to(site: Site | None) -> bool:
        return is_fetch(None, sites.default() if site is HOME else site)

    @functools.cache
    def inputs_of(jaxpr: Jaxpr, outputs: frozenset[int]) -> set[int]:
        """Those inputs that are fetched inside a jaxpr, or lead to `outputs`, which are later."""
        if not outputs and Trait.TRANSFERS not in survey.survey(jaxpr).traits:
            return set()
        found = {id(jaxpr.outvars[i]) for i in outputs}
        for eqn in reversed(jaxpr.eqns):
            wanted = frozenset(i for i, v in enumerate(eqn.outvars) if id(v) in found)
            sources: list[Atom] = []
            if eqn.primitive is transfer_p:
                sources += eqn.invars[:1] if fetches_to(eqn.params["to"]) else []
            elif any(puts := puts_of(eqn)):
                pairs = zip(eqn.invars, puts, strict=True)
                sources += [v for v, put in pairs if put and fetches_to(put.site)]
            elif bodies := survey.bodies(eqn):
                # A call, a loop or a branch gives its last operands to its body.
                for body in bodies:
                    skipped = len(eqn.invars) - len(body.invars)
                    if skipped >= 0 and len(body.outvars) == len(eqn.outvars):
                        sources += [eqn.invars[skipped + i] for i in inputs_of(body, wanted)]
            elif wanted and operations.of(eqn.primitive.name).is_light:
                sources += eqn.invars
            found.update(map(id, sources))
        return {i for i, v in enumerate(jaxpr.invars) if id(v) in found}

    return inputs_of(jaxpr, frozenset())


def targets_of(program: Program) -> frozenset[Site]:
    return survey.survey(program.jaxpr).targets | ({program.tag.site} if program.tag else set())
