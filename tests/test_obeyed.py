"""Places where an annotation was once lost, beyond the cells of `features.py`."""

import dataclasses
import functools
import os
from unittest import mock

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import hijax, jet
from support import (
    LOG1P,
    RUNNERS,
    SVD,
    X,
    assert_same,
    away,
    both_jits,
    check,
    each_of,
    everywhere,
    in_child,
    normal,
    refused,
    total,
    unplaced,
)

import devplace
from devplace._core import sites
from devplace._split import split
from devplace._split.graph import Reason
from devplace._split.place import obey
from devplace._split.walks import each_node


def test_a_pass_that_loses_a_tag_is_caught():
    lose = mock.patch.object(obey, "obey_tags", lambda graph, policy: graph)
    with lose, refused(r'no way to obey on\("cpu:0"\): log1p would run on'):
        devplace.jit(devplace.on("cpu")(lambda x: lax.log1p(x))).plan(jnp.asarray(X))


@pytest.mark.parametrize("then", [lambda x: x, lax.sin], ids=["returned", "read"])
def test_a_pass_that_loses_a_transfer_is_caught(then):
    assign = split.assign

    def forgetful(*args):
        graph, ends = assign(*args)
        home = sites.default()
        graph = each_node(graph, lambda node: node.replace(site=home, reason=Reason.HOME))
        return graph, [end._replace(site=home) for end in ends]

    with mock.patch.object(split, "assign", forgetful), refused("no way to obey this transfer"):
        devplace.jit(lambda x: then(devplace.transfer(x + 1, "cpu"))).plan(jnp.asarray(X))


def test_home_inside_an_operation_that_runs_elsewhere_is_refused():
    f = devplace.on("cpu")(lambda x: x.at[np.arange(2)].apply(devplace.on("home")(jnp.tanh)))
    with refused(r'cannot honour this on\("home"\). Move it out of the scatter'):
        devplace.jit(f)(X)


def regions_in_reducers():
    x, inner = jnp.asarray(X), jax.jit(lambda a: away(a))
    for run in (lambda f: f, devplace.jit, jax.jit):
        for f in (
            lambda x: x.at[np.arange(2)].apply(away),
            lambda x: lax.reduce(x, 0.0, lambda a, b: a + inner(b), (0,)),
            lambda x: lax.reduce_window(x, 0.0, lambda a, b: away(a + b), (2,), (1,), "VALID"),
        ):
            with refused("applies to elements. Annotate the whole operation"):
                run(f)(x)
        stays = run(lambda x: x.at[np.arange(4)].apply(devplace.on("home")(jnp.log1p)))
        assert_same(stays(x), np.log1p(X))


@pytest.mark.slow
def test_a_region_in_a_reducer_is_refused_unless_it_moves_nothing():
    in_child(regions_in_reducers)


@each_of(inner={"bare": lambda f: f, "jitted": jax.jit}, run=RUNNERS)
@pytest.mark.quick_every(2)
def test_only_a_function_of_jax_takes_its_derivative_along(inner, run, xla):
    def f(a):
        return jnp.tanh(jnp.linalg.pinv(a))

    def program(on):
        return jax.grad(total(on("cpu", only="pinv")(inner(f))))

    check(program, run, xla, normal(3, 3), pattern=f"{SVD}|devplace_svd|dot_general", tol=1e-3)


def test_only_a_primitive_wraps_no_work_that_could_not_lead_to_it():
    def f(x):
        return jnp.linalg.cholesky(jnp.sin(x @ x))

    eqns = jax.make_jaxpr(devplace.on("cpu", only="cholesky")(f))(np.eye(2)).eqns
    assert [eqn.primitive.name for eqn in eqns] == ["dot_general", "sin", "placed"]


@everywhere
@pytest.mark.parametrize("derivative", [jax.vjp, jax.linearize])
def test_a_derivative_that_was_made_in_a_block_runs_there_later(derivative, run, xla):
    def program(on):
        def f(x):
            with on("cpu"):
                y, linear = derivative(jnp.cumsum, x)
            return jax.tree.map(jnp.tanh, linear(y))

        return f

    check(program, run, xla, pattern="reduce_window")


