"""One call of a `nojit` function, as a function from flat arrays to flat arrays.

call, operands = Call.of(f, options, ({"x": x}, "label"), {})    # `operands` is [x].
call.apply(operands)                                             # f({"x": x}, "label")
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from devplace._compat.types import AnyArray, Array, Aval, Tree
from devplace._core import avals
from devplace._core.context import Context
from devplace._core.errors import Source, error
from devplace._format import words
from devplace._nojit import closures
from devplace._nojit.python import Flat, Function

T = TypeVar("T")


class Options(NamedTuple):
    """The keyword arguments of `nojit`."""

    result: object
    vjp: Callable[..., object] | None
    jvp: Callable[..., object] | None
    vmap_method: str
    numpy: bool


class UserCode(NamedTuple):
    """The user's objects, any of which may hold tracers."""

    fun: Callable[..., object]
    vjp: Callable[..., object] | None
    jvp: Callable[..., object] | None
    others: dict[int, object]
    """The leaves of the arguments that are not operands, by position."""


@dataclasses.dataclass(frozen=True)
class Call:
    """Its operands are the tracers in the user's objects, and then the array arguments."""

    name: str
    source: Source
    template: closures.Template[UserCode]
    context: Context
    vmap_method: str
    numpy: bool
    rules: frozenset[str]
    """Which of "jvp" and "vjp" the user gave."""
    in_tree: Tree
    in_types: Sequence[Aval]
    out_tree: Tree
    out_types: Sequence[Aval] = ()

    @classmethod
    def of(
        cls,
        fun: Callable[..., object],
        options: Options,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> tuple["Call", list[Array]]:
        """The call and its operands."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        is_operand = (is_array(x) and not (options.numpy and _would_narrow(x)) for x in leaves)
        others = {i: leaves[i] for i, flag in enumerate(is_operand) if not flag}
        code = UserCode(fun, options.vjp, options.jvp, others)
        tracers, template = closures.lift(code)
        operands = [*tracers, *(x for i, x in enumerate(leaves) if i not in others)]
        call = cls(
            name=words.name_of(fun),
            source=Source.here(),
            template=template,
            context=Context.of_trace(),
            vmap_method=options.vmap_method,
            numpy=options.numpy,
            rules=frozenset(name for name in ("jvp", "vjp") if getattr(code, name) is not None),
            in_tree=tree,
            in_types=[jax.typeof(x) for x in operands],
            out_tree=jax.tree.structure(None),
        )
        if template.hides_tracer:
            raise call._hidden_tracer()
        return call._returning(options.result), operands

    @property
    def closed_over(self) -> int:
        return len(self.template.holes)

    def _hidden_tracer(self) -> Exception:
        return error(
            f"{self.name} uses a traced value that nojit cannot pass in, such as a global or an"
            " attribute of a class that a method reads. Make that array an argument.",
            self.source,
        )

    def code(self, operands: Sequence[object]) -> UserCode:
        return self.template.fill(operands[: self.closed_over])

    def arguments(
        self, others: Mapping[int, object], operands: Sequence[object], sizes: tuple[int, ...] = ()
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """The positional and keyword arguments, under batch axes of these sizes."""
        arrays = iter(operands[self.closed_over :])
        axes = sizes if self.vmap_method == "broadcast_all" else (1,) * len(sizes)

        def other(x: object) -> object:
            is_kept_wide = isinstance(x, np.ndarray | np.generic) and is_array(x)
            return np.broadcast_to(x, axes + np.shape(x)) if axes and is_kept_wide else x  # type: ignore[call-overload]

        leaves = range(self.in_tree.num_leaves)
        return self.in_tree.unflatten(
            other(others[i]) if i in others else next(arrays) for i in leaves
        )

    def handed_over(self, tree: T) -> T:
        """Arrays as the user's code is to get them."""
        return to_numpy(tree) if self.numpy else tree

    def apply(self, operands: Sequence[object], sizes: tuple[int, ...] = ()) -> object:
        operands = self.handed_over(operands)
        code = self.code(operands)
        args, kwargs = self.arguments(code.others, operands, sizes)
        try:
            return code.fun(*args, **kwargs)
        except jax.errors.UnexpectedTracerError as cause:
            raise self._hidden_tracer() from cause

    def function(self, name: str, flat: Flat) -> Function:
        def captured() -> list[Array]:
            return [x for ref in self.template.arrays if (x := ref()) is not None]

        def noting_changes(sizes: tuple[int, ...], args: Sequence[AnyArray]) -> Sequence[AnyArray]:
            with self.template.running():
                return flat(sizes, args)

        how = self.context, self.vmap_method, self.closed_over
        return Function(name, self.source, noting_changes, captured, *how)

    def forward(self, *operands: Array) -> list[Array]:
        def flat(sizes: tuple[int, ...], arrays: Sequence[AnyArray]) -> list[AnyArray]:
            results, expected = self.apply(arrays, sizes), (self.out_tree, self.out_types, sizes)
            return self.checked(results, *expected, self.name, "result=")

        return self.function(self.name, flat).bind(operands, self.out_types)

    def _returning(self, result: object) -> "Call":
        """This call, with the types of its results."""
        abstract = [*map(_abstract, self.in_types)]
        is_typed = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(result))
        if result is None:
            result = self._infer(abstract)
        elif callable(result) and not is_typed:
            args, kwargs = self.arguments(self.code(abstract).others, abstract)
            result = result(*args, **kwargs)
        leaves, tree = jax.tree.flatten(result)
        leaves = [jax.typeof(x) if isinstance(x, int | float | complex) else x for x in leaves]
        if not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in leaves):
            raise error(f"result= must give a pytree of jax.ShapeDtypeStruct, but gave {result!r}.")
        return dataclasses.replace(self, out_tree=tree, out_types=[*map(_type_of, leaves)])

    def _infer(self, abstract: Sequence[jax.ShapeDtypeStruct]) -> object:
        try:
            with self.template.running():
                return jax.eval_shape(lambda *operands: self.apply(operands), *abstract)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as cause:
            raise error(
                f"{self.name} cannot be traced, so nojit cannot tell what it returns. Say so with"
                " result=jax.ShapeDtypeStruct(shape, dtype), or result=lambda x: x if it is like x."
            ) from cause

    def checked(
        self,
        results: object,
        tree: Tree,
        types: Sequence[Aval],
        sizes: tuple[int, ...],
        who: str,
        claim: str,
    ) -> list[AnyArray]:
        """The leaves of what the user's code returned, which must have these types when batched."""
        leaves, found = jax.tree.flatten(results)
        wanted = [jax.core.ShapedArray((*sizes, *a.shape), a.dtype) for a in types]
        if found == tree and all(map(_fits, leaves, wanted)):
            # NumPy results are copied, because a device may use their memory as it is.
            return [
                x if isinstance(x, jax.Array) and x.dtype == a.dtype else np.array(x, a.dtype)
                for x, a in zip(leaves, wanted, strict=True)
            ]
        batch = f", with the batch axes of vmap_method={self.vmap_method!r}," if sizes else ""
        raise error(
            f"{who} returned {describe(results)}, but {claim}{batch} says"
            f" {describe(tree.unflatten(wanted))}. Make the two agree.",
            self.source,
        )


