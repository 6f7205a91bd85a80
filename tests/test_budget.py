"""`max_bytes`: programs with no annotation, on a device that is too small for them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import unedited
from jax import lax
from support import assert_same, normal, refused
from unedited import DEPTH, FORMS, JOBS, LAYER, LAYERS, WIDTH, batch, weights

import devplace
from devplace._split.cut.steps import Move


def model(form, kind=0):
    return lambda ps, x: FORMS[form](LAYERS[kind], ps, x)


def on_cpu(tree):
    return devplace.transfer(tree, "cpu")


def layers_moved(plan, up=True):
    """How many layers' worth a call fetches, or else sends back. A `while` makes three trips."""

    def count(body):
        total = 0
        for step in body.steps:
            hops = step.transfers if isinstance(step, Move) else ()
            total += sum(t.nbytes for t in hops if t.crosses and t.end.is_cpu != up)
            total += sum((getattr(step, "length", 1) or 3) * count(b) for b in step.bodies)
        return total

    return round(count(plan.main) / LAYER)


def layers_at_home(tree, home):
    return round(sum(x.nbytes for x in jax.tree.leaves(tree) if x.device == home) / LAYER)


def large_shapes():
    return jax.tree.map(lambda w: jax.ShapeDtypeStruct([1024] * w.ndim, w.dtype), weights("list"))


def check(seed, xla):
    name, f, args, budget = unedited.case(seed)
    want = jax.jit(f)(*args)
    xla.forget()
    g = devplace.jit(f, max_bytes=budget)
    args = [g.place, lambda *args: on_cpu(args), lambda *args: args][seed % 3](*args)
    assert_same(g(*args), want, 2e-3, 1e-5)
    assert g.plan(*args).peak_bytes["default"] <= budget, name
    assert xla.at_home("stablehlo.dot_general"), name


@pytest.mark.parametrize("seed", [2, 7, 9, 16, 18, 37])
@pytest.mark.quick_every(2)
def test_a_seeded_network_is_right_and_within_its_budget(seed, xla):
    check(seed, xla)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40, 56))
def test_more_seeded_networks(seed, xla):
    check(seed, xla)


def test_what_fits_is_one_program_at_home_wherever_the_arguments_are(home):
    f, args = devplace.jit(model("scan"), max_bytes="1 GiB"), on_cpu((weights(), batch(4)))
    assert [s.device for s in f.plan(*args).segments] == [home] and f(*args).device == home
    assert not f.plan(*f.place(*args)).transfers
    assert len(devplace.jit(model("scan"), max_bytes="auto").plan(*args).segments) == 1


def test_the_weights_that_fit_stay_and_each_other_one_crosses_once(home):
    f = devplace.jit(model("list"), max_bytes=9 * LAYER)
    ps, x = f.place(on_cpu(weights("list")), jnp.asarray(batch(4)))
    staying = layers_at_home(ps, home)
    assert staying >= 4 and layers_moved(f.plan(ps, x)) == DEPTH - staying
    shapes = f.place(jax.eval_shape(lambda: weights("list")), x)[0]
    assert jax.tree.map(lambda s: s.sharding.device_set, shapes) == jax.tree.map(
        lambda p: p.devices(), ps
    )
    # A call of another shape takes the weights where they are.
    assert layers_moved(f.plan(ps, x[:1])) == DEPTH - staying


@pytest.mark.parametrize("form", ["scan", "unrolled"])
def test_a_sampling_loop_keeps_the_first_rows_of_a_stack(form, home):
    f, args = JOBS["sampling"](model(form)), (on_cpu(weights()), batch(1))
    copy = LAYER // 2 * (home.device_kind != "cpu")  # Room for a temporary of a GPU's compiler.
    g = devplace.jit(f, max_bytes=11 * LAYER + copy)
    assert layers_moved(g.plan(*args)) <= 3 * DEPTH - 2 * 4
    assert_same(g(*args), jax.jit(f)(weights(), batch(1)), 1e-3)


