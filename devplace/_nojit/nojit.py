"""`nojit`: ordinary Python between segments.

    y = jnp.tanh(nojit(f, result=x)(jnp.sin(x)))    # Segment 1, `f` on real arrays, segment 2.

This file checks the options. `uncompiled.py` makes the call, and `python.py` has its primitive.
"""

import functools
from collections.abc import Callable
from typing import Literal, ParamSpec, TypeAlias, TypedDict, TypeVar, Unpack, overload

import jax

from devplace._compat import jaxprs, traces
from devplace._core.errors import error
from devplace._core.program import Program
from devplace._nojit import derivatives
from devplace._nojit.python import VMAP_METHODS
from devplace._nojit.uncompiled import Call, Options, to_numpy
from devplace._on.on import refuse_lazy

P = ParamSpec("P")
R = TypeVar("R")

VmapMethod: TypeAlias = Literal["sequential", "sequential_unrolled", "expand_dims", "broadcast_all"]


class Keywords(TypedDict, total=False):
    """The keywords of `nojit`, for type checkers."""

    result: object
    vjp: Callable[..., object] | None
    jvp: Callable[..., object] | None
    vmap_method: VmapMethod
    numpy: bool


@overload
def nojit(fun: Callable[P, R], **keywords: Unpack[Keywords]) -> Callable[P, R]: ...
@overload
def nojit(**keywords: Unpack[Keywords]) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def nojit(
    fun: Callable[P, R] | None = None,
    *,
    result: object = None,
    vjp: Callable[..., object] | None = None,
    jvp: Callable[..., object] | None = None,
    vmap_method: VmapMethod = "sequential",
    numpy: bool = False,
) -> Callable[P, R] | Callable[[Callable[P, R]], Callable[P, R]]:
    """Call pure, ordinary Python from compiled code: NumPy, SciPy, or JAX that stays uncompiled.

    ```python
    solve = devplace.nojit(
        lambda b: spsolve(a, b),
        result=lambda b: b,
        vjp=lambda args, out, cotangent: (spsolve(a.T, cotangent),),
        numpy=True,
    )
    ```

    The function gets concrete arrays. Under `devplace.jit` it is a step between segments, and its
    exceptions are its own. It obeys an enclosing `on`. If it is JAX code, it has first derivatives
    in both modes without any rule.

    **Arguments:**

    - `result`: a pytree of `jax.ShapeDtypeStruct`, or a function of the abstract arguments that
        returns one. It can be left out where `fun` can be traced.
    - `vjp`: for reverse mode. `vjp(args, out, cotangent)` gives a tuple with a cotangent for each
        positional argument, where None means zero.
    - `jvp`: for forward mode. `jvp(args, out, tangents)` gets a tangent for each positional
        argument, and gives the tangent of `out`. If it is JAX code, it serves reverse mode too.
    - `vmap_method`: as in `jax.pure_callback`. By default `vmap` calls the function once for each
        example. With `"expand_dims"` or `"broadcast_all"` it makes one call, and the function and
        its rules get arguments with leading batch axes: of size 1 or of the batch's size,
        respectively, on those that are not batched.
    - `numpy`: give the function and its rules NumPy arrays. An argument that is a float64 NumPy
        array then arrives as it is, even where JAX would narrow it.
    """
    if vmap_method not in VMAP_METHODS:
        raise error(f"vmap_method= takes one of {VMAP_METHODS}, but got {vmap_method!r}.")
    for name, rule, last in ("vjp", vjp, "cotangent"), ("jvp", jvp, "tangents"):
        if not (rule is None or callable(rule)):
            raise error(f"{name}= takes a function of (args, out, {last}), but got {rule!r}.")
    options = Options(result, vjp, jvp, vmap_method, numpy)

    def decorate(fun: Callable[P, R]) -> Callable[P, R]:
        refuse_lazy(fun, "nojit")

        @functools.wraps(fun, updated=())
        def uncompiled(*args: P.args, **kwargs: P.kwargs) -> R:
            if traces.is_eager() and result is None:
                args, kwargs = to_numpy((args, kwargs)) if numpy else (args, kwargs)
                return fun(*args, **kwargs)
            call, operands = Call.of(fun, options, args, kwargs)
            jaxpr = jaxprs.trace(derivatives.differentiable(call), [*map(jax.typeof, operands)])
            program = Program(jaxpr, call.name)
            return call.out_tree.unflatten(program(*operands))

        return uncompiled

    return decorate if fun is None else decorate(fun)
