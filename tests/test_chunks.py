import dataclasses
import functools
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from support import (
    RUNNERS,
    X,
    assert_same,
    away,
    each_of,
    everywhere,
    normal,
    python,
    refused,
    total,
)

import devplace
from devplace._run import launch
from devplace._run.execute import heap


def temporaries(f, *args):
    return support.temporaries(jax.jit(f).lower(*args).compile())


@each_of(size=[1, 4, 5, 50], run=RUNNERS)
@pytest.mark.quick_every(4)
def test_chunked_pytrees_axes_and_remainders(size, run, xla):
    def f(w, batch, *, scale):
        return {"rows": away(batch["a"] ** 2 @ w) * scale, "columns": batch["b"] * w[0, 0]}

    args = normal(3, 2), {"a": normal(10, 3), "b": normal(2, 10)}
    g = devplace.chunked(f, size=size, in_axes=(None, {"a": 0, "b": -1}))

    def both(f):
        return lambda w, batch: (
            f(abs(w), batch, scale=2),
            jax.grad(total(lambda w: f(abs(w), batch, scale=2)))(w),
        )

    assert_same(run(both(g))(*args), both(f)(*args))
    assert xla.on_cpu()


def test_chunked_keeps_to_its_budget():
    def network(w, x):
        return jnp.tanh(jnp.tanh(x @ w) @ w.T).sum(1)

    args = jax.ShapeDtypeStruct((2, 256), np.float32), jax.ShapeDtypeStruct((50_001, 2), np.float32)
    small = devplace.chunked(network, max_bytes=2**22, in_axes=(None, 0))
    assert (
        temporaries(jax.grad(total(small)), *args)
        < 1.5 * 2**22
        < temporaries(jax.grad(total(network)), *args) / 8
    )


def test_an_eager_call_compiles_once_and_needs_no_callback(xla):
    f = devplace.chunked(lambda x: jnp.tanh(away(x)), size=3)
    f(np.tile(X, 2))
    assert not xla.where("callback")
    xla.modules.clear()
    assert_same(f(np.tile(X, 2)), np.tanh(np.log1p(np.tile(X, 2))))
    assert xla.modules == []


@everywhere
@pytest.mark.parametrize("size", [4, 5])
@pytest.mark.quick_every(2)
def test_chunked_adds_up_pytrees(size, run):
    def f(w, x):
        y = away((x.T @ w) ** 2)
        return {"loss": y.sum(), "gram": y.T @ y, "rows": jnp.int32(x.shape[1])}

    def both(f):
        return lambda w, x: (f(w, x), jax.grad(lambda *a: f(*a)["gram"].sum(), (0, 1))(w, x))

    args, g = (
        (normal(3, 2), normal(3, 10)),
        devplace.chunked(size=size, in_axes=(None, 1), reduce="sum"),
    )
    assert_same(run(both(g(f)))(*args), both(f)(*args))


def test_a_sum_stacks_nothing_and_keeps_to_its_budget():
    def loss(w, x):
        y = jnp.tanh(x @ w)
        return y.T @ y

    args = jax.ShapeDtypeStruct((2, 256), np.float32), jax.ShapeDtypeStruct((99_001, 2), np.float32)
    small = devplace.chunked(loss, max_bytes=2**21, in_axes=(None, 0), reduce="sum")
    assert temporaries(jax.value_and_grad(total(small)), *args) < 2 * 2**21


def test_a_sum_of_many_narrow_floats_does_not_stall():
    ones = jnp.ones(1024, jnp.bfloat16)
    assert_same(devplace.chunked(jnp.sum, size=1, reduce="sum")(ones), ones.sum())


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "grad"])
def test_a_numpy_batch_reaches_the_orchestrator_as_numpy(transform, monkeypatch):
    data, seen, load = np.ones((3, 10), np.float32), [], launch.load
    monkeypatch.setattr(launch, "load", lambda p, args: seen.extend(args) or load(p, args))
    f = devplace.chunked(lambda w, x: (w @ x).sum(), size=4, in_axes=(None, 1), reduce="sum")
    transform(f)(jnp.ones(3), data)
    batches = [x for x in seen if sorted(x.shape) == [3, 10]]
    assert batches and all(isinstance(x, np.ndarray) for x in batches)


