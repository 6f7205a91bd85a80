from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import X, assert_same, away, callbacks, in_child, normal, refused, total

import devplace


@devplace.on("cpu")
def block(x):
    y = jax.nn.relu(jnp.linalg.pinv(x))
    z = lax.fori_loop(0, 2, lambda _, c: jnp.sin(c), y @ jnp.asarray(x))
    return jax.nn.softplus(jnp.where(z > 0, z, jnp.zeros(3)) + lax.stop_gradient(y))


@pytest.mark.parametrize(
    "transform, crossings",
    [
        (lambda f: f, 1),
        (jax.jacfwd, 1),
        (lambda f: lambda x: jax.vmap(f)(x[None]), 1),
        (lambda f: jax.grad(total(f)), 2),
        (lambda f: jax.grad(total(jax.jit(f))), 2),
        (lambda f: lambda x: lax.while_loop(lambda c: c[0, 0] > 9, f, x), 1),
    ],
)
def test_a_block_is_one_crossing_each_way(transform, crossings):
    assert callbacks(transform(lambda x: jnp.tanh(block(jnp.tanh(x)))), normal(3, 3)) == crossings


def test_only_what_is_used_comes_back():
    jaxpr = jax.make_jaxpr(block)(normal(3, 3))
    assert [(eqn.primitive.name, len(eqn.outvars)) for eqn in jaxpr.eqns] == [("placed", 1)]


def test_no_callback_where_the_target_is_home(cpu):
    assert callbacks(away, jax.device_put(X, cpu)) == 0
    assert callbacks(lambda x: (away(x), x)[1], X) == 0


def test_a_cpu_program_can_reach_the_accelerator(xla, cpu):
    y = jax.jit(lambda x: devplace.on("default")(jnp.tanh)(x) + 1)(jax.device_put(X, cpu))
    assert_same(y, np.tanh(X) + 1)
    assert xla.at_home() and y.device == cpu


def test_one_accelerator_cannot_reach_another():
    if jax.device_count() < 2:
        pytest.skip("needs two accelerators")
    with refused("cannot reach .*:1.*devplace.jit"):
        jax.jit(devplace.on("gpu:1")(jnp.sin))(X)


def test_export_is_refused():
    with refused("exported.*Export each part"):
        jax.export.export(jax.jit(away), platforms=["cuda"])(X)
    assert "log_plus_one" in jax.export.export(jax.jit(away), platforms=["cpu"])(X).mlir_module()


def test_lowering_for_cuda_uses_its_callback_and_keeps_the_svd_out():
    f = jax.jit(lambda x: jnp.linalg.qr(devplace.on("cpu")(jnp.linalg.pinv)(x)))
    with mock.patch("jax._src.interpreters.mlir.ModuleContext.get_backend"):
        text = f.trace(normal(3, 3)).lower(lowering_platforms=("cuda",)).as_text()
    assert "python_gpu_callback" in text and "geqrf" in text and "gesvd" not in text


def queue_many_calls():
    pinv = devplace.on("cpu")(jnp.linalg.pinv)
    in_python = devplace.nojit(lambda x: pinv(x))
    f = jax.jit(lambda x: pinv(x) + in_python(x))
    for caller in ("default", "cpu:1"):
        x = devplace.transfer(normal(64, 7, 16), caller)
        with ThreadPoolExecutor(3) as pool:
            for batch in pool.map(lambda x: [f(x) for _ in range(45)], [x] * 3):
                assert_same(batch[-1], 2 * np.linalg.pinv(np.asarray(x)), 1e-3)


@pytest.mark.slow
def test_no_deadlock_with_a_long_queue():
    in_child(queue_many_calls)


def test_a_transpose_between_two_regions_does_not_part_them():
    def f(x):
        with devplace.on("cpu"):
            y = jnp.log1p(x)
        y = y.T
        with devplace.on("cpu"):
            return jnp.sin(y)

    assert callbacks(f, normal(2, 3)) == 1
