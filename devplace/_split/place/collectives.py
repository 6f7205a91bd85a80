"""Operations that make sense only on a mesh, inside a region that is not on it.

shard_map(lambda x: on("cpu")(jnp.sin)(x))               # Each shard goes to the CPU by itself.
shard_map(lambda x: on("cpu")(lax.psum)(x, "rows"))      # Refused: a shard is alone there.
"""

from devplace._compat import jaxprs
from devplace._core import survey
from devplace._core.errors import error
from devplace._core.primitives import placed_p
from devplace._core.program import Program
from devplace._split.graph import Graph, Node, Op, Reason
from devplace._split.policy import Policy
from devplace._split.walks import each_node


def tag_each_shard(node: Node) -> Node:
    """Move the `only=` tags around a `shard_map` into its body, where they apply to each shard."""
    if not isinstance(node, Op) or node.name != "shard_map" or any(t.is_total for t in node.tags):
        return node
    body = node.eqn.params["jaxpr"]
    for tag in reversed(node.tags):
        if survey.survey(body).may_match(tag):
            program = Program(jaxprs.close(body), node.name, tag)
            body = jaxprs.behind_one_equation(body, placed_p, program.params)
    eqn = node.eqn.replace(params=node.eqn.params | {"jaxpr": body})
    return node.replace(eqn=eqn, summary=survey.survey_eqn(eqn), tags=())


def keep_collectives_on_their_mesh(graph: Graph, policy: Policy) -> Graph:
    """Send home those that JAX added. Refuse those that the user wrote."""

    def check(node: Node) -> Node:
        if not isinstance(node, Op) or node.site == policy.home.site or node.site.is_mesh:
            return node
        if node.name == "shard_map":
            raise error(
                f"a whole shard_map cannot run on {node.site.name}, which is one device. Put the"
                " annotation inside the mapped function, where it applies to each shard.",
                node.source,
            )
        if not jaxprs.names_an_axis(node.eqn) or node.name == "pvary":
            return node
        # In a backward pass, JAX sums the cotangents of a value that all shards share.
        if node.name == "axis_index" or node.backward:
            return node.replace(site=policy.home.site, reason=Reason.MESH)
        raise error(
            f"the collective {node.name.removesuffix('_invariant')} cannot run on {node.site.name},"
            " where each shard is alone. Move it out of the region.",
            node.source,
        )

    return each_node(graph, check)