def test_a_pullback_from_a_jit_that_a_block_traced_first_is_not_placed(xla):
    f = jax.jit(lambda x: jax.vjp(jnp.cumsum, x)[1])
    with devplace.on("cpu"):
        f(X)
    pullback = f(X)
    xla.modules.clear()
    pullback(X)
    assert xla.at_home("reduce_window")


def test_an_eager_function_on_a_mesh_sends_home_all_but_what_it_transferred(home):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "cpus")
    f = devplace.on(mesh)(lambda x: (jnp.sin(x * x), devplace.transfer(jnp.cos(x), mesh)))
    returned, kept = f(jnp.asarray(X))
    assert returned.devices() == {home} and kept.devices() == set(mesh.devices)
    assert jax.grad(lambda x: f(x)[0].sum())(jnp.asarray(X)).devices() == {home}


def test_jet_passes_through_a_transfer(xla):
    def series(move):
        def f(x):
            return move(lax.erf(move(x, "cpu")), "default")

        return lambda x: jet.jet(f, (x,), ((x, x),))

    got = devplace.jit(series(devplace.transfer))(jnp.asarray(X))
    assert xla.on_cpu(r"\.erf\b")
    assert_same(got, series(lambda x, _: x)(jnp.asarray(X)))


@everywhere
@pytest.mark.quick_every(2)
def test_a_reused_key_is_noticed_and_a_gradient_reuses_none(run):
    def loss(x, key):
        return jnp.sin(x * jax.random.normal(key, x.shape)).sum()

    x, placed = jnp.ones(5000), devplace.on("cpu")(loss)
    want = jax.grad(loss)(x, jax.random.key(0))
    with jax.debug_key_reuse(True):
        assert_same(run(jax.grad(placed))(x, jax.random.key(0)), want)
        with pytest.raises(jax.errors.KeyReuseError):
            run(lambda x, key: placed(x, key) + placed(x, key))(x, jax.random.key(0))


@both_jits
def test_a_custom_dtype_crosses_devices_in_a_loop(jit, xla):
    quantized = jax.experimental.primal_tangent_dtype(jnp.int8, jnp.float32)

    def program(on):
        def trip(q, _):
            with on("cpu"):
                q = lax.convert_element_type(
                    lax.clz(lax.convert_element_type(q, "int8")), quantized
                )
            return q, lax.reshape(q, (2, 2))

        def f(x):
            last, all_ = lax.scan(trip, lax.convert_element_type(x, quantized), length=2)
            return [lax.convert_element_type(q, "int8") for q in (last, all_)]

        return f

    check(program, jit, xla, np.int8([1, 2, 3, 4]), pattern="count_leading_zeros")


@dataclasses.dataclass(frozen=True)
class Pair:
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class PairType(hijax.HiType):
    part: object

    def lo_ty(self):
        return [self.part, self.part]

    def lower_val(self, pair):
        return [pair.first, pair.second]

    def raise_val(self, *parts):
        return Pair(*parts)


hijax.register_hitype(Pair, lambda pair: PairType(jax.typeof(pair.first)))


