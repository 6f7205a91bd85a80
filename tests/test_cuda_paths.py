"""What only CUDA needs, driven on whatever accelerator there is."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from support import X, assert_same, check, everywhere, normal, python, total

import devplace
from devplace._compat import standin
from devplace._report.display import is_stand_in
from devplace._run import hops


@everywhere
def test_hops_that_download_first(run, xla, home, monkeypatch):
    def needs_download(source, destination):
        return source == home and destination.client is not home.client

    monkeypatch.setattr(hops, "needs_download", needs_download)
    monkeypatch.setattr(hops, "start_download", mock.Mock(wraps=hops.start_download))
    table = normal(2**14, 4)

    def program(on):
        @on("cpu")
        def region(x, key, i):
            return jnp.log1p(x * x) * jax.random.uniform(key) + table[i]

        return jax.value_and_grad(total(lambda x: region(jnp.tanh(x), jax.random.key(0), 7)))

    check(program, run, xla)
    assert hops.start_download.called


def test_an_array_that_the_host_has_is_not_downloaded_again():
    x = jnp.asarray(X)
    assert hops.start_download(x) is not x
    x._npy_value = X
    assert hops.start_download(x) is x


WEIGHTS = {}


class Layer:
    def __init__(self):
        self.bias = jnp.ones(4)

    def __call__(self, x):
        return sum(x * WEIGHTS[name] for name in "w") + self.bias


@pytest.mark.parametrize("jit, is_callback", [(jax.jit, True), (devplace.jit, False)])
def test_what_nojit_captures_is_read_before_its_callback(jit, is_callback, monkeypatch):
    monkeypatch.setattr(hops, "keep_on_host", mock.Mock(wraps=hops.keep_on_host))
    monkeypatch.setitem(WEIGHTS, "w", jnp.full(4, 2.0))
    layer, scale = Layer(), jnp.asarray(X)
    assert_same(jit(devplace.nojit(lambda x: layer(x) * scale))(X), (2 * X + 1) * X)
    kept = {id(call.args[0]) for call in hops.keep_on_host.call_args_list}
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


@pytest.mark.skipif(not is_stand_in(), reason="a GPU always copies")
def test_copies_on_a_hop_on_the_stand_in(home, cpu):
    def copies(source, destination):
        x = jax.device_put(normal(2**20), source) + 1
        moved = hops.hop(x.aval, source, destination)(x).block_until_ready()
        return int(moved.unsafe_buffer_pointer() != x.unsafe_buffer_pointer())

    assert [copies(home, cpu), copies(cpu, home)] == [int(standin.SEES_EVERY_READ), 0]
    assert [copies(home, other) for other in jax.devices()[1:]] == [1] * (jax.device_count() - 1)
