"""Programs whose arrays do not fit on the accelerator. Sizes are primes, to be found in modules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, away, each_of, normal

import devplace
from devplace._split.cut import steps

LAYER = 256 * 256 * 4


def fetch(x):
    return devplace.transfer(x, "default")


def park(x):
    return devplace.transfer(x, "cpu")


def same(x):
    return x


def scanned(ws, x, fetch):
    return lax.scan(lambda h, w: (jnp.tanh(h @ fetch(w)), None), x, ws)[0].sum()


def scaled(ws, x, fetch):
    layer = lambda h, w: jnp.tanh(h @ (fetch(w) * 0.5).T)  # noqa: E731
    return lax.scan(lambda h, w: (layer(h, w), None), x, ws, reverse=True)[0].sum()


def checkpointed(ws, x, fetch):
    layer = jax.checkpoint(lambda h, w: jnp.tanh(h @ fetch(w)))
    return lax.scan(lambda h, w: (layer(h, w), None), x, ws)[0].sum()


def indexed(ws, x, fetch):
    return lax.fori_loop(1, len(ws), lambda i, h: jnp.tanh(h @ fetch(ws[i])), x).sum()


def indexed_in_a_block(ws, x, fetch):
    with devplace.on("home"):
        return indexed(ws, x, fetch)


def unrolled(ws, x, fetch):
    for i in range(len(ws)):
        x = jnp.tanh(x @ fetch(ws[i]))
    return x.sum()


@each_of(
    network=[scanned, scaled, checkpointed, indexed, indexed_in_a_block, unrolled],
    keep={"cpu": park, "numpy": np.asarray},
)
@pytest.mark.quick_every(3)
def test_a_stack_and_its_gradient_stay_where_it_lives(network, keep, xla, home, cpu):
    ws, x = normal(11, 256, 256) / 16, normal(3, 256)
    f = devplace.jit(jax.value_and_grad(lambda ws, x: network(ws, x, fetch)))
    xla.forget()
    value, gradient = f(keep(ws), x)
    assert xla.at_home() and home not in xla.where("11x256x256")
    assert f.plan(keep(ws), x).peak_bytes[home] < 7 * LAYER
    assert gradient.device == cpu
    assert_same(
        (value, gradient), jax.jit(jax.value_and_grad(network), static_argnums=2)(ws, x, same), 1e-3
    )


def test_fetching_to_home_does_not_make_the_cpu_home(home):
    f = devplace.jit(lambda ws, x: scanned(ws, x, lambda w: devplace.transfer(w, "home")))
    for batch in (normal(8), np.ones(8, np.float32)):
        assert f(park(normal(3, 8, 8)), batch).device == home


def test_a_memory_map_is_sliced_in_place(tmp_path, xla):
    data = np.memmap(tmp_path / "data", np.float64, "w+", offset=8, shape=(1001, 64))
    data[:] = normal(1001, 64)
    f = devplace.chunked(lambda rows: jnp.tanh(fetch(rows)).sum(0), size=100, reduce="sum")
    xla.forget()
    assert_same(devplace.jit(f)(data), np.tanh(data).sum(0).astype(np.float32))
    assert xla.at_home() and not xla.where("(1001|1000|10x100)x64")


def test_a_while_loop_fetches_the_row_that_it_computes(xla, home):
    def f(ws, x):
        step = lambda c: (c[0] + 2, jnp.tanh(c[1] @ fetch(ws[c[0]])))  # noqa: E731
        return lax.while_loop(lambda c: c[0] < 11, step, (0, x))[1].sum()

    ws, x = normal(11, 8, 8), normal(8)
    xla.forget()
    got = devplace.jit(f)(park(ws), x)
    assert xla.at_home() and home not in xla.where("11x8x8")
    assert_same(got, scanned(ws[::2], x, same))


def test_only_the_rows_of_an_embedding_move():
    f, table, rows = devplace.jit(lambda t, i: fetch(t[i])), normal(997, 8), jnp.array([5, -1, 7])
    assert_same(f(park(table), rows), table[rows])
    assert max(t.nbytes for t in f.plan(park(table), rows).transfers) == 3 * 8 * 4


def layers(count):
    return [normal(256, 256, seed=i) / 16 for i in range(count)]


def test_separate_layers_are_fetched_twice_and_held_two_at_a_time(home, cpu):
    f = devplace.jit(jax.grad(lambda ws, x: unrolled(ws, x, fetch)))
    ws, x = park(layers(12)), normal(3, 256)
    large = [t.destination for t in f.plan(ws, x).transfers if t.nbytes == LAYER]
    assert (large.count(home), large.count(cpu)) == (12 + 10, 12)
    assert f.plan(ws, x).peak_bytes[home] < 5 * LAYER
    got = f(ws, x)
    assert {g.device for g in got} == {cpu}
    assert_same(got, jax.grad(unrolled)(layers(12), x, same))


def test_fetches_stay_inside_loops_and_branches(home):
    def in_a_loop(ws, x):
        return lax.fori_loop(0, 2, lambda _, h: h * unrolled(ws, h, fetch), x)

    def in_branches(ws, x):
        return lax.switch(x.argmax() % 8, [lambda w=w: x @ fetch(w) for w in ws])

    for f in (in_a_loop, in_branches):
        plan = devplace.jit(f, device=home).plan(park(layers(8)), normal(3, 256))
        assert LAYER < plan.peak_bytes[home] < 3 * LAYER


@pytest.mark.parametrize("form", ["scan", "fori_loop"])
def test_a_history_is_stacked_on_the_cpu(form, xla, home, cpu):
    def simulate(u, keep):
        if form == "scan":
            return lax.scan(lambda u, _: (jnp.tanh(u + 1), keep(u)), u, length=23)[1]
        step = lambda i, c: (jnp.tanh(c[0] + 1), c[1].at[i].set(keep(c[0])))  # noqa: E731
        return lax.fori_loop(0, 23, step, (u, jnp.zeros((23, 17))))[1]

    got = devplace.jit(lambda u: simulate(u, park))(normal(17))
    assert got.device == cpu and xla.at_home() and home not in xla.where("23x17")
    assert_same(got, simulate(normal(17), same))


@pytest.mark.parametrize("size", [4, 2**16])
def test_a_round_trip_is_made(size, home, cpu):
    f, x = devplace.jit(lambda x: fetch(park(x + 1)) * 2), normal(size)
    assert [t.destination for t in f.plan(x).transfers] == [cpu, home]
    assert_same(f(x), (x + 1) * 2)


def test_state_that_one_arm_passes_through_stays_on_the_cpu(home):
    def f(x, state):
        def trip(state, row):
            return lax.cond(
                row[0] > 0, devplace.on("cpu")(lambda: state + row[1]), lambda: state
            ), None

        return park(lax.scan(trip, state, jnp.tanh(x))[0])

    x, state = normal(5, 2), park(normal(101))
    assert max(t.nbytes for t in devplace.jit(f).plan(x, state).transfers) < state.nbytes
    assert_same(
        devplace.jit(f)(x, state), np.asarray(state) + np.tanh(x)[np.asarray(x)[:, 0] > 0, 1].sum()
    )


def test_the_optimizer_starts_before_the_backward_pass_ends(cpu, home):
    def step(ws, moments, x, on):
        gradients = jax.grad(unrolled)(ws, x, same)
        with on:
            moments = [0.9 * m + jnp.log1p(g * g) for m, g in zip(moments, gradients, strict=True)]
        return [w - m for w, m in zip(ws, moments, strict=True)]

    ws, x = layers(8), normal(128, 256)
    f = devplace.jit(lambda *args: step(*args, devplace.on("cpu")))
    segments = f.plan(ws, park(ws), x).segments
    updates = [i for i, s in enumerate(segments) if s.device == cpu]
    products = [i for i, s in enumerate(segments) if "dot_general" in s.primitives]
    assert len(updates) >= 4 and sum(i < products[-1] for i in updates) >= len(updates) - 2
    assert_same(f(ws, park(ws), x), step(ws, ws, x, jax.named_scope("plain")), 1e-3)


def adam(ws, state, gradients):
    mean, square, count = state
    mean, square = 0.9 * mean + 0.1 * gradients, 0.99 * square + jnp.log1p(gradients**2)
    step = mean / (1 - 0.9 ** (count + 1)) / (jnp.sqrt(square) + 1)
    return ws - step, (mean, square, count + 1)


def clipped(ws, state, gradients):
    return adam(ws, state, gradients / jnp.linalg.norm(gradients))


def with_a_report(ws, state, gradients):
    return adam(ws, state, gradients), gradients, (gradients * ws).sum(), 2 * state[0]


def across_layers(ws, state, gradients):
    return adam(ws, state, gradients[::-1]), ws - gradients.mean(0)


def by_layer(ws, state, gradients):
    norms = jnp.sqrt((gradients**2).sum((1, 2), keepdims=True))
    mean = state[0].astype(jnp.bfloat16) + jnp.log1p(gradients**2).astype(jnp.bfloat16)
    return ws - gradients / norms * jnp.arange(len(ws))[:, None, None], mean.astype(jnp.float32)


def updating(update, network, fetch=fetch, on=devplace.on("cpu")):  # noqa: B008
    return lambda ws, state, x: on(update)(ws, state, jax.grad(network)(ws, x, fetch))


def adams_state(ws):
    return jnp.sin(ws), ws**2, jnp.float32(2)


@each_of(network=[scanned, scaled, checkpointed], donated=[(), (0, 1)])
@pytest.mark.quick_every(3)
def test_the_optimizer_updates_each_layer_of_a_scan_in_its_trip(network, donated, xla, cpu):
    ws, x = normal(11, 256, 256) / 16, normal(3, 256)
    args = jax.tree.map(jnp.copy, park((ws, adams_state(ws))))
    f = devplace.jit(lambda *args: park(updating(adam, network)(*args)), donate_argnums=donated)
    plan, want = f.plan(*args, x), updating(adam, network, same, same)(ws, adams_state(ws), x)
    xla.forget()
    assert_same(f(*args, x), want, 1e-3)
    assert xla.on_cpu("log_plus_one.*<1x256x256") and not xla.where("log_plus_one.*<11x")
    # The old state and the new weights, the new moments unless they are in place, and some rows.
    assert plan.peak_bytes[cpu] < (11 * (4 if donated else 6) + 10) * LAYER
    if not donated:
        assert_same(args, (ws, adams_state(ws)))


@pytest.mark.parametrize(
    "update, is_in_loop",
    [(clipped, False), (with_a_report, True), (across_layers, False), (by_layer, True)],
)
@pytest.mark.quick_every(2)
def test_only_what_treats_layers_independently_goes_into_the_scan(update, is_in_loop, xla):
    ws, x = normal(11, 256, 256) / 16, normal(3, 256)
    want = updating(update, scanned, same, same)(ws, adams_state(ws), x)
    xla.forget()
    got = devplace.jit(updating(update, scanned))(*park((ws, adams_state(ws))), x)
    assert bool(xla.where("log_plus_one.*<1x256x256")) == is_in_loop
    assert_same(got, want, 1e-2)


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.gelu, jax.nn.relu])
@pytest.mark.quick_every(3)
def test_cuts_hold_little_more_than_one_program(activation, home):
    def gradient(placed):
        def loss(ws, x):
            for i, w in enumerate(ws):
                x = activation(x @ w)
                x = x * placed(x[0, 0] ** 2) if i % 6 == 5 else x
            return x.sum()

        return jax.grad(loss)

    ws, x = (
        [jax.ShapeDtypeStruct((64, 64), "float32")] * 18,
        jax.ShapeDtypeStruct((2**17, 64), "float32"),
    )
    whole = jax.jit(gradient(jnp.log1p)).lower(ws, x).compile().memory_analysis()
    plain = whole.temp_size_in_bytes + whole.argument_size_in_bytes + whole.output_size_in_bytes
    assert devplace.jit(gradient(away)).plan(ws, x).peak_bytes[home] <= 1.2 * plain


def test_one_result_of_a_call_is_kept_and_another_computed_again():
    def f(x, log1p):
        a, b = jax.jit(lambda x: (jnp.tanh(x), jnp.exp(x)))(x)
        c = log1p(a.sum() ** 2)
        return b, b * c + a * c

    assert_same(devplace.jit(lambda x: f(x, away))(normal(8192)), f(normal(8192), jnp.log1p))


def fill(buffer, rows=8):
    return lax.fori_loop(0, rows, lambda i, b: b.at[i].set(away(b[i - 1].sum() ** 2)), buffer)


def fill_in_one_arm(buffer):
    def trip(i, b):
        return lax.cond(i % 2 == 0, lambda: b.at[i].set(away(b[i - 1].sum() ** 2)), lambda: b)

    return lax.fori_loop(0, 8, trip, buffer)


def fill_a_ref(buffer):
    ref = jax.new_ref(buffer)
    lax.fori_loop(0, 8, lambda i, _: ref.__setitem__((i, 0), away(ref[i - 1, 0] ** 2)), None)
    return jax.freeze(ref)


@pytest.mark.parametrize(
    "f",
    [fill, fill_in_one_arm, fill_a_ref, lambda b: lax.fori_loop(0, 2, lambda _, b: fill(b), b)],
    ids=["loop", "one arm", "ref", "nested loops"],
)
def test_a_carried_buffer_is_copied_once_and_then_updated_in_place(f):
    x = normal(8, 4096)
    before, found = np.array(x), list(steps.walk(devplace.jit(f).plan(x).main.steps))
    copies = [t for s in found if isinstance(s, steps.Move) for t in s.transfers if t.copy]
    runs = [s for s in found if isinstance(s, steps.Run)]
    writers = [s for s in runs if any(v.nbytes == x.nbytes for v in s.segment.outputs)]
    assert all(s.donated for s in writers[-1:]) and 1 <= len(copies) + len(writers) - 1 <= 2
    assert_same(devplace.jit(f)(x), jax.jit(f)(x))
    np.testing.assert_array_equal(x, before)


def test_a_plan_lists_the_small_slices_of_host_data_that_are_fetched(home):
    f = devplace.jit(lambda rows: lax.map(lambda row: jnp.tanh(fetch(row)), rows))
    plan = f.plan(np.ones((5, 7), np.float32))
    assert [(t.nbytes, t.destination) for t in plan.transfers] == [(28, home)]


def test_the_backward_pass_of_a_layer_with_several_matrices_is_not_cut_at_each_gradient(home):
    def layer(h, ws):
        for w in fetch(ws):
            h = jnp.tanh(h @ w)
        return h, None

    def loss(ws, x):
        return lax.scan(layer, x, ws)[0].sum()

    ws, x = park([normal(6, 256, 256, seed=i) / 16 for i in range(4)]), normal(3, 256)
    segments = devplace.jit(jax.grad(loss)).plan(ws, x).segments
    products = [s.device for s in segments if "dot_general" in s.primitives]
    assert products == [home] * 2
