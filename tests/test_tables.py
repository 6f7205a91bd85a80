import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, both_jits, live_bytes

import devplace
from devplace._compat import jaxprs

ROWS = 2**18


def new_table():
    return np.linspace(1, 2, ROWS, dtype=np.float32)


NESTINGS = {
    "top": lambda f: f,
    "jit": jax.jit,
    "scan of jit": lambda f: lambda x: lax.scan(lambda c, _: (jax.jit(f)(x), None), x, length=2)[0],
    "cond of checkpoint": lambda f: lambda x: lax.cond(x > 0, jax.checkpoint(f), jnp.sin, x),
}


@both_jits
@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize(
    "kind, caller", [(np.asarray, "default"), (jnp.asarray, "default"), (np.asarray, "cpu")]
)
def test_a_table_never_enters_an_executable(kind, caller, nesting, jit, xla):
    table = kind(new_table())
    f = devplace.on("cpu")(NESTINGS[nesting](lambda x: x * jnp.log(table)[x.astype(int)] * x))
    value, slope = jit(jax.value_and_grad(f))(devplace.transfer(np.float32(1000), caller))
    entry = np.log(new_table()[1000])
    assert_same((value, slope), (1e6 * entry, 2e3 * entry), 1e-3)
    assert max(len(text) for _, text in xla.modules) < 50_000


@pytest.mark.parametrize("prepare", [jnp.asarray, jnp.cumsum])
@pytest.mark.parametrize("inner", [lambda f: f, devplace.jit], ids=["on", "devplace.jit"])
@pytest.mark.slow
def test_a_differentiated_scan_does_not_pull_a_table_out_of_its_region(prepare, inner, xla):
    table = new_table() / ROWS**2

    def program(on):
        step = on(lambda c: jnp.sin((prepare(table) * c).mean()))
        return jax.grad(lambda x: lax.scan(lambda c, _: (step(c), None), x, length=2)[0])

    got = jax.jit(program(lambda f: inner(devplace.on("cpu")(f))))(1.0)
    assert xla.on_cpu(f"{ROWS}xf32") and max(len(text) for _, text in xla.modules) < 50_000
    assert_same(got, jax.jit(program(lambda f: f))(1.0), 1e-3, floor=0)


@pytest.mark.parametrize("nesting", NESTINGS)
def test_what_depends_on_the_table_alone_is_computed_once(nesting):
    table = new_table()
    plan = devplace.jit(NESTINGS[nesting](lambda x: jnp.cumsum(table)[x.astype(int)])).plan(
        np.float32(3)
    )
    assert ["cumsum" in s.primitives for s in (*plan.setup_segments, *plan.segments)] == [
        True,
        False,
    ]


def test_a_table_goes_once_and_only_where_it_is_used(home):
    table = new_table()
    f = devplace.jit(
        lambda x: jnp.tanh(devplace.on("cpu")(lambda: (jnp.asarray(table) * x.sum()).mean())())
    )
    before = live_bytes(home.client), live_bytes("cpu")
    for size in (1, 2, 3):
        f(np.ones(size, np.float32)), jax.grad(f)(np.ones(size, np.float32))
    assert live_bytes(home.client) - before[0] < 100
    assert (live_bytes("cpu") - before[1]) // table.nbytes == 1
    f.clear_cache()
    assert live_bytes("cpu") - before[1] < 100


@both_jits
@pytest.mark.parametrize("nesting", ["top", "jit"])
@pytest.mark.quick_every(3)
def test_a_table_is_freed_with_its_function(nesting, jit):
    def use():
        table = jnp.asarray(new_table())
        f = devplace.on("cpu")(NESTINGS[nesting](lambda x: (table * x).sum()))
        jit(jax.grad(f))(1.0).block_until_ready()
        return weakref.ref(table)

    table = use()
    for _ in range(4):  # Each of JAX's weak caches lets go in turn.
        gc.collect()
    assert table() is None


def test_a_new_function_sees_a_table_that_was_changed_in_place():
    table = new_table()
    old = devplace.jit(lambda i: jnp.asarray(table)[i])
    assert old(0) == 1
    table[0] = 5
    assert devplace.jit(lambda i: jnp.asarray(table)[i])(0) == 5


@both_jits
def test_scanning_over_a_table_and_closing_over_a_key(jit, xla):
    table, key = new_table().reshape(8, -1), jax.random.key(0)

    def f(x):
        def step(c, row):
            return jnp.tanh(
                devplace.on("cpu")(lambda: (row * c).mean() + jax.random.uniform(key))()
            ), None

        return lax.scan(step, x, table)[0]

    got = jit(devplace.jit(f))(np.float32(1))
    assert max(len(text) for _, text in xla.modules) < 100_000
    want = np.float32(1)
    for row in table:
        want = np.tanh((row * want).mean() + np.asarray(jax.random.uniform(key)))
    assert_same(got, want)


@pytest.mark.skipif(
    not jaxprs.hoisted(jax.make_jaxpr(lambda x: x + np.ones(9999, np.float32))(1.0)),
    reason="this JAX embeds an accelerator's tables",
)
@pytest.mark.parametrize(
    "place", [devplace.jit, devplace.on("cpu", only="log1p"), devplace.on("default")]
)
def test_under_a_foreign_jit_jax_still_passes_in_the_accelerators_tables(place, xla):
    table = new_table()
    inner = jax.jit(lambda i: jnp.log1p(jnp.sqrt(table)[i]))
    assert_same(jax.jit(place(inner))(0), np.log1p(np.float32(1)))
    assert max(len(text) for _, text in xla.modules) < 50_000
