"""Choosing the home of a call: where its unannotated work runs, and its results arrive."""

from collections.abc import Collection, Sequence

from devplace._compat import traces
from devplace._core import boundary, sites, survey
from devplace._core.errors import error
from devplace._core.program import Program
from devplace._core.sites import HOME, HOST, Location, Site
from devplace._core.survey import Trait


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
    if program.home:
        return program.home
    targets = targets_of(program)
    demanded = () if program.tag and program.tag.is_total else boundary.demanded(program.jaxpr)
    asked = [Location(site, True) for site in demanded if site not in targets]
    if HOME in targets and Trait.TRANSFERS in survey.survey(program.jaxpr).traits:
        # The program fetches from the CPU to home, so a NumPy batch must not leave the CPU as home.
        uploaded = Location(sites.default())
        arguments = [uploaded if at.site == HOST else at for at in arguments]
    return choose([*arguments, *asked], targets)


def targets_of(program: Program) -> frozenset[Site]:
    return survey.survey(program.jaxpr).targets | ({program.tag.site} if program.tag else set())
