"""Write a loop over tiles once for all the layers of a model that have it.

Sizing a loop's tiles and tracing its body take far longer than copying the result. So a fusion that
differs from an earlier one only in its values gets that one's nodes, with its own values put in.
"""

from collections.abc import Callable, Hashable

from devplace._core.fingerprint import Fingerprint
from devplace._split.graph import Graph, Node, Value
from devplace._split.structure import Structure, notes_of
from devplace._split.tile.cuts import Way
from devplace._split.tile.fusion import Fusion
from devplace._split.tile.transient import Spilling
from devplace._split.walks import copied, walk


class Repeats:
    def __init__(self) -> None:
        self._written: dict[Hashable, tuple[Graph, list[Value]]] = {}

    def loop(
        self,
        fusion: Fusion,
        spilling: Spilling | None,
        limits: Hashable,
        write: Callable[[], list[Node]],
    ) -> list[Node]:
        """The nodes that `write` would give. They may depend on the other arguments alone."""
        structure = Structure()
        key, values = _key(fusion, structure), [*structure.numbers]
        places = tuple(v in group for group in spilling or () for v in values)
        if (key := Fingerprint(key, places, limits)) not in self._written:
            self._written[key] = Graph(nodes=(*write(),), results=()), values
            return [*self._written[key][0].nodes]
        first, theirs = self._written[key]
        return [*copied(first, dict(zip(theirs, values, strict=True))).nodes]


def _key(fusion: Fusion, structure: Structure) -> Hashable:
    def of_way(way: Way | None) -> Hashable:
        return way and (way.length, way.operands, way.results, way.shifts)

    parts, name = list[Hashable](), structure.of_values
    for step in fusion.steps:
        way = step.way
        parts += [
            of_way(way),
            step.shifts,
            *(fusion.results.get(v) == step for v in way.node.outputs),
        ]
        for node in walk([way.node]):
            parts += [structure.of_node(node), notes_of(node), of_way(way.inside.get(node))]
    for tile, (wide, start) in fusion.parts.items():
        parts.append((name([tile.value]), *tile[1:], *wide[1:], start))
    return fusion.length, name(fusion.results), name(fusion.reads), *parts
