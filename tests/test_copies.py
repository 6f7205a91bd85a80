"""Weights that stay on the accelerator between calls, and the plans of a block's calls."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import X, assert_same, away, refused

import devplace
from devplace._run.move import copies

WIDTH, DEPTH = 128, 24
LAYER = WIDTH * WIDTH * 4
BUDGET = 16 * LAYER
H = np.ones((4, WIDTH), np.float32)


def listed(ws, h):
    return functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, h)


def expected(ws, h=H):
    return functools.reduce(lambda h, w: np.tanh(h @ np.array(w)), ws, h)


def on_host(seed=0, depth=DEPTH):
    return [*np.random.default_rng(seed).normal(size=(depth, WIDTH, WIDTH)).astype("f") / 11]


def on_cpu(seed=0, depth=DEPTH):
    return devplace.transfer(on_host(seed, depth), "cpu")


@pytest.fixture
def held(home):
    """Gives how many more layers are alive at home than at the start of the test."""

    def count():
        gc.collect()
        alive = jax.live_arrays(home.client)
        return sum(x.nbytes == LAYER and not x.is_deleted() for x in alive)

    jax.clear_caches()
    before = count()
    return lambda: count() - before


@pytest.fixture
def uploads(monkeypatch):
    """The sizes of the copies that are made."""
    sizes, upload = [], copies._upload
    monkeypatch.setattr(copies, "_upload", lambda x, *a: sizes.append(x.nbytes) or upload(x, *a))
    return sizes


def test_a_block_lists_the_plans_of_its_calls_once_and_the_latest_last():
    one, other = jax.jit(away), devplace.jit(lambda x: away(away(x)) + 1)
    x = jnp.asarray(X)
    with devplace.orchestrate() as outer:
        one(x)
        with devplace.orchestrate() as inner:
            other(x)
        one(x)
    one(x)
    assert [len(plan.segments) for plan in outer.plans] == [2, 1]
    assert inner.plans == outer.plans[:1] and "<lambda>" in repr(inner)


def test_a_paused_generator_sees_no_plans():
    def generator():
        with devplace.orchestrate() as run:
            yield run

    paused = generator()
    run = next(paused)
    devplace.jit(away)(X)
    assert next(paused, None) is None and run.plans == []


def test_what_cannot_be_traced_says_what_to_do_instead():
    f = devplace.orchestrate(lambda h: np.asarray(jnp.tanh(h)), max_bytes=BUDGET)
    for ask in (f.place, f.plan, functools.partial(devplace.profile, f)):
        with refused("cannot be traced.*run.plans"):
            ask(H)


def test_closed_over_weights_make_room_for_another_call_and_come_back(held, uploads):
    ws, other = on_host(depth=12), on_cpu(1, 12)
    f = devplace.jit(lambda h: listed(ws, h), max_bytes=BUDGET)
    g = devplace.jit(lambda h: listed(other, h), max_bytes=BUDGET)
    want = expected(ws)
    assert_same(f(H), want)
    ws[0] *= 2  # As under `jax.jit`, this changes nothing.
    assert_same(g(H), expected(other))
    assert held() == 15
    assert_same(f(H), want)
    assert uploads.count(LAYER) == 12 + 12 + 9
    f.clear_cache()
    assert held() == 3


class Model:
    """As in a library: NumPy at its ends, a jit inside, and the weights on an object."""

    step = staticmethod(jax.jit(listed))

    def __init__(self, seed=0):
        self.layers = on_cpu(seed)

    def generate(self, h):
        return np.asarray(self.step(self.layers, h))


def at_home(plan):
    return plan.to_dict()["arguments"]["at_home"]["nbytes"] // LAYER


def test_weights_that_fit_are_uploaded_once_and_go_with_the_block(held, uploads):
    model = Model()
    with devplace.orchestrate(max_bytes=BUDGET) as run:
        for _ in range(3):
            assert_same(model.generate(H), expected(model.layers))
        (plan,) = run.plans
        assert 10 <= held() == uploads.count(LAYER) == at_home(plan) < 16
    assert held() == 0 and plan.to_dict()["traffic"]["to_home"] // LAYER == DEPTH - at_home(plan)


def test_two_models_take_turns_in_one_budget(held):
    models = [Model(0), Model(1)]
    with devplace.orchestrate(max_bytes=BUDGET) as run:
        for model in models * 2:
            model.layers[0] = devplace.transfer(-np.asarray(model.layers[0]), "cpu")
            assert_same(model.generate(H), expected(model.layers))
            assert held() - at_home(run.plans[-1]) <= copies.room_beside(run.plans[-1]) // LAYER


@pytest.mark.parametrize("budget", [BUDGET, 4 * BUDGET])
@pytest.mark.parametrize(
    "wrap", [devplace.jit, lambda f, **k: devplace.orchestrate(jax.jit(f), **k)]
)
def test_functions_share_copies_until_the_last_lets_go(wrap, budget, held, uploads):
    ws, f, g = (
        on_cpu(),
        wrap(listed, max_bytes=budget),
        wrap(lambda ws, h: -listed(ws, h), max_bytes=budget),
    )
    assert_same(f(ws, H), -g(ws, H))
    count = at_home(f.plan(ws, H))
    assert 10 <= count == held() == uploads.count(LAYER)
    f.clear_cache()
    assert held() == count
    del g
    assert held() == 0
    f(ws, H)
    assert held() == count
    del ws
    assert held() == 0


def test_closed_over_weights_that_fit_stay_too(held, uploads):
    ws = on_cpu()
    f = devplace.jit(lambda h: listed(ws, h), max_bytes=BUDGET)
    for _ in range(2):
        assert_same(f(H), expected(ws))
    assert 10 <= held() == uploads.count(LAYER) < 16
    assert f.plan(H).to_dict()["traffic"]["to_home"] // LAYER == DEPTH - held()


@pytest.mark.parametrize("how", ["writable", "view", "buffer", "unlocked"])
def test_numpy_arrays_that_can_change_are_read_at_every_call(how):
    memory = bytearray(np.stack(on_host()).tobytes())
    stack = np.frombuffer(memory, "f") if how == "buffer" else np.frombuffer(memory, "f").copy()
    given = np.frombuffer(memoryview(memory).toreadonly(), "f") if how == "buffer" else stack[:]
    given.flags.writeable = how == "writable"
    ws, f = [*given.reshape(DEPTH, WIDTH, WIDTH)], devplace.jit(listed, max_bytes=BUDGET)
    for _ in range(2):
        stack.flags.writeable = how != "unlocked"
        assert_same(f(ws, H), expected(ws))
        stack.flags.writeable = True
        stack *= -0.9


def test_a_deleted_array_is_refused_though_its_copy_was_kept():
    ws, f = on_cpu(), devplace.jit(listed, max_bytes=4 * BUDGET)
    f(ws, H)
    ws[0].delete()
    with pytest.raises(RuntimeError, match="deleted"):
        f(ws, H)


@pytest.mark.parametrize("budget", [BUDGET, 4 * BUDGET])
def test_no_copy_is_made_of_what_home_does_not_read_or_the_user_moves(budget, uploads):
    def f(ws, unused, there, fetched, h):
        h = devplace.on("cpu")(jnp.dot)(h, there) @ devplace.transfer(fetched, "home")
        return listed(ws, h)

    ws, others = on_cpu(), on_cpu(1, 3)
    g = devplace.jit(f, max_bytes=budget)
    assert_same(g(ws, *others, H), expected(ws, H @ np.array(others[1]) @ np.array(others[2])))
    assert [site.is_cpu for site in g.plan(ws, *others, H).starts[DEPTH:-1]] == [True] * 3
    assert uploads.count(LAYER) >= 10


def test_a_compiled_call_keeps_copies_and_no_result_is_one(uploads):
    ws = on_cpu(depth=4)
    f = devplace.jit(lambda ws, h: (listed(ws, h), ws[0]), max_bytes=BUDGET).lower(ws, H).compile()
    for _ in range(2):
        h, w = f(ws, H)
        assert_same((h, w), (expected(ws), np.asarray(ws[0])))
        w.delete()
    assert 3 <= uploads.count(LAYER) <= 4


@pytest.mark.parametrize("mode", ["r", "c", "buffer"])
def test_place_sends_a_mapped_array_home_or_leaves_it_alone(mode, tmp_path, home, xla):
    np.stack(on_host()).tofile(tmp_path / "weights")
    stack = np.memmap(tmp_path / "weights", "f", mode.replace("buffer", "r"))
    stack = np.frombuffer(stack.base, "f") if mode == "buffer" else stack
    ws, f = [*stack.reshape(DEPTH, WIDTH, WIDTH)], devplace.jit(listed, max_bytes=BUDGET)
    placed, h = f.place(ws, H)
    left = [new is old for new, old in zip(placed, ws, strict=True) if new.device != home]
    assert 8 < len(left) <= 14 and all(left)
    xla.modules.clear()
    assert_same(f(placed, h), expected(ws))
    assert not xla.modules
