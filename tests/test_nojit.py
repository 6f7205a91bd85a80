import collections
import functools
import traceback
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg
from support import LOG1P, X, assert_same, both_jits, everywhere, normal, refused, total

import devplace


def like(x, *_, **__):
    return x


def shrink(x):
    while x.max() > 1:
        x = x / 2
    return x**2


@everywhere
def test_python_control_flow_with_grad_and_vmap(run):
    f, xs = devplace.nojit(shrink, result=like), jnp.stack([X, X / 4])
    want = jnp.stack([jax.grad(total(shrink))(x) for x in xs])
    assert_same(run(jax.vmap(jax.grad(total(f))))(xs), want)
    assert_same(run(jax.grad(total(jax.vmap(f))))(xs), want)


@everywhere
def test_pytrees_keywords_and_an_inferred_result(run):
    def f(tree, n, *, mode):
        return {"y": tree["a"][:n] * tree["i"], "count": tree["i"] + len(mode), "none": None}

    def loss(f):
        def g(a):
            out = f({"a": a, "i": jnp.int32(3)}, 2, mode="ab")
            return out["y"].sum(), out

        return jax.grad(g, has_aux=True)

    assert_same(run(loss(devplace.nojit(f)))(X), loss(f)(jnp.asarray(X)))


class Scale:
    def __init__(self, w):
        self.parts = {"w": [w]}

    def __call__(self, x):
        return shrink(x) * self.parts["w"][0]


@everywhere
@pytest.mark.parametrize(
    "holder",
    [
        lambda w: lambda x: shrink(x) * w,
        lambda w: functools.partial(lambda x, w: shrink(x) * w, w=w),
        Scale,
        lambda w: Scale(w).__call__,
        lambda w: lambda x, scale=jax.jit(lambda x: x * w): scale(shrink(x)),  # noqa: B008
        lambda w: lambda x, scale=devplace.jit(lambda x: x * w): scale(shrink(x)),  # noqa: B008
    ],
    ids=["closure", "partial", "object", "method", "jax.jit", "devplace.jit"],
)
def test_closed_over_tracers(holder, run):
    got = run(jax.grad(lambda w: devplace.nojit(holder(2 * w), result=like)(X).sum()))(X)
    assert_same(got, 2 * shrink(X))


@everywhere
@pytest.mark.parametrize("holder", [Scale, lambda w: lambda x: shrink(x) * w])
def test_tracers_inside_an_argument(holder, run):
    apply = devplace.nojit(lambda x, f: f(x), result=like)
    assert_same(run(jax.grad(lambda w: apply(X, holder(w)).sum()))(X), shrink(X))


GLOBAL = {}


@everywhere
def test_a_tracer_in_a_global(run):
    def f(w):
        GLOBAL["w"] = w
        return devplace.nojit(lambda x: x * GLOBAL["w"], result=like)(X).sum()

    assert_same(run(jax.grad(f))(X), X)


def test_arguments_and_results_that_are_not_plain_arrays():
    assert_same(devplace.nojit(np.sin, result=like)(1.0), jnp.sin(1.0))
    assert_same(devplace.nojit(lambda x, s: x * len(s), result=like)(X, np.array(["a"])), X)
    module = jax.tree_util.Partial(np.add, X)
    shapes = jax.eval_shape(lambda: module)
    assert_same(devplace.jit(devplace.nojit(like, result=shapes))(module), module)


@everywhere
def test_numpy_with_a_given_vjp(run):
    f = devplace.nojit(
        lambda x, y, label: np.sin(np.asarray(x, np.float64)) * np.asarray(y),
        result=like,
        vjp=lambda args, out, ct: (np.cos(args[0]) * np.asarray(args[1] * ct), None, None),
    )
    assert_same(
        run(jax.grad(lambda x, y: f(x, y, "a").sum(), (0, 1)))(X, X), (np.cos(X) * X, 0 * X)
    )


@everywhere
def test_it_obeys_an_enclosing_annotation(run, xla):
    f = devplace.on("cpu")(devplace.nojit(lambda x: jnp.log1p(x) if x[0] > 0 else x, result=like))
    assert_same(run(lambda x: jnp.tanh(f(x)))(X), np.tanh(np.log1p(X)))
    assert xla.on_cpu(LOG1P) and xla.at_home()


