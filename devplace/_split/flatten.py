"""Jaxpr to graph: open the calls and control flow that hold placements or tables, and no others.

    jit { a = tanh x; placed[on("cpu") { log a }] }    becomes    tanh;  log, with the tag on("cpu")
    jit { a = tanh x; log a }                          stays one node

A scan that is opened becomes a loop over an index, which takes and fills in the rows of stacks.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from devplace._compat import arrays, jaxprs, sources
from devplace._compat.types import AnyArray, Array, Aval, Eqn, Jaxpr
from devplace._core import avals, operations, sites, survey, tables
from devplace._core.codec import codec_for
from devplace._core.device_puts import Put, puts_of
from devplace._core.errors import Source, error
from devplace._core.primitives import anchor_p, placed_p, python_p, transfer_p
from devplace._core.program import Program
from devplace._core.survey import Trait
from devplace._core.tags import Tag
from devplace._keep.fetches import SCALAR_BYTES
from devplace._split import extended, rows
from devplace._split.graph import (
    Branch,
    Graph,
    Loop,
    Node,
    Op,
    Python,
    Role,
    Send,
    Value,
    variables,
)
from devplace._split.policy import LARGE_BYTES, Policy
from devplace._split.prune import prune


class _Context(NamedTuple):
    """What the calls around an equation pass down to it."""

    source: Source
    tags: tuple[Tag, ...] = ()
    after: tuple[Value, ...] = ()

    @property
    def fields(self) -> dict[str, Any]:
        """What a node gets from it."""
        return self._asdict() | {"backward": self.source.is_backward}

    @property
    def like(self) -> Node:
        return Node(inputs=(), outputs=(), **self.fields)

    def at(self, eqn: Eqn) -> "_Context":
        """A tag that names an equation, or a scope around it, covers all that is inside it."""
        source = Source(eqn.source_info, self.source)
        if all(tag.is_total for tag in self.tags):
            return _Context(source, self.tags, self.after)
        names = {eqn.primitive.name, *survey.labels(eqn.source_info, jaxprs.in_params(eqn.params))}
        tags = tuple(tag.at(names, source) for tag in self.tags)
        return _Context(source, self.tags if tags == self.tags else tags, self.after)

    def inside(self, program: Program) -> "_Context":
        if program.linear:
            raise program.no_forward_mode(self.source)
        tags = (*self.tags, program.tag) if program.tag else self.tags
        return _Context(Source(None, self.source, is_entry=True), tags, self.after)


def flatten(program: Program, jaxpr: Jaxpr, policy: Policy, source: Source) -> Graph:
    """The graph of a program, given its jaxpr without `Ref`s."""
    # The program has been surveyed already, and `jaxpr` has not.
    has_transfers = Trait.TRANSFERS in survey.survey(program.jaxpr).traits
    flattener = _Flattener(policy, has_transfers)
    params = tuple(Value(avals.stored(aval)) for aval in jaxpr.in_avals)
    context, tag = _Context(source).inside(program), program.tag
    is_home = tag and tag.is_home and policy.reach(tag.site) == policy.home.site
    if is_home and (has_transfers or policy.streams) and policy.holds_values:
        context = context._replace(tags=())  # In a region, no work follows a transfer.
    return prune(flattener.graph(params, lambda: flattener.inline(jaxpr, params, context)))


class _Flattener:
    def __init__(self, policy: Policy, has_transfers: bool) -> None:
        self._policy = policy
        self._has_transfers = has_transfers
        self._nodes: list[Node] = []
        self._tables: dict[Hashable, Value] = {}
        self._from_tables: set[Value] = set()
        self._stopped: dict[Value, Value] = {}
        self._moved: dict[Value, bool] = {}
        """What is computed from a transfer, and whether work may follow it away from home."""
        self._from_moves_alone: set[Value] = set()

    def graph(self, params: Sequence[Value], fill: Callable[[], Sequence[Value]]) -> Graph:
        outer, self._nodes = self._nodes, []
        results = tuple(fill())
        nodes, self._nodes = tuple(self._nodes), outer
        return Graph(params=tuple(params), nodes=nodes, results=results)

    def inline(self, jaxpr: Jaxpr, args: Sequence[Value], context: _Context) -> list[Value]:
        def add(eqn: Eqn, inputs: list[Value]) -> Sequence[Value]:
            return self._equation(eqn, inputs, context.at(eqn))

        return rows.inline(jaxpr, args, add, functools.partial(self._constant, context=context))

    def _constant(self, data: AnyArray, aval: Aval, context: _Context) -> Value:
        if isinstance(data, jax.Ref | jax.core.Tracer):
            raise error(
                f"a {type(data).__name__} is closed over where devplace cannot pass it in."
                " Make it an argument of the function.",
                context.source,
            )
        if not (avals.is_key(aval) or avals.is_table(data, aval)):
            return rows.literal(data, aval)
        value = self._tables.setdefault((tables.identity(data), aval), Value(aval, table=data))
        if avals.nbytes(aval) >= avals.TABLE_BYTES:
            self._from_tables.add(value)
        return value

    def _add(
        self, kind: type[Node], context: _Context, types: Sequence[Aval], **fields: Any
    ) -> tuple[Value, ...]:
        return self._append(kind(outputs=tuple(map(Value, types)), **context.fields, **fields))

    def _append(self, node: Node) -> tuple[Value, ...]:
        self._nodes.append(node)
        if self._has_transfers:
            self._note_moves(node)
        if isinstance(node, Op) and node.name == "stop_gradient":
            self._stopped[node.outputs[0]] = node.inputs[0]
        if (read := variables(node.inputs)) and self._from_tables.issuperset(read):
            self._from_tables.update(node.outputs)
        return node.outputs

    def _note_moves(self, node: Node) -> None:
        if isinstance(node, Send) and node.to:
            self._moved[node.outputs[0]] = self._policy.reach(node.to) != self._policy.home.site
            self._from_moves_alone.update(node.outputs)
            return
        read = [*node.inputs, *(result for body in node.bodies for result in body.results)]
        if moved := [self._moved[v] for v in read if v in self._moved]:
            self._moved.update(dict.fromkeys(node.outputs, any(moved)))
        if self._are_from_moves_alone(read):
            self._from_moves_alone.update(node.outputs)

    def _are_from_moves_alone(self, values: Sequence[Value]) -> bool:
        return all(
            v in self._from_moves_alone or v.nbytes <= SCALAR_BYTES for v in variables(values)
        )

    def _equation(self, eqn: Eqn, inputs: list[Value], context: _Context) -> Sequence[Value]:
        primitive, types = eqn.primitive, _types(eqn)
        if primitive is placed_p:
            program = eqn.params["program"]
            if self._waits_for_operands(program):
                context = context._replace(after=(*context.after, *inputs))
            return self.inline(program.jaxpr, inputs, context.inside(program))
        if primitive is python_p:
            function = eqn.params["function"]
            return self._add(Python, context, types, inputs=tuple(inputs), function=function)
        if primitive is transfer_p:
            if eqn.params.get("parking"):  # JAX is loose about the weak types of residuals.
                types = [inputs[0].aval]
            return self._add(Send, context, types, inputs=tuple(inputs), **eqn.params)
        if primitive is anchor_p:
            empty = self._constant(np.zeros(0, bool), types[0], context)
            return self._add(Send, context, types, inputs=(empty, *inputs))
        if any(puts_of(eqn)):
            moved = (self._put(*pair, context) for pair in zip(inputs, puts_of(eqn), strict=True))
            return [self._in_memory(v, aval, context) for v, aval in zip(moved, types, strict=True)]
        if self._has_transfers and self._is_mask(eqn, inputs):
            return inputs[-1:]
        contents = survey.survey_eqn(eqn)
        must_open = survey.bodies(eqn) and (
            self._must_open(contents, inputs, context)
            or self._policy.opens(eqn, contents)
            or self._hides_residuals(eqn, contents, inputs, context)
        )
        opened = self._open(eqn, inputs, context) if must_open else None
        if opened is None:
            eqn = extended.on_data(eqn)
            return self._add(Op, context, types, inputs=tuple(inputs), eqn=eqn, summary=contents)
        return opened

    def _is_mask(self, eqn: Eqn, inputs: list[Value]) -> bool:
        """Whether this is `select_n(chosen, stop_gradient(x), x)`, which is `x` by now.

        Under `vmap`, JAX does that to the operands of each arm of a `cond`. Left in, it would pass
        the site of one transfer on to all that the arm reads.
        """
        if eqn.primitive is not lax.select_n_p or len(inputs) != 3:
            return False
        return self._stopped.get(inputs[1]) is inputs[2] and eqn.outvars[0].aval == inputs[2].aval

    def _waits_for_operands(self, program: Program) -> bool:
        """Under a foreign jit, a region's backward pass computes some residuals again. That work
        needs no cotangent, but run early it would send them home after all.
        """
        policy, tag = self._policy, program.tag
        if policy.holds_values or tag is None or policy.reach(tag.site) == policy.home.site:
            return False
        return any(sources.passes(eqn.source_info.name_stack)[0] for eqn in program.jaxpr.eqns)

    def _put(self, value: Value, put: Put | None, context: _Context) -> Value:
        if put is None:
            return value
        # A cotangent visits the site that its primal went to, and then no longer follows it.
        for site in (put.site, None) if put.transposed else (put.site,):
            spec = put.spec if site else None
            fields = dict(inputs=(value,), to=site, spec=spec, transposed=put.transposed)
            (value,) = self._add(Send, context, [value.aval], **fields)
        return value

    def _in_memory(self, value: Value, like: Aval, context: _Context) -> Value:
        """The value in the kind of memory that a type has."""
        if avals.is_offloaded(value.aval) == avals.is_offloaded(like):
            return value
        return self._glue(lambda x: jax.device_put(x, like.memory_space), [value], context)

    def _must_open(self, contents: survey.Contents, inputs: list[Value], context: _Context) -> bool:
        return (
            not contents.traits.isdisjoint({Trait.PLACED, Trait.TABLES})
            or not self._from_tables.isdisjoint(inputs)
            or any(contents.may_match(tag) for tag in context.tags if not tag.is_total)
            # A slice that is transferred is taken where its array is, so it must be in view.
            or (self._has_transfers and _looks_up(contents))
            # Work that leaves a mesh has its sharded types removed, equation by equation.
            or (Trait.MESHED in contents.traits and (self._has_transfers or bool(context.tags)))
        )

    def _hides_residuals(
        self, eqn: Eqn, contents: survey.Contents, inputs: list[Value], context: _Context
    ) -> bool:
        """Whether a call or a loop may save or read what the planner should fetch again or park."""
        source = context.source
        if not self._policy.holds_values:
            return False
        if any(tag.residuals for tag in context.tags):
            return True
        moved = [self._moved[v] for v in inputs if v in self._moved and v.nbytes >= LARGE_BYTES]
        if not (moved and source.is_differentiated) or survey.is_light(eqn, contents):
            return False
        # A forward call follows a transfer to its device as a whole, which its pieces might not.
        # And work on a layer's weights alone can be repeated if it is whole, loops and all.
        return source.passes > 0 or not (any(moved) or self._are_from_moves_alone(inputs))

    def _open(self, eqn: Eqn, inputs: list[Value], context: _Context) -> Sequence[Value] | None:
        control = {"scan": self._scan, "while": self._while, "cond": self._cond}
        if eqn.primitive.name in control:
            return control[eqn.primitive.name](eqn, inputs, context)
        call = jaxprs.call_body(eqn, inputs)
        if call is None:
            return None
        body, args = call
        if eqn.params.get("differentiated") and eqn.params.get("prevent_cse"):
            context = context._replace(after=(*context.after, *inputs))
        shardings = eqn.params.get("in_shardings", [None] * len(args))
        args = [self._constrained(*pair, context) for pair in zip(args, shardings, strict=True)]
        outputs = self.inline(body, args, context)
        shardings = eqn.params.get("out_shardings", [None] * len(outputs))
        return [self._constrained(*pair, context) for pair in zip(outputs, shardings, strict=True)]

    def _constrained(self, value: Value, sharding: object, context: _Context) -> Value:
        """A value with the sharding that an opened `jit` has for it. One off home is a transfer."""
        if not isinstance(sharding, jax.sharding.Sharding) or not avals.is_array(value.aval):
            return value
        site, spec = sites.of_sharding(sharding).processor, getattr(sharding, "spec", None)
        is_away = site.devices and set(site.devices) != set(self._policy.home.site.devices)
        if is_away and self._policy.holds_values:
            return self._add(Send, context, [value.aval], inputs=(value,), to=site, spec=spec)[0]
        if not (isinstance(sharding, jax.NamedSharding) and sharding.mesh.are_all_axes_auto):
            return value
        return self._glue(lambda x: lax.with_sharding_constraint(x, sharding), [value], context)

    def _glue(
        self, fun: Callable[..., Array], inputs: Sequence[Value], context: _Context, **fields: Any
    ) -> Value:
        """Add the equations of a small function, with these `fields` on each."""
        jaxpr, start = rows.trace(lambda *args: [fun(*args)], inputs), len(self._nodes)
        (output,) = self.inline(jaxpr, inputs, context._replace(tags=()))
        fields["tags"] = context.tags
        self._nodes[start:] = [n.replace(**fields) for n in self._nodes[start:]]
        return output

    def _beside(
        self, fun: Callable[..., Array], inputs: Sequence[Value], context: _Context
    ) -> Value:
        """The same for bookkeeping, which runs where its last operand is made."""
        return self._glue(fun, inputs, context, role=Role.BOOKKEEPING, leader=-1)

    def _scan(self, eqn: Eqn, inputs: list[Value], context: _Context) -> Sequence[Value]:
        """Stacked inputs are sliced by the loop's index, and stacked outputs become carries."""
        num_consts, num_carry = jaxprs.scan_counts(eqn)
        consts, xs = inputs[:num_consts], inputs[num_consts + num_carry :]
        wanted, inner = _types(eqn), context._replace(after=())
        types = wanted[:num_carry] + [*map(_plain, wanted[num_carry:])]
        stacks = [self._in_memory(x, _plain(x.aval), self._by_stack(x.aval, context)) for x in xs]
        zeros = (codec_for(aval).zeros for aval in types[num_carry:])
        buffers = [self._glue(fill, [], context, role=Role.REBUILT) for fill in zeros]
        outputs = init = (*inputs[num_consts : num_consts + num_carry], *buffers)
        carries, index = [Value(a) for a in types], Value(jax.core.ShapedArray((), np.int32))

        def take(stack: Value, like: Aval) -> Value:
            there = self._by_stack(like, inner)
            role = Role.REBUILT if stack in xs else Role.WORK
            (row,) = self._append(rows.take(stack, index, there.like, role=role))
            return self._in_memory(row, like, there)

        def put(stack: Value, row: Value) -> Value:
            row = self._in_memory(row, stack.aval, self._by_stack(row.aval, inner))
            return self._append(rows.put(stack, row, index, inner.like, role=Role.BOOKKEEPING))[0]

        def body() -> list[Value]:
            counted = (self._counted(eqn, i, init[i], index, inner) for i in range(num_carry))
            state = [count or carry for count, carry in zip(counted, carries, strict=False)]
            slices = [take(stack, x.aval) for stack, x in zip(stacks, xs, strict=True)]
            made = self.inline(eqn.params["jaxpr"], [*consts, *state, *slices], inner)
            return made[:num_carry] + [*map(put, carries[num_carry:], made[num_carry:])]

        def finished(stack: Value, like: Aval) -> Value:
            if like.weak_type:  # Filling in a stack loses that.
                cast = functools.partial(arrays.with_type, aval=like)
                stack = self._glue(cast, [stack], context, role=Role.BOOKKEEPING)
            return self._in_memory(stack, like, self._by_stack(like, context))

        counts = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        if counts["length"]:
            graphs = (self.graph([*carries, index], body),)
            outputs = self._add(Loop, context, types, inputs=init, graphs=graphs, **counts)
        return [*outputs[:num_carry], *map(finished, outputs[num_carry:], wanted[num_carry:])]

    def _by_stack(self, aval: Aval, context: _Context) -> _Context:
        """A stack that JAX offloads to host memory is kept on the CPU, which can slice it there."""
        if not (avals.is_offloaded(aval) and self._policy.holds_values):
            return context
        return context._replace(tags=(*context.tags, Tag(sites.beside_host())))

    def _counted(
        self, scan: Eqn, i: int, first: Value, index: Value, context: _Context
    ) -> Value | None:
        """A carry that counts the trips, as in `fori_loop`, worked out from the loop's index.

        The next trip's slices can then be fetched without waiting for this trip's results.
        """
        body, params = scan.params["jaxpr"], scan.params
        if first.literal is None or first.aval.shape or first.aval.dtype.kind != "i":
            return None
        counter, result = body.invars[jaxprs.scan_counts(scan)[0] + i], body.outvars[i]
        maker = next((eqn for eqn in body.eqns if any(v is result for v in eqn.outvars)), None)
        if not (maker and (self._policy.streams or Trait.TRANSFERS in survey.survey(body).traits)):
            return None
        is_added_to = maker.primitive.name == "add" and maker.invars[0] is counter
        if not (is_added_to and isinstance(step := maker.invars[1], jaxprs.Literal)):
            return None

        def count(first: Array, index: Array) -> Array:
            trips = np.int32(params["length"] - 1) - index if params["reverse"] else index
            return arrays.with_type(first + trips.astype(first.dtype) * step.val, counter.aval)

        return self._glue(count, [first, index], context, role=Role.REBUILT)

    def _while(self, eqn: Eqn, inputs: list[Value], context: _Context) -> Sequence[Value]:
        """The test is evaluated before the loop and at the end of the body, and carried."""
        first, second = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        test_consts, consts = inputs[:first], inputs[first : first + second]
        init, inner = inputs[first + second :], context._replace(after=())

        def test(state: Sequence[Value], context: _Context) -> list[Value]:
            (active,) = self.inline(eqn.params["cond_jaxpr"], [*test_consts, *state], context)
            if not active.aval.shape:
                return [active]
            # Under vmap the test is one per example, and the loop runs until all are false.
            return [self._beside(jnp.any, [active], context), active]

        flags = test(init, context)
        types = [*(v.aval for v in flags), *_types(eqn)]
        carries = [Value(aval) for aval in types]

        def body() -> list[Value]:
            old = carries[len(flags) :]
            new = self.inline(eqn.params["body_jaxpr"], [*consts, *old], inner)
            if len(flags) > 1:
                pairs = zip(new, old, strict=True)
                new = [self._beside(_where, [carries[1], y, x], inner) for x, y in pairs]
            return [*test(new, inner), *new]

        graphs = (self.graph(carries, body),)
        return self._add(Loop, context, types, inputs=(*flags, *init), graphs=graphs)[len(flags) :]

    def _cond(self, eqn: Eqn, inputs: list[Value], context: _Context) -> Sequence[Value]:
        (index, *operands), inner = inputs, context._replace(after=())
        platforms, branches = eqn.params.get("branches_platforms") or (), eqn.params["branches"]
        arms = tuple(
            self.graph((), functools.partial(self.inline, b, operands, inner)) for b in branches
        )
        types, read = _types(eqn), inputs if platforms else [index]
        return self._add(Branch, context, types, inputs=(*read,), graphs=arms, platforms=platforms)


def _types(eqn: Eqn) -> list[Aval]:
    return [avals.stored(v.aval) for v in eqn.outvars]


def _looks_up(contents: survey.Contents) -> bool:
    """Whether a call is light work that picks rows by an index, as `jnp.take` does."""
    picks = not contents.primitives.isdisjoint({"dynamic_slice", "gather"})
    return picks and contents.primitives <= operations.LIGHT - {"cond"}


def _plain(aval: Aval) -> Aval:
    return aval.update(weak_type=False, memory_space=jax.memory.Space.Device)


def _where(active: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)
