"""What devplace assumes about JAX's insides. When one fails, a new JAX has changed that."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from support import X

import devplace
from devplace._compat import jaxprs, private, traces


def test_a_watched_frame_is_rewritten_when_its_jaxpr_is_complete():
    seen = []
    watch = traces.rewriter(lambda eqns, *_: seen.extend(e.primitive.name for e in eqns) or eqns)
    jax.make_jaxpr(lambda x: (watch(traces.current()), jax.lax.sin(x))[1])(X)
    jax.make_jaxpr(jax.lax.cos)(X)
    assert seen == ["sin"], "JaxprStackFrame.to_jaxpr no longer ends a trace: see traces.rewriter"


def test_the_function_behind_a_lower_fun_rule_is_found():
    primitive = Primitive("hidden")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x: jax.lax.sin(x), False))
    call = jaxprs.call_body(jax.make_jaxpr(primitive.bind)(X).eqns[0])
    assert call, "lower_fun's rules no longer close over their function: see jaxprs.call_body"
    assert [eqn.primitive.name for eqn in call[0].eqns] == ["sin"]


def test_a_warm_jit_still_reaches_a_block(cpu):
    f, x = jax.jit(jnp.sin), jnp.asarray(X)
    f(x), f(x)
    with devplace.on("cpu"):
        assert f(x).device == cpu, "jit's C++ cache skipped the trace: see traces.switch"


def test_jax_keeps_a_blocks_light_calls_apart_from_the_same_calls_outside(home, cpu):
    f, g = jax.jit(lambda x: jnp.sin(x)), jax.jit(jnp.tan)
    with devplace.on("cpu"):
        there = jnp.ones(3)
        with jax.core.eval_context():
            g(there)
        assert f(there).device == g(there).device == cpu
        with mock.patch.object(traces, "direct_device", side_effect=AssertionError):
            assert f(there).device == cpu  # No Python runs: see hooks.dispatch_directly.
    assert f(there).device == home
    with devplace.on("cpu", only="cos"):
        assert [jnp.cos(there).device, f(there).device] == [cpu, home]


def test_a_private_name_that_jax_has_dropped_is_explained():
    with pytest.raises(ImportError, match=rf"core.gone .* JAX {jax.__version__} does not.* 0.10.2"):
        _ = private.core.gone