def test_a_callback_cannot_use_the_accelerator_that_calls_it():
    f = devplace.on("default")(devplace.nojit(shrink, result=like))
    assert_same(devplace.jit(f)(X), shrink(X))
    with refused('nojit runs in a host callback.*devplace.jit.*"cpu"'):
        jax.jit(f)(X)


def test_the_users_exception_keeps_its_traceback():
    def broken(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        devplace.jit(devplace.nojit(broken, result=like))(X)
    assert traceback.extract_tb(caught.tb)[-1].name == "broken"


@pytest.mark.parametrize(
    "wrong, shown",
    [
        (X[:2], r"float32\[2\]"),
        (X.astype(np.int32), r"int32\[4\]"),
        ((X,), r"\(float32\[4\],\)"),
        ("text", "'text'"),
    ],
)
def test_a_wrong_result_shows_both_sides(wrong, shown):
    with refused(rf"returned {shown}, but result= says float32\[4\]"):
        devplace.jit(devplace.nojit(lambda x: wrong, result=like))(X)


def test_a_reused_numpy_buffer_does_not_change_results():
    buffer = np.zeros(2**14, np.float32)
    f = devplace.jit(devplace.nojit(lambda x: np.add(buffer, 1, out=buffer), result=like))
    assert [y[0] for y in [f(buffer * 0), f(buffer * 0)]] == [1, 2]


@both_jits
def test_what_cannot_work_says_why(jit):
    with refused("cannot be traced.*result="):
        jit(devplace.nojit(shrink))(X)
    with refused("reverse-mode only.*jvp="):
        jit(jax.jacfwd(devplace.nojit(np.sin, result=like, vjp=lambda a, o, c: (c,))))(X)
    with refused("gets NumPy arrays.*vjp="):
        jit(jax.grad(total(devplace.nojit(np.sin, result=like, numpy=True))))(X)
    with refused("first derivatives only.*custom_linear_solve"):
        jit(jax.hessian(total(devplace.nojit(shrink, result=like))))(X)
    with refused("transposing shrink.*transpose_solve="):
        jit(jax.linear_transpose(devplace.nojit(shrink, result=like), X))(X)
    with refused("vmap_method= takes"):
        devplace.nojit(shrink, vmap_method="parallel")
    with pytest.raises(Exception, match=r"not JAX code.*vjp="):
        jit(jax.grad(total(devplace.nojit(np.sin, result=like))))(X).block_until_ready()
    with pytest.raises(Exception, match="must return a tuple"):
        jit(jax.grad(total(devplace.nojit(np.sin, result=like, vjp=lambda a, o, c: c))))(
            X
        ).block_until_ready()


@everywhere
def test_forward_mode_of_jax_code_needs_no_rule(run):
    def both(f):
        return lambda w: jax.jacfwd(lambda x, w: f(lambda x: shrink(x) * w)(x), (0, 1))(X, w)

    assert_same(run(both(devplace.nojit(result=like)))(X), both(lambda f: f)(X))


def product(a, x, label):
    return {"y": np.sin(a) * x, "n": np.int32(len(label)) + np.zeros(np.shape(a * x), np.int32)}


@both_jits
@pytest.mark.parametrize(
    "method, shapes",
    [
        ("sequential", [((), ())] * 12),
        ("expand_dims", [((3, 1), (1, 4))]),
        ("broadcast_all", [((3, 4), (3, 4))]),
    ],
)
@pytest.mark.quick_every(3)
def test_vmap_methods_with_both_rules_on_numpy(method, shapes, jit):
    calls = []

    def jvp(args, out, tangents):
        (a, x, _), (da, dx, label) = args, tangents
        assert label is None and type(da) is type(out["y"]) is np.ndarray
        return {"y": np.cos(a) * x * da + np.sin(a) * dx, "n": None}

    f = devplace.nojit(
        lambda a, x, label: calls.append((a.shape, x.shape)) or product(a, x, label),
        result=lambda a, x, _: {"y": x, "n": jax.ShapeDtypeStruct((), np.int32)},
        jvp=jvp,
        vjp=lambda a, _, ct: (np.cos(a[0]) * a[1] * ct["y"], np.sin(a[0]) * ct["y"], None),
        vmap_method=method,
        numpy=True,
    )
    table = jax.vmap(jax.vmap(lambda a, x: f(a, x, "ab")["y"], (None, 0)), (0, None))
    want, a = lambda a, x: jnp.outer(jnp.sin(a), x), X[:3]
    assert_same(jit(table)(a, X), want(a, X))
    assert calls == shapes
    for derivative in (jax.jacfwd, jax.jacrev):
        assert_same(jit(derivative(table, (0, 1)))(a, X), derivative(want, (0, 1))(a, X))


def test_jax_code_is_differentiated_in_one_call_too():
    calls = []
    f = devplace.nojit(
        lambda x: calls.append(x.shape) or jnp.sin(x), result=like, vmap_method="expand_dims"
    )
    assert_same(devplace.jit(jax.jacfwd(f))(X), np.diag(np.cos(X)))
    assert_same(devplace.jit(jax.jacrev(f))(X), np.diag(np.cos(X)))
    assert calls == [(4, 4)] * 2


def test_a_jvp_that_is_jax_code_serves_reverse_mode():
    f = devplace.nojit(np.exp, result=like, jvp=lambda args, out, tangents: out * tangents[0])
    assert_same(devplace.jit(jax.grad(total(f)))(X), np.exp(X))


@everywhere
def test_numpy_keeps_float64(run):
    f = devplace.nojit(lambda x, wide: x + (wide - 1) * 2**40, result=like, numpy=True)
    assert_same(run(lambda x: f(x, np.full(4, 1 + 2.0**-40)))(X), X + 1)


@both_jits
@pytest.mark.slow
def test_a_sparse_solver_has_derivatives_of_every_order(jit):
    def matvec(d, x):
        return d * x + jnp.pad(x[1:], (0, 1))

    def spsolve(d, b, transposed):
        a = scipy.sparse.diags([d, np.ones(len(d) - 1, d.dtype)], [0, 1], format="csr")
        return scipy.sparse.linalg.spsolve(a.T if transposed else a, b)

    solve = devplace.nojit(spsolve, result=like, numpy=True)

    def sparse(d):
        solvers = lambda _, b: solve(d, b, False), lambda _, b: solve(d, b, True)
        return jax.lax.custom_linear_solve(functools.partial(matvec, d), X, *solvers)

    def dense(d):
        return jnp.linalg.solve(jnp.diag(d) + jnp.eye(4, k=1), X)

    assert_same(jit(jax.hessian(total(sparse)))(X + 2), jax.jit(jax.hessian(total(dense)))(X + 2))


@both_jits
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_on_a_mesh_results_come_back_sharded(kind, jit):
    if jax.device_count() < 2:
        pytest.skip("needs two accelerators")
    mesh = jax.make_mesh((2,), ("rows",), (getattr(jax.sharding.AxisType, kind),))
    rows = jax.NamedSharding(mesh, jax.P("rows"))
    f = devplace.nojit(
        np.sin, result=like, numpy=True, vjp=lambda args, _, ct: (np.cos(args[0]) * ct,)
    )
    x = jax.device_put(normal(4, 3), rows)
    with jax.set_mesh(mesh):
        got = jit(f)(x), jit(jax.grad(total(f)))(x)
    assert_same(got, (np.sin(x), np.cos(x)))
    assert [y.sharding.is_equivalent_to(rows, 2) for y in got] == [True, True]


class Slotted:
    __slots__ = ("__weakref__", "me", "unset", "w")

    def __init__(self, w):
        self.w, self.me = w, self


def test_deep_cyclic_and_odd_closures():
    def f(w):
        chain, gone = [w], weakref.proxy(Slotted(0))
        for _ in range(5000):
            chain = [chain]
        odd, me = collections.defaultdict(float, {0: w, "a": gone}), Slotted(w)

        def power(x, n=2):
            return x if n == 0 else w * power(x, n - 1)

        def g(x):
            last = chain
            while isinstance(last, list):
                (last,) = last
            return power(x) + last + odd[0] + odd["missing"] + me.me.me.w

        return devplace.nojit(g, result=like)(X).sum()

    assert_same(devplace.jit(jax.grad(f))(X), 2 * X * X + 3)