def momentum_step(state, x):
    ps, moments = state
    grads = jax.grad(lambda ps: model("list")(ps, x).sum())(ps)
    moments = jax.tree.map(lambda m, g: 0.9 * m + g, moments, grads)
    return jax.tree.map(lambda p, m: p - 1e-3 * jnp.log1p(m * m), ps, moments), moments


@pytest.mark.parametrize("start", ["cpu", "default"])
def test_donated_state_finds_its_place_and_then_nothing_is_compiled(start, xla, home, cpu):
    state, x = (weights("list"), weights("list")), jnp.asarray(batch(4))
    want = jax.jit(lambda s: momentum_step(momentum_step(momentum_step(s, x), x), x))(state)
    xla.forget()
    f = devplace.jit(momentum_step, max_bytes=14 * LAYER, donate_argnums=0)
    state = f(devplace.transfer(jax.tree.map(np.copy, state), start), x)
    assert xla.at_home("dot_general") and xla.where("log_plus_one") == {home, cpu}
    xla.modules.clear()
    places = jax.tree.map(lambda p: p.device, state)
    state = f(f(state, x), x)
    assert not xla.modules and jax.tree.map(lambda p: p.device, state) == places
    assert places[0] == places[1] and 0 < layers_at_home(state, home) < 14
    assert layers_moved(f.plan(state, x), up=False) == DEPTH - layers_at_home(state[0], home)
    assert_same(state, want, 1e-3)


def test_donated_weights_are_overwritten_on_the_cpu_but_not_under_a_view(cpu):
    f = devplace.jit(momentum_step, max_bytes=8 * LAYER, donate_argnums=0)
    state, x = f.place((weights("list"), weights("list")), jnp.asarray(batch(4)))
    state = f(state, x)
    views = [np.asarray(w) for w in jax.tree.leaves(state)]
    copies = [view.copy() for view in views]
    jax.block_until_ready(f(state, x))
    assert all(map(np.array_equal, views, copies))

    layer, ws = 4 * 2**20, large_shapes()
    f = devplace.jit(momentum_step, max_bytes=8 * layer, donate_argnums=0)
    state, x = f.place((ws, ws), jnp.ones((16, 1024)))
    waiting = sum(w.size * 4 for w in jax.tree.leaves(state) if w.sharding.device_set == {cpu})
    assert f.plan(state, x).peak_bytes[cpu] <= waiting + 4 * layer


def test_an_update_that_moves_up_with_its_step_count_leaves_the_layers_apart():
    def adam(state, x):
        ws, count, means, squares = state
        loss, grads = jax.value_and_grad(lambda ws: model("list")(ws, x).sum())(ws)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda v, g: 0.9 * v + 0.1 * g * g, squares, grads)
        count += 1
        ms = jax.tree.map(lambda m: m / (1 - 0.9**count), means)
        vs = jax.tree.map(lambda v: v / (1 - 0.99**count), squares)
        ws = jax.tree.map(lambda w, m, v: w - m / jnp.sqrt(v), ws, ms, vs)
        return (ws, count, means, squares), loss

    ws = large_shapes()
    f = devplace.jit(adam, max_bytes="24MiB", donate_argnums=0)
    args = f.place((ws, jnp.zeros(()), ws, ws), jnp.ones((16, 1024)))
    assert f.plan(*args).peak_bytes["default"] <= 24 * 2**20


