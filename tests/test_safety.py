"""What a plan does to save time or memory changes no value, and never aborts the process."""

import ctypes
import gc
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from support import X, assert_same, away, in_child, normal, unplaced

import devplace
from devplace._compat import arrays
from devplace._core import tables
from devplace._run.execute import heap
from devplace._run.move import pinned

on_cpu = devplace.on("cpu")


def pinned_results(on):
    host = arrays.sharding_on(jax.devices()[0], "pinned_host")

    def f(x):
        y = on("cpu")(jnp.log1p)(x + 1) * jnp.tanh(x)
        return jax.device_put(y, host), jax.device_put(y.astype(jnp.int32), host), y + 1

    return f


def two_kinds_of_effect(log):
    def region(x):
        io_callback(lambda x: log.append(("io", int(x))), None, x, ordered=True)
        jax.debug.callback(lambda x: log.append(("debug", int(x))), x, ordered=True)
        return x + 1

    def f(x):
        x = lax.fori_loop(0, 2, lambda _, x: region(on_cpu(region)(x)), x)
        return on_cpu(region)(x)

    return f


def programs_that_xla_could_abort_on():
    got = devplace.jit(pinned_results(devplace.on))(X)
    assert_same(got, jax.jit(pinned_results(unplaced))(X))
    assert [y.sharding.memory_kind for y in got] == ["pinned_host", "pinned_host", "device"]

    log = []
    assert jax.jit(two_kinds_of_effect(log))(0) == 5
    jax.effects_barrier()
    for kind in ("io", "debug"):
        assert [x for name, x in log if name == kind] == [0, 1, 2, 3, 4]


def test_results_in_pinned_memory_and_two_kinds_of_ordered_effect():
    in_child(programs_that_xla_could_abort_on)


def streamed(table):
    add = lambda total, row: (total + devplace.transfer(row, "home").sum(), None)  # noqa: E731
    return lambda x: lax.scan(add, x, table)[0]


READERS = {
    "at home": lambda table: lambda x: (x * table).sum(),
    "on the CPU": lambda table: on_cpu(lambda x: (x * table).sum()),
    "streamed": streamed,
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_write_to_a_table_does_not_reach_a_compiled_function(reader):
    table = tables.copied(np.ones((4, 2**14)), np.dtype(np.float32))
    view = table[:]
    view.flags.writeable = False
    f = devplace.jit(reader(view))
    before = float(f(1.0))
    table += 1
    assert float(f(1.0)) == before


def test_a_read_only_table_is_not_copied(tmp_path):
    np.save(tmp_path / "table.npy", np.ones(2**14, np.float32))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    f = devplace.jit(on_cpu(lambda i: jnp.asarray(table)[i]))
    assert f(3) == 1
    alike = (x for x in jax.live_arrays("cpu") if x.shape == table.shape and len(x.devices()) == 1)
    assert table.ctypes.data in {x.unsafe_buffer_pointer() for x in alike}


def test_a_draw_from_xlas_generator_is_made_at_each_call():
    table = np.ones(2**14, np.float32)
    f = devplace.jit(lambda: jax.jit(lambda top: lax.rng_uniform(0.0, top, (8,)))(jnp.sum(table)))
    assert len({f().tobytes() for _ in range(3)}) == 3


@pytest.mark.parametrize("dtype", [jnp.float8_e5m2, jnp.bfloat16, jnp.float16])
def test_a_bundle_keeps_the_bits_of_nans(dtype):
    word = np.dtype(f"uint{8 * jnp.dtype(dtype).itemsize}")
    bits = np.iinfo(word).max - np.arange(16, dtype=word).reshape(4, 4)

    def f(rows):
        floats = [lax.bitcast_convert_type(row, dtype) for row in rows]
        return on_cpu(lambda: [lax.bitcast_convert_type(x, word) for x in floats])()

    f, rows = devplace.jit(f), [*map(jnp.asarray, bits)]
    assert any(v.parts for v in f.plan(rows).segments[0].outputs)
    np.testing.assert_array_equal(f(rows), bits)


@pytest.mark.parametrize(
    "variable, value, want",
    [
        ("MALLOC_TRIM_THRESHOLD_", str(2**32), -1),
        ("MALLOC_TRIM_THRESHOLD_", "0x1000", 4096),
        ("GLIBC_TUNABLES", "glibc.malloc.perturb=0:glibc.malloc.trim_threshold=5", 5),
    ],
)
def test_glibcs_thresholds_are_restored_as_they_were_set(monkeypatch, variable, value, want):
    class Library(dict):
        mallopt, malloc_trim = dict.__setitem__, bool

    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(heap, "_current", None)
    heap._restore(libc := Library())
    assert ctypes.c_int(libc[heap._M_TRIM_THRESHOLD]).value == want


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_preserve_memory_compiles_no_callback_which_jax_could_not_cache(xla, cpu):
    slow = on_cpu(lambda x: lax.fori_loop(0, 200, lambda _, x: jnp.sin(x @ x), x))
    f, x = devplace.jit(slow, device=cpu, preserve_memory=True), np.eye(128, dtype=np.float32)
    assert all(f(x).is_ready() for _ in range(2))  # So it ran on this thread.
    assert xla.where("stablehlo.sine") == {cpu} and not xla.where("callback")
    f.clear_cache()


def test_peak_bytes_and_profile_compile_with_the_functions_options():
    f = devplace.jit(away, compiler_options={"no_such_option": True})
    for look in (lambda: f.plan(X).peak_bytes, lambda: devplace.profile(f, X)):
        with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
            look()


def test_the_callers_settings_reach_the_threads_that_compile(caplog):
    with jax.log_compiles():
        devplace.jit(on_cpu(lambda x: jnp.cbrt(x) * 7))(X)
    assert "Finished XLA compilation of jit(devplace_cpu_0" in caplog.text


@pytest.fixture
def pool(monkeypatch, home):
    """A pool of its own for the downloads of one test, which have a type of their own too."""
    fresh = pinned._Pool()
    monkeypatch.setattr(pinned, "_pool", lambda device: fresh)
    return fresh


def test_downloads_stay_within_the_pinned_pool_and_return_to_it(pool):
    x = normal(2**15 + 1)
    pool.room = 2.5 * x.nbytes
    kept = [devplace.transfer(x + i, "cpu") for i in range(4)]
    assert pool.held() == 2 * x.nbytes
    assert_same(kept, [x + i for i in range(4)])
    del kept
    gc.collect()
    assert pool.held() == 0


def test_a_pool_that_others_have_filled_is_asked_only_once(pool, monkeypatch):
    asked = []

    def full(x):
        asked.append(None)
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of host memory")

    x = normal(2**15 + 2)
    monkeypatch.setattr(arrays, "copier", lambda *_: full)
    assert_same([devplace.transfer(x + i, "cpu") for i in range(3)], [x + i for i in range(3)])
    assert len(asked) == 1
