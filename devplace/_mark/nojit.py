"""`nojit`: ordinary Python between segments."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from devplace._compat import jaxprs, traces
from devplace._compat.types import Aval
from devplace._core.errors import Source, error
from devplace._core.primitives import python_p
from devplace._core.program import Program
from devplace._mark import closures
from devplace._mark.on import refuse_lazy
from devplace._mark.python import Function


def nojit(
    fun: Callable[..., Any] | None = None,
    *,
    result: Any = None,
    vjp: Callable[..., Any] | None = None,
) -> Any:
    """Call pure, ordinary Python from compiled code: NumPy, SciPy, or JAX that stays uncompiled.

    ```python
    solve = devplace.nojit(
        lambda b: spsolve(a, np.asarray(b)),
        result=lambda b: b,
        vjp=lambda args, out, cotangent: (spsolve(a.T, np.asarray(cotangent)),),
    )
    ```

    The function gets concrete arrays. Under `devplace.jit` it is a step between segments, and its
    exceptions are its own. It obeys an enclosing `on`, and `vmap` loops over it.

    **Arguments:**

    - `result`: a pytree of `jax.ShapeDtypeStruct`, or a function of the abstract arguments that
        returns one. It can be left out where `fun` can be traced.
    - `vjp`: `vjp(args, out, cotangent)` gives a tuple with a cotangent for each positional
        argument, where None means zero. It can be left out where `fun` is JAX code. There is no
        forward mode.
    """
    if fun is None:
        return functools.partial(nojit, result=result, vjp=vjp)
    refuse_lazy(fun, "nojit")

    @functools.wraps(fun, updated=())
    def uncompiled(*args: Any, **kwargs: Any) -> Any:
        if traces.is_eager() and result is None:
            return fun(*args, **kwargs)
        call, operands = _Call.of(fun, vjp, args, kwargs)
        call = call.expecting(result, operands)
        differentiable = jax.custom_vjp(call.forward)
        differentiable.defvjp(call.forward_and_save, call.backward, symbolic_zeros=True)
        jaxpr = jaxprs.trace(differentiable, [jax.typeof(x) for x in operands])
        program = Program(jaxpr, call.name, (False,) * len(jaxpr.outvars), reverse_only="nojit")
        return call.out_tree.unflatten(program(*operands))

    return uncompiled


def _is_array(x: Any) -> bool:
    is_numeric = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSUMm"
    return is_numeric or isinstance(x, jax.Array)


@dataclasses.dataclass(frozen=True)
class _Call:
    """One call, in terms of flat operands: the closed-over tracers, then the array arguments."""

    name: str
    source: Source
    python: closures.Rebuild
    """Gives `fun`, `vjp`, and by position the leaves of the arguments that are not arrays."""
    closed_over: int
    in_tree: Any
    in_types: Sequence[Aval]
    out_tree: Any = None
    out_types: Sequence[Aval] = ()

    @classmethod
    def of(cls, fun: Any, vjp: Any, args: Any, kwargs: Any) -> tuple["_Call", list[Any]]:
        leaves, in_tree = jax.tree.flatten((args, kwargs))
        others = {i: x for i, x in enumerate(leaves) if not _is_array(x)}
        tracers, python = closures.lift((fun, vjp, others))
        operands = [*tracers, *filter(_is_array, leaves)]
        name = getattr(fun, "__name__", None) or type(fun).__name__
        types = [jax.typeof(x) for x in operands]
        call = cls(name, Source.here(), python, len(tracers), in_tree, types)
        if not traces.is_eager() and any(map(traces.is_live, call._captured())):
            raise call._hidden_tracer()
        return call, operands

    def _captured(self) -> list[jax.Array]:
        return closures.arrays_in(self.python([None] * self.closed_over))

    def _hidden_tracer(self) -> Exception:
        return error(
            f"{self.name} uses a traced value that nojit cannot pass in, such as one in a global."
            " Make that array an argument.",
            self.source,
        )

    def _arguments(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        arrays = iter(operands[self.closed_over :])
        others = self.python(list(operands[: self.closed_over]))[2]
        leaves = [
            others[i] if i in others else next(arrays) for i in range(self.in_tree.num_leaves)
        ]
        return self.in_tree.unflatten(leaves)

    def _bind(
        self, name: str, flat: Callable[..., Any], args: Sequence[Any], types: Sequence[Aval]
    ) -> list[Any]:
        function = Function(name, flat, self._captured)
        return python_p.bind(*args, function=function, avals=tuple(types))

    def _apply(self, *operands: Any) -> Any:
        fun = self.python(list(operands[: self.closed_over]))[0]
        args, kwargs = self._arguments(operands)
        try:
            return fun(*args, **kwargs)
        except jax.errors.UnexpectedTracerError as cause:
            raise self._hidden_tracer() from cause

    def expecting(self, result: Any, operands: Sequence[Any]) -> "_Call":
        abstract = [
            jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in self.in_types
        ]
        if result is None:
            result = self._infer(abstract)
        elif callable(result) and not any(
            isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(result)
        ):
            args, kwargs = self._arguments(abstract)
            result = result(*args, **kwargs)
        leaves, tree = jax.tree.flatten(result)
        leaves = [jax.typeof(x) if isinstance(x, int | float | complex) else x for x in leaves]
        if not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in leaves):
            raise error(f"result= must give a pytree of jax.ShapeDtypeStruct, but gave {result!r}.")
        types = [
            jax.core.ShapedArray(
                x.shape, _canonical(x.dtype), weak_type=getattr(x, "weak_type", False)
            )
            for x in leaves
        ]
        return dataclasses.replace(self, out_tree=tree, out_types=types)

    def _infer(self, abstract: Sequence[Any]) -> Any:
        try:
            return jax.eval_shape(lambda *operands: self._apply(*operands), *abstract)
        except (TypeError, IndexError) as cause:
            if not isinstance(cause, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
                raise
            raise error(
                f"{self.name} cannot be traced, so nojit cannot tell what it returns. Say so with"
                " result=jax.ShapeDtypeStruct(shape, dtype), or result=lambda x: x if it is like x."
            ) from cause

    def forward(self, *operands: Any) -> list[Any]:
        def flat(*arrays: Any) -> list[Any]:
            return self._checked(
                self._apply(*arrays), self.out_tree, self.out_types, self.name, "result="
            )

        return self._bind(self.name, flat, operands, self.out_types)

    def forward_and_save(self, *primals: Any) -> tuple[list[Any], Any]:
        operands = [p.value for p in primals]
        outputs = self.forward(*operands)
        # Which operands are differentiated is static, so it goes in the pytree's structure.
        return outputs, (operands, outputs, [() if p.perturbed else None for p in primals])

    def backward(self, saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        operands, outputs, flags = saved
        wanted = [
            i for i, flag in enumerate(flags) if flag is not None and _is_inexact(self.in_types[i])
        ]
        given = [
            jnp.zeros(a.shape, a.dtype)
            if isinstance(ct, jax.custom_derivatives.SymbolicZero)
            else ct
            for ct, a in zip(cotangents, self.out_types, strict=True)
            if _is_inexact(a)
        ]
        count, by_hand = len(operands), self.python([None] * self.closed_over)[1] is not None
        if by_hand and any(i < self.closed_over for i in wanted):
            raise error(
                f"a value that {self.name} closes over is being differentiated, but vjp= gives"
                " cotangents for arguments only. Pass it as an argument.",
                self.source,
            )
        kept = outputs if by_hand else []

        def flat(*arrays: Any) -> list[Any]:
            rest = iter(arrays[count + len(kept) :])
            cts = [
                next(rest) if _is_inexact(a) else np.zeros(a.shape, jax.dtypes.float0)
                for a in self.out_types
            ]
            if by_hand:
                return self._given_vjp(
                    arrays[:count], arrays[count : count + len(kept)], cts, wanted
                )
            return self._automatic_vjp(arrays[:count], cts, wanted)

        types = [self.in_types[i] for i in wanted]
        results = dict(
            zip(
                wanted,
                self._bind(f"vjp of {self.name}", flat, [*operands, *kept, *given], types),
                strict=True,
            )
        )
        return tuple(map(results.get, range(count)))

    def _automatic_vjp(
        self, operands: Sequence[Any], cotangents: list[Any], wanted: list[int]
    ) -> list[Any]:
        def partial(*varied: Any) -> list[Any]:
            chosen = dict(zip(wanted, varied, strict=True))
            return jax.tree.leaves(self._apply(*(chosen.get(i, x) for i, x in enumerate(operands))))

        try:
            return list(jax.vjp(partial, *(operands[i] for i in wanted))[1](cotangents))
        except jax.errors.JAXTypeError as cause:
            raise error(
                f"JAX cannot differentiate {self.name}, which is not JAX code throughout. Give"
                " nojit its derivative with vjp=lambda args, out, cotangent: ...",
                self.source,
            ) from cause

    def _given_vjp(
        self,
        operands: Sequence[Any],
        outputs: Sequence[Any],
        cotangents: list[Any],
        wanted: list[int],
    ) -> list[Any]:
        vjp = self.python(list(operands[: self.closed_over]))[1]
        args, _ = self._arguments(operands)
        results = vjp(args, self.out_tree.unflatten(outputs), self.out_tree.unflatten(cotangents))
        # Each array among the arguments, as its position in the operands.
        positions, _ = self._arguments([_Position(i) for i in range(len(operands))])
        found: dict[int, Any] = {}

        def collect(cotangent: Any, part: Any) -> None:
            if cotangent is None:
                ids = [p.index for p in jax.tree.leaves(part) if isinstance(p, _Position)]
                found.update(
                    {
                        i: np.zeros(self.in_types[i].shape, self.in_types[i].dtype)
                        for i in ids
                        if i in wanted
                    }
                )
            elif isinstance(part, _Position):
                found[part.index] = cotangent

        with contextlib.suppress(ValueError):
            if isinstance(results, tuple | list):
                jax.tree.map(collect, tuple(results), positions, is_leaf=lambda x: x is None)
        if not found.keys() >= set(wanted):
            raise error(
                "vjp= must return a tuple with a cotangent for each positional argument of"
                f" {self.name}, like {_describe(args)}, but it returned {_describe(results)}. An"
                " argument passed by keyword cannot be differentiated.",
                self.source,
            )
        chosen, types = [found[i] for i in wanted], [self.in_types[i] for i in wanted]
        return self._checked(
            chosen, jax.tree.structure([0] * len(wanted)), types, "vjp=", "its argument"
        )

    def _checked(
        self, results: Any, tree: Any, types: Sequence[Aval], who: str, claim: str
    ) -> list[Any]:
        leaves, found = jax.tree.flatten(results)
        if found == tree and all(map(_fits, leaves, types)):
            # NumPy results are copied, because a device may use their memory as it is.
            return [
                x if isinstance(x, jax.Array) and x.dtype == a.dtype else np.array(x, a.dtype)
                for x, a in zip(leaves, types, strict=True)
            ]
        raise error(
            f"{who} returned {_describe(results)}, but {claim} says"
            f" {_describe(tree.unflatten(types))}. Make the two agree.",
            self.source,
        )


@dataclasses.dataclass(frozen=True)
class _Position:
    index: int


def _canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def _is_inexact(aval: Aval) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jnp.inexact)


def _fits(x: Any, aval: Aval) -> bool:
    """NumPy's 64-bit results narrow as JAX's arguments do, and a Python number fits its kind."""
    if _is_array(x):
        return x.shape == aval.shape and aval.dtype in (x.dtype, _canonical(x.dtype))
    return (
        isinstance(x, int | float | complex)
        and not aval.shape
        and jnp.result_type(x, aval.dtype) == aval.dtype
    )


class _Text(str):
    __repr__ = str.__str__


def _describe(tree: Any) -> str:
    def leaf(x: Any) -> Any:
        return (
            _Text(f"{x.dtype}{list(x.shape)}") if hasattr(x, "shape") and hasattr(x, "dtype") else x
        )

    return repr(jax.tree.map(leaf, tree))
