"""A block changes where its operations run, and nothing else."""

import asyncio
import collections
import contextlib
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from support import X, assert_same, away, everywhere, refused, total

import devplace
from devplace._compat import traces
from devplace._on import returns
from devplace._run import launch

cpu_block = devplace.on("cpu")


def where():
    return (jnp.ones(3) + 1).device


def test_what_is_read_from_a_ref_does_not_change_later():
    ref = jax.new_ref(jnp.asarray(X))
    with cpu_block:
        read, swapped = ref[...], jax.ref.swap(ref, ..., X + 1)
    kept = devplace.jit(lambda: (ref[...], away(X)))()[0]
    ref[...] = X + 2
    assert_same([read, swapped, kept], [X, X, X + 1])


def test_a_ref_that_is_closed_over_and_passed_is_refused():
    ref = jax.new_ref(jnp.asarray(X))

    @devplace.jit
    def add(other):
        other[...] += away(ref[...])

    add(jax.new_ref(jnp.asarray(X)))
    with refused("same Ref twice"):
        add(ref)


def test_the_decorator_keeps_containers_as_they_are(home):
    untouched = [1, 2]
    point = collections.namedtuple("point", "x")

    @cpu_block
    def f(given):
        y = given[0] + given["w"]
        return {"b": y, 0: collections.OrderedDict(z=point(y), a=untouched), "a": given}

    given = {0: X, "w": jnp.asarray(X)}
    got = f(given)
    assert list(got) == ["b", 0, "a"] and list(got[0]) == ["z", "a"]
    assert got["b"].device == home and got[0]["z"].x is got["b"]
    assert got[0]["a"] is untouched and got["a"] is given


def test_a_block_applies_only_while_its_generator_runs(home, cpu):
    def batches():
        with cpu_block:
            yield where()
            yield where()

    loader = batches()
    assert [next(loader), where(), next(loader)] == [cpu, home, cpu]
    jax.jit(lambda x: (loader.close(), x)[1])(X)
    assert where() == home
    with cpu_block:
        assert where() == cpu
    assert traces.is_eager()


def test_a_block_that_is_resumed_where_it_cannot_apply_says_so(home):
    def batches():
        with cpu_block:
            yield

    loader = batches()
    next(loader)
    with refused("left by yield"):
        jax.jit(lambda: list(loader))()
    assert away(X).device == home and traces.is_eager()


def test_tasks_keep_their_own_blocks(home, cpu, cpu1):
    @contextlib.contextmanager
    def wrapped(target):
        with devplace.on(target):
            yield

    async def task(block, waits):
        with block:
            for _ in range(waits):
                await asyncio.sleep(0)
            return where()

    async def together():
        blocks = cpu_block, wrapped(cpu1), cpu_block, contextlib.nullcontext()
        return await asyncio.gather(*map(task, blocks, [1, 3, 4, 2]))

    assert asyncio.run(together()) == [cpu, cpu1, cpu, home] and traces.is_eager()


def test_set_mesh_in_a_block(xla):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "i")
    with devplace.on("cpu", only="log1p"), jax.set_mesh(mesh):
        assert jax.sharding.get_mesh() == mesh
        assert_same(jnp.tanh(jnp.log1p(X)), np.tanh(np.log1p(X)))
    assert xla.on_cpu()


def test_only_reaches_into_pmap(xla):
    xs = np.stack([X] * jax.device_count())
    with devplace.on("cpu", only="log1p"):
        got = jax.pmap(lambda x: lax.psum(jnp.log1p(x), "i"), "i")(xs)
    assert_same(got, np.log1p(xs) * len(xs))
    assert xla.on_cpu() and got.devices() == set(jax.devices())


@pytest.mark.parametrize("only", [None, "eager_log", "log1p"])
def test_a_primitive_that_has_only_an_impl(only, xla):
    primitive = Primitive("eager_log")
    primitive.def_impl(jnp.log1p)
    with devplace.on("cpu", only=only):
        assert_same(primitive.bind(jnp.asarray(X)), np.log1p(X))
    assert xla.on_cpu()


@everywhere
def test_a_primitive_whose_lowering_uses_a_ref(run, xla):
    def through_a_ref(x):
        ref = jax.new_ref(x)
        ref[...] = jnp.log1p(ref[...])
        return ref[...]

    primitive = Primitive("through_a_ref")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(through_a_ref, multiple_results=False))
    assert_same(run(devplace.on("cpu", only="log1p")(primitive.bind))(X), np.log1p(X))
    assert xla.on_cpu()


def test_tokens_in_a_block():
    with cpu_block:
        token = lax.after_all(lax.create_token(), lax.create_token())
    assert type(token) is type(lax.create_token())


def test_a_pytree_that_checks_its_leaves():
    @jax.tree_util.register_pytree_node_class
    class Vector:
        def __init__(self, data):
            self.data = data.reshape(-1)

        def tree_flatten(self):
            return [self.data], None

        @classmethod
        def tree_unflatten(cls, _, leaves):
            return cls(*leaves)

    f = devplace.jit(lambda v: away(v.data))
    assert_same([f(Vector(X)), f.lower(Vector(X)).compile()(Vector(X))], [np.log1p(X)] * 2)


def test_leaked_tracers_and_shapes_are_no_arguments():
    leaked = []
    jax.jit(lambda x: leaked.append(x + 1))(X)
    f = devplace.jit(away)
    f(X)
    for call in (lambda: f(leaked[0]), lambda: devplace.jit(lambda: away(X) + leaked[0])()):
        with pytest.raises(jax.errors.UnexpectedTracerError):
            call()
    with pytest.raises(jax.errors.UnexpectedTracerError), cpu_block:
        lax.sin(leaked[0])
    with pytest.raises(TypeError, match="real arrays"):
        f(jax.ShapeDtypeStruct(X.shape, X.dtype))


@pytest.mark.parametrize("transform", [lambda f: f, jax.value_and_grad], ids=["value", "grad"])
def test_an_eager_region_fetches_an_array_once(transform, home):
    def work(x):
        return (jnp.sin(x) * x + jax.nn.relu(x) * x).sum()

    x, f = jnp.linspace(-1, 1, 2048), transform(cpu_block(work))
    for _ in range(2):
        with mock.patch.object(returns, "_move", wraps=returns._move) as moves:
            got = f(x)
        assert [call.args[0].shape for call in moves.mock_calls] == [x.shape, ()]
    assert_same(got, transform(work)(x))
    assert {y.device for y in jax.tree.leaves(got)} == {home}


def test_a_fetched_copy_goes_with_its_original():
    x = jnp.ones(2048)
    with cpu_block:
        jnp.sin(x).block_until_ready()
        (copy,) = (weakref.ref(near) for near, _ in traces.current().copies._found.values())
        assert copy() is not None
        del x
        assert copy() is None


def test_a_warm_eager_region_plans_nothing():
    f, x = cpu_block(total(lambda x: jnp.sin(x) @ x + 1)), jnp.asarray(X)
    want = f(x)
    with mock.patch.object(launch, "load", side_effect=AssertionError):
        assert_same(f(x), want)
