import dataclasses
import gc
import pickle
import sys
import time
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import LOG1P, X, assert_same, away, both_jits, live_bytes, refused

import devplace
from devplace._format import progress
from devplace._run import budgets, launch
from devplace._run.move import placing


def mixed(x):
    return jnp.tanh(away(jnp.tanh(x)))


@pytest.mark.parametrize("body", [mixed, jnp.tanh])
def test_one_trace_for_each_signature(body):
    traces = []

    @devplace.jit(static_argnames="n")
    def f(x, n):
        traces.append(n)
        return body(x) * n

    for x, n in [(X, 1), (X + 1, 1), (X, 1.0), (X[:2], 1), (X, 1)]:
        assert_same(f(x, n), body(x) * n)
    assert repr(traces) == "[1, 1.0, 1]"
    f.plan(X, 1)
    assert len(traces) == 3
    f.clear_cache()
    f(X, 1)
    assert len(traces) == 4


def test_a_warm_call_neither_plans_nor_compiles(xla):
    f = devplace.jit(mixed)
    f(X)
    assert len(xla.modules) == 2  # The two home segments are equal.
    with mock.patch.object(launch, "load", side_effect=AssertionError), jax.no_tracing():
        f(X + 1)
    assert len(xla.modules) == 2


def test_a_function_may_be_plain_for_some_arguments_only(xla):
    f = devplace.jit(lambda x: away(x) if x.ndim else jnp.tanh(x))
    assert_same([f(X[0]), f(X), f(X[0])], [np.tanh(X[0]), np.log1p(X), np.tanh(X[0])])
    assert xla.on_cpu() and xla.at_home()


def test_home(home, cpu, cpu1):
    f = devplace.jit(lambda *xs: away(sum(xs)) + 1)

    def place(*devices):
        y = f(*(jnp.asarray(X) if d is None else jax.device_put(X, d) for d in devices))
        return y.device, y.committed

    assert place(None) == (home, False)
    assert place(cpu) == (cpu, True)
    assert place(None, cpu) == (home, False)
    assert place(cpu1, cpu) == place(None, cpu1) == (cpu1, True)
    with jax.default_device(cpu1):
        assert f(X).device == cpu1
    with refused("committed to .* and cpu:1.*device="):
        place(home, cpu1)


def test_device_is_the_home_and_nested_it_is_on(xla, cpu):
    inner = devplace.jit(jnp.log1p, device="cpu")
    assert (inner(X).device, inner(X).committed) == (cpu, True)
    for jit in (jax.jit, devplace.jit):
        assert jit(lambda x: jnp.tanh(inner(x)))(X).device == jax.devices()[0]
    assert xla.on_cpu() and xla.at_home()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    w: jax.Array

    @devplace.jit
    def predict(self, x):
        return away(self.w * x)


def test_methods_and_pickling():
    model = Model(X)
    assert_same(model.predict(X), np.log1p(X * X))
    assert len(model.predict.plan(X).segments) == 2
    assert pickle.loads(pickle.dumps(Model.predict)) is Model.predict
    assert_same(pickle.loads(pickle.dumps(devplace.jit(mixed, device="cpu")))(X), mixed(X))


def test_bad_arguments_get_jaxs_own_errors():
    f = devplace.jit(lambda x, n: away(x), static_argnums=1)
    f(X, 1)
    with pytest.raises(TypeError, match="str"):
        f("text", 1)
    with pytest.raises(ValueError, match="hashable"):
        f(X, [])


def test_results_share_no_memory():
    x, table = jnp.asarray(X), jnp.ones(2**14)

    @devplace.jit
    def f(x):
        y = away(x)
        unchanged = lax.while_loop(lambda c: c[0] < 0, away, x)
        return x, table, y, y, devplace.transfer(y, "cpu"), devplace.transfer(x, "cpu"), unchanged

    results = f(x)
    assert len({y.unsafe_buffer_pointer() for y in (x, table, *results)}) == 9
    assert_same(results[-1], X)


def test_donation(xla):
    f = devplace.jit(lambda x, y: away(x * y) + x, donate_argnames="x")
    x, y = jnp.ones(1024), jnp.ones(1024)
    address = x.unsafe_buffer_pointer()
    assert f(x, y).unsafe_buffer_pointer() == address
    assert (x.is_deleted(), y.is_deleted()) == (True, False)