def test_chunked_explains_misuse():
    with refused("For a mean"):
        devplace.chunked(jnp.mean, size=2, reduce="mean")
    with refused("do not depend on the rows"):
        devplace.chunked(jnp.sin, size=2, reduce="sum")(X)
    with refused("adds numbers"):
        devplace.chunked(jnp.any, size=2, reduce="sum")(X)
    for options, text in [({}, "exactly one"), ({"size": 0}, "positive"), ({"size": 2.5}, "whole")]:
        with refused(text):
            devplace.chunked(jnp.sin, **options)
    with refused("too small for even one row"):
        devplace.chunked(jnp.sin, max_bytes=100)(normal(5, 100))
    with refused(r"args\[0\] has 4, args\[1\] has 3"):
        devplace.chunked(jnp.add, size=2)(X, X[:3])
    with refused("does not match"):
        devplace.chunked(jnp.add, size=2, in_axes=(0,))(X, X)
    for size in (2, 3):
        with refused("one axis with an entry per row"):
            devplace.chunked(jnp.sum, size=size)(X)


@each_of(argnums=[0, (0, 2), (-1,)], run=RUNNERS)
@pytest.mark.quick_every(4)
def test_jacfwd_matches_jax(argnums, run):
    def f(tree, n, y):
        return {"a": away(tree["p"] ** 2).sum(0) * y.sum(), "b": (tree["q"] * n, y[:0])}

    args = {"p": normal(2, 5), "q": 2.0}, 3, normal(7)
    assert_same(
        run(devplace.jacfwd(f, argnums, chunk_size=3))(*args), jax.jacfwd(f, argnums)(*args)
    )


@pytest.mark.parametrize("steps", [1, 99])
def test_jacfwd_has_aux(steps):
    def f(u):
        u, _ = jax.lax.scan(lambda u, _: (u + 0.01 * jnp.sin(u[::-1] * u), None), u, length=steps)
        return u, {"largest": u.argmax(), "sum": u.sum()}

    u = normal(7)
    assert_same(devplace.jacfwd(f, chunk_size=3, has_aux=True)(u), jax.jacfwd(f, has_aux=True)(u))
    with refused("must return a pair"):
        devplace.jacfwd(jnp.sin, chunk_size=3, has_aux=True)(u[:2])


@pytest.mark.slow
def test_jacfwd_does_not_store_the_steps_of_a_long_scan():
    def f(u):
        return jax.lax.scan(lambda u, _: (u + 1e-3 * jnp.sin(u[::-1] * u), None), u, length=999)[0]

    u, jacobian = normal(256), devplace.jacfwd(f, chunk_size=4)
    assert temporaries(jacobian, u) < temporaries(jax.jacfwd(f), u) / 10
    assert_same(jacobian(u), jax.jacfwd(f)(u))


def test_jacfwd_needs_little_memory_and_checks_its_input():
    def f(u):
        return jnp.tanh(u @ u[:16]) / (u * u).sum()

    u = jax.ShapeDtypeStruct((128, 16), np.float32)
    assert temporaries(devplace.jacfwd(f, chunk_size=32), u) < temporaries(jax.jacfwd(f), u) / 10
    with refused("floating-point"):
        devplace.jacfwd(f, chunk_size=2)(np.ones(3, int))
    with refused("argnums"):
        devplace.jacfwd(f, 1, chunk_size=2)(X)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.slow
def test_preserve_memory_keeps_pages_and_gives_them_back():
    out = python("""
        import os, resource
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax.numpy as jnp, numpy as np, devplace

        def faults(f):
            "Those of a typical call, since the heap may grow now and then."
            totals = []
            for _ in range(20):
                f(x).block_until_ready()
                totals.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
            return np.median(np.diff(totals))

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

        x, outer = jnp.ones(5000), lambda x: jnp.outer(x, x)
        plain, kept = devplace.jit(outer), devplace.jit(outer, preserve_memory=True)
        usual = faults(plain)
        print(faults(kept) < usual / 50)
        view = np.asarray(kept(2 * x))
        kept(x), kept(x)
        print(view.min() == 4)
        del view
        before = resident()
        kept.clear_cache()
        print(before - resident() > 9e7, faults(plain) > usual / 2)
    """)
    assert out.split() == ["True"] * 4


