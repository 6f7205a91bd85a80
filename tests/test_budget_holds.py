"""A budget loses no data, changes no value, and is never dropped in silence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, away, normal, refused

import devplace
from devplace._compat.arrays import sharding_on

WIDTH, DEPTH = 128, 12
LAYER = 4 * WIDTH * WIDTH
ROW = np.full((2, WIDTH), 0.5, np.float32)


def weights(depth=DEPTH):
    return [np.array(normal(WIDTH, WIDTH, seed=i)) / 12 for i in range(depth)]


def at_home(tree):
    return jax.tree.map(jnp.asarray, tree)


def listed(ws, h):
    for w in ws:
        h = jnp.tanh(h @ w)
    return h


def with_a_region(ws, x):
    return away(listed(ws, x) ** 2)


def descend(ws, x):
    grads = jax.grad(lambda ws: listed(ws, x).sum())(ws)
    return [w - 0.1 * g for w, g in zip(ws, grads, strict=True)]


def most_layers_at_home(xla):
    """How many layers the largest program for the accelerator takes."""
    texts = (text for devices, text in xla.modules if jax.devices()[0] in devices)
    return max(t.split("@main(")[1].split("->")[0].count(f"<{WIDTH}x{WIDTH}xf32>") for t in texts)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.quick_every(2)
def test_in_shardings_delete_nothing_that_was_not_donated(pinned, ahead, cpu, home):
    sharding = sharding_on(home, "pinned_host") if pinned else sharding_on(cpu)

    def fetching(ws, x):
        return listed(jax.device_put(ws, sharding_on(home, "device")), x)

    f = devplace.jit(fetching if pinned else listed, in_shardings=(sharding, None), max_bytes="1GB")
    ws = at_home(weights(2))
    got = (f.lower(ws, ROW).compile() if ahead else f)(ws, ROW)
    assert_same(got, listed(ws, ROW))
    assert got.device == home and f.place(ws, ROW)[0][0].sharding == sharding


def test_arguments_that_in_shardings_leave_behind_count(cpu):
    f = devplace.jit(listed, in_shardings=(sharding_on(cpu), None), max_bytes=5 * LAYER)
    with refused(r"no room.*f\.place"):
        f(at_home(weights()), ROW)
    assert_same(f(*f.place(at_home(weights()), ROW)), listed(weights(), ROW))


def in_a_rule(ws, x):
    f = jax.custom_vjp(lambda x: 2 * x)
    f.defvjp(lambda x: (2 * x, None), lambda _, ct: (jax.jit(listed)(ws, ct),))
    return jax.grad(lambda x: f(x).sum())(x)


INSIDE_ORCHESTRATE = {
    "devplace.jit": devplace.jit(with_a_region),
    "a larger budget": devplace.jit(listed, max_bytes="1GB"),
    "only": devplace.on("cpu", only="log1p")(jax.jit(lambda *xs: jnp.log1p(listed(*xs) ** 2))),
    "orchestrate": devplace.orchestrate(jax.jit(with_a_region)),
    "ahead of time": lambda *xs: devplace.jit(with_a_region).lower(*xs).compile()(*xs),
    "custom rule": in_a_rule,
}


@pytest.mark.parametrize("name", INSIDE_ORCHESTRATE)
@pytest.mark.quick_every(2)
def test_the_budget_of_orchestrate_reaches_each_call(name, xla):
    f, args = INSIDE_ORCHESTRATE[name], (weights(), jnp.asarray(ROW))
    want = f(*args)
    assert most_layers_at_home(xla) == DEPTH
    xla.modules.clear()
    assert_same(devplace.orchestrate(f, max_bytes=5 * LAYER)(*args), want)
    assert 0 < most_layers_at_home(xla) < 5


def test_the_budget_of_orchestrate_reaches_a_region_at_home():
    f, ws = devplace.on("default")(jax.jit(listed)), at_home(weights())
    with refused("max_bytes"), devplace.orchestrate(max_bytes=5 * LAYER):
        f(ws, ROW)


@pytest.mark.slow
def test_a_budget_is_refused_only_where_it_would_be_dropped():
    f, args = devplace.jit(listed, max_bytes=5 * LAYER), (weights(), ROW)
    assert jax.eval_shape(f, *args).shape == ROW.shape
    assert jax.eval_shape(devplace.orchestrate(jax.jit(listed), max_bytes=9), *args).ndim == 2
    assert devplace.jit(f, max_bytes=4 * LAYER).plan(*args).max_bytes == 4 * LAYER

    def beside_a_region(*xs):
        return devplace.on("default")(jnp.sin)(with_device(*xs))

    with_device = devplace.jit(listed, device="default", max_bytes=5 * LAYER)

    def looped(ws, x):
        return lax.fori_loop(0, 2, lambda _, x: f(ws, x), x)

    for outer in (jax.jit, devplace.jit, devplace.jit(max_bytes="1GB")):
        for inner in (beside_a_region, looped):
            with refused("outermost"):
                outer(inner)(*args)


@pytest.mark.parametrize("theirs", [False, True])
@pytest.mark.quick_every(2)
def test_a_compiled_call_counts_its_arguments_where_they_are(theirs, xla):
    def wrap(f, **budget):
        return devplace.orchestrate(jax.jit(f), **budget)

    f = (wrap if theirs else devplace.jit)(listed, max_bytes=8 * LAYER)
    args = f.place(weights(), jnp.asarray(ROW))
    compiled = f.lower(*args).compile()
    assert compiled.plan.to_dict()["traffic"] == f.plan(*args).to_dict()["traffic"]
    xla.modules.clear()
    got = compiled(*args)
    assert not xla.modules
    assert_same(got, listed(weights(), ROW))
    with refused("place"):
        compiled(at_home(weights()), ROW)


@pytest.mark.slow
def test_a_compiled_step_takes_its_donated_arguments_and_then_its_results():
    f = devplace.jit(descend, max_bytes=6 * LAYER, donate_argnums=0)
    ws = devplace.transfer(weights(6), "cpu")
    step = f.lower(ws, ROW).compile()
    assert_same(step(step(ws, ROW), ROW), descend(descend(weights(6), ROW), ROW), 1e-3)
    assert all(w.is_deleted() for w in ws)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "bool", "int8"])
@pytest.mark.quick_every(2)
def test_a_product_in_pieces_is_summed_as_a_whole_one_is(dtype):
    table, row = np.ones((40000, 32), dtype), np.full((1, 40000), 4, dtype)
    table[20001:] = 0 if dtype == "bool" else -1
    f = devplace.jit(lambda a, b: a @ b, max_bytes=table.nbytes // 2)
    assert_same(f(row, table), jax.jit(jnp.matmul)(row, table), tol=0)


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.quick_every(2)
def test_a_budget_with_its_unit_left_out_is_refused(size):
    with refused("max_bytes"):
        devplace.jit(listed, max_bytes=size)(weights(1), ROW)


@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.quick_every(2)
def test_a_ref_under_a_tight_budget(committed, home):
    def accumulate(ws, x, total):
        total[...] += listed(ws, x).T @ x

    total = jax.new_ref(jnp.zeros((WIDTH, WIDTH), device=home if committed else None))
    devplace.jit(accumulate, max_bytes=8 * LAYER)(weights(), ROW, total)
    assert_same(total[...], listed(weights(), ROW).T @ ROW)


def test_a_result_is_committed_if_an_argument_at_home_is(home):
    f, ws = devplace.jit(listed, max_bytes="1GB"), devplace.transfer(weights(1), "cpu")
    assert f(ws, jax.device_put(ROW, home)).committed and not f(ws, jnp.asarray(ROW)).committed


def test_a_budget_is_not_exported():
    with refused("cannot be exported"):
        jax.export.export(devplace.jit(listed, max_bytes="1GB"))(weights(1), ROW)


def test_sharded_arguments_are_gathered_only_on_request(home):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "rows")
    x = jax.device_put(ROW, jax.NamedSharding(mesh, jax.P("rows")))
    f = devplace.jit(listed, max_bytes=8 * LAYER)
    for g in (f, f.place, f.lower(weights(), ROW).compile()):
        with refused("one local device"):
            g(weights(), x)
    assert devplace.jit(listed, device=home, max_bytes=8 * LAYER)(weights(), x).device == home


def test_orchestrate_inside_a_jit_does_not_lose_a_device_put(xla, cpu, home):
    def there(x):
        return jnp.log1p(jax.device_put(x + 1, cpu))

    jax.jit(devplace.orchestrate(jax.jit(lambda x: jax.device_put(there(x), home))))(ROW)
    assert xla.on_cpu()
    with refused("outermost|orchestrate"):
        jax.jit(devplace.orchestrate(jax.jit(there)))(ROW)


def with_collectives(ws, x):
    x = lax.all_gather(lax.psum(x, "i"), "i")[0] + lax.axis_index("i")
    step = lambda h, w: (lax.pmean(jax.nn.relu(away(h * h) @ w), "i"), None)  # noqa: E731
    return lax.scan(step, x, ws)[0]


def test_a_pmap_over_one_device_has_a_budget(home, xla):
    plain = jax.pmap(with_collectives, "i", devices=[home])
    f, args = (
        devplace.orchestrate(plain, max_bytes=5 * LAYER),
        (np.stack(weights())[None], ROW[None]),
    )
    got = f(*args)
    assert xla.on_cpu() and f.plan(*args).peak_bytes[home] <= 5 * LAYER
    assert_same(got, want := plain(*args))
    assert (
        got.sharding.is_equivalent_to(want.sharding, 3) and got.sharding.mesh == want.sharding.mesh
    )


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.quick_every(2)
def test_a_mesh_of_one_device_is_that_device(kind, home):
    mesh = jax.make_mesh((1,), ("rows",), (getattr(jax.sharding.AxisType, kind),), devices=[home])
    ws = jax.device_put(weights(), jax.NamedSharding(mesh, jax.P()))
    x = jax.device_put(ROW, jax.NamedSharding(mesh, jax.P()))
    f, want = devplace.jit(listed, max_bytes=8 * LAYER), listed(ws, x)
    with refused("already"):
        f(ws, x)
    args = f.place(ws, x)
    assert 2 < sum(w.devices() == {home} for w in args[0]) < 8
    for got in (f(*args), f.lower(*args).compile()(*args)):
        assert_same(got, want)
        assert jax.typeof(got) == jax.typeof(want) and got.sharding.mesh == mesh
    named = devplace.jit(listed, device=mesh, max_bytes=5 * LAYER)
    assert named(weights(), ROW).sharding.mesh == mesh
    step = devplace.jit(descend, max_bytes=4 * LAYER)
    assert_same(step(weights(2), x), descend(weights(2), ROW), 1e-3)


def test_a_results_sharding_does_not_depend_on_what_ran_before():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "rows")
    x = jax.device_put(jnp.ones((8, 8)), jax.NamedSharding(mesh, jax.P()))

    def loop(sharding):
        def step(h, _):
            return jnp.sin(devplace.transfer(h, sharding)), None

        return devplace.jit(lambda x: lax.scan(step, x, length=3)[0])

    shardings = [jax.NamedSharding(mesh, spec) for spec in (jax.P("rows"), jax.P(None, "rows"))]
    for f, sharding in zip([*map(loop, shardings)], shardings, strict=True):
        assert f(x).sharding.is_equivalent_to(sharding, 2)
