"""How `jet`, `sparsify` and `jax.debug_key_reuse` treat devplace's primitives.

As in `rules`, the transformation is applied to the program inside a region, and the result is a
region with the same tag.

    jet.jet(on("cpu")(f), primals, series)     # The whole series is computed on the CPU.
    sparse.sparsify(on("cpu")(f))(matrix)      # So is the sparse product.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from devplace._compat import experimental, jaxprs, sources
from devplace._compat.types import Array, Eqn, Primitive
from devplace._core.primitives import anchor_p, placed_p, transfer_p
from devplace._core.program import Program
from devplace._on.returns import fetch_p, return_p

_MOVES = transfer_p, return_p, fetch_p


def _transformed(program: Program, name: str, fun: Callable[..., Any], *args: Any) -> Any:
    """`fun(*args)`, run as a program like the given one. Arguments and results are pytrees."""
    leaves, tree = jax.tree.flatten(args)
    types = tuple(map(jax.typeof, leaves))

    def build() -> tuple[Program, Any]:
        jaxpr, out_tree = jaxprs.trace_trees(fun, tree, types)
        return program.derive(jaxpr, [all(program.left_in_place)] * len(jaxpr.outvars)), out_tree

    derived, out_tree = program.memo((name, tree, types), build)
    return out_tree.unflatten(derived(*leaves))


def _register_jet(jet: Any) -> None:
    def of_region(primals: Sequence[Array], series: Any, *, program: Program, **_: object) -> Any:
        whole = functools.partial(jaxprs.evaluate, program.jaxpr)
        expand = functools.partial(jet.jet, whole, factorial_scaled=False)
        return _transformed(program, "jet", expand, primals, series)

    def of_move(primitive: Primitive, primals: Sequence[Array], series: Any, **params: Any) -> Any:
        def move(x: Array) -> Array:
            return primitive.bind(x, *primals[1:], **params)

        return move(primals[0]), [*map(move, series[0])]

    jet.jet_rules[placed_p] = of_region
    jet.jet_rules[anchor_p] = lambda primals, _: (anchor_p.bind(*primals), jet.zero_series)
    jet.jet_rules.update({move: functools.partial(of_move, move) for move in _MOVES})


def _register_sparse(sparse: Any) -> None:
    def of_region(env: object, *operands: object, program: Program, **_: object) -> Any:
        whole = sparse.sparsify(functools.partial(jaxprs.evaluate, program.jaxpr))
        args = sparse.spvalues_to_arrays(env, operands)
        return sparse.arrays_to_spvalues(env, _transformed(program, "sparsify", whole, *args))

    def of_move(primitive: Primitive, env: object, *operands: object, **params: Any) -> Any:
        matrix, *beside = sparse.spvalues_to_arrays(env, operands)
        moved = jax.tree.map(lambda x: primitive.bind(x, *beside, **params), matrix)
        return sparse.arrays_to_spvalues(env, [moved])

    for table in (sparse.sparse_rules_bcoo, sparse.sparse_rules_bcsr):
        table[placed_p] = of_region
        table.update({move: functools.partial(of_move, move) for move in _MOVES})


def _register_key_reuse(checker: Any) -> None:
    uses_no_key = checker.KeyReuseSignature()

    def of_region(eqn: Eqn) -> object:
        jaxpr = eqn.params["program"].jaxpr
        # A backward pass may draw a forward pass's numbers again, as it does under `checkpoint`.
        if any(sources.passes(e.source_info.name_stack)[0] for e in (eqn, *jaxpr.eqns)):
            return uses_no_key
        # The checker would count the keys that the program closes over among its operands.
        signature, count = checker.jaxpr_type_signature(jaxpr), len(eqn.invars)
        return checker.KeyReuseSignature(
            *(sink for sink in signature.sinks if sink.idx < count),
            *(forward for forward in signature.forwards if forward.in_idx < count),
            *signature.sources,
        )

    table = checker.key_reuse_signatures
    table[placed_p] = checker.dynamic_key_reuse_signature(of_region)
    table[anchor_p] = uses_no_key
    table.update(dict.fromkeys(_MOVES, checker.KeyReuseSignature(checker.Forward(0, 0))))


experimental.when_in_use(experimental.JET, _register_jet)
experimental.when_in_use(experimental.SPARSE, _register_sparse)
experimental.when_in_use(experimental.KEY_REUSE, _register_key_reuse)
for _primitive in (placed_p, *_MOVES):
    experimental.watch(_primitive)
