"""Choosing the home of a call: where its unannotated work runs, and its results arrive."""

from collections.abc import Collection, Sequence

from devplace._compat import traces
from devplace._core import sites, survey
from devplace._core.errors import error
from devplace._core.program import Program
from devplace._core.sites import HOST, Location, Site


def choose(arguments: Sequence[Location], targets: Collection[Site] = ()) -> Location:
    """The home that `jax.jit` would pick, not counting arguments that are on a target."""
    mesh = traces.current_mesh()
    committed = list(dict.fromkeys(at.site.processor for at in arguments if at.committed))
    sharded = [sites.at(mesh)] if mesh else [site for site in committed if site.is_mesh]
    if sharded:
        return Location(sharded[0], True)
    candidates = committed
    if len({at.site.processor for at in arguments} - {HOST}) > 1:
        candidates = [site for site in committed if site not in targets]
    if len(candidates) > 1:
        raise error(
            f"the arguments are committed to {' and '.join(site.name for site in candidates)}, so"
            " it is not clear where unannotated work should run. Move them to one device, or choose"
            " with devplace.jit(..., device=...)."
        )
    site = candidates[0] if candidates else sites.default()
    return Location(site, site in committed)


def of_call(program: Program, arguments: Sequence[Location]) -> Location:
    return program.home or choose(arguments, targets_of(program))


def targets_of(program: Program) -> frozenset[Site]:
    return survey.survey(program.jaxpr).targets | ({program.tag.site} if program.tag else set())
