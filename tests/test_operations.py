"""The table of operations agrees with the installed JAX."""

import jax
import jax.extend.core.primitives
import jax.numpy as jnp
from jax import lax

from devplace._core import operations


def test_every_public_primitive_has_a_row():
    modules = jax.extend.core.primitives, lax, lax.linalg
    found = [x for module in modules for x in vars(module).values()]
    names = {x.name for x in found if isinstance(x, jax.extend.core.Primitive)}
    assert len(names) > 150
    assert [name for name in names if not operations.has_row(name)] == []


def test_an_unknown_primitive_is_left_alone():
    row = operations.of("from a library")
    assert (row.kind, row.is_light, row.aligned) == (operations.Kind.OPAQUE, False, None)


def test_a_product_with_a_shared_factor_can_be_sliced_along_its_batch():
    (eqn,) = jax.make_jaxpr(jnp.dot)(jnp.ones((5, 3)), jnp.ones(3)).eqns
    assert operations.alignments(eqn) == [(0, None, 0)]
    assert operations.of("dot_general").flops(eqn) == 2 * 5 * 3
