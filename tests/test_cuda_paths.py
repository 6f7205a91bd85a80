"""What only CUDA needs, driven on whatever accelerator there is."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import X, assert_same, away, check, everywhere, normal, python, total

import devplace
from devplace._compat import arrays, standin
from devplace._core import sites
from devplace._report.display import is_stand_in
from devplace._run.execute import bridge
from devplace._run.move import pinned, routes


@everywhere
def test_keys_tables_and_scalars_are_downloaded_too(run, xla):
    table = normal(2**14, 4)

    def program(on):
        @on("cpu")
        def region(x, key, i):
            return jnp.log1p(x * x) * jax.random.uniform(key) + table[i]

        return jax.value_and_grad(total(lambda x: region(jnp.tanh(x), jax.random.key(0), 7)))

    check(program, run, xla)


counts_reads = pytest.mark.skipif(
    not (is_stand_in() and standin.link.SEES_EVERY_READ),
    reason="only the stand-in counts its reads",
)


@counts_reads
def test_a_large_array_leaves_through_pinned_memory():
    f, x = devplace.jit(lambda x: jnp.tanh(away(jnp.tanh(x)))), normal(2**18)
    f(x)
    with standin.link.recorded_reads() as reads:
        f(x)
    assert reads == [(2**20, "pinned_host")]


def test_the_cpu_reads_pinned_memory_in_place(home, cpu):
    x = normal(2**18) + 1
    route = routes.route(x.aval, sites.at(home), sites.at(cpu))
    staged = route.start(x)
    assert staged.sharding.memory_kind == "pinned_host"
    assert route.finish(staged).unsafe_buffer_pointer() == staged.unsafe_buffer_pointer()


def test_a_backend_without_pinned_memory_is_read_directly(home, cpu, monkeypatch):
    monkeypatch.setattr(pinned, "PINNED", "no such memory")
    x = normal(2**18) + 1
    route = routes.route(x.aval, sites.at(home), sites.at(cpu))
    assert route.start(x).sharding.memory_kind == "device"
    assert_same(route(x), np.asarray(x + 0))
    assert not arrays.has_host_copy(x)


def test_an_array_that_the_host_has_is_not_downloaded_again(home, cpu):
    x = normal(2**18)
    route = routes.route(x.aval, sites.at(home), sites.at(cpu))
    assert route.start(x) is not x
    x._npy_value = np.zeros(x.shape, x.dtype)
    assert route.start(x) is x


@pytest.mark.parametrize("way", [routes._as_any_array, routes._directly, routes._staged])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int4, bool])
def test_each_way_of_reading_a_small_array_is_right(way, dtype, home):
    x = jnp.arange(6).reshape(2, 3).astype(dtype)
    read = way(x.aval, home)
    got = read(x)
    assert got.dtype == dtype and (got == np.arange(6).reshape(2, 3).astype(dtype)).all()
    x = jnp.copy(x)
    x.delete()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        read(x)


WEIGHTS = {}


class Layer:
    def __init__(self):
        self.bias = jnp.ones(4)

    def __call__(self, x):
        return sum(x * WEIGHTS[name] for name in "w") + self.bias


@pytest.mark.parametrize("jit, is_callback", [(jax.jit, True), (devplace.jit, False)])
def test_what_nojit_captures_is_read_before_its_callback(jit, is_callback, monkeypatch):
    monkeypatch.setattr(bridge, "keep_on_host", mock.Mock(wraps=bridge.keep_on_host))
    routes._quickest_way.cache_clear()
    monkeypatch.setitem(WEIGHTS, "w", jnp.full(4, 2.0))
    layer, scale = Layer(), jnp.asarray(X)
    assert_same(jit(devplace.nojit(lambda x: layer(x) * scale))(X), (2 * X + 1) * X)
    kept = {id(call.args[0]) for call in bridge.keep_on_host.call_args_list}
    assert kept == (set(map(id, [WEIGHTS["w"], layer.bias, scale])) if is_callback else set())


def test_without_the_cpu_backend():
    out = python("""
        import jax, numpy as np, devplace
        devplace.testing.simulate_accelerator()
        jax.config.update("jax_platforms", "sim")
        f = devplace.nojit(lambda x: np.asarray(x) + 1, result=lambda x: x)
        print(jax.jit(f)(1.0), devplace.jit(f)(1.0))
        try:
            devplace.on("cpu")(jax.numpy.sin)(1.0)
        except devplace.PlacementError as error:
            print(error)
    """)
    assert out.startswith("2.0 2.0") and "set JAX_PLATFORMS=sim,cpu" in out
