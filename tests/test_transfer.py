import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import LOG1P, TANH, X, assert_same, away, normal, refused, total

import devplace

moves = pytest.mark.parametrize(
    "move", [devplace.transfer, jax.device_put], ids=["transfer", "device_put"]
)


@moves
@pytest.mark.parametrize("device", [None, "default"])
@pytest.mark.parametrize("order", ["inside", "outside"])
def test_work_follows_a_transfer_forward_and_backward(move, order, device, xla, home, cpu):
    def f(x):
        return jnp.tanh(move(jnp.log1p(move(jnp.tanh(x), cpu))[1:], home)).sum()

    jit = devplace.jit(device=device)
    got = (jit(jax.grad(f)) if order == "inside" else jax.grad(jit(f)))(X)
    assert got.devices() == {home}
    assert xla.where(f"{LOG1P}|stablehlo.pad") == {cpu} and xla.at_home()
    assert_same(got, jax.grad(lambda x: jnp.tanh(jnp.log1p(jnp.tanh(x))[1:]).sum())(X))


@moves
@pytest.mark.parametrize("order", ["inside", "outside"])
def test_a_recomputed_transfer_does_not_draw_the_work_before_it(move, order, xla, home, cpu):
    def f(x):
        return jnp.tanh(move(jnp.log1p(move(jnp.tanh(x), cpu)), home)).sum()

    inside, outside = (devplace.jit, lambda f: f)[:: 1 if order == "inside" else -1]
    got = inside(jax.grad(jax.checkpoint(outside(f))))(X)
    assert xla.where(LOG1P) == {cpu} and xla.at_home()
    assert_same(got, jax.grad(lambda x: jnp.tanh(jnp.log1p(jnp.tanh(x))).sum())(X))


@pytest.mark.parametrize("second", [lambda f: f, jax.jacrev], ids=["first", "second"])
def test_a_checkpoint_inside_a_differentiated_program_keeps_its_places(second, xla, home, cpu):
    def f(x):
        return jnp.tanh(devplace.transfer(jnp.log1p(devplace.transfer(x, cpu)), home)).sum()

    got = second(jax.grad(devplace.jit(jax.checkpoint(f))))(X)
    assert xla.where(LOG1P) == {cpu} and xla.at_home()
    assert_same(got, second(jax.grad(lambda x: jnp.tanh(jnp.log1p(x)).sum()))(X))


@moves
def test_following_ends_at_an_annotation(move, xla, cpu, cpu1, home):
    y = devplace.jit(lambda x: jnp.tanh(away(jnp.expm1(move(x, cpu1)))))(X)
    assert (xla.where("minus_one"), xla.where(LOG1P), y.device) == ({cpu1}, {cpu}, home)
    assert xla.at_home()


@moves
def test_a_carry_follows_too(move, xla, cpu):
    y = devplace.jit(lambda x: lax.fori_loop(0, 3, lambda _, c: jnp.log1p(move(c, cpu)), x))(X)
    assert (y.device, y.committed, xla.where(LOG1P)) == (cpu, True, {cpu})


def test_state_lives_on_the_cpu(home, cpu):
    @devplace.jit(donate_argnums=1)
    def step(x, state):
        with devplace.on("cpu"):
            state = state + x
        return x + away(state).sum(), devplace.transfer(state, "cpu")

    x, state = jnp.asarray(X), devplace.transfer(X + 0, "cpu")
    for _ in range(2):
        x, state = step(x, state)
    assert (x.device, state.device) == (home, cpu)
    assert [(t.source, t.destination) for t in step.plan(x, state).transfers] == [
        (home, cpu),
        (cpu, home),
    ]


@moves
def test_what_is_made_from_a_gradient_stays_where_it_is_sent(move, cpu, home):
    def step(x):
        gradient = jax.grad(lambda x: jnp.sin(move(x, cpu)).sum())(x)
        sent = move(gradient + x, cpu), 2 * move(gradient, cpu), 2 * (move(x, cpu) + gradient)
        return gradient, x - gradient, *sent

    assert [y.device for y in devplace.jit(step)(X)] == [home, home, cpu, cpu, cpu]


def test_eagerly_the_cotangent_goes_back(cpu, cpu1):
    x = jax.device_put(X, cpu1)
    f = total(lambda x: devplace.transfer({"a": x}, "cpu")["a"] ** 2)
    for gradient in (jax.grad(f)(x), jax.vmap(jax.grad(f))(x)):
        assert_same(gradient, 2 * X)
        assert gradient.device == cpu1
    assert jax.jvp(f, (x,), (x,))[1].device == cpu


def test_float64_survives_with_x64_off():
    with jax.enable_x64(True):
        x = jnp.asarray([1 + 1e-12])
    assert np.asarray(devplace.transfer(x, "cpu"))[0] == 1 + 1e-12


