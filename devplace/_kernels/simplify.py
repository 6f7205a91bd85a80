"""A jaxpr as a flat list of steps, simplified as XLA would if it were to see all of it.

Calls are opened, so that work on both sides of a `jit` can share a kernel, and equal steps are done
once. In a loop's `Control`, light work that is the same in each trip is moved out:

    scan { m = tri(3); y = select(m, x, 0) } -> ys, ms      # As a gradient's forward pass has it.
    m = tri(3); scan { y = select(m, x, 0) } -> ys; ms = broadcast(m)

The backward scan then reads `m`, and no stack of masks is ever made.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from jax import lax

from devplace._compat import jaxprs
from devplace._compat.types import AnyArray, Array, Atom, Aval, Eqn, Jaxpr
from devplace._core import fingerprint, operations
from devplace._core.operations import Kind
from devplace._kernels import limits, rules
from devplace._kernels.ssa import Body, Branch, Carry, Control, Loop, Stack, Step, Value

_REGION = "devplace_region"
_MOVABLE = operations.named(Kind.VIEW, Kind.FILL, Kind.ASSEMBLY, Kind.ELEMENTWISE, Kind.SWEEP)
_MOVABLE -= {"optimization_barrier"}
_KEEP_ZEROS = {"broadcast_in_dim", "convert_element_type", "reshape", "transpose"}


def in_a_region(eqn: Eqn) -> Eqn:
    """The equation with a mark that lets it, and all that it holds, use kernels."""
    info = eqn.source_info
    return eqn.replace(source_info=info.replace(name_stack=info.name_stack.extend(_REGION)))


def _is_marked(eqn: Eqn) -> bool:
    return _REGION in str(eqn.source_info.name_stack)


def surrounds_a_region(eqn: Eqn) -> bool:
    """Whether it is a loop or a branch with a marked equation inside."""
    if operations.of(eqn.primitive.name).kind not in (Kind.LOOP, Kind.BRANCH):
        return False
    inside = (inner for body in jaxprs.in_params(eqn.params) for inner in body.eqns)
    return any(_is_marked(inner) or surrounds_a_region(inner) for inner in inside)


def flatten(jaxpr: Jaxpr, args: Sequence[Value], in_region: bool, trips: int) -> Body:
    return _Scope(None, trips).body(jaxpr, args, in_region)


class _Scope:
    """A list of steps under construction: the program's own, or those of a loop or a branch."""

    def __init__(self, parent: "_Scope | None", trips: int) -> None:
        self._parent, self._trips, self._steps = parent, trips, list[Step]()
        self._own, self._done = set[Value](), dict[Hashable, Sequence[Value]]()
        self._scalars: dict[Hashable, Value] = parent._scalars if parent else {}
        self._rows: dict[Value, Value] = parent._rows if parent else {}
        """For a stack whose rows are all equal, that row."""

    def body(self, jaxpr: Jaxpr, args: Sequence[Value], in_region: bool) -> Body:
        return Body(self._steps, self._inline(jaxpr, args, in_region))

    def _inline(self, jaxpr: Jaxpr, args: Sequence[Value], in_region: bool) -> list[Value]:
        values = dict(zip(jaxpr.invars, args, strict=True))
        for v, x in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            values[v] = Value(v.aval, x)

        def read(atoms: Sequence[Atom]) -> list[Value]:
            return [
                self._literal(v.val, v.aval) if isinstance(v, jaxprs.Literal) else values[v]
                for v in atoms
            ]

        for eqn in jaxpr.eqns:
            outputs = self._equation(eqn, read(eqn.invars), in_region or _is_marked(eqn))
            values.update(zip(eqn.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    def _traced(self, f: Callable[..., Sequence[Array]], args: Sequence[Value]) -> list[Value]:
        return self._inline(jaxprs.trace(f, [value.aval for value in args]), args, True)

    def _literal(self, x: AnyArray, aval: Aval, is_pattern: bool = False) -> Value:
        if not rules.holds(aval) or aval.shape:
            return Value(aval, x)
        number = np.asarray(x, aval.dtype)
        is_pattern = is_pattern or number in (0, 1, -1)
        key = aval, number.tobytes(), is_pattern
        return self._scalars.setdefault(key, Value(aval, x, is_pattern, bool(number == 0)))

    def _equation(self, eqn: Eqn, inputs: list[Value], in_region: bool) -> Sequence[Value]:
        name, params = eqn.primitive.name, eqn.params
        if in_region or self._parent:
            if params.get("prevent_cse") and params.get("differentiated"):
                inputs = self._behind_a_barrier(inputs, params["prevent_cse"])
            if call := jaxprs.call_body(eqn, inputs):
                return self._inline(*call, in_region)
            if name == "cond" and (platforms := params.get("branches_platforms")):
                arms = dict(zip(platforms, params["branches"], strict=True))
                arm = next((arms[p] for p in arms if p is None or "cpu" in p), None)
                if arm is not None:
                    return self._inline(arm, inputs[1:], in_region)
            if name == "pad" and 0 in inputs[0].aval.shape:  # As in the derivative of `lu`.
                shape = eqn.outvars[0].aval.shape
                return self._traced(lambda x: [lax.broadcast(x, shape)], inputs[1:])
            # `vmap` of a `cond` gives each arm `select(p, stop_gradient(x), x)`.
            is_same = name == "stop_gradient" or (name == "select_n" and len({*inputs[1:]}) == 1)
            if is_same and inputs[-1].aval == eqn.outvars[0].aval:
                return inputs[-1:]
        if self._parent and name == "optimization_barrier":
            return inputs
        types = jaxprs.types_in(eqn)
        is_plain = not eqn.effects and all(map(rules.holds, types))
        if is_plain and name in ("scan", "while", "cond"):
            if in_region or self._parent or surrounds_a_region(eqn):
                return self._controlled(eqn, inputs, in_region)
        elif is_plain and (name in _MOVABLE or rules.has_rule(eqn)):
            scope = self
            while name in _MOVABLE and scope._parent and scope._own.isdisjoint(inputs):
                scope = scope._parent
            return scope._once(eqn, inputs, in_region)
        return self._add(eqn, inputs, [Value(v.aval) for v in eqn.outvars], in_region)

    def _behind_a_barrier(self, inputs: list[Value], which: bool | Sequence[bool]) -> list[Value]:
        """A checkpoint's operands as JAX lowers them, so that nothing is shared with the first."""
        flags = [which] * len(inputs) if isinstance(which, bool) else which
        held = [value for value, flag in zip(inputs, flags, strict=True) if flag]
        new = self._traced(lambda *xs: lax.optimization_barrier(xs), held)
        return [new.pop(0) if flag else value for value, flag in zip(inputs, flags, strict=True)]

    def _add(
        self,
        eqn: Eqn,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        in_region: bool,
        control: Control | None = None,
    ) -> Sequence[Value]:
        self._steps.append(Step(eqn, (*inputs,), (*outputs,), in_region, self._trips, control))
        self._own.update(outputs)
        return outputs

    def _once(self, eqn: Eqn, inputs: list[Value], in_region: bool) -> Sequence[Value]:
        """Add a step that has no effects, unless it is here already."""
        name, types = eqn.primitive.name, tuple(v.aval for v in eqn.outvars)
        inputs = [self._as_operand(eqn, inputs, i) for i in range(len(inputs))]
        key = fingerprint.of_operation(eqn), *inputs, types, in_region or name in _MOVABLE
        if key not in self._done:
            is_pattern = _keeps_patterns(eqn) and all(value.is_pattern for value in inputs)
            is_zero = name in _KEEP_ZEROS and inputs[0].is_zero
            outputs = [Value(aval, None, is_pattern, is_zero) for aval in types]
            self._done[key] = self._add(eqn, inputs, outputs, in_region)
            axes = eqn.params.get("broadcast_dimensions")
            is_stack = axes is not None and [*axes] == [*range(1, types[0].ndim)] and types[0].ndim
            if is_stack and inputs[0].aval.shape == types[0].shape[1:]:
                self._rows[outputs[0]] = inputs[0]
        return self._done[key]

    def _as_operand(self, eqn: Eqn, inputs: Sequence[Value], position: int) -> Value:
        """A pattern's offset along its own axis is part of it. So is the 2 of a mean of two."""
        value = inputs[position]
        if value.constant is None or value.aval.shape:
            return value
        number = np.asarray(value.constant, value.aval.dtype)
        if number.dtype.kind == "i":
            sides = [n for other in inputs if other.is_pattern for n in other.aval.shape]
            is_pattern = abs(int(number)) <= max(sides, default=0)
        else:
            is_pattern = (eqn.primitive.name, position) == ("div", 1) and bool(number == 2)
        return self._literal(value.constant, value.aval, is_pattern=True) if is_pattern else value

    def _controlled(self, eqn: Eqn, inputs: list[Value], in_region: bool) -> Sequence[Value]:
        outputs, trips = [Value(v.aval) for v in eqn.outvars], self._trips * limits.trips_of(eqn)
        if eqn.primitive.name == "cond":
            arms = eqn.params["branches"]
            bodies = [_Scope(self, trips).body(arm, inputs[1:], in_region) for arm in arms]
            return self._add(eqn, inputs, outputs, in_region, Branch(inputs[0], bodies, outputs))
        inner = _Scope(self, trips)
        if eqn.primitive.name == "while":
            loop = self._while(eqn, inputs, outputs, inner, in_region)
            return self._add(eqn, inputs, outputs, in_region, loop)
        loop = self._scan(eqn, inputs, outputs, inner, in_region)
        same = {whole: row for whole, row in loop.stacked if row not in inner._own}
        loop = dataclasses.replace(loop, stacked=[s for s in loop.stacked if s.whole not in same])
        self._add(eqn, inputs, outputs, in_region, loop)

        def repeated(x: Array) -> list[Array]:
            return [lax.broadcast(x, (eqn.params["length"],))]

        return [self._traced(repeated, [same[v]])[0] if v in same else v for v in outputs]

    def _params(self, types: Sequence[Aval]) -> list[Value]:
        params = [Value(aval) for aval in types]
        self._own.update(params)
        return params

    def _while(
        self, eqn: Eqn, inputs: list[Value], outputs: list[Value], inner: "_Scope", in_region: bool
    ) -> Loop:
        first, last = eqn.params["cond_nconsts"], len(inputs) - len(outputs)
        params, tester = inner._params([v.aval for v in outputs]), _Scope(self, inner._trips)
        tester._own.update(params)
        test = tester.body(eqn.params["cond_jaxpr"], [*inputs[:first], *params], in_region)
        steps, ends = inner.body(
            eqn.params["body_jaxpr"], [*inputs[first:last], *params], in_region
        )
        return Loop([*map(Carry, inputs[last:], params, ends, outputs)], steps, test=test)

    def _scan(
        self, eqn: Eqn, inputs: list[Value], outputs: list[Value], inner: "_Scope", in_region: bool
    ) -> Loop:
        jaxpr, (first, count) = eqn.params["jaxpr"], jaxprs.scan_counts(eqn)
        params = inner._params(jaxpr.in_avals[first:])
        scanned = [*map(Stack, inputs[first + count :], params[count:])]
        rows = [self._rows.get(whole, row) for whole, row in scanned]
        steps, ends = inner.body(jaxpr, [*inputs[:first], *params[:count], *rows], in_region)
        return Loop(
            [*map(Carry, inputs[first:], params[:count], ends, outputs)],
            steps,
            [stack for stack in scanned if stack.whole not in self._rows],
            [*map(Stack, outputs[count:], ends[count:])],
            eqn.params["length"],
            eqn.params["reverse"],
        )


def _keeps_patterns(eqn: Eqn) -> bool:
    """Whether it is so cheap that a kernel may do it again for each entry that it reads."""
    name = eqn.primitive.name
    if operations.of(name).kind is not Kind.ELEMENTWISE:
        return name in _MOVABLE and operations.of(name).kind is not Kind.SWEEP
    is_whole = eqn.outvars[0].aval.dtype.kind in "bi" and name not in ("div", "rem")
    return is_whole or name == "convert_element_type"
