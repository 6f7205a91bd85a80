"""Values and operations that are not plain arrays and arithmetic, in a plan with a region."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import mlir
from support import X, assert_same, away, both_jits, in_child, normal, python, total

import devplace
from devplace._compat import arrays


@both_jits
@pytest.mark.parametrize("change", [np.flip, np.negative, lambda t: np.roll(t, 2)])
def test_a_new_function_sees_a_table_that_was_changed_in_place(jit, change):
    table, x = np.arange(2**14 + 4, dtype=np.float32)[4:], normal(2**14)
    first = jit(devplace.on("cpu")(lambda x: x * table))
    first(x)
    table[:] = change(table).copy()
    assert_same(jit(devplace.on("cpu")(lambda x: x * table))(x), x * table)


def test_a_parameter_that_is_named_like_a_derivative_rule_still_counts():
    scale_p = Primitive("scale")
    scale_p.def_abstract_eval(lambda x, *, bwd: x)
    mlir.register_lowering(
        scale_p, mlir.lower_fun(lambda x, *, bwd: x / bwd, multiple_results=False)
    )
    region = devplace.on("cpu")
    funs = [devplace.jit(region(lambda x, b=b: scale_p.bind(x, bwd=b))) for b in (2.0, 4.0)]
    assert [float(f(1.0)) for f in funs] == [0.5, 0.25]


@pytest.mark.parametrize("target, sign", [("cpu", 1), ("default", -1)])
def test_platform_dependent_is_resolved_where_a_transfer_leads(target, sign):
    table = np.ones(2**14, np.float32)

    def f(x):
        x = devplace.transfer(x, target)
        return lax.platform_dependent(
            x, cpu=lambda x: x * jnp.mean(table), default=lambda x: -x * jnp.mean(table)
        )

    assert_same(
        devplace.jit(jax.value_and_grad(f))(jnp.float32(2)),
        (np.float32(2 * sign), np.float32(sign)),
    )


def loops_whose_whole_body_is_away():
    step = lambda s: (s[0] + 1, s[1] * 2)  # noqa: E731
    for body in (devplace.on("cpu")(step), devplace.nojit(step)):
        assert jax.jit(lambda s, f=body: lax.while_loop(lambda s: s[0] < 3, f, s))((0, 1)) == (3, 8)


def sub_byte_arrays_cross():
    for dtype in (jnp.int2, jnp.uint4):
        values = [jnp.asarray(np.array([1, 0, 1]).astype(dtype)) for _ in range(5)]
        add = devplace.on("cpu")(lambda xs: sum(x.astype("float32").sum() for x in xs))
        assert devplace.jit(lambda xs, add=add: add(lax.optimization_barrier(xs)))(values) == 10


def offloaded_residuals_in_a_loop_that_crosses():
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["h"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def gradient(log1p):
        def layer(h, w):
            return jnp.sin(checkpoint_name(jnp.tanh(log1p(h * h) @ w), "h")), None

        step = jax.checkpoint(layer, policy=policy)
        return jax.grad(total(lambda ws: lax.scan(step, jnp.ones((2, 4)), ws)[0]))

    ws = normal(3, 4, 4)
    for jit in (devplace.jit, jax.jit):
        assert_same(jit(gradient(away))(ws), jax.jit(gradient(jnp.log1p))(ws))


def all_that_could_hang_or_abort():
    loops_whose_whole_body_is_away()
    sub_byte_arrays_cross()
    offloaded_residuals_in_a_loop_that_crosses()


@pytest.mark.slow
def test_what_xla_could_hang_or_abort_on():
    in_child(all_that_could_hang_or_abort)


@both_jits
def test_a_scan_that_crosses_stacks_keys(jit):
    def walk(log1p):
        def step(key, _):
            key, new = jax.random.split(key)
            return key, (new, log1p(jax.random.uniform(new)))

        return lambda key: lax.scan(step, key, length=3)[1]

    assert_same(jit(walk(away))(jax.random.key(0)), walk(jnp.log1p)(jax.random.key(0)))


@both_jits
def test_a_token_passes_through_a_region(jit):
    def f(x, token):
        with devplace.on("cpu"):
            token, x = lax.after_all(token, lax.create_token()), jnp.log1p(x)
        return jnp.tanh(x), lax.after_all(token)

    got, token = jit(f)(X, lax.create_token())
    assert_same(got, np.tanh(np.log1p(X)))
    assert jax.typeof(token) == jax.typeof(lax.create_token())


@pytest.mark.parametrize("middle", [away, jnp.log1p], ids=["region", "no region"])
def test_state_in_pinned_memory(middle, home):
    pinned, own = (arrays.sharding_on(home, kind) for kind in ("pinned_host", "device"))

    def step(w, moment):
        moment = 0.5 * jax.device_put(moment, own) + middle(w)
        return w - moment, jax.device_put(moment, pinned)

    got = want = jnp.asarray(X), jax.device_put(jnp.ones(4), pinned)
    got, want = devplace.jit(step)(*got), jax.jit(step)(*want)
    assert_same(got, want)
    assert [(x.sharding.memory_kind, x.committed) for x in got] == [
        ("device", True),
        ("pinned_host", True),
    ]


@pytest.mark.slow
def test_a_deleted_argument_is_an_error_on_every_route():
    printed = python("""
        import conftest, devplace, jax, jax.numpy as jnp
        away = devplace.on("cpu")(jnp.sin)
        calls = [away, devplace.jit(away), devplace.jit(lambda x: (x, away(1.0)))]
        calls += [lambda x, t=t: devplace.transfer(x, t) for t in ("cpu", "cpu:1")]
        for size in (4, 2**16):
            for start in ("default", "cpu"):
                for call in calls[:-2] + calls[-1 if start == "cpu" else -2:]:
                    x = devplace.transfer(jnp.ones(size), start) + 1
                    call(x), x.delete()
                    try:
                        jax.block_until_ready(call(x))
                        print("silent")
                    except (RuntimeError, ValueError) as error:
                        print("deleted" in str(error))
    """)
    assert printed.split() == ["True"] * 18
