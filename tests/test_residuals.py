"""What passes from a region's forward pass to its backward pass, and where it waits."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import SVD, X, assert_same, callbacks, normal, total, unplaced

import devplace
from devplace._cli import demo

TABLE = np.random.default_rng(0).random((397, 31), np.float32)

GRADIENTS = {
    "of the block": jax.grad,
    "of a jit": lambda f: jax.grad(jax.jit(f)),
    "of a scan": lambda f: jax.grad(lambda x: lax.map(f, x[None]).sum()),
}
each_gradient = pytest.mark.parametrize("grad", GRADIENTS.values(), ids=GRADIENTS)


def crossings(f, *args):
    """For each host callback under a plain `jax.jit`, the bytes that it takes and gives."""
    text = jax.jit(f).lower(*args).as_text()
    types = re.findall(r"custom_call @\w*callback.* : \((.*)\) -> (.*)", text)

    def size(types):
        found = re.findall(r"tensor<([\dx]*)[a-z]+(\d+)>", types)
        return sum(math.prod(map(int, s.split("x")[:-1])) * max(int(b) // 8, 1) for s, b in found)

    return sorted((size(given), size(back)) for given, back in types)


def around(region, on=devplace.on):
    return lambda x: jnp.tanh(on("cpu")(region)(jnp.tanh(x))).sum()


def compiled(xla, pattern):
    return sum(len(re.findall(pattern, text)) for _, text in xla.modules)


@each_gradient
def test_the_demo_sends_its_input_and_output_again_and_nothing_else(grad):
    x = jax.ShapeDtypeStruct(demo.SHAPE, np.float32)
    n = 4 * math.prod(demo.SHAPE)
    assert crossings(grad(around(jnp.linalg.pinv)), x) == [(n, n), (3 * n, n)]


@each_gradient
def test_a_decomposition_is_not_computed_twice(grad, xla):
    region, x = lambda x: jnp.linalg.svd(x, compute_uv=False), normal(5, 3)
    got = jax.jit(grad(around(region)))(x)
    assert compiled(xla, f"custom_call @lapack_s({SVD})") == 1
    assert_same(got, jax.grad(around(region, unplaced))(x))


def long_loop(u):
    return lax.scan(lambda u, _: (jnp.sin(u) + 0.1, None), u, length=1009)[0]


def in_float64(x):
    with jax.enable_x64(True):
        return jnp.linalg.inv(jnp.diag(x.astype(jnp.float64)) + 1).sum(0).astype(jnp.float32)


@jax.custom_vjp
def saves_an_outer_product(x):
    return x * x


saves_an_outer_product.defvjp(
    lambda x: (x * x, x[:, None] * jnp.ones(5000)), lambda saved, g: (2 * g * saved.mean(1),)
)

KEPT_AWAY = {
    "table": lambda x: jnp.sin(TABLE * x[:, None, None]).mean((1, 2)),
    "history": long_loop,
    "float64": in_float64,
    "complex": lambda x: jnp.abs(jnp.fft.fft(x + jnp.arange(4.0))),
    "custom_vjp": saves_an_outer_product,
}


@each_gradient
@pytest.mark.parametrize("name", KEPT_AWAY)
def test_large_residuals_and_private_dtypes_never_go_home(name, grad):
    f = grad(around(KEPT_AWAY[name]))
    assert crossings(f, X) == [(16, 16), (32, 16)]
    with jax.enable_x64(name == "float64"):
        want = jax.jit(jax.grad(around(KEPT_AWAY[name], unplaced)))(X)
    assert_same(jax.jit(f)(X), want)


def test_many_modest_residuals_do_not_go_home_either():
    def region(a):
        for _ in range(20):
            a = jnp.linalg.inv(a) + 1
        return a

    assert crossings(jax.grad(around(region)), normal(16, 16)) == [(1024, 1024), (2048, 1024)]


def test_a_pullback_that_is_called_twice_gets_no_history():
    def twice(x):
        _, pullback = jax.vjp(around(lambda x: jnp.sin(x[:, None] * jnp.arange(999.0)).sum(1)), x)
        return pullback(pullback(1.0)[0].sum())

    assert crossings(twice, X) == [(16, 16), (32, 16), (32, 16)]


def test_a_constant_residual_needs_no_callback():
    def f(xs):
        return lax.map(around(jnp.linalg.inv), xs).sum()

    assert callbacks(jax.grad(f), normal(2, 3, 3)) == 2


@pytest.mark.parametrize(
    "run",
    [jax.grad, lambda f: devplace.jit(jax.grad(f)), lambda f: jax.grad(devplace.jit(f))],
    ids=["eager", "inside", "outside"],
)
def test_devplace_keeps_a_history_where_it_is_made(run, xla):
    run(around(long_loop))(X)
    assert compiled(xla, "stablehlo.sine") == compiled(xla, "stablehlo.cosine") == 1
    assert xla.on_cpu("1009x4xf32")


def test_an_effect_is_not_repeated():
    seen = []

    def region(x):
        scale = jax.experimental.io_callback(lambda: seen.append(1) or TABLE[:, 0], TABLE[:, 0])
        return jnp.sin(x[:, None] * scale).sum(1)

    got = jax.jit(jax.grad(around(region)))(X)
    jax.effects_barrier()
    assert seen == [1]
    assert_same(got, jax.grad(around(region, unplaced))(X))


def test_residuals_are_sent_to_another_backward_target_as_they_are(xla):
    region = devplace.on("cpu", backward="default")(long_loop)
    jax.jit(jax.grad(total(region)))(X)
    assert xla.on_cpu("stablehlo.sine") and xla.on_cpu("stablehlo.cosine")


@pytest.mark.parametrize("second", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_of_what_is_computed_again(second):
    def f(on):
        return second(jax.grad(jax.jit(around(KEPT_AWAY["table"], on))))

    assert_same(jax.jit(f(devplace.on))(X), f(unplaced)(X))
