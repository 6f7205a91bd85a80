"""Under a budget, a product with few rows runs on the CPU beside its weights if that is quicker.

With many rows the weights are fetched, and of a stack of experts each is fetched at most once.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, normal

import devplace
from devplace._core import prices
from devplace._format import outlines
from devplace._split.cut.steps import Move, Repeat, walk

WIDTH, DEPTH, BF16 = 512, 6, jnp.bfloat16
MATRIX = 4 * WIDTH**2
KERNEL = "custom_call @devplace_dot"


@pytest.fixture(autouse=True)
def slow_link():
    with devplace.speeds(**prices.DESKTOP._asdict() | dict(link=1e9, latency=2e-5, cpu_memory=5e9)):
        yield


def matrix(seed, *lead):
    return np.asarray(normal(*lead, WIDTH, WIDTH, seed=seed)) / np.float32(WIDTH**0.5)


def quantized(w):
    return (w * 600).round().clip(-127, 127).astype("int8"), np.full(
        (*w.shape[:-2], 1, WIDTH), 1 / 600, "f"
    )


def unpacked(w):
    return jnp.multiply(*w) if isinstance(w, tuple) else w


def layer(h, w):
    return jnp.tanh(h @ unpacked(w))


def model(ws, h):
    for w in ws:
        h = layer(h, w)
    return h


def moved(plan):
    return plan.to_dict()["traffic"]["nbytes"]


def at_home(tree):
    """For each array but the small ones, which `place` leaves to NumPy."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return [x.devices() == {jax.devices()[0]} for x in arrays]


def products_on_cpu(plan):
    return sum(len(segment.kernels) for segment in plan.segments)


def crossings_in_loops(plan):
    loops = [step for step in plan.main.steps if isinstance(step, Repeat)]
    moves = [step for loop in loops for step in walk(loop.body.steps) if isinstance(step, Move)]
    return [transfer.nbytes for move in moves for transfer in move.transfers]


@pytest.mark.parametrize("store", [lambda w: w, quantized], ids=["float32", "int8"])
def test_the_first_layers_stay_home_and_a_token_crosses_twice(store, xla):
    ws, h = [store(matrix(i)) for i in range(4 * DEPTH)], normal(1, WIDTH)
    want, nbytes = jax.jit(model)(ws, h), sum(x.nbytes for x in jax.tree.leaves(ws))
    xla.forget()
    f = devplace.jit(model, max_bytes=nbytes // 2)
    ws, h = f.place(ws, h)
    assert_same(f(ws, h), want)
    plan, places = f.plan(ws, h), at_home(ws)
    assert places == sorted(places, reverse=True) and 1 / 4 <= np.mean(places) <= 1 / 2
    assert moved(plan) == 2 * h.nbytes and xla.on_cpu(KERNEL)
    assert plan.peak_bytes["cpu"] < nbytes * (1 - np.mean(places)) + MATRIX / 2
    assert "quicker beside the weights" in plan.explain()


def test_a_prompt_streams_and_a_token_does_not_from_one_placement():
    """The matrices are of three sizes, and are not read in the order of the arguments."""
    widths = [WIDTH, WIDTH, 2 * WIDTH, 2 * WIDTH] * 4 + [WIDTH]
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in itertools.pairwise(widths)]
    f = devplace.jit(lambda ws, h: model(ws[::-1], h), max_bytes=22 * MATRIX)
    ws, prompt = f.place(shapes[::-1], normal(64, WIDTH))
    away = [w for w in ws if w.sharding.device_set != {jax.devices()[0]}]
    streaming, token = f.plan(ws, prompt), f.plan(ws, prompt[:1])
    assert moved(streaming) == sum(4 * w.size for w in away) and not products_on_cpu(streaming)
    waiting = sum(site.is_cpu for site in token.starts)  # A token leaves room for some copies.
    assert 4 <= products_on_cpu(token) == waiting <= len(away) and len(token.transfers) <= 4


