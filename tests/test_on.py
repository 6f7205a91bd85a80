import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    EXPM1,
    LOG1P,
    RUNNERS,
    SVD,
    X,
    assert_same,
    away,
    both_jits,
    check,
    each_of,
    everywhere,
    normal,
    python,
    refused,
    total,
)

import devplace


@everywhere
def test_innermost_annotation_wins(run, xla, cpu):
    def program(on):
        def f(x):
            with on("cpu"):
                y = jnp.log1p(x)
                with on("default"):
                    y = jnp.tanh(y)
                return on("cpu")(jnp.expm1)(y)

        return f

    check(program, run, xla, pattern=f"{LOG1P}|{EXPM1}")


def test_a_block_leaves_values_on_the_target_and_a_decorator_sends_them_home(home, cpu):
    x = jax.device_put(X, home)
    with devplace.on("cpu"):
        made = [jnp.log1p(x), jnp.zeros(3), jnp.array([1.0, 2.0]), away(x)]
    assert [(y.devices(), y.committed) for y in made] == [({cpu}, False)] * 4
    assert [(y.devices(), y.committed) for y in (away(x), away(X))] == [
        ({home}, True),
        ({home}, False),
    ]
    assert jax.grad(total(away))(x).devices() == {home}


def test_the_python_runs_at_every_call_on_the_callers_objects():
    log = []

    @devplace.on("cpu")
    def f(x, log):
        log.append(x[x > 1] if x.sum() > 0 else None)
        return log

    assert f(jnp.asarray(X), log) is log
    f(-jnp.asarray(X), log)
    assert_same(log, [X[2:], None])


def test_a_warm_block_compiles_nothing(xla):
    f = jax.grad(total(devplace.on("cpu")(lambda x: jax.nn.relu(jnp.log1p(x)) * x + 2)))
    f(X)
    xla.modules.clear()
    f(X + 1)
    assert xla.modules == []


@pytest.mark.parametrize("spelling", ["CPU:1", " cpu : 1\n", "cpu:01", "cpu:\u00a01"])
def test_spellings(spelling, cpu1):
    assert devplace.transfer(X, spelling).devices() == {cpu1}


def test_gpu_names_the_accelerator(home):
    assert devplace.transfer(X, "gpu").devices() == {home}


@pytest.mark.parametrize("target", ["", "cpu:", "cpu:2", "cpu:-1", "cpu:0:0", "tpu", "cpu:\u0661"])
def test_an_absent_target_lists_the_devices(target):
    with refused("cpu:0, cpu:1 and default"):
        devplace.on(target)(jnp.sin)(X)


def test_misuse_is_explained():
    with refused("Did you mean 'cpu'"), devplace.on("cup"):
        pass
    with refused('write @devplace.on\\("cpu"\\)'):
        devplace.on(jnp.sin)
    with refused("only= takes a name"):
        devplace.on("cpu", only=[jnp.sin])
    with refused("decorator"), devplace.on("cpu", backward="default"):
        pass
    with refused("generator"):
        devplace.on("cpu")(lambda: (yield))
    with refused("generator"):
        devplace.on("cpu")(lambda xs: (jnp.sin(x) for x in xs))(X)


def test_without_a_gpu_the_error_says_how_to_get_one_and_nothing_starts_early():
    out = python("""
        import os, sys
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax, devplace
        f = devplace.jit(devplace.on("gpu")(abs), device="cpu")
        print("rich" in sys.modules, "matplotlib" in sys.modules)
        jax.config.update("jax_num_cpu_devices", 3)
        for call in (lambda: f(1.0), devplace.testing.simulate_accelerator):
            try:
                call()
            except devplace.PlacementError as error:
                print(error)
    """)
    assert out.startswith("False False")
    assert all(text in out for text in ["cpu:2", "jax[cuda13]", "too late"])


@devplace.on("cpu")
def decorated(x):
    return jnp.log1p(x)


def test_pickling():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert_same(pickle.loads(pickle.dumps(devplace.on("cpu", only="sin")))(jnp.sin)(X), np.sin(X))


