"""Give every node a site. Each pass here takes a graph and returns one.

y = on("cpu")(jnp.log)(x)    # `obey` puts this on the CPU.
z = jnp.tanh(y)              # `follow` leaves this at home,
return transfer(z, "cpu")    # and says that the result stays on the CPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

from devplace._core.sites import Location, Site
from devplace._split.graph import Graph
from devplace._split.place import collectives, obey, rebuild, transfers
from devplace._split.place.dtypes import Refuge
from devplace._split.place.follow import Pull, Trail, follow
from devplace._split.place.mirror import mirror
from devplace._split.place.settle import settle
from devplace._split.place.views import slice_at_source
from devplace._split.place.whereabouts import Whereabouts
from devplace._split.policy import Policy
from devplace._split.tune.fold import fold_updates


class Destination(NamedTuple):
    """Where a result goes."""

    site: Site
    committed: bool


def annotated(
    graph: Graph, policy: Policy, arguments: Sequence[Location]
) -> tuple[Graph, list[Trail]]:
    """The graph with the sites that its annotations lead to, and the trail of each result."""
    graph = mirror(obey.obey_tags(graph, policy), policy)
    graph, trails = follow(graph, policy, arguments)
    graph = obey.move_unsupported(graph, policy)
    return collectives.keep_collectives_on_their_mesh(graph, policy), trails


def assign(
    graph: Graph,
    trails: Sequence[Trail],
    policy: Policy,
    arguments: Sequence[Location],
    wanted: Sequence[Destination | None],
) -> tuple[Graph, list[Destination]]:
    """An annotated graph with all of its sites, and where its results go.

    A result that the user transferred stays where it was sent. Any other goes where it is
    `wanted`, or with None stays where it is computed.
    """
    refuge = Refuge(graph, policy)
    graph = refuge.sheltered(rebuild.choose_roles(graph))
    kept = Whereabouts(graph, policy.home.site, [at.site for at in arguments])
    graph = slice_at_source(graph, kept) if policy.holds_values else graph
    graph, made_at = settle(graph, policy, arguments, kept)

    home, destinations = policy.home, []
    for result, want, (site, pull, *_) in zip(graph.results, wanted, trails, strict=True):
        if pull is not Pull.NONE and not (want and pull is Pull.COTANGENT):
            want = Destination(site, True)
        elif want is None:
            site = made_at.get(result, home.site)
            want = Destination(site, home.committed and site == home.site)
        if pull is Pull.NONE and (site := refuge.instead_of(want.site, result)) != want.site:
            want = Destination(site, False)
        destinations.append(want._replace(site=want.site.keeping(result.aval)))

    graph = transfers.drop_needless(graph, policy, made_at, [d.site for d in destinations])
    graph = fold_updates(graph) if policy.holds_values else graph
    return rebuild.materialize(policy.refine(graph), [d.site for d in destinations]), destinations