@pytest.mark.slow
def test_numpy_weights_are_copied_for_the_cpu_only_if_that_pays():
    ws, h = [matrix(i) for i in range(DEPTH)], normal(1, WIDTH)
    f = devplace.jit(
        lambda ws, h, n: lax.fori_loop(0, n, lambda _, h: model(ws, h), h),
        max_bytes=3 * MATRIX,
        static_argnums=2,
    )
    with devplace.speeds(link=2.5e9):
        assert [products_on_cpu(f.plan(ws, h, n)) > 0 for n in (1, 10)] == [False, True]


@pytest.mark.parametrize(
    "fun, figures",
    [
        (devplace.on("home")(model), {}),
        (lambda ws, h: model([devplace.transfer(w, "default") for w in ws], h), {}),
        (model, dict(link=400e9, latency=1e-6, cpu_memory=10e9)),
        (model, dict(cpu_flops=1e8)),
    ],
    ids=["an annotation", "fetches", "a fast link", "a slow CPU"],
)
@pytest.mark.quick_every(2)
def test_what_keeps_the_products_at_home(fun, figures):
    ws, h = devplace.transfer([matrix(i) for i in range(DEPTH)], "cpu"), normal(1, WIDTH)
    with devplace.speeds(**figures):
        plan = devplace.jit(fun, max_bytes=4 * MATRIX).plan(ws, h)
    devplace.testing.assert_runs_on(plan, "dot_general", "default")


@pytest.mark.slow
def test_the_price_is_that_of_the_stored_bytes():
    ws = devplace.transfer([quantized(matrix(i)) for i in range(DEPTH)], "cpu")
    with devplace.speeds(link=1e8, latency=0, cpu_memory=1e9):
        plan = devplace.jit(model, max_bytes=MATRIX).plan(ws, normal(1, WIDTH))
    stored = plan.to_dict()["arguments"]["on_the_cpu"]["nbytes"]
    assert stored > DEPTH * WIDTH**2 / 2
    assert plan.seconds == pytest.approx(stored / 1e9, rel=0.2)


@pytest.mark.slow
def test_work_does_not_follow_its_own_results():
    def f(x, h):
        return model([jnp.sin(x @ x.T + i) / 20 for i in range(DEPTH)][::-1], h)

    plan = devplace.jit(f, max_bytes=6 * MATRIX).plan(normal(WIDTH, 64), normal(1, WIDTH))
    devplace.testing.assert_runs_on(plan, "dot_general", "default")


def attend(h, w, cache, place):
    cache = cache.at[place].set(h @ w["keys"])
    shares = jax.nn.softmax(cache @ h, where=jnp.arange(len(cache)) <= place)
    return jnp.tanh((shares @ cache + h) @ w["out"] + w["bias"]), cache


def step(ws, caches, h, place):
    new = []
    for w, cache in zip(ws, caches, strict=True):
        h, cache = attend(h, w, cache, place)
        new.append(cache)
    return new, h[:8]


def decoder(length=64):
    bias = np.ones(WIDTH, "f")
    ws = [dict(keys=matrix(i), out=matrix(9 + i), bias=bias / (1 + i)) for i in range(DEPTH)]
    return ws, [np.zeros((length, WIDTH), "f") for _ in ws], normal(WIDTH)


@pytest.mark.parametrize("donated", [(), 1])
@pytest.mark.parametrize("length", [64, 512])
@pytest.mark.quick_every(4)
@devplace.speeds(latency=1e-4)
def test_a_cache_lives_with_its_layer(length, donated):
    (ws, caches, h), f = (
        decoder(length),
        devplace.jit(step, max_bytes=7 * MATRIX, donate_argnums=donated),
    )
    want, plans = caches, set()
    placed, caches, h, _ = f.place(ws, caches, h, jnp.int32(0))
    for place in jnp.arange(3):
        plans.add(f.plan(placed, caches, h, place))
        caches, y = f(placed, caches, h, place)
        want, wanted = jax.jit(step)(ws, want, h, place)
        assert_same((jax.device_get(caches), y), (jax.device_get(want), wanted))
    places = at_home([(w["keys"], c, w["out"]) for w, c in zip(placed, caches, strict=True)])
    assert places == sorted(places, reverse=True) and places[1] and not places[-2]
    assert len(plans) == 1 and moved(*plans) < 3 * h.nbytes