def test_threads_share_a_block_and_an_exception_closes_it(cpu, home):
    block = devplace.on("cpu")

    def work(i):
        with pytest.raises(KeyError), block:
            inside = jnp.log1p(X + i)
            raise KeyError
        return inside.devices(), jnp.log1p(X).devices()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(16))) == [({cpu}, {home})] * 16


def library(x):
    def step(c, _):
        with jax.named_scope("inner"):
            c = jnp.log1p(c * c)
        return jnp.tanh(jnp.linalg.pinv(c + 2 * jnp.eye(2))), None

    return lax.scan(step, x, length=2)[0]


@everywhere
@pytest.mark.parametrize(
    "only, pattern", [("svd", SVD), ("inner", LOG1P), (("svd", "log1p"), f"{SVD}|{LOG1P}")]
)
@pytest.mark.quick_every(2)
def test_only(only, pattern, run, xla):
    check(
        lambda on: jax.grad(total(on("cpu", only=only)(jax.jit(library)))),
        run,
        xla,
        normal(2, 2),
        pattern=pattern,
    )


@everywhere
def test_only_can_name_a_loop(run, xla):
    def f(x):
        return jnp.tanh(lax.scan(lambda c, a: (jnp.log1p(c + a), c), x[0], x)[1])

    check(lambda on: on("cpu", only="scan")(f), run, xla)


@everywhere
def test_only_an_enclosing_scope(run, xla):
    def f(x):
        with jax.named_scope("part"):
            y = jnp.log1p(x)
        return jnp.tanh(y)

    check(lambda on: jax.value_and_grad(total(on("cpu", only="part")(f))), run, xla)


@everywhere
def test_only_a_scope_around_a_custom_derivative(run, xla):
    g = jax.custom_vjp(jnp.log1p)
    g.defvjp(lambda x: (jnp.log1p(x), x), lambda x, ct: (ct * jnp.log1p(x),))

    def f(x):
        with jax.named_scope("part"):
            y = g(x)
        return jnp.tanh(y)

    check(lambda on: jax.value_and_grad(total(on("cpu", only="part")(f))), run, xla)


def test_only_leaves_the_rest_with_the_enclosing_annotation(xla, cpu, cpu1):
    inner = devplace.on(cpu1, only="log1p")(lambda x: jnp.expm1(jnp.log1p(x)))
    assert_same(devplace.jit(devplace.on(cpu)(inner))(X), X)
    assert (xla.where(LOG1P), xla.where(EXPM1)) == ({cpu1}, {cpu})


@everywhere
def test_a_name_that_matches_nothing_warns(run):
    with pytest.warns(UserWarning, match="'log1pp'.*'log1p'") as caught:
        run(devplace.on("cpu", only=["log1pp", "log1p"])(jnp.log1p))(X)
    assert [w.filename for w in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        run(devplace.on("cpu", only="unsupported")(jnp.log1p))(X)


def root(x):
    return jnp.tanh(jax.scipy.linalg.sqrtm(x).real)


@everywhere
def test_only_unsupported(run, xla):
    got = run(devplace.on("cpu", only="unsupported")(root))(9 * jnp.eye(2))
    assert_same(got, np.tanh(3 * np.eye(2, dtype=np.float32)))
    assert xla.on_cpu("gees") and xla.at_home()


@both_jits
def test_an_unsupported_operation_is_named(jit):
    with refused('schur.*only="unsupported"') as error:
        jit(devplace.on("default")(root))(jnp.eye(2))
    assert f":{root.__code__.co_firstlineno + 1}:" in str(error.value)


@each_of(
    around={
        "plain": lambda f: f,
        "checkpoint": jax.checkpoint,
        "map": lambda f: lambda x: lax.map(f, x),
    },
    run=RUNNERS,
)
@pytest.mark.quick_every(4)
def test_backward_runs_elsewhere_without_recomputing(around, run, xla):
    def f(x):
        return jnp.log1p(x[..., None] * jnp.arange(3.0))[..., 1:]  # A slice's transpose is a pad.

    check(lambda on: jax.value_and_grad(total(around(on("cpu", backward="default")(f)))), run, xla)
    assert xla.at_home("stablehlo.pad")


@everywhere
def test_backward_has_no_forward_mode(run):
    with refused("backward.*reverse-mode only"):
        run(jax.jacfwd(devplace.on("cpu", backward="default")(jnp.sin)))(X)