def test_preserve_memory_warns_once_without_glibc(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(heap, "_glibc", functools.cache(heap._glibc.__wrapped__))
    with pytest.warns(UserWarning, match="glibc") as caught:
        for _ in range(2):
            assert_same(devplace.jit(away, preserve_memory=True)(X), np.log1p(X))
    assert [w.filename for w in caught] == [__file__]


def test_in_axes_is_a_prefix_of_the_arguments():
    def f(rows, weights):
        return rows["a"] * weights[0] + rows["b"].T * weights[1]

    rows, weights = {"a": jnp.ones((5, 3)), "b": jnp.ones((3, 5)), "c": None}, (2.0, jnp.ones(3))
    got = devplace.chunked(f, size=2, in_axes=[{"a": 0, "b": -1, "c": None}, None])(rows, weights)
    assert_same(got, f(rows, weights))
    with refused("does not match the 2 positional arguments"):
        devplace.chunked(f, size=2, in_axes=(0,))(rows, weights)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Checked:
    rows: jax.Array

    def __post_init__(self):
        assert self.rows.ndim == 2


def test_a_pytree_that_checks_its_fields_only_ever_holds_arrays():
    f = devplace.chunked(lambda x, w: x.rows @ w.rows, size=2, in_axes=(0, None))
    assert_same(f(Checked(jnp.ones((5, 3))), Checked(jnp.eye(3))), jnp.ones((5, 3)))


INTERACTING = {
    "centred": (lambda x: x - x.mean(0), "reduce_sum"),
    "through a reshape": (lambda x: x / x.ravel().sum(), "reduce_sum"),
    "running sum": (lambda x: jnp.cumsum(x, 0), "cumsum"),
    "attention": (lambda x: jax.nn.softmax(x @ x.T) @ x, "dot_general"),
    "distances": (lambda x: jnp.abs(x[:, None] - x).sum(1), "sub"),
    "the first row": (lambda x: x - x[0], "slice"),
    "in a region": (devplace.on("cpu")(lambda x: x / x.max()), "reduce_max"),
    "in a scan": (
        lambda x: jax.lax.scan(lambda h, _: (h - h.min(0), None), x, length=2)[0],
        "reduce_min",
    ),
}


@pytest.mark.parametrize("name", INTERACTING)
def test_rows_that_interact_are_refused(name):
    f, operation = INTERACTING[name]
    with refused(f"independently, but here {operation} combines"):
        devplace.chunked(f, size=4)(normal(10, 3))


def test_a_sum_may_pool_the_rows_but_not_bring_that_back_to_them():
    x = normal(10, 3)
    assert_same(devplace.chunked(lambda x: x.T @ x / 2, size=4, reduce="sum")(x), x.T @ x / 2)
    with refused("independently"):
        devplace.chunked(lambda x: x.var(0), size=4, reduce="sum")(x)


def _sorted_and_put_back(x):
    order = jnp.argsort(x[:, 0])
    return jnp.tanh(x[order])[jnp.argsort(order)]


@pytest.mark.parametrize(
    "f",
    [
        _sorted_and_put_back,
        lambda x: jnp.tanh(jnp.pad(x, [(0, 3), (0, 0)]))[: len(x)] + x,
        lambda x: x[jnp.arange(len(x)), x.argmax(1)],
        lambda x: jnp.diag(x @ x.T),
        lambda x: jnp.linalg.solve(jnp.eye(3) + 1, x.T).T,
        lambda x: jax.nn.softmax(x - jax.lax.stop_gradient(x.max())),
    ],
)
def test_rows_that_only_seem_to_interact_are_not_refused(f):
    x = normal(10, 3)
    assert_same(devplace.chunked(f, size=4)(x), f(x))
