import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import X, assert_same, away, normal, total, unplaced
from verify import verify

import devplace
from devplace._split.cut import steps
from devplace.testing import assert_runs_on, assert_transfers


def shape_of(f, *args):
    """Each segment's device, as h(ome), c(pu:0) or d (cpu:1), and the number of transfers."""
    plan, letters = devplace.jit(f).plan(*args), dict(zip(jax.devices("cpu"), "cd", strict=True))
    return "".join(letters.get(s.device, "h") for s in plan.segments), len(plan.transfers)


def sandwich(x):
    return jnp.tanh(away(jnp.tanh(x)))


CASES = {
    "unannotated": (jnp.tanh, "h", 0),
    "all away": (away, "c", 2),
    "sandwich": (sandwich, "hch", 2),
    "gradient": (jax.grad(total(sandwich)), "hchch", 4),
    "dead region": (lambda x: (away(x), x + 1)[1], "h", 0),
    "independent regions": (lambda x: sum(jnp.tanh(away(x * i)) for i in range(5)), "hch", 10),
    "one value, many readers": (lambda x: away(x) + away(x[None])[0] + away(x.T), "ch", 4),
    "light home work waits": (lambda x: jnp.tanh(x) + away(x), "ch", 2),
    "zeros are rebuilt": (
        lambda x: devplace.on("cpu")(jnp.dot)(jnp.eye(4) + jnp.ones(4), x),
        "c",
        2,
    ),
    "layout goes along": (lambda x: away(away(x).reshape(2, 2).T), "c", 2),
    "three devices": (lambda x: away(x) * devplace.on("cpu:1")(jnp.sin)(x), "cdh", 4),
    "a loop on one device": (lambda x: lax.fori_loop(0, 9, lambda _, c: away(c), x), "c", 2),
    "a loop across devices": (lambda x: lax.fori_loop(0, 9, lambda _, c: sandwich(c), x), "hch", 2),
}


@pytest.mark.parametrize("name", CASES)
def test_segments_and_transfers(name):
    f, *expected = CASES[name]
    assert list(shape_of(f, jnp.asarray(X))) == expected


def test_a_broadcast_is_sent_small():
    plan = devplace.jit(lambda x: devplace.on("cpu")(jnp.sum)(jnp.broadcast_to(x, (1000, 4)))).plan(
        jnp.asarray(X)
    )
    assert [t.nbytes for t in plan.transfers] == [16, 4]


def test_a_loop_moves_its_invariants_once():
    def f(x, w):
        return lax.scan(
            lambda c, a: (jnp.tanh(devplace.on("cpu")(lambda: c * w + a)()), None), x, w
        )[0]

    rows = devplace.jit(f).plan(normal(4), normal(4)).to_dict()["steps"]
    assert [row["kind"] for row in rows] == ["transfer", "loop"]
    assert [row["kind"] for row in rows[1]["bodies"][0]] == [
        "transfer",
        "segment",
        "transfer",
        "segment",
    ]


BIG = jax.ShapeDtypeStruct((512, 512), jnp.float32)


def test_heavy_independent_work_is_launched_before_the_hop():
    def f(x):
        return devplace.on("cpu")(jnp.linalg.pinv)(jnp.tanh(x)) + x @ x

    rows = devplace.jit(f).plan(BIG).to_dict()["steps"]
    assert [row.get("main", ["hop"])[0] for row in rows] == [
        "tanh",
        "dot_general",
        "hop",
        "svd",
        "hop",
        "add",
    ]


def test_merging_does_not_hold_everything_at_once():
    def f(x):
        return sum(devplace.on("cpu")(jnp.sum)(jnp.tanh(x + i)) for i in range(40))

    plan = devplace.jit(f).plan(jax.ShapeDtypeStruct((2**24,), jnp.float32))
    assert (
        max(len(segment.inputs) for segment in plan.segments if "reduce_sum" in segment.primitives)
        <= 4
    )