def test_a_cache_stays_before_the_weights_do(home):
    def token(ws, cache, h):
        for i, w in enumerate(ws):
            cache[i] = cache[i].at[0].set((h @ w)[0])
            h = jnp.tanh(h @ cache[i].T) @ cache[i]
        return h, cache

    ws, cache = [*weights()["w"]], [np.zeros((WIDTH // 2, WIDTH), "f") for _ in range(DEPTH)]
    f = devplace.jit(token, max_bytes=12 * LAYER, donate_argnums=1)
    args = f.place(ws, cache, batch(1))
    assert layers_at_home(args[0], home) < DEPTH
    assert layers_at_home(f(*args)[1], home) == DEPTH // 2


def test_one_residual_a_layer_is_parked_and_the_rest_are_made_again():
    def loss(ws, x):  # The rows change places, or it would run in tiles with nothing to park.
        return lax.scan(lambda h, w: (jnp.sin(jnp.tanh(h @ w))[::-1], None), x, ws)[0].sum()

    ws, x = jnp.asarray(weights(depth=48)["w"][:, :16, :16]), jnp.ones((LAYER // 64, 16))
    f = devplace.jit(jax.grad(loss), max_bytes=20 * LAYER)
    with devplace.speeds(home_flops=1e6):
        assert layers_moved(f.plan(ws, x), up=False) == 2 * 48  # A layer's input, and its product.
        assert_same(f(ws, x), jax.grad(loss)(ws, x), 1e-3)


def test_quantised_weights_cross_as_they_are_stored():
    def f(codes, scales, x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, codes * scales)[0]

    codes = (weights(depth=48)["w"] * 300).astype(np.int8)
    args = codes, np.full((48, 1, WIDTH), 1 / 300, "f"), batch(2)
    g = devplace.jit(f, max_bytes=6 * LAYER)
    assert layers_moved(g.plan(*args)) == 48 // 4
    assert_same(g(*args), jax.jit(f)(*args), 1e-3)


@pytest.mark.slow
def test_an_embedding_over_the_budget_is_trained_in_pieces(xla):
    def loss(table, tokens):
        return jax.nn.logsumexp(jnp.tanh(table[tokens]) @ table.T, -1).sum()

    table, tokens = batch(2003) / 8, np.array([5, 2002, 77])
    want = jax.grad(loss)(table, tokens)
    xla.forget()
    f = devplace.jit(jax.grad(loss), max_bytes=table.nbytes * 0.6)
    assert_same(f(table, tokens), want, 1e-3)
    assert xla.at_home("dot_general") and xla.on_cpu("2003x128|128x2003")


def test_closed_over_weights_and_memory_maps_stream(tmp_path):
    ps, x = weights(), batch(4)
    np.save(tmp_path / "w.npy", ps["w"])
    mapped, want = np.load(tmp_path / "w.npy", mmap_mode="r"), model("scan")(ps, x)
    closed = devplace.jit(lambda x: model("scan")(ps, x), max_bytes=5 * LAYER)
    given = devplace.jit(model("scan"), max_bytes=5 * LAYER)
    args = given.place(ps | {"w": mapped}, x)
    assert args[0]["w"] is mapped
    for f, xs in ((closed, (x,)), (given, args)):
        assert layers_moved(f.plan(*xs)) == DEPTH
        assert_same(f(*xs), want, 1e-3)


@pytest.mark.slow
def test_a_model_is_made_on_the_cpu_if_it_does_not_fit(cpu):
    def init(key):
        return [jax.random.normal(k, (WIDTH, WIDTH)) for k in jax.random.split(key, DEPTH)]

    made = devplace.jit(init, max_bytes=6 * LAYER)(jax.random.key(0))
    assert {w.device for w in made} == {cpu}
    assert_same(made, init(jax.random.key(0)))


def test_annotations_and_effects_are_kept(xla):
    seen = []

    def f(ps, x):
        for i, p in enumerate(ps):
            x = LAYERS[0](x, p)
            jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
        return devplace.transfer(devplace.on("cpu")(jnp.log1p)(x * x), "cpu")

    y = devplace.jit(f, max_bytes=5 * LAYER)(weights("list"), batch(4))
    jax.effects_barrier()
    assert seen == [*range(DEPTH)] and xla.on_cpu() and xla.at_home() and y.device.platform == "cpu"


def test_another_jit_and_an_outer_gradient_get_the_budget(xla, home):
    ps, x = on_cpu(weights()), jnp.asarray(batch(4))
    theirs = jax.jit(model("scan"))
    f = devplace.orchestrate(lambda ps, x, *, name: theirs(ps, x), max_bytes=5 * LAYER)
    ps, x, name = f.place(ps, x, name="passed through")
    with devplace.orchestrate(max_bytes=5 * LAYER):
        in_a_block = theirs(ps, x)
    assert f(ps, x, name=name).device == in_a_block.device == home
    ours = devplace.jit(model("scan"), max_bytes=7 * LAYER)
    grads = jax.grad(lambda ps: ours(ps, x).sum())(ps)
    assert xla.at_home("dot_general") and xla.on_cpu(f"{DEPTH}x{WIDTH}x{WIDTH}")
    assert_same(grads, jax.grad(lambda ps: theirs(ps, x).sum())(weights()), 1e-3)


@pytest.mark.parametrize("donated", [(), (0,)])
def test_another_jit_runs_the_plan_that_its_arguments_were_placed_for(donated, xla, home):
    theirs = jax.jit(lambda ps, x: (ps, model("list")(ps, x)), donate_argnums=donated)
    f = devplace.orchestrate(lambda ps, x: theirs(ps, x=x), max_bytes=9 * LAYER)
    ps, x = f.place(weights("list") if donated else on_cpu(weights("list")), jnp.asarray(batch(4)))
    staying, plan = layers_at_home(ps, home), f.plan(ps, x)
    xla.modules.clear()
    ps, y = f(ps, x)
    assert not xla.modules and f.plan(ps, x).main is plan.main
    # On a GPU the next layer arrives early, and so takes the room of a fourth.
    assert layers_at_home(ps, home) == staying >= (3 if donated else 2)
    assert_same(y, model("list")(weights("list"), x), 1e-3)


def test_a_refusal_names_the_line_and_a_budget_that_does():
    f, args = model("scan"), (on_cpu(weights()), batch(WIDTH))
    with pytest.raises(devplace.PlacementError, match=r"unedited\.py:\d+.* at least") as caught:
        devplace.jit(f, max_bytes=LAYER // 64)(*args)
    enough = re.search(r'max_bytes="(.*?)"', str(caught.value))[1]
    assert_same(devplace.jit(f, max_bytes=enough)(*args), f(weights(), args[1]), 1e-3)


def test_what_a_budget_cannot_answer_for_is_refused():
    f, x = devplace.jit(model("scan"), max_bytes=5 * LAYER), batch(4)
    with refused(r"already.*f\.place"):
        f(jax.tree.map(jnp.asarray, weights()), x)
    with refused("outermost"):
        jax.jit(f)(weights(), x)
    with refused("outermost"):
        jax.jit(devplace.orchestrate(jnp.sin, max_bytes="1GB"))(x)
    with refused("has none"):
        devplace.jit(jnp.sin).place(x)
    with refused("one local device"):
        devplace.jit(
            jnp.sin, max_bytes="1GB", device=jax.make_mesh((2,), "i", devices=jax.devices("cpu"))
        )(x)
    for bad in (0, -1, True, "lots", "3 parsecs", "-1GB", "nan", float("inf"), [5]):
        with refused("max_bytes must be"):
            devplace.jit(jnp.sin, max_bytes=bad)


@pytest.mark.parametrize(
    "size, nbytes", [("2mb", 2e6), (" 1.5 GiB", 1.5 * 2**30), ("1e6", 1e6), (np.int64(9999), 9999)]
)
def test_sizes(size, nbytes):
    assert devplace.jit(jnp.sin, max_bytes=size).plan(batch(1)).max_bytes == nbytes


def test_a_branch_fetches_its_layers_in_the_arm_that_runs(xla):
    def f(ws, x):
        def arm(ws):
            return lambda: functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, x)

        return lax.cond(x.sum() > 0, arm(ws[:8]), arm(ws[8:]))

    ws, x = [normal(WIDTH, WIDTH, seed=i) / 12 for i in range(16)], normal(2, WIDTH)
    want, stored = jax.jit(f)(ws, x), on_cpu(ws)
    xla.forget()
    g = devplace.jit(f, max_bytes=5 * LAYER)
    assert_same(g(stored, x), want, 1e-3)
    assert g.plan(stored, x).peak_bytes["default"] <= 5 * LAYER
    assert xla.at_home("stablehlo.dot_general")
