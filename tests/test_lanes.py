"""Heavy steps run side by side, though each launch holds its thread."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, normal, unplaced

import devplace
from devplace._run import launch
from devplace._run.compile.executables import Options
from devplace._run.execute import lanes, workers
from devplace._run.execute.orchestrator import Loader
from devplace._split.cut.order import Traits
from devplace._split.cut.steps import Move, Run, Step

on_cpu = devplace.on("cpu")


def heavy(x):
    """As far as a plan can tell: a loop of unknown length."""
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))[1]


def calling(fun):
    """Heavy work that calls Python in the middle."""

    def callback(x):
        fun()
        return np.asarray(x)

    return lambda x: jax.pure_callback(callback, x, heavy(x), vmap_method="sequential")


@pytest.mark.parametrize("cpu_first", [False, True])
def test_two_branches_meet(cpu_first):
    meeting = threading.Barrier(2)
    branch = calling(lambda: meeting.wait(60))

    def f(x):
        parts = [lambda: branch(2 * x), lambda: on_cpu(branch)(3 * x)]
        return sum(part() for part in parts[:: -1 if cpu_first else 1])

    x = normal(4)
    assert_same(devplace.jit(f)(x), heavy(2 * x) + heavy(3 * x))


@pytest.mark.parametrize("last", [unplaced()(lambda x: x), heavy], ids=["light", "heavy"])
def test_a_chunk_starts_at_home_while_the_one_before_is_away(last):
    begun, changed, waited = [], threading.Condition(), []

    def begin():
        with changed:
            begun.append(None)
            changed.notify_all()

    def wait_for_the_next():
        with changed:
            waited.append(changed.wait_for(lambda: len(begun) >= min(len(waited) + 2, 6), 60))

    f = devplace.chunked(
        lambda x: last(on_cpu(calling(wait_for_the_next))(calling(begin)(x))), size=2
    )
    x = normal(12, 3)
    assert_same(devplace.jit(f)(x), last(heavy(heavy(x))))
    assert waited == [True] * 6


def test_a_plan_with_nothing_to_overlap_stays_on_the_calling_thread(monkeypatch):
    light = devplace.jit(lambda x: jnp.tanh(x) + on_cpu(jnp.sin)(x))
    in_series = devplace.jit(lambda x: heavy(on_cpu(heavy)(heavy(x))))
    want = [f(normal(4)) for f in (light, in_series)]
    monkeypatch.setattr(workers, "start", None)
    assert_same([f(normal(4)) for f in (light, in_series)], want)


def test_effects_keep_their_order():
    log = []

    def note(name, x):
        jax.debug.callback(lambda _: log.append(name), x, ordered=True)
        return x

    def trip(x, _):
        side = on_cpu(heavy)(x)
        return note("home", heavy(x)) + on_cpu(lambda: note("cpu", side))(), None

    f = devplace.jit(lambda x: lax.scan(trip, x, length=20)[0])
    f(normal(4))
    jax.effects_barrier()
    log.clear()
    jax.jit(lambda x: note("before", x))(normal(4))
    f(normal(4))
    jax.jit(lambda x: note("after", x))(normal(4))
    jax.effects_barrier()
    assert log == ["before", *["home", "cpu"] * 20, "after"]


def test_nojit_stays_on_the_calling_thread_and_overlaps():
    meeting, threads = threading.Barrier(2), []

    def python(x):
        threads.append(threading.current_thread())
        meeting.wait(60)
        return x

    branch, uncompiled = (
        calling(lambda: meeting.wait(60)),
        devplace.nojit(python, result=lambda x: x),
    )
    devplace.jit(lambda x: uncompiled(x) + on_cpu(branch)(x))(normal(4))
    assert threads == [threading.current_thread()]


def test_preserve_memory_keeps_the_cpus_segments_on_the_calling_thread(cpu):
    threads = []

    class Noting(Loader):
        def observe(self, step, action):
            def noted(env):
                if isinstance(step, Run) and step.site.handle == cpu:
                    threads.append(threading.current_thread())
                action(env)

            return noted

    def f(xs):
        return lax.map(lambda x: on_cpu(heavy)(heavy(x)), xs)

    xs = normal(40, 3)
    plan = devplace.jit(f).plan(xs)
    (got,) = launch.Launcher(Noting(plan, Options(on_caller=True)), [xs])([xs])
    assert plan.pacing.has_lanes and len(threads) >= 40
    assert set(threads) == {threading.current_thread()}
    assert_same(got, heavy(heavy(xs)))


def test_an_error_on_a_lane_reaches_the_caller():
    fails = [True]

    def fail():
        if fails:
            raise KeyError(fails.pop())

    f, x = devplace.jit(lambda x: heavy(x) + on_cpu(calling(fail))(x)), normal(4)
    with pytest.raises(jax.errors.JaxRuntimeError, match="KeyError"):
        f(x)
    assert_same(f(x), 2 * heavy(x))


def job(action, reads, outputs, lane, overwrites=(), **traits):
    return lanes.Job(
        Traits(Step(inputs=reads, outputs=outputs), overwrites, **traits), action, lane
    )


def test_a_buffer_is_overwritten_only_after_its_other_readers_end():
    log, go, env = [], threading.Event(), [None] * 3
    with lanes.Lanes(3) as running:
        running.submit(job(lambda env: go.wait(60), (), (1,), "link"), env)
        running.submit(job(lambda env: log.append("read"), (0, 1), (), "device"), env)
        running.submit(job(lambda env: log.append("overwrite"), (0,), (), "device", (0,)), env)
        running.submit(job(lambda env: go.set(), (), (), "device"), env)
    assert log == ["read", "overwrite"]


def test_a_lane_fills_one_buffer_ahead_and_no_more():
    fetched, ahead, changed, env = [], [], threading.Condition(), [None]

    def fetch(env):
        with changed:
            fetched.append(None)
            changed.notify_all()

    def compute(env):
        with changed:
            changed.wait_for(lambda: len(fetched) >= min(len(ahead) + 2, 200), 60)
            ahead.append(len(fetched) - len(ahead) - 1)

    with lanes.Lanes(1) as running:
        for _ in range(200):
            running.submit(job(fetch, (), (0,), "link", fills=["device"]), env)
            running.submit(job(compute, (0,), (), "device", marks=["device"]), env)
    assert ahead == [1] * 199 + [0]


def test_a_layer_computes_while_the_last_ones_activations_leave(home):
    """The layer's input is parked with its results, and must not hold the next layer up."""
    started, waited, changed = [], [], threading.Condition()

    class Stalling(Loader):
        def observe(self, step, action):
            def stalled(env):
                with changed:
                    if isinstance(step, Run) and "tanh" in step.segment.primitives:
                        started.append(None)
                        changed.notify_all()
                    if isinstance(step, Move) and step.transfers[0].source == home:
                        ahead = min(len(waited) + 2, 6)
                        waited.append(changed.wait_for(lambda: len(started) >= ahead, 30))
                action(env)

            return stalled

    def layer(h, _):
        product = h @ h
        new = jnp.tanh(product)
        return new, devplace.transfer((product, h), "cpu")

    x = normal(512, 512)
    plan = devplace.jit(lambda x: lax.scan(layer, x, length=6)).plan(x)
    launch.Launcher(Stalling(plan, Options()), [x])([x])
    assert waited == [True] * 6
