"""The host stays close behind its devices, returns early, and copies no more than it must.

JAX's second CPU plays the accelerator where launches must return at once, as they do on CUDA.
"""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.layout import Format, Layout
from support import assert_same, away, normal, unplaced

import devplace
from devplace._run import launch
from devplace._run.compile.executables import Options
from devplace._run.execute import exhaustion, lanes, orchestrator
from devplace._run.move import pinned
from devplace._split.cut import order, pacing
from devplace._split.cut.order import Traits
from devplace._split.cut.steps import Move, Run, Step, walk
from devplace._split.tune import overlap


class Watching(orchestrator.Loader):
    """At each upload of a layer, notes how many earlier ones are still in use."""

    def observe(self, step, action):
        launched, found = (vars(self).setdefault(name, []) for name in ("launched", "in_flight"))

        def watched(env):
            if pacing.destination(step) and step.transfers[0].is_asked:
                found.append(len(found) - sum(y.is_deleted() or y.is_ready() for y in launched))
            action(env)
            if isinstance(step, Run) and "tanh" in step.segment.primitives:
                launched.append(env[step.outputs[-1]])

        return watched


@pytest.mark.parametrize("has_lanes", [False, True])
@pytest.mark.parametrize("rows", [16, 256], ids=["4 kB", "64 kB"])
def test_an_upload_waits_for_all_layers_but_the_last(rows, has_lanes, cpu1, monkeypatch):
    def layer(h, w):
        w = devplace.transfer(w, cpu1)
        return h, lax.fori_loop(0, 100, lambda _, h: jnp.tanh(h @ h + w.mean(0)), h).sum()

    monkeypatch.setattr(overlap, "_gain", lambda body, trips: float(has_lanes))
    f = devplace.jit(lambda h, ws: [layer(h, w)[1] for w in ws], device=cpu1)
    looped = devplace.jit(lambda h, ws: lax.scan(lambda h, w: (layer(h, w)[1] * h, 0), h, ws)[0])
    h, ws = jax.device_put(np.eye(64, dtype="f"), cpu1), np.ones((12, rows, 64), "f")
    f, args = (f, (h, [*ws])) if rows == 256 else (looped, (h, ws))
    loader, leaves = Watching(f.plan(*args), Options()), jax.tree.leaves(args)
    jax.block_until_ready(launch.Launcher(loader, leaves)(leaves))
    assert len(loader.in_flight) == 12 and max(loader.in_flight) <= 1


@pytest.fixture
def issued(monkeypatch):
    """Treats the accelerator as a GPU, and lists its large copies and its products as issued."""
    for module in (pacing, orchestrator):
        monkeypatch.setattr(module, "queues_copies", lambda site: not site.is_cpu)
    log, perform = [], lanes.Lanes._perform

    def noted(self, task, action, given):
        step, is_first_half = task.step, not task.is_issued
        if isinstance(step, Run) and "dot_general" in step.segment.primitives:
            log.append("L")
        perform(self, task, action, given)
        if isinstance(step, Move) and is_first_half and step.start != step.end:
            is_large = sum(t.nbytes for t in step.transfers) >= 2**16
            log.extend(("D" if step.end.is_cpu else "U") * is_large)

    monkeypatch.setattr(lanes.Lanes, "_perform", noted)
    return log


def streamed_layer(h, w):
    return jnp.tanh(h @ devplace.transfer(w, "home"))


@pytest.mark.parametrize("options", [{}, {"preserve_memory": True}], ids=["", "preserve_memory"])
@pytest.mark.parametrize("is_scanned", [False, True], ids=["list", "scan"])
def test_the_next_layer_is_sent_before_this_one_is_launched(is_scanned, options, issued):
    def model(ws, h):
        if is_scanned:
            return lax.scan(lambda h, w: (streamed_layer(h, w), None), h, ws)[0]
        return functools.reduce(streamed_layer, ws, h)

    ws, h = np.asarray(normal(6, 128, 128)) / 11, normal(2, 128)
    got = devplace.jit(model, **options)(ws if is_scanned else [*ws], h)
    assert "".join(issued) == "U" + 5 * "UL" + "L"
    assert_same(got, functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, h), 1e-3)


def test_what_a_layer_parks_is_sent_before_the_next_is_launched(issued):
    def layer(h, _):
        product = h @ h
        return jnp.tanh(product), devplace.transfer(product, "cpu")

    def f(h):
        h, products = lax.scan(layer, h, length=5)
        return h, devplace.transfer(products, "cpu")

    devplace.jit(f)(normal(128, 128))
    assert "".join(issued) == 5 * "LD"


def test_a_branch_on_the_cpu_gets_its_input_before_home_starts_its_own(issued):
    def heavy(step, x):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, step(c[1])), (0, x))[1]

    def f(a, w):
        return devplace.on("cpu")(lambda a: heavy(jnp.sin, a))(a + 1), heavy(lambda w: w @ w, w)

    devplace.jit(f)(normal(128, 128), normal(8, 8))
    assert "".join(issued) in ("DLU", "DUL")


def test_a_launch_does_not_wait_for_an_upload_that_waits_for_the_cpu(issued):
    def f(a, w):
        return jnp.tanh(devplace.on("cpu")(lambda a: a @ a)(a) + w @ w)

    plan = devplace.jit(f, device=jax.devices()[0]).plan(np.ones((512, 512), "f"), normal(512, 512))
    turns = plan.pacing.unrolled().turns
    upload, launch = [t for t in turns if t.traits.copies or t.traits.launches][:2]
    assert isinstance(upload.step, Move) and isinstance(launch.step, Run) and not launch.behind


