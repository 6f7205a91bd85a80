"""The derivatives of a `nojit` call: by the user's rules, or by JAX on concrete arrays.

y = nojit(f, vjp=rule)(x)    # Forward:   nojit[f] x
jax.grad(...)                # Backward:  nojit[vjp of f] x y cotangent, which calls `rule`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from devplace._compat.types import AnyArray, Array, Aval
from devplace._core.errors import error
from devplace._nojit.python import SEQUENTIAL, SOLVER_ADVICE, Function, Linear
from devplace._nojit.uncompiled import Call, describe, is_array

Arrays = Sequence[AnyArray]
Sizes = tuple[int, ...]

_RULES = {
    "jvp": "jvp=lambda args, out, tangents: ...",
    "vjp": "vjp=lambda args, out, cotangent: ...",
}


_WITHOUT = {
    "jvp": ("reverse", "jvp, jacfwd, linearize or hessian"),
    "vjp": ("forward", "grad, vjp or jacrev"),
}
"""For each rule, the mode that is left without it, and what needs it."""


def differentiable(call: Call) -> Callable[..., list[Array]]:
    """The call as a function of its operands that JAX can differentiate."""
    value = jax.custom_jvp(call.forward)

    @functools.partial(value.defjvp, symbolic_zeros=True)
    def rule(operands: Sequence[Array], tangents: Sequence[Array]) -> Any:
        outputs = value(*operands)
        moving = [i for i in _inexact(call.in_types) if not isinstance(tangents[i], SymbolicZero)]
        varying, found = _inexact(call.out_types), {}
        if moving and varying:
            fixed = [*operands, *outputs] if call.rules else operands
            function = _Derivative(call, moving, varying, len(fixed)).function()
            types = [call.out_types[i] for i in varying]
            results = function.bind([*fixed, *(tangents[i] for i in moving)], types)
            found = dict(zip(varying, results, strict=True))
        zero = functools.partial(zero_from_primal, symbolic_zeros=True)
        return outputs, [found[i] if i in found else zero(y) for i, y in enumerate(outputs)]

    return value


def _inexact(types: Sequence[Aval]) -> list[int]:
    return [i for i, a in enumerate(types) if jax.dtypes.issubdtype(a.dtype, jnp.inexact)]


def _zero_tangent(x: object) -> object:
    """What a rule gets for a leaf that is not being differentiated; None if it is no number."""
    if isinstance(x, float | complex):
        return type(x)(0)
    if not (isinstance(x, Array | np.ndarray | np.generic) and is_array(x)):
        return None
    is_inexact = jax.dtypes.issubdtype(x.dtype, jnp.inexact)
    return np.zeros(x.shape, x.dtype if is_inexact else jax.dtypes.float0)


@dataclasses.dataclass(frozen=True)
class _Operand:
    """Stands among the arguments for the operand at a position."""

    position: int


@dataclasses.dataclass(frozen=True)
class _Derivative:
    """The linear map from the tangents of some operands to those of some outputs.

    It and its transpose take the call's operands, then its outputs if the user gave a rule, and
    then the tangents or cotangents.
    """

    call: Call
    moving: list[int]
    """The operands that are being differentiated."""
    varying: list[int]
    """The outputs that have derivatives."""
    fixed: int
    """How many arrays come before the tangents or cotangents."""

    def function(self) -> Function:
        call = self.call
        if call.rules and self.moving[0] < call.closed_over:
            raise error(
                f"a value that {call.name} closes over is being differentiated, but its rules give"
                " derivatives for arguments only. Pass it as an argument.",
                call.source,
            )
        push = call.function(f"jvp of {call.name}", self._push)
        pull = call.function(f"vjp of {call.name}", self._pull)
        # As with `jax.custom_vjp`, a rule for reverse mode may differ from what JAX would derive.
        if "jvp" not in call.rules and (call.rules or call.numpy):
            push = self._missing(push, "jvp")
        if "vjp" not in call.rules and call.numpy:
            pull = self._missing(pull, "vjp")
        if self.moving[0] < call.closed_over:
            push, pull = (dataclasses.replace(f, vmap_method=SEQUENTIAL) for f in (push, pull))
        return dataclasses.replace(push, linear=Linear(self.fixed, pull))

    def _missing(self, function: Function, rule: str) -> Function:
        def refuse(*_: object) -> NoReturn:
            mode, users = _WITHOUT[rule]
            has = (
                f"is {mode}-mode only" if self.call.rules else "gets NumPy arrays and has no rules"
            )
            raise error(
                f"{self.call.name} {has}, but {users} needs its {rule}. Give nojit {_RULES[rule]}"
                f" {SOLVER_ADVICE}",
                self.call.source,
            )

        return dataclasses.replace(function, flat=refuse, captured=refuse)

    @contextlib.contextmanager
    def _by_jax(self, what: str, rule: str) -> Iterator[None]:
        try:
            yield
        except jax.errors.JAXTypeError as cause:
            raise error(
                f"JAX cannot differentiate {what}, which is not JAX code throughout. Give nojit"
                f" its derivative with {_RULES[rule]}",
                self.call.source,
            ) from cause

    def _parts(self, arrays: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        count = len(self.call.in_types)
        return arrays[:count], arrays[count : self.fixed], arrays[self.fixed :]

    def _primals(self, sizes: Sizes, operands: Arrays) -> list[Array]:
        """The moving operands, with the whole batch axes that their tangents have."""
        shapes = [(*sizes, *self.call.in_types[i].shape) for i in self.moving]
        return [jnp.broadcast_to(operands[i], s) for i, s in zip(self.moving, shapes, strict=True)]

    def _of_moving(self, sizes: Sizes, operands: Arrays, *values: Array) -> list[Array]:
        """The varying outputs as a function of the moving operands."""
        given = dict(zip(self.moving, values, strict=True))
        out = self.call.apply([given.get(i, x) for i, x in enumerate(operands)], sizes)
        leaves = jax.tree.leaves(out)
        return [jnp.asarray(leaves[i], self.call.out_types[i].dtype) for i in self.varying]

    def _push(self, sizes: Sizes, arrays: Arrays) -> Arrays:
        operands, outputs, tangents = self._parts(arrays)
        if "jvp" in self.call.rules:
            return self._given_jvp(sizes, operands, outputs, *tangents)
        fun = functools.partial(self._of_moving, sizes, operands)
        with self._by_jax(self.call.name, "jvp"):
            return jax.jvp(fun, self._primals(sizes, operands), list(tangents))[1]

    def _pull(self, sizes: Sizes, arrays: Arrays) -> Arrays:
        operands, outputs, cotangents = self._parts(arrays)
        if "vjp" in self.call.rules:
            return self._given_vjp(sizes, operands, outputs, cotangents)
        fun: Callable[..., Arrays] = functools.partial(self._of_moving, sizes, operands)
        what = self.call.name
        if "jvp" in self.call.rules:
            # The rule is linear in the tangents, so its vjp at any point is its transpose.
            fun, what = functools.partial(self._given_jvp, sizes, operands, outputs), "jvp="
        with self._by_jax(what, "vjp"):
            return jax.vjp(fun, *self._primals(sizes, operands))[1](list(cotangents))

    def _positions(self) -> tuple[object, ...]:
        """The positional arguments, with an `_Operand` for each array."""
        call = self.call
        operands = [_Operand(i) for i in range(len(call.in_types))]
        args, kwargs = call.arguments(call.code(operands).others, operands)
        by_keyword = {x.position for x in jax.tree.leaves(kwargs) if isinstance(x, _Operand)}
        if not by_keyword.isdisjoint(self.moving):
            raise error(
                f"an argument that is passed to {call.name} by keyword is being differentiated, but"
                " its rules see positional arguments only. Pass it by position.",
                call.source,
            )
        return args

    def _given_jvp(
        self, sizes: Sizes, operands: Arrays, outputs: Arrays, *tangents: AnyArray
    ) -> Arrays:
        call = self.call
        operands, outputs, tangents = call.handed_over((operands, outputs, tangents))
        code, given = call.code(operands), dict(zip(self.moving, tangents, strict=True))
        args, _ = call.arguments(code.others, operands, sizes)

        def tangent(x: object, place: object) -> object:
            if isinstance(place, _Operand) and place.position in given:
                return given[place.position]
            return _zero_tangent(x)

        out = call.out_tree.unflatten(outputs)
        result = code.jvp(args, out, jax.tree.map(tangent, args, self._positions()))  # type: ignore[misc]
        places = call.out_tree.unflatten(map(_Operand, range(len(outputs))))
        found = _by_position(result, places, call.out_types, sizes)
        if not found.keys() >= set(self.varying):
            raise error(
                f"jvp= must return the tangent of {call.name}'s result, like {describe(out)}, but"
                f" it returned {describe(result)}.",
                call.source,
            )
        return self._checked(found, self.varying, call.out_types, sizes, "jvp=", "result=")

    def _given_vjp(
        self, sizes: Sizes, operands: Arrays, outputs: Arrays, cotangents: Arrays
    ) -> Arrays:
        call = self.call
        operands, outputs, cotangents = call.handed_over((operands, outputs, cotangents))
        code, given = call.code(operands), dict(zip(self.varying, cotangents, strict=True))
        args, _ = call.arguments(code.others, operands, sizes)
        whole = [given[i] if i in given else _zero_tangent(y) for i, y in enumerate(outputs)]
        result = code.vjp(args, *map(call.out_tree.unflatten, (outputs, whole)))  # type: ignore[misc]
        as_tuple = tuple(result) if isinstance(result, tuple | list) else ()
        found = _by_position(as_tuple, self._positions(), call.in_types, sizes)
        if not found.keys() >= set(self.moving):
            raise error(
                "vjp= must return a tuple with a cotangent for each positional argument of"
                f" {call.name}, like {describe(args)}, but it returned {describe(result)}.",
                call.source,
            )
        return self._checked(found, self.moving, call.in_types, sizes, "vjp=", "its argument")

    def _checked(
        self, found: dict[int, object], wanted: list[int], types: Sequence[Aval], *how: Any
    ) -> Arrays:
        tree, chosen = jax.tree.structure(wanted), [types[i] for i in wanted]
        return self.call.checked([found[i] for i in wanted], tree, chosen, *how)


def _by_position(
    result: object, places: object, types: Sequence[Aval], sizes: Sizes
) -> dict[int, object]:
    """What a rule returned for each `_Operand` in a pytree. None stands for zeros."""
    found: dict[int, object] = {}

    def collect(value: object, part: object) -> None:
        if value is None:
            inside = {x.position for x in jax.tree.leaves(part) if isinstance(x, _Operand)}
            for i in inside.intersection(_inexact(types)):
                found[i] = np.zeros((*sizes, *types[i].shape), types[i].dtype)
        elif isinstance(part, _Operand):
            found[part.position] = value

    with contextlib.suppress(ValueError):  # The structures differ, which the caller reports.
        jax.tree.map(collect, result, places, is_leaf=lambda x: x is None)
    return found
