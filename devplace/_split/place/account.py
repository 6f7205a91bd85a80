"""The last word on placement: every annotation has been carried out, is dead code, or is refused.

The passes before this one each obey annotations in their own way. This one trusts none of them.
It compares the program as it was written with the program as it will run.

    with on("cpu"): y = sin(x)              # `sin` must have ended up on the CPU.
    return transfer(y, "gpu")               # This result must be left on the GPU.
    shard_map(lambda x: device_put(x, cpu)) # Refused: XLA would get this, and ignore it.
"""

from collections.abc import Sequence
from typing import NoReturn, TypeGuard

from devplace._compat.types import Eqn
from devplace._core import survey
from devplace._core.device_puts import puts_of
from devplace._core.errors import Source, error
from devplace._core.primitives import placed_p, transfer_p
from devplace._core.sites import HOME, Site
from devplace._core.survey import Trait
from devplace._split.graph import Graph, Node, Op, Reason, Role, RowOp, Send
from devplace._split.place import obey
from devplace._split.policy import Policy
from devplace._split.walks import walk


def account(written: Graph, placed: Graph, ends: Sequence[Site], policy: Policy) -> None:
    """Refuse a plan that leaves an annotation out.

    `written` is the graph before any pass, without its dead code. `placed` is the same with sites,
    and `ends` says where its results go.
    """
    sent = {node.outputs[0]: node for node in walk(written.nodes) if _is_the_users(node)}
    for result, end in zip(written.results, ends, strict=False):
        if result in sent:
            _check_transfer(sent[result], end, policy)

    # A pass may rebuild a node, but the values that it makes stay the same objects.
    alone = (node for node in walk(written.nodes) if isinstance(node, Op) and len(node.inputs) == 1)
    following = {v: sent[n.inputs[0]] for n in alone if n.inputs[0] in sent for v in n.outputs}
    for node in walk(placed.nodes):
        if not isinstance(node, Op):
            continue
        if Trait.PLACED in node.contents.traits:
            _check_inside(node, node.eqn, node.source, policy)
        if _may_be_anywhere(node):
            continue
        if tags := obey.candidates(node):
            if node.site.processor not in {policy.reach(tag.site).processor for tag in tags}:
                _lost(str(tags[0]), f"{node.name} would run on {node.site.name}", node.source)
        elif node.reason is Reason.HOME and node.outputs and node.outputs[0] in following:
            _check_transfer(following[node.outputs[0]], node.site, policy)


def _is_the_users(node: Node) -> TypeGuard[Send]:
    """Whether a node is a transfer to a target, and not one that a derivative added."""
    if not isinstance(node, Send):
        return False
    return node.to is not None and not (node.transposed or node.parking or node.backward)


def _may_be_anywhere(node: Op) -> bool:
    """Whether a pass has put a node elsewhere on purpose, in a way that the manual allows."""
    if node.role is not Role.WORK or isinstance(node, RowOp) or node.reason is Reason.MESH:
        return True
    if not node.is_light:
        return False
    # Light work, such as taking a layer from a stack, may go to an array that waits on the CPU.
    is_beside_array = node.site.is_cpu and node.reason is not Reason.HOME
    return is_beside_array or node.reason not in (Reason.HOME, Reason.FOLLOWS, Reason.TAG)


def _check_transfer(send: Send, site: Site, policy: Policy) -> None:
    if send.to and site.processor != policy.reach(send.to).processor:
        _lost(f"this transfer to {send.to.name}", f"it would be on {site.name}", send.source)


def _lost(annotation: str, outcome: str, source: Source) -> NoReturn:
    raise error(
        f"devplace found no way to obey {annotation}: {outcome}. Put the annotated work in a"
        " devplace.jit of its own, and call that from outside any jit. Please report this too.",
        source,
    )


def _check_inside(node: Op, holder: Eqn, source: Source, policy: Policy) -> None:
    """Look into an operation that could not be opened, and so goes to XLA whole.

    A region in it is planned when it is lowered, as under any `jax.jit`. It then takes the
    operation's site for home. Nothing can carry out a move.
    """
    for eqn in (eqn for body in survey.bodies(holder) for eqn in body.eqns):
        here = Source(eqn.source_info, source)
        if eqn.primitive is placed_p:
            names_home = HOME in survey.survey_eqn(eqn).targets
            if names_home and node.site.devices != policy.home.site.devices:
                _refuse(node, 'this on("home")', here)
            continue
        moves = [put.site for put in puts_of(eqn) if put]
        if eqn.primitive is transfer_p and eqn.params["to"] is not None:
            moves.append(eqn.params["to"])
        for target in moves:
            if policy.reach(target) != node.site:
                _refuse(node, f"this {eqn.primitive.name}", here)
        _check_inside(node, eqn, here, policy)


def _refuse(node: Op, annotation: str, source: Source) -> NoReturn:
    raise error(
        f"XLA runs a {node.name} as one operation, here on {node.site.name}, so it cannot honour"
        f" {annotation}. Move it out of the {node.name}.",
        source,
    )