class Opaque(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    def __init__(self, code, operand, result):
        self.in_avals, self.out_aval, self.params = (operand,), result, {"code": code}
        super().__init__()

    def expand(self, x):
        return self.code(x)


@everywhere
@pytest.mark.parametrize("only", [None, "log1p"])
def test_a_users_own_types_enter_and_leave_a_region(only, run, xla):
    part = jax.typeof(X)
    split = Opaque(lambda x: Pair(jnp.tanh(x), x), part, PairType(part))
    swap = Opaque(lambda p: Pair(p.second, jnp.log1p(p.first)), PairType(part), PairType(part))
    join = Opaque(lambda p: p.first * p.second, PairType(part), part)

    check(lambda on: lambda x: join(on("cpu", only=only)(swap)(split(x))), run, xla)


def test_a_users_own_types_enter_and_leave_a_jit(xla):
    part, pair = jax.typeof(X), Pair(jnp.asarray(X), jnp.asarray(X + 1))
    swap = Opaque(lambda p: Pair(p.second, jnp.log1p(p.first)), PairType(part), PairType(part))
    f = devplace.jit(devplace.on("cpu")(swap))
    for got in (f(pair), devplace.jit(lambda: devplace.on("cpu")(swap)(pair))()):
        assert_same((got.first, got.second), (X + 1, np.log1p(X)))
    assert xla.on_cpu()
    with refused("hijax type.*not planned"):
        f.plan(pair)


@pytest.mark.skipif(not hasattr(hijax, "MutableHiType"), reason="later versions have no boxes")
def test_a_box_is_used_inside_a_program_and_refused_at_its_edge(xla):
    from jax._src.hijax import Box

    def update(box):
        box.set(jnp.log1p(box.get()))
        return box.get()

    assert_same(devplace.jit(devplace.on("cpu")(lambda x: update(Box(x))))(X), np.log1p(X))
    assert_same(devplace.on("cpu")(jax.jit(update))(Box(X)), np.log1p(X))
    assert xla.on_cpu()
    with refused("mutable type"):
        devplace.jit(devplace.on("cpu")(update))(Box(X))


def with_custom_rule(layer):
    f = jax.custom_vjp(layer)
    f.defvjp(lambda x: (layer(x), x), lambda x, ct: jax.vjp(layer, x)[1](ct))
    return f


def in_python(layer):
    return lambda x: functools.reduce(lambda h, _: layer(h), range(16), x)


def in_a_scan(layer):
    return lambda x: lax.scan(lambda h, _: (layer(h), None), x, length=16)[0]


@pytest.mark.parametrize(
    "stack",
    [
        lambda layer: in_python(with_custom_rule(layer)),
        lambda layer: in_python(devplace.on("default")(layer)),
        lambda layer: jax.jit(devplace.on("default")(in_a_scan(layer))),
    ],
    ids=["custom_vjp", "inner annotation", "scan in an inner annotation in a jit"],
)
def test_residuals_are_parked_through(stack, home):
    def peak(place):
        f = jax.grad(total(place(stack(lambda x: jnp.tanh(x @ x)))))
        return devplace.jit(f).plan(x).peak_bytes[home] / x.nbytes

    x = normal(256, 256)
    assert peak(devplace.on("home", residuals="cpu")) < 13 < 16 <= peak(unplaced())


def test_eagerly_a_custom_rule_saves_on_the_cpu(cpu, home):
    f, x = with_custom_rule(jnp.tanh), normal(8, 8)
    y, pullback = jax.vjp(devplace.on("home", residuals="cpu")(f), x)
    assert [saved.device for saved in jax.tree.leaves(pullback)] == [cpu]
    assert pullback(y)[0].device == home
    assert_same(pullback(y), jax.vjp(f, x)[1](y))


def saved_by_the_next_remat():
    def f(x):
        return jnp.sin(jax.ad_checkpoint.checkpoint_name(jnp.log1p(jnp.tile(x, 3)), "kept")).sum()

    policy, cpu = jax.checkpoint_policies.save_only_these_names("kept"), jax.devices("cpu")[0]
    placed = devplace.on("home", residuals="cpu")(f)
    y, pullback = jax.vjp(jax.checkpoint(placed, policy=policy), jnp.asarray(X))
    assert [x.device for x in jax.tree.leaves(pullback) if x.size == 12] == [cpu]
    assert_same(pullback(y)[0], y * jax.grad(f)(X))


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="JAX itself ignores the policy")
def test_the_next_remat_saves_what_its_policy_names_in_a_region():
    with mock.patch.dict(os.environ, JAX_REMAT3="1"):
        in_child(saved_by_the_next_remat)


def test_an_abstract_mesh_exports_what_moves_nothing_and_refuses_the_rest():
    rows = jax.NamedSharding(jax.sharding.AbstractMesh((2,), ("rows",)), jax.P("rows"))
    x = jax.ShapeDtypeStruct((4,), np.float32, sharding=rows)

    def exported(place):
        return jax.export.export(jax.jit(place(lambda x: jnp.log1p(x))), platforms=["cuda"])(x)

    got = exported(devplace.on("cpu", only="unsupported"))
    assert got.nr_devices == exported(unplaced()).nr_devices == 2 and LOG1P in got.mlir_module()
    with refused("exported program cannot hold host callbacks"):
        exported(devplace.on("cpu"))
