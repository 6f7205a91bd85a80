"""Each `in_both` function runs in two processes. The reference is one process's plain answer."""

import functools
import os
from unittest import mock

import cluster
import jax
import jax.numpy as jnp
import manual
import numpy as np
import pytest
from jax import lax
from jax.experimental import multihost_utils
from support import (
    LOG1P,
    TANH,
    Compilations,
    assert_same,
    normal,
    refused,
    unplaced,
    verify_every_plan,
)

import devplace
from devplace._run.move import meshes, remote

P = jax.P
pytestmark = [pytest.mark.slow, pytest.mark.processes]


def in_both(function, **options):
    outcomes = cluster.launch(function, **options)
    assert [code for code, _ in outcomes] == [0, 0], "\n".join(log for _, log in outcomes)
    return [log for _, log in outcomes]


def first_devices():
    return [jax.local_devices(process_index=rank)[0] for rank in range(2)]


def data_parallel():
    verify_every_plan()
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "i")
    rows, start = np.asarray(normal(12, 5)), np.asarray(normal(5, 7, seed=1))
    x = jax.make_array_from_callback(rows.shape, jax.NamedSharding(mesh, P("i")), rows.__getitem__)

    def loss(on, w, x):
        return on("cpu")(lambda h: jnp.log1p(h * h))(jnp.tanh(x @ w)).mean()

    def per_shard(w, x):
        return lax.pmean(loss(devplace.on, w, x), "i")

    def train(jit, loss, x):
        @jit
        def step(w, x):
            value, gradient = jax.value_and_grad(loss)(w, x)
            return w - 0.5 * gradient, value

        return step(step(step(start, x)[0], x)[0], x)

    want = train(jax.jit, lambda w, x: loss(unplaced, w, x), rows)
    mapped = jax.shard_map(per_shard, mesh=mesh, in_specs=(P(), P("i")), out_specs=P())
    for jit in (devplace.jit, jax.jit):
        with Compilations() as xla:
            assert_same(train(jit, mapped, x), want)
        assert xla.on_cpu(f"{LOG1P}.*3x7") and not xla.where(f"all_gather|{LOG1P}.*12x7")

    # Outside shard_map the region gets the whole batch.
    for jit in (devplace.jit, jax.jit):
        with Compilations() as xla:
            assert_same(train(jit, lambda w, x: loss(devplace.on, w, x), x), want)
        assert xla.on_cpu(f"{LOG1P}.*12x7")
        y = jit(lambda x: devplace.on("cpu")(jnp.cumsum)(x, 1))(x)
        assert y.sharding.is_equivalent_to(x.sharding, 2)
        for shard in y.addressable_shards:
            assert_same(shard.data, rows.cumsum(1)[shard.index])


def test_data_parallel_training_with_a_region_on_each_host():
    in_both(data_parallel, setup="stand-in")


def remote_target():
    verify_every_plan()
    home, other = first_devices()
    table, key = np.asarray(normal(2**13, 4)), jax.random.key(0)

    def plain(on):
        return lambda x: jnp.tanh(on(other)(lambda y: jnp.log1p(y * y))(jnp.tanh(x))).sum()

    def looping(on):
        step = on(other)(lambda c, x: jnp.log1p(c * c) + x)
        return lambda x: lax.scan(lambda c, x: (jnp.tanh(step(c, x)), c), x[0], x)[1].sum()

    def assorted(on):
        def f(x):
            with on(other):
                parts = [jnp.log1p(x * x + i) for i in range(5)], x > 0, jnp.zeros(0)
                drawn = jax.random.split(jax.random.fold_in(key, jnp.argmax(x))), x @ table.T
            return parts, jax.random.normal(drawn[0][0]), jnp.tanh(drawn[1])

        return f

    programs = [
        plain,
        lambda on: jax.value_and_grad(plain(on)),
        lambda on: jax.jacfwd(plain(on)),
        lambda on: jax.grad(looping(on)),
        assorted,
    ]
    x, is_home = normal(3, 4), jax.process_index() == 0
    for program in programs:
        want = jax.jit(program(unplaced))(x)
        with Compilations() as xla:
            f = devplace.jit(program(devplace.on), device=home)
            results = [f(x), f(np.asarray(x)), f(jax.device_put(x, home))]
        assert xla.where(LOG1P) == (set() if is_home else {other})
        assert xla.where(TANH) == ({home} if is_home else set())
        for got in jax.block_until_ready(results):
            assert {d for leaf in jax.tree.leaves(got) for d in leaf.sharding.device_set} == {home}
            if is_home:
                assert_same(got, want)
        print("plan", [(s.device.id, sorted(s.primitives)) for s in f.plan(x).segments])

    outside = jax.grad(devplace.jit(plain(devplace.on)))(jax.device_put(x, home))
    keep = devplace.jit(
        lambda s: devplace.transfer(devplace.on(other)(jnp.add)(s, 1), other), device=home
    )
    state = keep(keep(x))
    if is_home:
        assert_same(outside, jax.grad(plain(unplaced))(x))
    else:
        assert_same(state, x + 2)


