"""What passes from a region's forward pass to its backward pass, and where it waits."""

import gc
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import SVD, X, assert_same, callbacks, live_bytes, normal, refused, total, unplaced

import devplace
from devplace._cli import demo
from devplace._split.cut.steps import Repeat, Run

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
@pytest.mark.quick_every(len(GRADIENTS))
def test_large_residuals_and_private_dtypes_never_go_home(name, grad):
    f = grad(around(KEPT_AWAY[name]))
    assert crossings(f, X) == [(16, 16), (32, 16)]
    with jax.enable_x64(name == "float64"):
        want = jax.jit(jax.grad(around(KEPT_AWAY[name], unplaced)))(X)
    assert_same(jax.jit(f)(X), want)


@pytest.mark.slow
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


def test_a_devplace_jit_inside_a_plain_one_sends_no_history():
    assert crossings(devplace.jit(jax.grad(around(long_loop))), X) == [(16, 16), (32, 16)]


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


@pytest.mark.slow
@pytest.mark.parametrize("second", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_of_what_is_computed_again(second):
    def f(on):
        return second(jax.grad(jax.jit(around(KEPT_AWAY["table"], on))))

    assert_same(jax.jit(f(devplace.on))(X), f(unplaced)(X))


WS, H = normal(11, 128, 128) / 12, normal(130, 128)
PARKED = {
    "jit of grad": lambda f: devplace.jit(jax.grad(f, (0, 1))),
    "grad of jit": lambda f: jax.grad(devplace.jit(f), (0, 1)),
}
each_order = pytest.mark.parametrize("run", PARKED.values(), ids=PARKED)
parking = devplace.on("home", residuals="cpu")


def fetch(x):
    return devplace.transfer(x, "default")


def same(x):
    return x


def scanned(ws, h, place=same, fetch=same):
    layer = place(lambda h, w: jnp.tanh(h @ fetch(w).T))
    return lax.scan(lambda h, w: (layer(h, w), None), h, ws)[0].sum()


def unrolled(ws, h, place=same, fetch=same):
    for w in ws:
        h = place(lambda h, w: jnp.tanh(h @ fetch(w).T))(h, w)
    return h.sum()


NETWORKS = {
    "each trip": lambda ws, h: scanned(ws, h, parking),
    "the whole scan": parking(scanned),
    "a checkpoint": lambda ws, h: scanned(ws, h, lambda f: parking(jax.checkpoint(f))),
}


@each_order
@pytest.mark.parametrize("name", NETWORKS)
def test_a_scan_stacks_its_activations_on_the_cpu_and_not_its_weights(name, run, xla, home):
    got = run(NETWORKS[name])(WS, H)
    assert home not in xla.where("11x130x128xf32")
    assert xla.where("11x128x128xf32") == xla.where("stablehlo.dot_general") == {home}
    assert all(g.devices() == {home} and not g.committed for g in got)
    assert_same(got, jax.grad(scanned, (0, 1))(WS, H))


def test_a_trip_is_one_segment_each_way_and_fetched_weights_are_not_parked(home):
    def network(ws, h):
        def layer(h, w):
            w = fetch(w)
            return jnp.sin(jnp.sin(h @ w) @ w.T), None

        return lax.scan(layer, h, ws)[0].sum()

    plan = devplace.jit(jax.grad(parking(network), 1)).plan(devplace.transfer(WS, "cpu"), H)
    assert [t.aval.shape for t in plan.transfers if t.end.is_cpu] == [H.shape] * 2
    loops = [step.body.steps for step in plan.main.steps if isinstance(step, Repeat)]
    runs = [[step.site for step in steps if isinstance(step, Run)] for steps in loops]
    assert [sum(site.devices == (home,) for site in sites) for sites in runs] == [1, 1]


@pytest.mark.slow
@each_order
@pytest.mark.parametrize("layer", [parking, lambda f: parking(jax.checkpoint(f)), devplace.jit])
def test_weights_stream_through_a_layer_that_is_a_program_of_its_own(layer, run, xla, home):
    ws = devplace.transfer(WS, "cpu")
    xla.forget()
    got = run(lambda ws, h: scanned(ws, h, layer, fetch))(ws, H)
    assert xla.on_cpu("11x128x128xf32")
    assert_same(got, jax.grad(scanned, (0, 1))(WS, H))


def test_each_activation_is_parked_once_and_arguments_are_not():
    plan = devplace.jit(jax.grad(parking(unrolled), 1)).plan([*WS], H)
    moves = [(t.end.is_cpu, t.aval.shape) for t in plan.transfers]
    assert moves == [(True, H.shape)] * 11 + [(False, H.shape)] * 11


@pytest.mark.parametrize("inner", [same, jax.jit], ids=["block", "jit"])
def test_parked_activations_come_back_one_at_a_time(inner, home):
    def peak(depth):
        f = devplace.jit(jax.grad(lambda w, h: inner(parking(unrolled))([w] * depth, h), 1))
        return f.plan(WS[0], H).peak_bytes[home]

    assert peak(6) == peak(12)


def test_elementwise_residuals_are_made_again_from_one():
    plan = devplace.jit(jax.grad(lambda h: total(parking(jax.nn.gelu))(h @ WS[0]))).plan(H)
    assert [t.aval.shape for t in plan.transfers] == [H.shape] * 2


@pytest.mark.parametrize("run", [same, devplace.jit], ids=["eager", "devplace.jit"])
def test_a_pullback_holds_its_activations_on_the_cpu(run, home):
    def on_device():
        gc.collect()
        found = jax.live_arrays(home.client)
        return sum(x.nbytes for x in found if x.sharding.memory_kind == "device")

    ws = [*WS[:3]]
    before = on_device()
    _, pullback = jax.vjp(run(lambda ws, h: parking(unrolled)(ws, h + 1)), ws, H)
    assert on_device() - before < 1000
    got = pullback(1.0)
    assert all(g.devices() == {home} for g in jax.tree.leaves(got))
    assert_same(got, jax.grad(lambda ws, h: unrolled(ws, h + 1), (0, 1))(ws, H))


@each_gradient
def test_a_plain_jit_cannot_park(grad, cpu):
    f = grad(total(lambda x: jnp.tanh(parking(jnp.sin)(x))))
    with refused("residuals cannot wait on cpu.*orchestrate.*devplace.jit"):
        jax.jit(f)(X)
    assert_same(jax.jit(f)(jax.device_put(X, cpu)), np.cos(X) / np.cosh(np.sin(X)) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize("second", [jax.jacfwd, jax.jacrev])
def test_second_derivatives_of_a_region_that_parks(second):
    def f(place):
        return second(jax.grad(total(lambda x: jnp.tanh(place(lambda y: jnp.sin(y) * y)(x * x)))))

    assert_same(devplace.jit(f(parking))(X), f(same)(X))


@pytest.mark.parametrize("place", [same, parking], ids=["fetched", "also parked"])
@pytest.mark.parametrize("network", [scanned, unrolled])
@pytest.mark.quick_every(3)
def test_a_pullback_that_leaves_devplace_jit_holds_no_fetched_weights(network, place, xla, home):
    ws = devplace.transfer(np.asarray(WS) if network is scanned else [*np.asarray(WS)[:3]], "cpu")
    f, h = devplace.jit(lambda ws, h: network(ws, h, place, fetch)), H[:1]
    xla.forget()

    def held():  # The pullback may have a second array for the buffer of `ws`.
        at_home, on_cpu = live_bytes(home.client), jax.live_arrays("cpu")
        whole = (x for x in on_cpu if len(x.devices()) == 1)
        return at_home + sum({x.unsafe_buffer_pointer(): x.nbytes for x in whole}.values())

    before = held()
    _, pullback = jax.vjp(f, ws, h)
    assert held() - before < WS.nbytes / len(WS)
    got = pullback(1.0)
    assert home not in xla.where("11x128x128xf32")
    assert_same(got, jax.grad(network, (0, 1))(jax.device_get(ws), h))
