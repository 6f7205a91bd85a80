"""What the stand-in can lower and compile: the CPU's rules, less what a real backend lacks."""

import dataclasses
import functools
import re
import types
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.interpreters.mlir
import numpy as np
from jax import lax
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters.mlir import i32_attr
from jax.interpreters.xla import Backend

from devplace._compat.private import callback, mlir
from devplace._compat.standin import identity
from devplace._compat.standin.identity import NAME

MISSING_ON_CUDA = {"schur", "hessenberg"}
MISSING_ON_METAL = MISSING_ON_CUDA | set(
    "cholesky eig eigh geqp3 geqrf householder_product lu ormqr svd triangular_solve tridiagonal"
    " tridiagonal_solve debug_callback debug_print".split()
)

# Without a platform's own rule, JAX lowers some decompositions to operations that it expects the
# compiler to expand. So those fail when they are compiled, as the dtypes do.
_REJECTED_BY_METAL = re.compile(
    r"(?<=[<x])f64(?=>)|complex<f\d+>|stablehlo\.(cholesky|triangular_solve)"
    r"|(?<=custom_call @)(lapack_\w+|Qr|ProductOfElementaryHouseholderReflectors)\b"
)


class _LateRules(dict[Any, Any]):
    """The stand-in's lowering rules. A library that is imported later adds rules of its own.

    If it gives a primitive one for CUDA, the stand-in has that primitive too, by the CPU's rule.
    """

    def __missing__(self, primitive: Any) -> Any:
        tables = mlir._platform_specific_lowerings
        if primitive not in tables["cuda"] or primitive.name in MISSING_ON_CUDA:
            raise KeyError(primitive)
        return tables["cpu"][primitive]

    def __contains__(self, primitive: object) -> bool:
        return self.get(primitive) is not None

    def get(self, primitive: Any, default: Any = None) -> Any:
        try:
            return self[primitive]
        except KeyError:
            return default


def borrow_lowerings(without: Collection[str]) -> None:
    tables = mlir._platform_specific_lowerings
    borrowed = {p: rule for p, rule in tables["cpu"].items() if p.name not in without}
    kind = _LateRules if without == MISSING_ON_CUDA else dict
    tables[NAME] = kind(tables[NAME] | borrowed)
    mlir._platforms_with_donation.append(NAME)


def borrow_callbacks(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Lower host callbacks as the CPU does, with each function passed through `wrap`."""
    real = callback.emit_python_callback
    # JAX checks that the backend matches the platform, and has no other use for it here.
    as_cpu = {"platforms": ("cpu",), "backend": types.SimpleNamespace(platform="cpu")}

    def emit(ctx: Any, fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if tuple(ctx.module_context.platforms) == (NAME,):
            ctx, fun = ctx.replace(module_context=ctx.module_context.replace(**as_cpu)), wrap(fun)
        return real(ctx, fun, *args, **kwargs)

    callback.emit_python_callback = jax.interpreters.mlir.emit_python_callback = emit  # type: ignore[assignment]


def round_products_as_tf32() -> None:
    """At default precision, keep ten bits of each float32 operand's mantissa."""
    table = mlir._platform_specific_lowerings[NAME]
    for primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
        entry = table[primitive]
        table[primitive] = dataclasses.replace(entry, rule=functools.partial(_as_tf32, entry.rule))


def _as_tf32(rule: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
    defaults = None, (lax.Precision.DEFAULT,) * 2, lax.DotAlgorithmPreset.DEFAULT
    if params["precision"] in defaults and all(a.dtype == np.float32 for a in ctx.avals_in):
        exponent, mantissa = i32_attr(8), i32_attr(10)
        operands = tuple(stablehlo.reduce_precision(x, exponent, mantissa) for x in operands)
    return rule(ctx, *operands, **params)


def reject_what_metal_lacks() -> None:
    """Fail as a plugin's compiler does: after JAX has lowered the program without complaint."""
    real = Backend.compile_and_load

    def compile_and_load(client: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if client is identity.client and (found := _REJECTED_BY_METAL.search(str(module))):
            raise jax.errors.JaxRuntimeError(
                f"UNIMPLEMENTED: the stand-in for Metal cannot compile {found[0]}."
            )
        return real(client, module, *args, **kwargs)

    Backend.compile_and_load = compile_and_load
