"""`plan.peak_bytes`, `assert_memory`, and running out of memory."""

import gc

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import away, normal, refused, temporaries

import devplace
from devplace._compat import arrays
from devplace._run import launch
from devplace._run.compile.executables import Options
from devplace._run.execute.orchestrator import Loader
from devplace._split.cut.steps import Run
from devplace.testing import assert_memory


class Measuring(Loader):
    """After each step, adds up the arrays that are really alive at home, and XLA's temporaries."""

    def observe(self, step, action):
        def measured(env):
            action(env)
            is_home = isinstance(step, Run) and step.site == self.plan.home.site
            scratch = asked_of_xla(self.executable(step).compiled) if is_home else 0
            self.peak = max(getattr(self, "peak", 0), alive_at_home() + scratch)

        return measured


def asked_of_xla(compiled):
    """Not `scratch_bytes()`, which is the figure under test."""
    return temporaries(compiled)


def alive_at_home():
    own = (x for x in jax.live_arrays() if x.sharding == arrays.sharding_on(jax.devices()[0]))
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in own if not x.is_deleted()}.values())


def deep(ws, x):
    for i, w in enumerate(ws):
        x = jnp.tanh(x @ w) * (away(x[0, 0] ** 2) if i % 3 == 2 else 1)
    return x.sum()


def crossing(ws, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w) * away(h[0, 0] ** 2), None), x, ws)[0].sum()


def streamed(ws, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ devplace.transfer(w, "home")), None), x, ws)[0].sum()


@pytest.mark.parametrize("network", [deep, crossing, streamed])
@pytest.mark.quick_every(2)
def test_the_peak_is_within_a_quarter_of_what_a_run_holds(network, home):
    gc.collect()
    before = alive_at_home()
    ws, x = normal(9, 256, 256) / 16, normal(512, 256)
    ws = list(ws) if network is deep else ws
    ws = devplace.transfer(ws, "cpu") if network is streamed else ws
    plan, args = devplace.jit(jax.grad(network), device=home).plan(ws, x), jax.tree.leaves((ws, x))
    loader = Measuring(plan, Options())
    launch.Launcher(loader, args)(args)
    assert 0.75 <= plan.peak_bytes[home] / (loader.peak - before) <= 1.25


def test_the_peak_is_known_from_shapes_and_does_not_grow_with_streamed_depth(home, cpu):
    def peaks(depth):
        there = jax.ShapeDtypeStruct((depth, 4096, 4096), "float32", sharding=sharding)
        plan = devplace.jit(streamed, device=home).plan(
            there, jax.ShapeDtypeStruct((8, 4096), "float32")
        )
        return plan.peak_bytes

    sharding, layer = devplace.transfer(0.0, "cpu").sharding, 4096 * 4096 * 4
    assert 2 * layer <= peaks(10)[home] == peaks(10_000)[home] < 3 * layer
    assert peaks(10_000)[cpu] == 10_000 * layer


def test_the_peak_counts_what_a_segment_holds_inside(home):
    def pick(x):
        return jnp.sort(jnp.outer(x, x).ravel())[77]

    size = 512 * 512 * 4  # Arguments and results are tiny, but a sort needs its operand whole.
    x = normal(512)
    needed = temporaries(jax.jit(pick).lower(x).compile())  # It differs from backend to backend.
    peak = devplace.jit(lambda x: away(pick(x))).plan(x).peak_bytes[home]
    assert size <= needed <= peak <= needed + 0.1 * size


def test_an_unused_device_holds_nothing(home, cpu, cpu1):
    peaks = devplace.jit(away).plan(normal(8)).peak_bytes
    assert set(peaks) == {home, cpu} and peaks[cpu1] == 0


def test_assert_memory_says_what_is_alive():
    plan = devplace.jit(lambda x: x * away(jnp.tanh(x).sum())).plan(normal(500, 500))
    assert_memory(plan, "home", max_bytes="3.1 MB")
    assert_memory(plan, "cpu:1", max_bytes=0)
    with pytest.raises(AssertionError, match=r"(?s)1 MB  f32\[500,500\], an argument.*3 segments"):
        assert_memory(plan, "default", max_bytes=1_900_000)
    with refused("max_bytes must be a"):
        assert_memory(plan, "cpu", max_bytes="plenty")


def test_a_plan_that_cannot_be_compiled_still_prints():
    plan = devplace.jit(lambda x: jax.scipy.linalg.schur(away(x))).plan(normal(3, 3))
    assert "peak memory: unknown" in str(plan)


def test_running_out_of_memory_names_the_lines_and_what_was_alive():
    def f(x):
        return jnp.sin(jnp.outer(jnp.tanh(away(x)), x)[:, :, None] * x[:64])

    pattern = r"(?s)test_peak.py:\d+: .* ran out of memory .*f32\[1048576,1048576,64\].*chunked"
    with pytest.raises(devplace.PlacementError, match=pattern) as caught:
        devplace.jit(f)(normal(2**20))
    assert isinstance(caught.value, jax.errors.JaxRuntimeError)
