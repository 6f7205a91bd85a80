"""What plans, `autoplace` and errors say about budgets, loops and repeated layers."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import X, assert_same, away, normal, refused

import devplace
from devplace._core import sites
from devplace._format import modules
from devplace._format.repeats import runs
from devplace._report.display import is_stand_in
from devplace._run.move import bandwidth, routes

LAYER = 128 * 128 * 4


def deep(ws, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, ws)[0].sum()


def listed(ws, x):
    return functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, x)


def flat(shown):
    return " ".join(str(shown).split())


@pytest.mark.parametrize(
    "fun, where", [(deep, "cpu"), (jax.grad(deep), "default"), (jax.jit(deep), "default")]
)
def test_advice_has_the_budget_and_says_what_waits(fun, where, home):
    ws, x = devplace.transfer(normal(24, 128, 128) / 11, where), normal(4, 128)
    advice = devplace.autoplace(fun, ws, x, max_bytes="512 KiB")
    memory, args = advice.memory, (ws, x) if where == "cpu" else advice.fun.place(ws, x)
    assert (memory.fits, memory.arguments, memory.max_bytes) == (True, ["ws"], 8 * LAYER)
    plan = advice.fun.plan(*args)
    assert plan.peak_bytes[home] == memory.after <= 8 * LAYER < memory.before
    assert ("needed before" in advice.lines[1]) == (where != "cpu")
    assert bool(memory.residuals) == (jax.eval_shape(fun, ws, x).ndim > 0)
    assert 0 < advice.after < advice.before and max(map(len, str(advice).splitlines())) <= 80
    devplace.testing.assert_runs_on(plan, "dot_general", home)
    assert_same(advice.fun(*args), jax.jit(fun)(np.asarray(ws), x), 1e-3)


def test_advice_for_an_orchestrated_step_and_a_donated_one(home):
    def step(ws, x):
        return ws - 0.1 * jax.grad(deep)(ws, x)

    ws, x = devplace.transfer(normal(24, 128, 128) / 11, "cpu"), normal(4, 128)
    for fun in (devplace.orchestrate(jax.jit(step)), devplace.jit(step, donate_argnums=0)):
        advice = devplace.autoplace(fun, ws, x, max_bytes=8 * LAYER)
        assert advice.memory.fits and not ws.is_deleted()
        assert advice.fun.plan(ws, x).peak_bytes[home] == advice.memory.after <= 8 * LAYER


def test_advice_says_when_nothing_fits_or_nothing_is_needed(home):
    advice = devplace.autoplace(jnp.linalg.cholesky, jnp.eye(128), max_bytes=1000)
    assert not advice.memory.fits and not advice.lines
    assert "least budget" in advice.memory.refusal and "least budget" in flat(advice)
    x = devplace.transfer(X, "cpu")
    for budget, text in (("1MB", "This fits in 1 MB"), ("auto", "This fits in")):
        advice = devplace.autoplace(jnp.sin, x, max_bytes=budget)
        assert advice.memory.fits and not advice.lines and text in str(advice)
        devplace.testing.assert_runs_on(advice.fun.plan(x), "sin", home)
    with refused("max_bytes must be"):
        devplace.autoplace(jnp.sin, X, max_bytes="plenty")


@pytest.mark.parametrize("keep", [np.asarray, lambda ws: devplace.transfer(ws, "cpu")])
def test_a_budgeted_plan_says_what_streams_and_what_that_costs(keep):
    ws, x = keep(normal(48, 128, 128)), jnp.ones((4, 128))
    with devplace.speeds(link=24 * LAYER, latency=0):
        plan = devplace.jit(deep, max_bytes=8 * LAYER).plan(ws, x)
    data = json.loads(json.dumps(plan.to_dict()))
    assert data["max_bytes"] == 8 * LAYER and data["arguments"] == {
        "at_home": {"count": 1, "nbytes": x.nbytes},
        "away": {"count": 1, "nbytes": 48 * LAYER},
        "on_the_cpu": {"count": 1, "nbytes": 48 * LAYER},
        "elsewhere": {"count": 0, "nbytes": 0},
    }
    assert data["traffic"]["to_home"] == 48 * LAYER
    assert "link" not in str(devplace.jit(away).plan(X)) + plan.explain()
    for text in (flat(plan), plan._repr_html_()):
        assert "stays at home: 1 argument (2.05 kB)" in text and "(3.15 MB in a call)" in text
        assert (
            "waits on the CPU: 1 argument (3.15 MB)" in text
            and "about 2 s, bound by the link" in text
        )


def test_closed_over_weights_are_counted_as_constants():
    ws = devplace.transfer(normal(48, 128, 128), "cpu")
    plan = devplace.jit(lambda x: deep(ws, x), max_bytes=8 * LAYER).plan(jnp.ones((4, 128)))
    assert "waits on the CPU: 0 arguments (0 B), 1 constant (3.15 MB)" in flat(plan.explain())


def test_the_link_is_measured_both_ways_and_once(home, monkeypatch):
    ends, move = [], routes.move
    monkeypatch.setattr(routes, "move", lambda x, to: ends.append(to.site) or move(x, to))
    bandwidth.speed.cache_clear()
    with devplace.on("cpu"):
        speed = bandwidth.speed(sites.at(home))
    assert min(speed) > 0 and bandwidth.speed(sites.at(home)) is speed
    assert ends == [sites.at(home), sites.beside_host()] * 6


def test_a_whole_call_counts_every_trip():
    def hop(x):
        return jnp.tanh(away(x))

    def thrice(x):
        return lax.scan(lambda c, _: (hop(c), None), x, length=3)[0]

    def nested(x):
        return lax.scan(lambda c, _: (hop(thrice(c)), None), x, length=5)[0]

    def endless(x):
        return lax.while_loop(lambda c: c[0] > 0, thrice, hop(x))

    def choosing(x):
        return lax.cond(x[0] > 0, thrice, hop, x)

    plans = [devplace.jit(f).plan(jnp.asarray(X)) for f in (nested, endless, choosing)]
    assert plans[0].to_dict()["traffic"] == {"nbytes": 640, "to_home": 320, "from_home": 320}
    assert "(640 B in a call)" in str(plans[0]) and "at most 96 B" in str(plans[2])
    said = "moves: 32 B (16 B to home, 16 B from it), and 96 B more for each trip of the while loop"
    assert said in flat(plans[1])


def test_equal_layers_print_as_one():
    def f(x):
        for _ in range(48):
            x = jnp.tanh(away(x))
        return x

    plan = devplace.jit(f).plan(jnp.asarray(X))
    steps = plan.to_dict()["steps"]
    assert len(steps) == 4 * 48 and steps[0]["repeats"] == {"steps": 4, "times": 48}
    assert len(str(plan).splitlines()) == 7 and "48 repeats: segments 1-96" in flat(plan)
    assert plan._repr_html_().count("<tr>") == 5 and plan.explain().count("log1p:") == 48

    ws = [np.ones((128, 128), "f")] * 48
    plan = devplace.jit(listed, max_bytes=12 * LAYER).plan(ws, jnp.ones((4, 128)))
    assert len(plan.transfers) == 48 and len(str(plan).splitlines()) < 20


def layers(count):
    def layer():
        return {"mlp": np.ones((128, 128), "f") / 128, "norm": np.ones(128, "f")}

    return {"encoder": [layer() for _ in range(count)], "head": np.ones((128, 256), "f")}


def encode(params, x):
    for layer in params["encoder"]:
        x = jnp.tanh(x * layer["norm"] @ layer["mlp"])
    return (x @ params["head"]).sum()


@pytest.mark.parametrize("wrap", [devplace.jit, devplace.orchestrate])
def test_a_plan_sums_its_arguments_by_module_before_its_steps(wrap):
    plan = wrap(encode, max_bytes=8 * LAYER).plan(layers(24), jnp.ones((4, 128)))
    assert [[*row.values()] for row in plan.to_dict()["modules"]] == [
        ["params['encoder'][*]['mlp']", 24, 0, 24 * LAYER],
        ["params['head']", 1, 0, 2 * LAYER],
        ["params['encoder'][*]['norm']", 24, 0, 24 * 512],
        ["x", 1, 2048, 0],
    ]
    summary, steps = str(plan).split("steps:")
    assert summary.splitlines()[1].startswith("time: ") and "['encoder'][*]['mlp']" in summary
    assert "['mlp']" in steps and len(steps.splitlines()) < 20


def test_modules_are_few_whatever_the_arguments():
    many = [modules.Named(f"p.{name}[{i}]", 1, True) for name in "abcdefghijkl" for i in range(9)]
    assert [(row["name"], row["count"]) for row in modules.summed(many)] == [("p", 108)]
    loose = [modules.Named(name, 1, True) for name in "abcdefghijkl"]
    assert [*modules.summed(loose)[-1].values()] == ["others", 5, 5, 0]
    assert modules.summed([]) == [] and modules.common([]) == ""


def test_a_profile_folds_a_donating_step_and_draws_its_budget(home):
    def scaled(ws, x):
        for i, w in enumerate(ws):
            x = jnp.tanh(x @ w)
            ws[i] = w * x.mean()
        return ws

    ws = devplace.transfer([normal(128, 128) + i for i in range(24)], "cpu")
    f, x = devplace.jit(scaled, max_bytes=8 * LAYER, donate_argnums=0), jnp.ones((4, 128))
    report = devplace.profile(f, ws, x)
    assert report.plan.to_dict() == f.plan(ws, x).to_dict() and not ws[0].is_deleted()
    assert "repeats:" in str(report) and len(str(report).splitlines()) < 50
    (_, first), *_, (_, last) = report.memory["cpu:0"]
    assert first <= last < 1.5 * first, "the new state takes the place of the old"
    _, at_home, _, key = report._figure().axes
    assert [*at_home.lines[-1].get_ydata()] == [8 * LAYER] * 2
    explained = [line.partition(".")[0] for line in key.texts[0].get_text().splitlines()]
    assert sorted(explained) == sorted({event.mark for event in report.events})
    assert 3 * len(explained) < len(report.events)


def test_runs_cover_a_sequence():
    assert [*runs("xaaabaaabaaabyy")] == [(0, 1, 1), (1, 4, 3), (13, 1, 1), (14, 1, 1)]
    assert [*runs("ab" * 5000)] == [(0, 2, 5000)] and [*runs("")] == []


@pytest.mark.skipif(not is_stand_in(), reason="test_allocator.py does this on a GPU")
def test_running_out_of_memory_suggests_a_budget():
    def huge(x):
        return jnp.broadcast_to(x[0], (2**20, 2**20, 64)) + 1

    for f in (huge, lambda x: huge(away(x))):
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)reports.py:\d+: .*max_bytes="):
            devplace.jit(f)(jnp.asarray(X))
