"""Code that runs after its call has returned, or on another thread, sees what the call saw."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import LOG1P, TANH, X, assert_same, away, both_jits, everywhere, refused, total

import devplace
from devplace._compat import arrays

SCALES = [jnp.asarray(X * k) for k in (1, 2, 3)]
SCALE = None


def like(x):
    return x


def by_global(x):
    return x * SCALE


@everywhere
def test_each_nojit_in_a_loop_has_its_own_variables(run):
    def loss(x, wrap):
        global SCALE
        layer, table = types.SimpleNamespace(), {}
        for i, w in enumerate(SCALES):
            SCALE, layer.w, table["w"] = w + 1, w + 2, float(i)
            x = wrap(lambda x: jnp.sin(by_global(x * w) + layer.w + table["w"] + i))(x)  # noqa: B023
        return x.sum()

    got = run(jax.value_and_grad(lambda x: loss(x, devplace.nojit)))(X)
    assert_same(got, jax.jit(jax.value_and_grad(lambda x: loss(x, like)))(X), tol=1e-3)


@both_jits
def test_what_a_nojit_function_changes_itself_is_not_put_back(jit):
    calls, seen = 0, {"last": jnp.zeros(4)}

    def count(x):
        nonlocal calls
        calls, seen["last"] = calls + 1, np.asarray(x)
        return x + 1

    step = devplace.nojit(count, result=like)
    f = jit(lambda x: step(step(x)))
    jax.block_until_ready([f(X), f(X + 10)])
    assert calls == 4
    assert_same(seen["last"], X + 11)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Tree:
    mode: str = dataclasses.field(default="add", metadata={"static": True})


def changing(kind, value):
    """A way to read a place that holds a value, and one to put another value there."""

    class Settings:
        mode = value

    class Slotted:
        __slots__ = ("mode",)

    class Table(dict):
        pass

    items, table, members = [value], Table() if kind == "own dict" else {}, {value}
    module = types.ModuleType("settings")
    module.__file__ = __file__
    holders = dict(instance=Settings(), slot=Slotted(), tree=Tree(), module=module, cls=Settings)
    x, inheriting = holders.get(kind), Settings()
    if x is not None and kind != "instance":
        x.mode = value
    return {
        "list": (lambda: items[-1], items.append),
        "new key": (lambda: table.get("mode", value), lambda v: table.update(mode=v)),
        "set": (lambda: next(iter(members)), lambda v: (members.clear(), members.add(v))),
        "inherited": (lambda: inheriting.mode, lambda v: setattr(Settings, "mode", v)),
    }.get(kind.replace("own dict", "new key"), (lambda: x.mode, lambda v: setattr(x, "mode", v)))


@pytest.mark.parametrize(
    "kind",
    [
        "instance",
        "slot",
        "tree",
        "module",
        "cls",
        "inherited",
        "list",
        "new key",
        "own dict",
        "set",
    ],
)
def test_nojit_sees_each_place_as_its_call_did(kind):
    values = ["add", None, True, abs, (1, 2)]

    def f(x):
        read, write = changing(kind, values[0])
        step = devplace.nojit(lambda x: 10 * x + values.index(read()), result=like)
        for value in [*values[1:], values[0]]:
            x = step(x)
            write(value)
        return x

    assert devplace.jit(f)(1) == f(1) == 101234


@both_jits
def test_what_nojit_changes_in_a_copy_reaches_the_original(jit):
    state = types.SimpleNamespace(mode=None, calls=0, log=[])

    def step(x):
        state.calls += 1
        state.log.append(state.mode)
        return x + 1

    def f(x):
        for state.mode in "ab":
            x = devplace.nojit(step, result=like)(x)
        state.log.append("traced")
        state.mode = "c"
        return x

    jax.block_until_ready(jit(f)(jit(f)(X).block_until_ready()))
    assert state.calls == 4 and state.log == ["traced", *"abab"] and state.mode == "c"


@both_jits
def test_nojit_has_the_kind_of_key_of_its_call(jit):
    def draw(seed, wrap):
        with jax.default_prng_impl("rbg"):
            return wrap(lambda seed: jax.random.bits(jax.random.key(seed), (3,)))(seed)

    assert_same(jit(lambda seed: draw(seed, devplace.nojit))(7), draw(7, like))


@both_jits
def test_nojit_has_the_settings_of_its_call(jit):
    def draw(key, wrap):
        with jax.threefry_partitionable(not jax.config.jax_threefry_partitionable):
            return wrap(lambda key: jax.random.uniform(key, (3,)))(key)

    key = jax.random.key(0)
    assert_same(jit(lambda key: draw(key, devplace.nojit))(key), draw(key, like))


def test_a_setting_that_does_not_retrace_is_not_kept():
    f = devplace.jit(devplace.nojit(lambda x: x + jax.config.jax_log_compiles, result=like))
    with jax.log_compiles():
        assert_same(f(X), X + 1)
    assert_same(f(X), X)


def test_nojit_has_the_overrides_of_its_call(xla):
    devplace.jit(devplace.override({"cpu": "home"})(devplace.nojit(away, result=like)))(X)
    assert xla.at_home(LOG1P)


@everywhere
def test_only_reaches_into_nojit_and_its_derivative(run, xla):
    f = devplace.on("cpu", only="log1p")(devplace.nojit(lambda x: jnp.tanh(jnp.log1p(x))))
    run(jax.value_and_grad(total(f)))(X)
    assert xla.on_cpu()
    assert xla.on_cpu(TANH) if run is jax.jit else xla.at_home()  # A callback has only the CPU.


@pytest.mark.parametrize("target", ["default", "home", "gpu"])
def test_the_accelerator_inside_nojit_is_obeyed_or_refused(target, xla):
    inner = devplace.nojit(lambda x: jnp.log1p(devplace.on(target)(jnp.tanh)(x)), result=like)
    devplace.jit(devplace.on("cpu")(inner))(X)
    assert xla.at_home() and xla.on_cpu()
    # On a GPU the error would stay in JAX's tokens, for the next `effects_barrier` to raise.
    refusal = pytest.raises(jax.errors.JaxRuntimeError, match="host callback, which cannot use")
    with refusal, arrays.separate_effects():
        jax.jit(inner)(X).block_until_ready()


def with_vjp(x):
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (away(x) * ct,))
    return f(x).sum()


def with_jvp(x):
    f = jax.custom_jvp(jnp.sin)
    f.defjvps(lambda t, _, x: away(x) * t)
    return f(x).sum()


def with_vmap(x):
    f = jax.custom_batching.custom_vmap(jnp.sin)
    f.def_vmap(lambda size, batched, x: (away(x), batched[0]))
    return f(x)


@pytest.mark.parametrize("inner", [like, jax.jit], ids=["directly", "in a jit"])
@pytest.mark.parametrize(
    "f, transform", [(with_vjp, jax.grad), (with_jvp, jax.grad), (with_vmap, jax.vmap)]
)
def test_override_reaches_custom_rules(f, transform, inner, xla):
    devplace.jit(transform(devplace.override({"cpu": "home"})(inner(f))))(X)
    assert xla.at_home(LOG1P)
    xla.modules.clear()
    devplace.jit(transform(inner(f)))(X)
    assert xla.on_cpu()


def test_a_tracer_in_a_class():
    class Shared:
        w = None

        def scale(self, x):
            return x * Shared.w

    def f(w, use):
        Shared.w = w
        return devplace.nojit(use, result=like)(X)

    assert_same(devplace.jit(lambda w: f(w, lambda x: x * Shared.w))(X), X * X)
    with refused("a method reads"):
        devplace.jit(lambda w: f(w, lambda x: Shared().scale(x)))(X)


class Scaling:
    def __call__(self, x):
        return x * SCALE


def test_a_tracer_in_the_globals_of_a_method_is_refused(monkeypatch):
    def f(w):
        monkeypatch.setitem(globals(), "SCALE", w)
        return devplace.nojit(Scaling(), result=like)(X).sum()

    with refused("global.* that a method reads"):
        jax.grad(f)(X)