def is_array(x: object) -> bool:
    is_numeric = isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSUMm"
    return is_numeric or isinstance(x, jax.Array)


def to_numpy(tree: T) -> T:
    """These are copies, since much of SciPy refuses an array that is read-only."""

    def convert(x: object) -> object:
        return np.array(x) if isinstance(x, jax.Array) and not avals.is_key(jax.typeof(x)) else x

    return jax.tree.map(convert, tree)


def _canonical(dtype: np.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)  # type: ignore[return-value]


def _would_narrow(x: AnyArray) -> bool:
    return not isinstance(x, jax.Array) and x.dtype != _canonical(x.dtype)


def _abstract(aval: Aval) -> jax.ShapeDtypeStruct:
    return avals.typed(aval, aval.sharding if any(aval.sharding.spec) else None)


def _type_of(x: jax.ShapeDtypeStruct) -> Aval:
    """Over a mesh's explicit axes, how an array is split is part of its type."""
    weak, sharding = getattr(x, "weak_type", False), getattr(x, "sharding", None)
    is_explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
    plain = jax.core.ShapedArray(tuple(x.shape), _canonical(x.dtype), weak_type=weak)
    return jax.typeof(avals.typed(plain, sharding if is_explicit else None))


def _fits(x: AnyArray, aval: Aval) -> bool:
    """NumPy's 64-bit results narrow as JAX's arguments do, and a Python number fits its kind."""
    if is_array(x):
        return x.shape == aval.shape and aval.dtype in (x.dtype, _canonical(x.dtype))
    is_number = isinstance(x, int | float | complex)
    return is_number and not aval.shape and jnp.result_type(x, aval.dtype) == aval.dtype


class _Unquoted(str):
    __repr__ = str.__str__


def describe(tree: object) -> str:
    """A pytree with each array as its type, such as `(float32[4], None)`."""

    def leaf(x: object) -> object:
        if hasattr(x, "shape") and hasattr(x, "dtype"):
            return _Unquoted(f"{x.dtype}{list(x.shape)}")
        return x

    return repr(jax.tree.map(leaf, tree))
