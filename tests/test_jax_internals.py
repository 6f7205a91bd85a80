"""What devplace assumes about JAX's insides. When one fails, a new JAX has changed that."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir
from support import X

import devplace
from devplace._compat import hooks, jaxprs, private, traces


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


def test_a_jit_that_was_warmed_in_a_block_runs_at_home_outside_it(home, cpu):
    f = jax.jit(lambda x: jnp.sin(x))
    with devplace.on("cpu"):
        there = jnp.ones(3)
        assert f(there).device == f(there).device == cpu
    assert f(there).device == home


@pytest.mark.parametrize("hook", ["count_as_top_level", "before_lowering"])
def test_a_patch_that_fails_leaves_no_block_open(hook, home):
    failing = mock.patch.object(hooks, hook, side_effect=ImportError)
    with failing, pytest.raises(ImportError), devplace.on("cpu"):
        pass
    assert traces.is_eager() and jnp.sin(X).device == home


def test_a_private_name_that_jax_has_dropped_is_explained():
    with pytest.raises(ImportError, match=rf"core.gone .* JAX {jax.__version__} does not.* 0.10.2"):
        _ = private.core.gone