@pytest.mark.parametrize("setup", ["cpu", "stand-in"])
def test_a_target_in_another_process(setup):
    logs = in_both(remote_target, setup=setup)
    first, second = ([line for line in log.splitlines() if line.startswith("plan")] for log in logs)
    assert first == second and len(first) == 5


def adam_on_the_hosts():
    """Each process has a device for the weights, and one that stands for its host's memory."""
    verify_every_plan()
    columns = zip(*(jax.local_devices(process_index=rank) for rank in range(2)), strict=True)
    here, there = (jax.NamedSharding(jax.sharding.Mesh(np.array(c), "i"), P("i")) for c in columns)
    start, x = np.asarray(normal(8, 3)), np.asarray(normal(5, 8, seed=1))

    def step(on, keep, w, mean, square):
        gradient = jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
        with on:
            mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
            change = mean * lax.rsqrt(square + 1e-8)
        return w - 0.01 * change, keep(mean), keep(square)

    def shard(x, sharding):
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    keep = functools.partial(devplace.transfer, target=there)
    ours = devplace.jit(functools.partial(step, devplace.on(there.mesh), keep))
    got, want = (
        [shard(start, here), *(shard(0 * start, there) for _ in "mv")],
        [start, *[0 * start] * 2],
    )
    with Compilations() as xla, mock.patch.object(meshes, "gather", None):
        for _ in range(3):
            got = ours(*got)
    for _ in range(3):
        want = jax.jit(functools.partial(step, unplaced(), lambda x: x))(*want)
    assert xla.where("rsqrt") == there.device_set and xla.where(TANH) == here.device_set
    for array, whole, sharding in zip(got, want, (here, there, there), strict=True):
        (mine,) = array.addressable_shards
        assert array.sharding.is_equivalent_to(sharding, 2) and mine.data.shape == (4, 3)
        assert_same(np.asarray(mine.data), np.asarray(whole)[mine.index])


def test_each_host_keeps_and_updates_its_own_shard_of_adams_state():
    in_both(adam_on_the_hosts)


def refusals():
    home, other = first_devices()
    away, x = devplace.on(other)(jnp.log1p), normal(4)
    with refused("jax_cross_host_transfer_socket_address"):
        devplace.jit(lambda x: away(x + 1), device=home)(x)
    with refused("while_loop or cond"):
        devplace.jit(lambda x: lax.while_loop(jnp.all, lambda c: away(c) + 1, x), device=home)(x)
    remote.PATIENCE_SECONDS = 1
    with refused("did not arrive with the same plan"):
        devplace.jit(lambda x: away(x + 1), device=home)(normal(7 + jax.process_index()))
    if jax.process_index() == 0:
        for run in (away, devplace.jit(away)):
            with refused("devplace.jit\\(..., device=...\\)"):
                run(x)
        with refused("cannot reach"):
            jax.jit(away)(x)


def test_what_cannot_cross_processes():
    in_both(refusals, setup="no transfers")


def documented():
    manual.run(manual.page("docs/distributed.md").partition("## Several processes")[2])


def test_the_documented_launch():
    in_both(documented, setup="none")


def dying():
    home, other = first_devices()
    f = devplace.jit(lambda x: devplace.on(other)(jnp.log1p)(x + 1) + 1, device=home)
    for call in range(1000):
        jax.block_until_ready(f(np.ones(4, np.float32)))
        if call == 2:
            print("alive", flush=True)
            multihost_utils.sync_global_devices("both have come this far")
            if jax.process_index() == 1:
                os._exit(9)
    print("finished")


def test_when_a_peer_dies_the_other_fails_instead_of_hanging():
    (code, log), (peer_code, _) = cluster.launch(dying, timeout=60 + cluster.HEARTBEAT_SECONDS)
    assert peer_code == 9 and code not in (0, None)
    assert "alive" in log and "finished" not in log