@pytest.mark.parametrize("depth", [1, 3])
def test_the_depth_of_prefetching_moves_the_order_and_the_peak_together(
    depth, issued, home, monkeypatch
):
    monkeypatch.setattr(order, "PREFETCH", depth)
    f = devplace.jit(lambda ws, h: functools.reduce(streamed_layer, ws, h))
    args = [*np.ones((8, 128, 128), "f")], normal(1, 128)
    f(*args)
    assert "".join(issued) == depth * "U" + (8 - depth) * "UL" + depth * "L"
    assert f.plan(*args).replay.peak(home, lambda step: 0).nbytes // 2**16 == depth + 1


def test_a_layer_of_two_segments_is_one_mark():
    def layer(h, w):
        w = devplace.transfer(w, "home")
        return jnp.tanh(away(h @ w) @ w), None

    f = devplace.jit(lambda h, ws: lax.scan(layer, h, ws)[0])
    plan = f.plan(normal(128), np.ones((3, 128, 128), "f"))
    marks = [m for m in plan.pacing.marks if m.site == plan.home.site]
    assert ["tanh" in mark.segment.primitives for mark in marks] == [True]


def test_a_small_bias_is_no_mark_beside_its_weights():
    def layer(h, parameters):
        h = jnp.sin(h + devplace.transfer(parameters[0], "home"))
        return jnp.tanh(away(h) @ devplace.transfer(parameters[1], "home")), None

    f = devplace.jit(lambda h, ps: lax.scan(layer, h, ps)[0])
    plan = f.plan(normal(1024), (np.ones((3, 1024), "f"), np.ones((3, 1024, 1024), "f")))
    marks = [m for m in plan.pacing.marks if m.site == plan.home.site]
    assert ["tanh" in mark.segment.primitives for mark in marks] == [True]


def test_lanes_end_once_their_last_steps_are_launched(cpu):
    go, waited = threading.Event(), []
    stalled = jax.jit(lambda x: lax.fori_loop(0, 300, lambda _, x: jnp.tanh(x @ x), x))
    x = jax.device_put(np.eye(128, dtype="f"), cpu)
    stalled(x).block_until_ready()

    def job(slot):
        def action(env):
            go.wait(60)
            env[slot + 1] = stalled(x)

        def wait_for(outputs):
            waited.append((slot, all(y.is_ready() for y in outputs)))
            jax.block_until_ready(outputs)

        step = Step(inputs=(slot,), outputs=(slot + 1,))
        return lanes.Job(Traits(step), action, "device", wait_for=wait_for)

    env = [x, None, None]
    with lanes.Lanes(3) as running:
        running.submit(job(0), env)
        running.submit(job(1), env)
        go.set()
    assert waited[0][0] == 0 and (1, False) not in waited
    assert_same(lanes.value_of(env[2]), stalled(x))


@pytest.mark.parametrize("has_lanes", [False, True])
def test_a_key_can_be_the_result_that_is_waited_for(has_lanes, monkeypatch):
    monkeypatch.setattr(overlap, "_gain", lambda body, trips: float(has_lanes))
    split = lambda key: jax.random.split(key, 2**14)  # noqa: E731
    key = jax.random.key(0)
    assert_same(devplace.jit(lambda key: devplace.on("cpu")(split)(key))(key), split(key))


def parking(on):
    layer = on("home", residuals="cpu")(lambda h, w: jnp.tanh(h @ w))
    return jax.grad(lambda ws, x: lax.scan(lambda h, w: (layer(h, w), None), x, ws)[0].sum())


def test_what_a_scan_parks_stays_in_the_pinned_memory_that_it_arrived_in(xla, cpu, monkeypatch):
    pool, held = pinned._Pool(), []
    monkeypatch.setattr(pinned, "_pool", lambda device: pool)

    class Counting(orchestrator.Loader):
        def observe(self, step, action):
            return lambda env: (action(env), held.append(pool.held()))

    args = normal(5, 32, 32) / 6, normal(1024, 32)
    plan = devplace.jit(parking(devplace.on)).plan(*args)
    (got,) = launch.Launcher(Counting(plan, Options()), args)(args)
    assert not any(cpu in devices for devices, _ in xla.modules)
    parked = 5 * sum(t.nbytes for t in plan.transfers if t.destination == cpu)
    assert 0 < parked == max(held) <= plan.peak_bytes[cpu] <= 6 * parked / 5  # One is on its way.
    assert_same(got, jax.jit(parking(unplaced))(*args))


def test_an_argument_may_have_a_layout_of_its_own():
    def program(x):
        return away(x * x) + away(x) @ x.T @ x

    f, x = devplace.jit(program), abs(normal(4, 6))
    want = f(x)
    for _ in range(2):
        assert_same(f(jax.device_put(x, Format(Layout((1, 0)), x.sharding))), want)


def test_a_lack_of_memory_is_traced_to_the_step_that_asked_for_so_much():
    def f(x):
        large = jnp.outer(x, x)
        small = jnp.tanh(large * away(x)).sum(0)
        return away(small)

    plan = devplace.jit(lambda x: f(away(x))).plan(normal(1024))
    steps = [*walk(plan.main.steps)]
    last_move = [step for step in steps if isinstance(step, Move)][-1]
    (at_home,) = (s for s in steps if isinstance(s, Run) and s.site == plan.home.site)

    class Compiled:
        def scratch_bytes(self):
            return 4 * 2**20

    failure = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room to allocate 4.00MiB")
    message = rf"test_pacing.py:\d+: {plan.home.site.name} ran out of memory while running"
    with pytest.raises(devplace.PlacementError, match=message):
        exhaustion.explain(plan, {at_home: Compiled()}, failure, last_move)