def test_refusals(xla):
    with refused("jax.jit.*cannot honour"):
        jax.jit(lambda x: devplace.transfer(x, "cpu"))(X)
    with refused("jax.jit.*cannot honour"):
        jax.jit(devplace.jit(lambda x: devplace.transfer(x, "cpu")))(X)
    with refused("cannot move a Ref"):
        devplace.transfer({"state": jax.new_ref(jnp.ones(3))}, "cpu")


def test_the_advice_is_never_what_the_user_already_does():
    mesh, park = (
        jax.sharding.Mesh(np.array(jax.devices()), "i"),
        lambda x: devplace.transfer(x, "cpu"),
    )
    mapped = jax.shard_map(park, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    for call, advice in [
        (jax.jit(park), "devplace.orchestrate.*nnx.jit.*devplace.jit"),
        (devplace.jit(mapped), "out of the shard_map"),
        (jax.export.export(devplace.jit(park)), "Export each part.*override.$"),
    ]:
        with refused(rf"cannot honour this transfer\. [^.]*{advice}"):
            call(X)


def test_a_module_keeps_its_functions_and_settings(cpu):
    eqx = pytest.importorskip("equinox")
    layers = [eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.5), "name", 1.0]
    mlp, dropout, name, number = devplace.transfer(layers, "cpu")
    assert mlp.layers[0].weight.device == number.device == cpu
    assert mlp.activation is jax.nn.relu and dropout.inference is False and name == "name"


def test_a_fetched_nnx_layer_updates_the_model_or_is_refused(cpu):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def trained(fetch):
        def layer(key):
            rngs = nnx.Rngs(key)
            parts = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
            return nnx.Sequential(*parts, nnx.Dropout(0.5, rngs=rngs))

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def apply(h, layer):
            return fetch(layer)(h)

        model, x = nnx.vmap(layer)(jax.random.split(jax.random.key(0), 2)), normal(5, 4)
        step = devplace.orchestrate(nnx.jit(nnx.value_and_grad(lambda m: (apply(x, m) * x).sum())))
        return [step(model)[0], step(model)[0], *jax.tree.leaves(nnx.state(model))]

    assert_same(trained(lambda layer: devplace.transfer(layer, "home")), trained(lambda m: m))

    class Counter(nnx.Module):
        def __init__(self):
            self.count, self.mean = nnx.Variable(jnp.zeros(())), nnx.BatchStat(jnp.zeros(()))

        def __call__(self):
            self.count[...] += 1

    with refused("tree.count.*never see the change"):
        nnx.jit(lambda m: devplace.transfer(m, "home")())(Counter())
    model = Counter()
    snapshot = devplace.transfer(model, "cpu")
    snapshot()
    assert snapshot.mean[...].device == cpu != model.mean[...].device and model.count[...] == 0


def test_a_round_trip_works_under_a_foreign_jit(xla):
    f = devplace.jit(lambda x: devplace.transfer(jnp.log1p(devplace.transfer(x, "cpu")), "default"))
    assert_same(jax.jit(f)(X), np.log1p(X))
    assert xla.on_cpu()


def linearized(f):
    return lambda x, n: jax.linearize(lambda x: f(x, n), x)[1](x)


@pytest.mark.parametrize("derivative", [jax.grad, linearized])
def test_under_vmap_each_arm_of_a_branch_keeps_its_derivative(derivative, home, cpu, cpu1):
    def f(x, n, move=devplace.transfer):
        arms = [
            lambda: move(jnp.sin(move(x, cpu)), "home"),
            lambda: move(jnp.exp(move(x, cpu1)), "home"),
            lambda: jnp.tanh(x),
        ]
        return jax.lax.switch(n, arms).sum()

    x, n = normal(3, 4), jnp.arange(3)
    placed = devplace.jit(jax.vmap(derivative(f)))
    products = collections.Counter(
        segment.device
        for segment in placed.plan(x, n).segments
        for node in segment.nodes
        if node.name == "mul"
    )
    assert products[cpu] == products[cpu1] == 1 and products[home] >= 1
    assert placed(x, n).device == home
    plain = functools.partial(f, move=lambda x, _: x)
    assert_same(placed(x, n), jax.vmap(derivative(plain))(x, n))


def test_an_effect_with_no_results_runs_beside_a_transfer_when_home_is_the_cpu(xla, home, cpu):
    seen = []

    def f(x):
        jax.debug.callback(seen.append, x[0])
        return jnp.tanh(devplace.transfer(x, home))

    assert_same(devplace.jit(f, device=cpu)(X), np.tanh(X))
    jax.effects_barrier()
    assert seen == [X[0]]
    assert xla.where(TANH) == {home}


def test_under_vmap_a_transfer_in_one_arm_draws_no_work_from_another(xla):
    def f(flag, x):
        there = devplace.transfer(flag, "cpu")
        return lax.cond(there, lambda x: x, jnp.tanh, x)

    flags, x = jnp.array([True, False, True, False]), jnp.asarray(X)
    assert_same(devplace.jit(jax.vmap(f))(flags, x), np.where(flags, X, np.tanh(X)))
    assert xla.at_home()
