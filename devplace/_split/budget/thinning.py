"""Save fewer residuals for the backward pass, where light work gives the rest.

What does not fit must go to the CPU and come back, which costs far more than arithmetic. The
chooser weighs the two, and this pass applies its answer, in loops and outside them:

    forward:   y = tanh(x); z = 1 - y      saves y and z      becomes      saves y
    backward:  g * z + g * z * y                                           z = 1 - y; ...
"""

from collections.abc import MutableMapping

from devplace._core.sites import Site
from devplace._keep import fetches
from devplace._keep.chooser import LAST_RESORT, Cost, Options, Step, Way, choose
from devplace._split import rows
from devplace._split.graph import Control, Graph, Node, Op, Value, renamed, walk
from devplace._split.place.follow import Whereabouts
from devplace._split.place.origins import Instance, Origins, Path
from devplace._split.place.saving import Saver, can_be_saved
from devplace._split.prune import prune

_LONGEST_CHAIN = 12
"""The most operations in a row that are repeated. What they read must all be at hand at once."""


def thin(graph: Graph, found: MutableMapping[Value, Whereabouts], home: Site, large: int) -> Graph:
    """`large` is the size from which a residual is worth any trouble."""
    if not any(node.backward for node in walk(graph.nodes)):
        return graph
    thinner = _Thinner(graph, found, home, large)
    return prune(thinner.saver.finished(thinner.rewritten(graph, ()), thinner.originals))


class _Thinner:
    def __init__(
        self, graph: Graph, found: MutableMapping[Value, Whereabouts], home: Site, large: int
    ) -> None:
        self._origins, self._found, self._home, self._large = Origins(graph), found, home, large
        self.saver, self.originals = Saver(self._origins, found), dict[Node, Node]()
        self._depth: dict[Value, int] = {}
        for node in walk(graph.nodes):
            chain = 1 + max((self._depth.get(v, 0) for v in node.inputs), default=0)
            is_light = isinstance(node, Op) and fetches.is_light(node.eqn, node.contents)
            if is_light and node.site == home and chain <= _LONGEST_CHAIN:
                is_constant = all(v.literal is not None for v in node.inputs)
                self._depth.update(dict.fromkeys(node.outputs, 0 if is_constant else chain))

    def _residuals(self, node: Node, path: Path) -> dict[Value, Instance]:
        """The large values of the forward pass that a node of the backward pass reads."""
        found = {}
        for value in node.inputs if node.backward and not rows.is_take(node) else ():
            origin = self._origins.of(value, {}, path)
            maker = self._origins.makers.get(origin.value)
            is_forward = origin.trips or (maker and not maker.backward)
            if is_forward and value.nbytes >= self._large and node.site == self._home:
                found[value] = origin
        return found

    def _operands(self, instance: Instance, path: Path) -> list[Instance]:
        node, trips = self._origins.makers[instance.value], dict(instance.trips)
        return [self._origins.of(v, trips, path) for v in node.inputs]

    def _options(self, instance: Instance, path: Path) -> Options:
        value, node = instance.value, self._origins.makers.get(instance.value)
        keep = Cost(moved=2 * value.nbytes)
        if not self._origins.is_visible(instance, path):
            keep = keep if can_be_saved(value) else LAST_RESORT
        elif node is None or self._origins.path(value) != path:
            return Options(Cost())  # It is there anyway, for all trips.
        if node is None or value not in self._depth:
            return Options(keep)
        operands = [o for o in self._operands(instance, path) if o.value.literal is None]
        return Options(keep, Step((node, instance.trips), operands, Cost(flops=node.contents.cost)))

    def rewritten(self, graph: Graph, path: Path) -> Graph:
        wanted = [self._residuals(node, path) for node in graph.nodes]
        needed = (origin for origins in wanted for origin in origins.values())
        ways = choose(needed, lambda instance: self._options(instance, path))
        nodes, copies = list[Node](), dict[Instance, Value]()

        def make(instance: Instance) -> Value:
            if instance in copies:
                return copies[instance]
            if ways.get(instance) is Way.AGAIN:
                maker = self._origins.makers[instance.value]
                inputs = tuple(map(make, self._operands(instance, path)))
                outputs = tuple(Value(v.aval) for v in maker.outputs)
                nodes.append(maker.replace(inputs=inputs, outputs=outputs, after=(), backward=True))
                for old, new in zip(maker.outputs, outputs, strict=True):
                    copies[instance._replace(value=old)], self._found[new] = new, self._found[old]
            elif self._origins.is_visible(instance, path):
                return instance.value
            else:
                indices = {loop: make(index) for loop, index in instance.trips}
                copies[instance], loading = self.saver.load(instance.value, indices, path)
                nodes.extend(node.replace(backward=True) for node in loading)
            return copies[instance]

        for node, origins in zip(graph.nodes, wanted, strict=True):
            # What is kept is loaded here too, so that a row is fetched once for all its readers.
            again = {value: make(origin) for value, origin in origins.items()}
            new = renamed(node, again) if again else node
            if isinstance(node, Control):
                bodies = (self.rewritten(b, (*path, (node, i))) for i, b in enumerate(node.bodies))
                new = new.replace(graphs=tuple(bodies))
                self.originals[new] = node
            nodes.append(new)
        return graph.having(nodes)
