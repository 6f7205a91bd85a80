"""Refuse a batch function whose rows plainly interact, since its answer would depend on the chunks.

    x - x.mean(0)           # Refused: the mean pools the rows, and then meets them again.
    (x * x).sum(0)          # Allowed with reduce="sum", which adds up what each chunk pooled.
    x[argsort(x[:, 0])]     # Allowed: it may be put back in order later.

The batch axis is followed by the ways that tiling knows. Where those lose track of it, the function
is given the benefit of the doubt.
"""

from collections.abc import Sequence
from typing import NamedTuple

from devplace._compat import jaxprs
from devplace._compat.types import Eqn, Jaxpr
from devplace._core import survey
from devplace._core.errors import Source, error
from devplace._core.operations import Kind
from devplace._split import rows
from devplace._split.graph import Op, Value
from devplace._split.tile.cuts import Cut
from devplace._split.tile.ways import Ways, is_plain


class _Pooled(NamedTuple):
    """Said of a value whose entries each depend on several rows."""

    node: Op
    """Where the rows were pooled."""
    is_share: bool
    """Whether it comes from reductions over the rows alone."""


def refuse_interaction(jaxpr: Jaxpr, name: str, is_summed: bool) -> None:
    """The jaxpr's inputs have their rows along the first axis."""
    params, nodes = [Value(aval) for aval in jaxpr.in_avals], list[Op]()
    results = _inline(jaxpr, params, Source.here(), nodes)
    ways, pooled = Ways(nodes), dict[Value, _Pooled]()
    cuts = {value: Cut(0, value.aval.shape[0]) for value in params}
    for node in filter(_is_understood, nodes):
        given = [(at, cuts[v]) for at, v in enumerate(node.inputs) if v in cuts]
        earlier = [pooled[v] for v in node.inputs if v in pooled]
        if earlier:
            first = min(earlier, key=lambda found: found.is_share)
            if not _may_discard(node):
                first = first._replace(is_share=first.is_share and not given)
                pooled |= dict.fromkeys(node.outputs, first)
            continue
        fitting = (w for w in ways.of(node) if all(w.operands[at] == cut for at, cut in given))
        way = next((way for way in fitting if not way.work), None) if given else None
        if way:
            cuts |= way.cuts()
            pooled |= dict.fromkeys(way.shares(), _Pooled(node, True))
        elif given and _mixes(node, given[0][1]):
            pooled |= dict.fromkeys(node.outputs, _Pooled(node, False))
    for found in filter(None, map(pooled.get, results)):
        if not (is_summed and found.is_share):
            raise error(
                f"chunked needs {name} to treat rows independently, but here {found.node.name}"
                " combines several rows, so the answer would depend on the size of a chunk. Compute"
                " that before the call and pass it whole, or use devplace.jit(max_bytes=...), which"
                " cuts any program in a way that keeps its answer.",
                found.node.source,
            )


def _is_understood(node: Op) -> bool:
    return node.operation.aligned is not None and is_plain(node)


def _may_discard(node: Op) -> bool:
    """A lookup may pick out what belongs to one row, and a softmax's maximum cancels."""
    return node.name == "stop_gradient" or (node.operation.indexes and node.name != "slice")


def _mixes(node: Op, cut: Cut) -> bool:
    """Whether an operation that has no way along the rows surely combines them."""
    if node.name == "slice":
        return node.outputs[0].aval.shape[cut.axis] == 1  # It picks one row.
    is_known = node.kind in (Kind.ELEMENTWISE, Kind.SWEEP, Kind.PRODUCT)
    return is_known and node.name != "conv_general_dilated"


def _inline(jaxpr: Jaxpr, args: Sequence[Value], caller: Source, nodes: list[Op]) -> list[Value]:
    """Add a jaxpr's operations to `nodes`, with those of its calls and of one trip of its loops."""

    def add(eqn: Eqn, inputs: list[Value]) -> Sequence[Value]:
        source, name = Source(eqn.source_info, caller), eqn.primitive.name
        outputs = [Value(v.aval) for v in eqn.outvars]
        if name in ("transfer", "device_put", "sharding_constraint"):
            return inputs[: len(outputs)]
        if name == "placed":
            return _inline(eqn.params["program"].jaxpr, inputs, source, nodes)
        if name == "scan":
            body, (consts, carried) = eqn.params["jaxpr"], jaxprs.scan_counts(eqn)
            given = [*inputs[: consts + carried], *map(Value, body.in_avals[consts + carried :])]
            return [*_inline(body, given, source, nodes)[:carried], *outputs[carried:]]
        if name == "while":
            given = inputs[eqn.params["cond_nconsts"] :]
            return _inline(eqn.params["body_jaxpr"], given, source, nodes)
        if call := jaxprs.call_body(eqn, inputs):
            return _inline(*call, source, nodes)
        summary, made = survey.Contents(frozenset([name])), tuple(outputs)
        nodes.append(Op(eqn=eqn, summary=summary, source=source, inputs=(*inputs,), outputs=made))
        return outputs

    return rows.inline(jaxpr, args, add, lambda _, aval: Value(aval))