@pytest.mark.parametrize("donated", [0, 1, (0, 1)])
def test_a_donated_array_may_also_be_another_argument(donated):
    def f(a, b):
        return jnp.tanh(a), b + away(jnp.tanh(a)) + away(b)

    x = jnp.arange(3.0)
    want = f(x, x)
    assert_same(devplace.jit(f, donate_argnums=donated)(x, x), want)
    assert x.is_deleted()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_slow_planning_and_placing_show_a_bar_on_a_terminal_only(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    whole, move = budgets.Search._whole, placing.move
    monkeypatch.setattr(budgets.Search, "_whole", lambda *args: time.sleep(0.3) or whole(*args))
    monkeypatch.setattr(placing, "move", lambda *args: time.sleep(0.3) or move(*args))

    def f(x):
        return jnp.tanh(x)

    f.__name__ = "[red]f"
    devplace.jit(f, max_bytes="1MB").place(np.ones(9000, "f"))
    shown = capsys.readouterr().err
    labels = "planning [red]f", "placing the arguments of [red]f"
    assert all(label in shown for label in labels) if is_terminal else not shown


def test_dead_values_are_freed_between_segments():
    seen = []

    def note(x):
        seen.append(live_bytes())
        return x

    def f(x):
        for _ in range(6):
            x = devplace.nojit(note, result=lambda x: x)(away(jnp.tanh(x)))
        return x

    devplace.jit(f)(jnp.ones(2**16))
    assert len(seen) == 6 and len(set(seen)) == 1


@pytest.mark.parametrize("failure", [KeyError, KeyboardInterrupt])
def test_a_failure_in_the_middle_leaves_everything_usable(failure):
    failures = [failure]

    def flaky(x):
        if failures:
            raise failures.pop()
        return x

    def step(c, _):
        return devplace.nojit(flaky, result=lambda x: x)(away(c)), c

    f, x = devplace.jit(lambda x: lax.scan(step, x, length=2)[0]), jnp.asarray(X)
    with pytest.raises(failure):
        f(x)
    assert_same(f(x), np.log1p(np.log1p(X)))


def test_a_dropped_function_is_freed_with_its_executables():
    f = devplace.jit(lambda x: mixed(x))
    f(X)
    plan = weakref.ref(f.plan(X))
    del f
    gc.collect()
    assert plan() is None


def test_configuration_is_read_at_each_call(xla):
    f = devplace.jit(lambda x: away(x) * jnp.asarray(1, float))
    assert f(X).dtype == np.float32
    with jax.enable_x64(True):
        assert f(X).dtype == np.float64
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        f(-X)
    x = jnp.asarray(X)
    with jax.transfer_guard("disallow"):
        f(x)
    with jax.disable_jit():
        assert_same(devplace.jit(lambda x: away(x) if x[0] > 0 else x)(x), np.log1p(X))
    assert xla.on_cpu(LOG1P)


@both_jits
def test_a_nan_between_segments_is_no_error(jit):
    with jax.debug_nans(True):
        assert_same(jit(lambda x: jnp.where(x > 0, x, away(-x - 2)))(X), X)


LEVELS = {
    "on": lambda i, f: devplace.on(f"cpu:{i % 2}")(lambda x: f(x) + 1),
    "jit": lambda i, f: devplace.jit(lambda x: f(x) + 1),
    "scan": lambda i, f: lambda x: jax.lax.scan(lambda c, _: (f(c) + 1, None), x, length=1)[0],
    "cond": lambda i, f: lambda x: jax.lax.cond(x[0] > 0, lambda x: f(x) + 1, jnp.negative, x),
}


def nest(depth, kind):
    f = away
    for i in range(depth):
        f = LEVELS[kind](i, f)
    return f


@pytest.mark.parametrize("kind", LEVELS)
def test_nesting_works_50_deep_and_is_refused_clearly_at_the_recursion_limit(kind, xla):
    assert_same(devplace.jit(nest(50, kind))(X), np.log1p(X) + 50)
    assert xla.on_cpu()
    with refused("too deeply.*sys.setrecursionlimit"):
        devplace.jit(nest(400, kind))(X)


def test_a_gradient_through_50_annotations():
    assert_same(devplace.jit(jax.grad(lambda x: nest(50, "on")(x).sum()))(X), 1 / (1 + X))
