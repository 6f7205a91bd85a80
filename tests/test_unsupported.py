"""`only=` with a dtype, and `only="unsupported"` on a backend that lacks a lot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import X, assert_same, everywhere, normal, python, total

import devplace
from devplace._compat.private import xla_client

lenient = devplace.on("cpu", only="unsupported")


@everywhere
def test_only_takes_a_dtype(run, xla):
    def f(x):
        is_positive = x[0] > 0
        z = jnp.fft.rfft(jnp.tanh(x)) + jnp.arange(3, dtype=jnp.complex64)
        return jnp.tanh(jnp.abs(lax.cond(is_positive, lambda: z * z, lambda: jnp.zeros_like(z))))

    got = run(jax.grad(total(devplace.on("cpu", only="complex64")(f))))(X / 8)
    assert xla.on_cpu("complex<") and xla.at_home()
    assert_same(got, jax.jit(jax.grad(total(f)))(X / 8))


def test_an_ffi_call_whose_handler_only_the_cpu_has(xla):
    def factor(a):
        types = jax.ShapeDtypeStruct(a.shape, a.dtype), jax.ShapeDtypeStruct((), jnp.int32)
        return jax.ffi.ffi_call("lapack_spotrf_ffi", types)(jnp.tanh(a), uplo=np.uint8(ord("L")))[0]

    plan = devplace.jit(lenient(factor)).plan(jnp.eye(3))
    devplace.testing.assert_runs_on(plan, "ffi_call", "cpu")
    devplace.testing.assert_runs_on(plan, "tanh", "default")


def trials(xla):
    return [text for _, text in xla.modules if "@jit_trial" in text]


def test_a_backend_that_lacks_nothing_is_asked_once(xla):
    def f(x):
        return jnp.sort(jnp.tanh(x @ x.T).sum(0) + jnp.cos(x[:, 0]))

    for shape in (3, 4), (5, 6):
        assert not devplace.jit(lenient(f)).plan(normal(*shape)).transfers
    assert len(trials(xla)) == 1


@everywhere
def test_what_only_the_compiler_rejects(run, xla, monkeypatch, home):
    real = xla_client.Client.compile_and_load

    def compile_and_load(client, module, *args, **kwargs):
        if client is home.client and "log_plus_one" in str(module):
            raise jax.errors.JaxRuntimeError("UNKNOWN: failed to legalize operation")
        return real(client, module, *args, **kwargs)

    monkeypatch.setattr(xla_client.Client, "compile_and_load", compile_and_load)
    got = run(lenient(lambda x: jnp.tanh(jnp.log1p(x * x))))(X)
    xla.modules[:] = [module for module in xla.modules if module[1] not in trials(xla)]
    assert xla.on_cpu() and xla.at_home()
    assert_same(got, np.tanh(np.log1p(X * X)))
    jax.clear_caches()  # The backend's answers are remembered.


SCRIPT = """
data = np.random.default_rng(0).normal(size=(6, 4))
w, signal = jnp.asarray(data), jnp.linspace(0, 1, 8, dtype=jnp.float32)

def loss(w, signal):
    s = jnp.linalg.svd(w + jnp.eye(6, 4), compute_uv=False)
    z = jnp.fft.rfft(jnp.tanh(signal)) * jnp.exp(1j * s[0])
    def step(c, row):
        return c * 0.5 + row, jnp.tanh(row.astype(jnp.float32))
    c, rows = jax.lax.scan(step, jnp.zeros(4), w)
    gate = jax.lax.cond(signal[1] > 0, lambda: 2.0, lambda: s[1])
    ramp = jnp.arange(8.0).astype(jnp.float32)
    return gate * s.sum() + (z.real**2).sum() + c.sum() + rows.sum() + (ramp * signal).sum(), (z, w)

step = jax.value_and_grad(loss, (0, 1), has_aux=True)
results = [step(w, signal), jax.jit(step)(w, signal), devplace.jit(step)(data, signal)]
"""


@pytest.mark.slow
def test_one_block_runs_a_script_on_a_backend_like_metal():
    out = python(f"""
        import jax, jax.numpy as jnp, numpy as np, devplace, support
        devplace.testing.simulate_accelerator(like="metal")
        jax.config.update("jax_enable_x64", True)
        lenient, cpu = devplace.on("cpu", only="unsupported"), jax.devices("cpu")[0]

        with support.Compilations() as xla:
            with lenient:
                exec({SCRIPT!r})
            inside = devplace.jit(jax.value_and_grad(lenient(loss), (0, 1), has_aux=True))
            results += [inside(data, signal), lenient(step)(data, signal)]
            with lenient:
                support.assert_same(devplace.on("cpu")(jnp.sin)(w), np.sin(data))
        assert xla.at_home() and xla.on_cpu("gesdd")
        with jax.default_device(cpu):
            want = jax.jit(step)(data, np.asarray(signal))
        for got in results:
            support.assert_same(got, want)
            devices = [x.device for x in jax.tree.leaves(got)]
            print(*("home" if device == jax.devices()[0] else "cpu" for device in devices))
    """)
    assert [line.split()[:4] for line in out.splitlines()] == [["cpu"] * 4] * 5
    assert out.splitlines()[3].split()[4] == "home"


def test_a_complex_value_passes_between_callbacks_as_words():
    def f(x):
        return jnp.abs(jnp.fft.rfft(x) ** 2).sum()

    x = jnp.linspace(0.1, 1, 16)
    gradient = jax.jit(jax.grad(devplace.on("cpu", only="complex64")(f)))
    assert_same(gradient(x), jax.grad(f)(x))
    text = gradient.lower(x).as_text()
    assert "callback" in text and "complex<" not in text