def test_a_checkpoint_recomputes_only_when_its_cotangent_is_ready():
    layer = jax.checkpoint(lambda x: away(jnp.sin(jnp.outer(x, jnp.arange(1e3))).mean(1)) ** 2)
    plan = devplace.jit(jax.grad(total(lambda x: layer(layer(layer(x)))))).plan(X)
    wide = [sum(v.aval.size >= 4000 for v in segment.outputs) for segment in plan.segments]
    assert (max(wide), sum(wide)) == (1, 3)


def test_the_plans_own_buffers_are_donated():
    def f(x):
        h = jnp.tanh(x)
        return h * away(h.sum())

    plan = devplace.jit(f).plan(jnp.asarray(X))
    assert [len(s.donated) for s in plan.main.steps if isinstance(s, steps.Run)] == [0, 0, 1]


def test_views():
    plan, line = devplace.jit(sandwich).plan(normal(500, 500)), sandwich.__code__.co_firstlineno + 1
    name = plan.to_dict()["home"]
    assert [" ".join(row.split()) for row in str(plan).splitlines()] == [
        f"sandwich: 3 segments, 2 transfers (2 MB), home {name}",
        f"peak memory: {name} 3 MB, cpu:0 2 MB",
        f"1. {name} tanh test_plan.py:{line}",
        f"{name} -> cpu:0 f32[500,500] 1 MB",
        f"2. cpu:0 log1p test_plan.py:{line}",
        f"cpu:0 -> {name} f32[500,500] 1 MB",
        f"3. {name} tanh test_plan.py:{line}",
    ]
    assert 'log1p: on("cpu:0")' in plan.explain() and "tanh: home" in plan.explain()
    assert json.loads(json.dumps(plan.to_dict()))["version"] == 1
    assert plan._repr_html_().count("<tr>") == 5


def test_each_use_of_an_operation_has_its_own_line():
    def f(x):
        with devplace.on("cpu"):
            x = jnp.sin(x)
            x = jnp.sin(x)
        return x

    first = f.__code__.co_firstlineno
    (segment,) = [
        r
        for r in devplace.jit(jax.grad(total(f))).plan(X).to_dict()["steps"]
        if r.get("device") == "cpu:0"
    ]
    assert segment["lines"] == [f"{__file__}:{first + 2}", f"{__file__}:{first + 3}"]


def test_assertions_print_the_plan():
    plan = devplace.jit(sandwich).plan(jnp.asarray(X))
    assert_runs_on(plan, "log1p", "cpu")
    assert_transfers(plan, max_count=2, max_bytes=32)
    for failing, text in [
        (lambda: assert_runs_on(plan, "tanh", "cpu"), "but it runs on"),
        (lambda: assert_runs_on(plan, "svd", "cpu"), "not in the plan"),
        (lambda: assert_transfers(plan, max_count=1), "2 arrays"),
        (lambda: assert_transfers(plan, max_bytes="31 B"), "32 bytes"),
    ]:
        with pytest.raises(AssertionError, match=f"(?s){text}.*3 segments"):
            failing()


def without(kind):
    return lambda found: [s for s in found if not isinstance(s, kind)]


@pytest.mark.parametrize(
    "damage, fault",
    [
        (without(steps.Move), "freed twice|read before"),
        (without(steps.Free), "never freed"),
        (lambda found: found[::-1], "freed twice|read before"),
        (lambda found: [dataclasses.replace(found[0], donated=(0,)), *found[1:]], "does not own"),
    ],
)
def test_the_verifier_finds_damage(damage, fault):
    plan = devplace.jit(sandwich).plan(jnp.asarray(X))
    main = dataclasses.replace(plan.main, steps=tuple(damage(plan.main.steps)))
    with pytest.raises(AssertionError, match=fault):
        verify(dataclasses.replace(plan, main=main))


def test_planning_compiles_nothing(xla):
    assert len(devplace.jit(sandwich).plan(np.ones(3)).segments) == 3
    assert xla.modules == []


