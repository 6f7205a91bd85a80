"""`max_bytes` when what is too large lies between the arguments and the results."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import wide
from jax import lax
from support import assert_same, normal

import devplace

PRODUCTS = wide.gradient(wide.chain(["product"]))


def within(budget, f, *args, tol=2e-3, **options):
    """The plan of a call, which must be right and within its budget."""
    placed = devplace.jit(f, max_bytes=budget, **options)
    assert_same(placed(*args), jax.jit(f)(*args), tol)
    plan = placed.plan(*args)
    assert plan.peak_bytes["home"] <= budget
    return plan


def moved(plan):
    return plan.to_dict()["traffic"]["nbytes"]


@pytest.mark.quick_every(6)
@pytest.mark.parametrize("seed", range(int(os.environ.get("DEVPLACE_SEEDS", "12"))))
def test_random_programs_down_to_a_sixteenth_of_their_peak(seed):
    (f, name), args = wide.drawn(seed), wide.arguments(4001)
    print(name)
    share = wide.plain_peak(f, *args) // (16, 4, 16, 8)[seed % 4]
    within(max(share, 1.2 * sum(x.nbytes for x in jax.tree.leaves(args))), f, *args)


def test_nothing_crosses_and_the_plan_says_what_is_tiled(xla, home):
    plan = within(400_000, PRODUCTS, *wide.arguments())
    (tiles,) = plan.to_dict()["tiles"]
    assert (tiles["type"], tiles["axis"], tiles["length"]) == ("f32[1009,96]", 0, 1009)
    assert len(plan.segments) == 1 and not plan.transfers
    assert xla.where("dot_general") == {home}
    assert "tiled: f32[1009,96] at wide.py:" in str(plan)


def test_a_larger_budget_gives_larger_tiles():
    plans = (devplace.jit(PRODUCTS, max_bytes=n).plan(*wide.arguments()) for n in (300e3, 900e3))
    small, large = (plan.tilings[0].rows for plan in plans)
    assert 2 * small < large


def test_the_cpu_as_home(cpu):
    args = jax.device_put(wide.arguments(), cpu)
    assert within(400_000, PRODUCTS, *args, device="cpu").tilings


@pytest.mark.slow
def test_a_refusal_on_the_cpu_names_a_budget_that_does(cpu):
    args = jax.device_put(wide.arguments(), cpu)
    with pytest.raises(devplace.PlacementError, match=r"wide\.py:\d+") as refusal:
        devplace.jit(PRODUCTS, device="cpu", max_bytes=112_000)(*args)
    enough = float(str(refusal.value).split('max_bytes="')[1].split(" kB")[0]) * 1000
    assert within(int(enough), PRODUCTS, *args, device="cpu").tilings and enough < 250_000


@pytest.mark.parametrize(
    "annotated",
    [
        devplace.on("home"),
        devplace.on("default"),
        lambda f: lambda ws, x: f(ws, devplace.transfer(x, "default")),
    ],
)
@pytest.mark.quick_every(3)
def test_work_that_was_sent_home_is_tiled(annotated):
    assert within(
        400_000, wide.gradient(annotated(wide.chain(["masked"]))), *wide.arguments()
    ).tilings


def test_tiles_pass_through_a_transfer_to_where_they_are(home):
    def f(x):
        return jnp.tanh(jax.device_put(jnp.sin(x[:, None] * x), home)).sum()

    assert moved(within(400_000, jax.grad(f), normal(1000))) == 0


def test_a_region_between_two_tiled_stretches(xla, cpu):
    def f(ws, x):
        y = devplace.on("cpu")(jnp.log1p)(wide.chain(["product"])(ws, x) ** 2)
        return wide.chain([], "mean")(ws, jnp.tile(y, 2))

    args = wide.arguments()
    placed, want = devplace.jit(f, max_bytes=200_000), jax.jit(f)(*args)
    assert_same(placed(*args), want)
    assert len(placed.plan(*args).tilings) == 2 and moved(placed.plan(*args)) == 2 * 1009 * 2 * 4


def test_data_and_results_that_do_not_fit_cross_once(xla, home):
    w, x = normal(16, 128) / 4, np.asarray(normal(20011, 16))
    plan = within(600_000, lambda w, x: jnp.tanh(x @ w) @ w.T, w, x)
    assert moved(plan) == 2 * x.nbytes and xla.where("tanh") == {home}


def test_weights_cross_once_however_many_tiles_read_them():
    def model(ws, h):
        for up, down in ws:
            h = h + jnp.tanh(h @ up) @ down
        return h

    ws = [[np.asarray(normal(*s, seed=i)) / 30 for s in [(16, 1024), (1024, 16)]] for i in range(8)]
    plan = within(900_000, model, ws, normal(503, 16))
    assert plan.tilings and moved(plan) == 16 * ws[0][0].nbytes


@pytest.mark.slow
def test_where_both_sides_of_a_matrix_cross_its_tiles_are_not_thin(home):
    def smooth(x, y):
        return jnp.exp(-((x @ y.T) ** 2)) @ y

    x, y = (np.asarray(normal(4096, 32, seed=seed)) / 6 for seed in (0, 1))
    f = devplace.jit(smooth, max_bytes=3 * y.nbytes // 4)
    plan = f.plan(x.copy(), y.copy())
    assert_same(f(x.copy(), y.copy()), jax.jit(smooth)(x, y), 1e-3)
    assert plan.peak_bytes[home] <= 3 * y.nbytes // 4
    assert plan.to_dict()["traffic"]["nbytes"] < 400 * y.nbytes  # By single rows, 4,096 times.


def test_light_work_on_a_huge_activation_stays_at_home(xla, home):
    def f(x):
        return jnp.tanh(jnp.cumsum(jnp.sin(jnp.cumsum(x[:, None] * x, 0)), 1)).sum(0)

    plan = within(500_000, f, normal(701) / 9)
    assert moved(plan) and xla.where("tanh|sine") == {home}


def test_an_effect_sees_its_whole_operand_once():
    seen = []

    def f(ws, x):
        y = wide.chain(["product"])(ws, x)
        jax.debug.callback(lambda y: seen.append(y.shape), y)
        return y.sum()

    devplace.jit(f, max_bytes=250_000)(*wide.arguments())
    jax.effects_barrier()
    assert seen == [(1009, 2)]


@pytest.mark.slow
def test_attention_from_jaxs_library_and_its_gradient():
    def loss(*qkv):
        return (jax.nn.dot_product_attention(*qkv, is_causal=True) ** 2).sum()

    f, qkv = jax.grad(loss, (0, 1, 2)), [normal(2, 503, n, 8, seed=n) for n in (4, 2, 2)]
    assert not within(wide.plain_peak(f, *qkv) // 8, f, *qkv).transfers


@pytest.mark.slow
def test_a_deep_stack_of_normalisations_is_not_computed_again_from_its_start():
    def f(ws, x):
        return wide.chain(["normalised", "product"] * 12, "mean")(ws, x)

    plan = within(700_000, f, *wide.arguments(4001))
    nodes = sum(len(row.get("operations", ())) for row in plan.to_dict()["steps"])
    assert plan.tilings and nodes < 10_000


def test_weak_types_and_64_bits_survive():
    def f(x):
        ones = jnp.broadcast_to(2.0, (len(x), 64))
        return lax.reduce_max(jnp.sin(ones), [1]), jnp.sort(x[:, None] * x, 1)[:, 3]

    with jax.enable_x64():
        assert within(100_000, f, jnp.linspace(0, 1, 307)).tilings


def filtered(ws, image):
    for w in ws:
        image = jax.nn.relu(lax.conv(image, w, (1, 1), "SAME"))
    return image


def test_a_convolution_in_a_cpus_loop_has_its_features_last(xla, cpu):
    """XLA has fast code for no other order, and does not rearrange one that is in a loop."""
    args = [normal(16, 1, 3, 3), normal(1, 16, 3, 3, seed=1)], normal(1, 1, 96, 96, seed=2)
    plan = within(300_000, filtered, *jax.device_put(args, cpu), device="cpu")
    assert [tiling.axis for tiling in plan.tilings] == [2]
    assert xla.on_cpu(r"dim_numbers = \[b, 0, 1, f\]x\[0, 1, i, o\]->\[b, 0, 1, f\]")


@pytest.mark.slow
def test_an_image_that_does_not_fit_crosses_in_slices_with_their_halos():
    ws, image = [normal(8, 2, 3, 3), normal(2, 8, 3, 3, seed=1)], np.array(normal(1, 2, 1024, 128))
    plan = within(image.nbytes // 2, filtered, ws, image)
    assert 2 * image.nbytes <= moved(plan) < 3 * image.nbytes