@devplace.speeds(latency=1e-4)
@pytest.mark.slow
def test_a_sampling_loop_moves_only_activations():
    def generate(ws, h):
        def advance(state, place):
            caches, y = step(ws, *state, place)
            return (caches, jnp.tile(y, WIDTH // 8)), y

        return lax.scan(advance, ([jnp.zeros((64, WIDTH))] * DEPTH, h), jnp.arange(9))[1]

    (ws, _, h), f = decoder(), devplace.jit(generate, max_bytes=7 * MATRIX)
    args = f.place(ws, h)
    assert_same(f(*args), jax.jit(generate)(ws, h), tol=1e-3)
    crossings = crossings_in_loops(f.plan(*args))
    assert 2 <= len(crossings) <= 4 and sum(crossings) < 3 * h.nbytes and any(at_home(args[0]))


@pytest.mark.parametrize("tokens, rows_at_home", [(1, False), (100, True)])
@pytest.mark.slow
def test_the_first_rows_of_a_stack_come_home_for_many_tokens(tokens, rows_at_home):
    def generate(ws, h):
        def token(h, _):
            return lax.scan(lambda h, w: (layer(h, w), None), h, ws)[0], h[0]

        return lax.scan(token, h, length=tokens)[1]

    ws, h, f = matrix(0, 2 * DEPTH), normal(WIDTH), devplace.jit(generate, max_bytes=6 * MATRIX)
    want, ws = jax.jit(generate)(ws, h), devplace.transfer(ws, "cpu")
    assert_same(f(ws, h), want, tol=1e-2, floor=1e-3)
    assert (moved(f.plan(ws, h)) >= 3 * MATRIX) == rows_at_home
    assert max(crossings_in_loops(f.plan(ws, h)), default=0) <= h.nbytes


def test_a_stack_that_waits_on_the_cpu_has_no_row_copied(cpu):
    def token(ws, h):
        return lax.scan(lambda h, w: (layer(h, w), None), h, ws)[0]

    ws = devplace.transfer(matrix(0, DEPTH), "cpu")
    plan = devplace.jit(token, max_bytes=2 * MATRIX).plan(ws, normal(WIDTH))
    assert moved(plan) < MATRIX and plan.peak_bytes[cpu] < ws.nbytes + MATRIX / 2


def test_weights_that_are_closed_over(xla):
    ws, h = [quantized(matrix(i)) for i in range(DEPTH)], normal(1, WIDTH)
    want = jax.jit(model)(ws, h)
    xla.forget()
    f = devplace.jit(lambda h: model(ws, h), max_bytes=MATRIX)
    assert_same(f(h), want)
    assert moved(f.plan(h)) == 2 * h.nbytes and xla.on_cpu(f"{KERNEL}_int8")


@pytest.mark.slow
def test_a_gradient_has_its_usual_values():
    ws, h = [matrix(i) for i in range(DEPTH)], normal(2, WIDTH)
    gradient = jax.grad(lambda ws, h: model(ws, h).sum(), (0, 1))
    got = devplace.jit(gradient, max_bytes=5 * MATRIX)(devplace.transfer(ws, "cpu"), h)
    assert_same(jax.device_get(got), jax.device_get(jax.jit(gradient)(ws, h)))


# Experts.

EXPERTS = 8


def picked(experts, ids, **options):
    return unpacked(jax.tree.map(lambda w: jnp.take(w, ids, 0, **options), experts))


def ragged(x, experts, ids):
    sizes = jnp.bincount(ids.ravel()[1:], length=EXPERTS)
    return lax.ragged_dot(x.repeat(2, 0), unpacked(experts), sizes)


SPELLINGS = {
    "take": lambda x, w, ids: jnp.einsum("td,tkdf->tkf", x, picked(w, ids)),
    "ragged_dot": ragged,
    "summed": lambda x, w, ids: jnp.einsum("tkfd,ktd->ft", picked(w, ids), jnp.stack([x, -x / 2])),
    "unpacked first": lambda x, w, ids: jnp.einsum("td,tkdf->tkf", x, unpacked(w)[ids]),
    "vmap": jax.vmap(lambda x, w, ids: x @ picked(w, ids[0]), (0, None, 0)),
    "dropped": lambda x, w, ids: x[:, None, None] @ picked(w, ids + 3, fill_value=1),
    "clipped": lambda x, w, ids: x[:, None, None] @ picked(w, 3 * ids - 4, mode="clip"),
}


def routed(tokens, among=EXPERTS):
    return normal(tokens, WIDTH), jnp.asarray(
        np.random.default_rng(0).integers(0, among, (tokens, 2))
    )


@pytest.mark.quick_every(9)
@pytest.mark.parametrize("how", SPELLINGS)
@pytest.mark.parametrize("store", [lambda w: w, quantized], ids=["float32", "int8"])
def test_with_many_tokens_each_expert_crosses_once(how, store):
    experts, (x, ids) = store(matrix(0, EXPERTS)), routed(40)
    want, experts = jax.jit(SPELLINGS[how])(x, experts, ids), devplace.transfer(experts, "cpu")
    nbytes = sum(w.nbytes for w in jax.tree.leaves(experts))
    f = devplace.jit(devplace.on("home")(SPELLINGS[how]), max_bytes=4 * MATRIX)
    assert_same(f(x, experts, ids), want)
    assert moved(f.plan(x, experts, ids)) < 1.01 * nbytes


@pytest.mark.parametrize("how", ["take", "ragged_dot"])
@pytest.mark.parametrize("tokens", [3, 6])
@pytest.mark.quick_every(4)
def test_an_expert_that_no_token_chose_does_not_cross(how, tokens):
    experts, (x, ids) = devplace.transfer(matrix(0, EXPERTS), "cpu"), routed(tokens, among=2)
    f = devplace.jit(devplace.on("home")(SPELLINGS[how]), max_bytes=4 * MATRIX)
    rows = outlines.each_row(devplace.profile(f, x, experts, ids).steps)
    assert sum(row["calls"] for row in rows if row.get("nbytes") == MATRIX) == 2
    assert_same(f(x, experts, ids), jax.jit(SPELLINGS[how])(x, np.asarray(experts), ids))


@pytest.mark.parametrize("tokens", [1, 512])
@pytest.mark.slow
def test_dense_weights_get_the_room_before_experts_do(tokens):
    def mixture(layers, x):
        for experts, dense in layers:
            ids = lax.top_k(x[:, :EXPERTS], 2)[1]
            x = layer(SPELLINGS["take"](x, experts, ids).sum(1), dense)
        return x

    layers = [(matrix(i, EXPERTS), matrix(i)) for i in range(3)]
    f = devplace.jit(mixture, max_bytes=(10 if tokens == 1 else 14) * MATRIX)
    placed, x = f.place(layers, normal(tokens, WIDTH))
    assert products_on_cpu(f.plan(placed, x)) == (3 if tokens == 1 else 0)
    assert at_home(placed) == [False, True] * 3


@pytest.mark.slow
def test_unpacking_stays_with_its_product_while_home_is_busy(cpu):
    def f(ws, h):
        for packed, scales in ws:
            w = jnp.stack([packed & 15, packed >> 4], 1).astype("int8") - 8
            w = w.astype(BF16).reshape(64, 32, 2048) * scales
            h = jnp.tanh(h @ w.reshape(2048, 2048))
        return h

    shaped = jax.ShapeDtypeStruct
    ws = [(shaped((1024, 2048), "uint8"), shaped((64, 1, 2048), BF16))] * 6
    f = devplace.jit(f, max_bytes="7MB")
    with devplace.speeds(link=8e9, cpu_memory=60e9):
        plan = f.plan(*f.place(ws, shaped((1, 2048), BF16)))
    assert [segment.device for segment in plan.segments].count(cpu) == 1
    assert plan.peak_bytes[cpu] < 6 * 1152 * 2048 + 2**21