def test_small_arrays_cross_together_and_are_listed_apart():
    def program(on):
        def f(x):
            values = [x + 1, x[:2] * 2, x.sum(), jnp.outer(x, x), jnp.sin(2.0), x > 1]
            return jax.tree.map(jnp.square, on("cpu")(lambda: [v * v for v in values])())

        return f

    f, x = devplace.jit(program(devplace.on)), jnp.asarray(X)
    got, want = f(x), program(unplaced)(x)
    assert_same(got, want)
    assert [y.aval for y in got] == [y.aval for y in want]
    assert sorted(t.nbytes for t in f.plan(x).transfers) == sorted([16, 8, 4, 64, 4, 4] * 2)
    assert [len(s.transfers) for s in f.plan(x).main.steps if isinstance(s, steps.Move)] == [2, 2]


def test_regions_that_differ_in_a_scalar_share_an_executable(xla):
    def program(on):
        def f(x):
            for i in range(12):
                x = jnp.tanh(on("cpu")(lambda x, i=i: jnp.log1p(x * x * 2 + 0.1 * i))(x))
            return x

        return f

    got = devplace.jit(program(devplace.on))(X)
    assert [sum(name in text for _, text in xla.modules) for name in ("log_plus", ".tanh")] == [
        1,
        1,
    ]
    assert_same(got, program(unplaced)(X))


def test_a_plan_shows_a_decomposition_only_where_it_runs():
    def f(a):
        u, s, vt = jnp.linalg.svd(a, full_matrices=False)
        return ((u * jnp.tanh(s)) @ vt).sum()

    for only in ("svd", None):
        plan = devplace.jit(jax.grad(devplace.on("cpu", only=only)(f))).plan(jnp.ones((32, 6)))
        assert sum("svd" in line for line in str(plan).splitlines()) == 1


def test_a_checkpoint_computes_again_only_when_its_cotangent_is_there(cpu):
    def loss(x):
        return jnp.tanh(jax.checkpoint(lambda x: jnp.tanh(away(x)))(x)).sum()

    plan = devplace.jit(jax.grad(loss)).plan(X)
    assert [s.device for s in plan.segments if "log1p" in s.primitives] == [cpu, cpu]


def test_a_loop_whose_work_is_all_on_the_cpu_stays_xlas(cpu):
    plan = devplace.jit(lambda x: lax.fori_loop(0, 9, lambda _, x: away(x), x)).plan(X)
    assert [(s.device, "scan" in s.primitives) for s in plan.segments] == [(cpu, True)]


def test_the_next_layer_of_a_fori_loop_waits_for_nothing_at_home(home):
    def f(ws, x):
        return lax.fori_loop(0, 5, lambda i, h: h @ devplace.transfer(ws[i], "home"), x)

    plan = devplace.jit(f).plan(devplace.transfer(jnp.ones((5, 4, 4)), "cpu"), X)
    assert [t.destination for t in plan.transfers] == [home]


def test_an_argument_that_one_arm_passes_through_stays_where_it_is(home):
    def f(x, state):
        state = lax.cond(x[0] > 0, lambda: away(x[0]) * jnp.ones(99), lambda: state)
        return devplace.transfer(state, "cpu")

    plan = devplace.jit(f, device=home).plan(X, devplace.transfer(jnp.ones(99), "cpu"))
    assert not [t for t in plan.transfers if t.destination == home and t.aval.shape == (99,)]


def test_assert_transfers_counts_every_trip():
    def step(x):
        return jnp.tanh(devplace.on("cpu")(jnp.log1p)(x))

    x = jnp.ones(4)
    plan = devplace.jit(lambda x: lax.fori_loop(0, 100, lambda _, x: step(x), x)).plan(x)
    assert_transfers(plan, max_count=200, max_bytes=3200)
    for limit, words in (({"max_count": 199}, "200 arrays"), ({"max_bytes": 3199}, "3,200 bytes")):
        with pytest.raises(AssertionError, match=words):
            assert_transfers(plan, **limit)
    plan = devplace.jit(lambda x: lax.while_loop(lambda x: x[0] > 0.1, step, x)).plan(x)
    with pytest.raises(AssertionError, match="each trip of a while loop"):
        assert_transfers(plan, max_bytes="1GB")
