"""The table of features against contexts: each annotation, in each thing that can hold it.

A cell is `runner(around(context(inside)))`. A feature gives the two outer and inner parts, so that
the context stands between the annotation and either its runner or the work that it must reach.
A feature marks its work with one operation, which must be compiled for the CPU alone.
A runner with a budget adds layers that do not fit in it, so that the cell is planned within one.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src import compute_on as offloading
from jax._src.state import discharge
from jax.experimental import checkify, jet, sparse
from jax.experimental.custom_partitioning import custom_partitioning
from support import TANH, Compilations, assert_same, unplaced

import devplace
from devplace._run import launch

X = np.array([0.5, 1.0, 2.0, 3.0], np.float32)


def same(f):
    return f


def with_gradient(f):
    """The value, and the gradient of its sum."""

    def both(x):
        y, pullback = jax.vjp(f, x)
        return y, pullback(jnp.ones_like(y))

    return both


# Features. Each takes `api`, which is devplace or `Plain`.


class Plain:
    """devplace's names, placing nothing: the reference for each cell."""

    on = override = unplaced
    jit = jax.jit

    @staticmethod
    def transfer(x, target):
        return x

    device_put = transfer

    @staticmethod
    def nojit(f):
        return f


class Placed:
    on, override, jit = devplace.on, staticmethod(devplace.override), devplace.jit
    transfer, nojit = staticmethod(devplace.transfer), staticmethod(devplace.nojit)

    @staticmethod
    def device_put(x, target):
        return jax.device_put(x, jax.devices("cpu" if target == "cpu" else None)[0])


def work(x):
    return lax.erf(x * x / 8)


def in_backward_rule(marked):
    """The identity, near enough, with the marked work in its backward pass alone."""
    f = jax.custom_vjp(lambda x: 2 * x)
    f.defvjp(lambda x: (2 * x, x), lambda x, ct: (marked(x + ct) * ct,))
    return f


def in_derivative(x):
    """JAX's own derivative of `pow` is the only source of the `log` that marks this."""
    return lax.pow(x * x + 1, x / 4)


WIDE = 7
"""The last dimension of the residuals that must be parked. No other array has it."""


def saves_residuals(x):
    h = jnp.sin(x[..., None, None] * np.linspace(0.1, 1, WIDE * WIDE, dtype="f").reshape(WIDE, -1))
    return jnp.sin(jnp.sin(h @ h) @ h).sum((-2, -1))


def solves_a_batch(x):
    """Enough small systems for a kernel, even for a scalar."""
    entries = jnp.cos(jnp.arange(4096 * 64, dtype=x.dtype)).reshape(-1, 8, 8) / 32
    return jnp.linalg.inv(x[..., None, None, None] * entries + jnp.eye(8))[..., 0, 0].mean(-1)


WIDTH, DEPTH = 96, 10
LAYERS = [*np.random.default_rng(0).normal(size=(DEPTH, WIDTH, WIDTH)).astype("f") / 10]
ROOM = 6
"""How many layers a runner's budget would hold."""


def through(layers, x):
    h = x[..., None] * np.linspace(-1, 1, WIDTH, dtype="f")
    for w in layers:
        h = jnp.sin(h @ w)
    return h.sum(-1) / WIDTH


def between(x):
    """For each entry, a matrix that is larger than a runner's budget."""
    rows, columns = (np.linspace(-1, 1, n, dtype="f") for n in (263, 257))
    return (jax.scipy.special.erf(x[..., None, None] * rows[:, None] + columns) @ columns).mean(
        -1
    ) / 99


MATRIX = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float16)


def one_token(x):
    h = x[..., None] * np.linspace(-1, 1, 512, dtype="f") / 32
    return jnp.sin(h @ MATRIX).mean(-1)


def cpu_mesh():
    return jax.sharding.Mesh(np.array(jax.devices("cpu")), "cpus")


def moved(move):
    return lambda x: move(work(move(x, "cpu")), "default")


@dataclasses.dataclass(frozen=True)
class Feature:
    inside: Callable = lambda api: work
    around: Callable = lambda api: same
    pattern: str | None = r"\.erf\b"
    moves: bool = False
    """Whether it leaves values on the CPU, which a program that XLA compiles whole cannot do."""
    is_reverse: bool = False
    """Whether it is about a backward pass, so that the cell takes a gradient."""
    has_kernel: bool = False
    needs_budget: bool = False
    """Whether it has no annotation, and only more weights than a runner's budget holds."""
    is_tiled: bool = False
    speeds: dict = dataclasses.field(default_factory=dict)


KERNEL = r"custom_call @devplace_"
PRODUCT = rf"dot_general.*[<x]{WIDTH}x"
_BATCH = dict(pattern=f"getrf|{KERNEL}", has_kernel=True)
_FEW_ROWS = dict(pattern=f"dot_general.*512x512|{KERNEL}dot", has_kernel=True)
_WEIGHTS = dict(inside=lambda api: functools.partial(through, LAYERS), pattern=PRODUCT)


FEATURES = {
    "on": Feature(lambda api: api.on("cpu")(work)),
    "on around": Feature(around=lambda api: api.on("cpu")),
    "only": Feature(around=lambda api: api.on("cpu", only="erf")),
    "only a function": Feature(
        lambda api: lambda x: jax.scipy.special.xlog1py(x, x * x),
        lambda api: api.on("cpu", only="xlog1py"),
        pattern="log_plus_one",
    ),
    "only in a derivative": Feature(
        lambda api: in_derivative,
        lambda api: api.on("cpu", only="log"),
        pattern=r"stablehlo\.log ",
        is_reverse=True,
    ),
    "backward": Feature(
        lambda api: api.on("home", backward="cpu")(in_backward_rule(work)), is_reverse=True
    ),
    "backward around": Feature(
        lambda api: in_backward_rule(work),
        lambda api: api.on("home", backward="cpu"),
        is_reverse=True,
    ),
    "residuals": Feature(
        lambda api: api.on("home", residuals="cpu")(saves_residuals),
        pattern=None,
        moves=True,
        is_reverse=True,
    ),
    "residuals around": Feature(
        lambda api: saves_residuals,
        lambda api: api.on("home", residuals="cpu"),
        pattern=None,
        moves=True,
        is_reverse=True,
    ),
    "transfer": Feature(lambda api: moved(api.transfer), moves=True),
    "device_put": Feature(lambda api: moved(api.device_put), moves=True),
    "override": Feature(
        lambda api: api.on("default")(work), lambda api: api.override({"default": "cpu"})
    ),
    "nojit": Feature(lambda api: api.nojit(work), lambda api: api.on("cpu")),
    "mesh": Feature(lambda api: api.on(cpu_mesh())(work)),
    "kernel": Feature(lambda api: api.on("cpu")(solves_a_batch), **_BATCH),
    "kernel around": Feature(lambda api: solves_a_batch, lambda api: api.on("cpu"), **_BATCH),
    "few rows": Feature(lambda api: api.on("cpu")(one_token), **_FEW_ROWS),
    "beside": Feature(
        lambda api: one_token, **_FEW_ROWS, needs_budget=True, speeds=dict(cpu_flops=5e11, link=1e9)
    ),
    "tiles": Feature(lambda api: between, needs_budget=True, is_tiled=True),
    "tiles in a gradient": Feature(
        lambda api: between, needs_budget=True, is_tiled=True, is_reverse=True
    ),
    "weights": Feature(**_WEIGHTS, needs_budget=True),
    "weights in a gradient": Feature(**_WEIGHTS, needs_budget=True, is_reverse=True),
}


# Contexts. Each takes `api` and an elementwise function, and gives a function of a vector.


def custom_jvp(api, f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda xs, ts: jax.jvp(f, xs, ts))
    return g


def custom_vjp(api, f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: jax.vjp(f, x), lambda pullback, ct: pullback(ct))
    return g


def custom_vmap(api, f):
    return jax.custom_batching.sequential_vmap(lambda x: f(x))


def jvp_rule(api, f):
    g = jax.custom_jvp(jnp.sin)
    g.defjvp(lambda xs, ts: (jnp.sin(*xs), f(*xs) * ts[0]))
    return lambda x: jax.jvp(jax.jit(g), (x,), (x,))[1]


def vjp_rule(api, f):
    return lambda x: jax.vjp(api.jit(in_backward_rule(f)), x)[1](x)[0]


def vmap_rule(api, f):
    g = jax.custom_batching.custom_vmap(jnp.sin)
    g.def_vmap(lambda size, batched, x: (f(x), True))
    return jax.vmap(jax.jit(g))


def linear_solve(api, f):
    def solved(x):
        return lax.custom_linear_solve(lambda v: 2 * v, x, lambda _, b: b * f(x), symmetric=True)

    return solved


def root(api, f):
    def solved(x):
        return lax.custom_root(lambda v: v - f(x), x, lambda _, v: f(v), lambda _, y: y)

    return solved


def shard_map(api, f):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "shards")
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P("shards"), out_specs=jax.P("shards"))


def with_ref(api, f):
    def updated(x):
        ref = jax.new_ref(x)
        ref[...] = f(ref[...])
        return ref[...]

    return updated


def run_state(api, f):
    def update(ref):
        ref[...] = f(ref[...])

    return discharge.run_state(update)


def compute_on(api, f):
    options = dict(compute_type="device", out_memory_spaces=jax.memory.Space.Device)
    return getattr(offloading, "compute_on2", offloading.compute_on)(lambda x: f(x), **options)


def pallas(api, f):
    from jax.experimental.pallas import pallas_call

    def kernel(x, y):
        y[...] = f(x[...])

    return lambda x: pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def partitioned(api, f):
    g = custom_partitioning(lambda x: f(x))
    g.def_partition(None, sharding_rule="i -> i")
    return jax.jit(g)


def while_loop(api, f):
    return lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]


def sparsify(api, f):
    def product(x):
        matrix = sparse.BCOO((jnp.ones(4), np.arange(4)[:, None].repeat(2, 1)), shape=(4, 4))
        return sparse.sparsify(lambda matrix, x: f(matrix @ x))(matrix, x)

    return product


def linear_call(api, f):
    def scale(x, y):
        return f(x) * y

    return lambda x: jax.custom_derivatives.linear_call(scale, scale, lax.stop_gradient(x), x)


@dataclasses.dataclass(frozen=True)
class Context:
    wrap: Callable
    primitives: str = ""
    """The primitives holding a program that it brings about."""
    compiles: bool = False
    """Whether JAX compiles it whole even when it is called eagerly."""
    is_closed: bool = False
    """Whether XLA gets it whole under every runner, since devplace cannot open it."""
    is_reducer: bool = False
    recomputes: bool = False
    """Whether its backward pass computes everything again, so that nothing is there to park."""
    differentiates: bool = False
    """Whether it takes a derivative itself."""


def _plain(transform, **fields):
    return Context(lambda api, f: transform(f), **fields)


CONTEXTS = {
    "nothing": _plain(same),
    "jit": _plain(jax.jit, primitives="jit", compiles=True),
    "devplace.jit": Context(lambda api, f: api.jit(f), "placed"),
    "inner annotation": Context(lambda api, f: api.on("home", only="cbrt")(f)),
    "vmap": _plain(jax.vmap),
    "jvp": _plain(lambda f: lambda x: sum(jax.jvp(f, (x,), (x,))), differentiates=True),
    "vjp": _plain(
        lambda f: lambda x: sum(jax.tree.leaves(with_gradient(f)(x))), differentiates=True
    ),
    "linearize": _plain(
        lambda f: lambda x: (lambda y, g: y + g(x))(*jax.linearize(f, x)), differentiates=True
    ),
    "jet": _plain(
        lambda f: lambda x: (lambda y, s: y + s[1])(*jet.jet(f, (x,), ((x, x),))),
        differentiates=True,
    ),
    "sparsify": Context(sparsify),
    "checkify": _plain(lambda f: lambda x: checkify.checkify(f, checkify.nan_checks)(x)[1]),
    "checkpoint": _plain(jax.checkpoint, primitives="remat2", recomputes=True),
    "closure_convert": _plain(lambda f: lambda x: jax.closure_convert(f, x)[0](x)),
    "ref": Context(with_ref),
    "custom_jvp": Context(custom_jvp, "custom_jvp_call"),
    "custom_vjp": Context(custom_vjp, "custom_vjp_call custom_lin"),
    "jvp rule": Context(jvp_rule, compiles=True),
    "vjp rule": Context(vjp_rule),
    "vmap rule": Context(vmap_rule, compiles=True),
    "custom_vmap": Context(custom_vmap, "custom_vmap_call"),
    "linear_call": Context(linear_call, "linear_call"),
    "scan": _plain(lambda f: lambda x: lax.map(f, x), primitives="scan", compiles=True),
    "while": Context(while_loop, "while", compiles=True),
    "cond": _plain(
        lambda f: lambda x: lax.cond(x[0] > 0, f, jnp.sin, x), primitives="cond", compiles=True
    ),
    "custom_linear_solve": Context(linear_solve, "custom_linear_solve"),
    "custom_root": Context(root, "call_hi_primitive"),
    "nojit": Context(lambda api, f: api.nojit(f), recomputes=True),
    "chunked": Context(
        lambda api, f: f if api is Plain else devplace.chunked(f, size=2), recomputes=True
    ),
    "shard_map": Context(shard_map, "shard_map", is_closed=True),
    "composite": _plain(lambda f: lax.composite(lambda x: f(x), "test.f"), primitives="composite"),
    "run_state": Context(run_state, "run_state", is_closed=True),
    "compute_on": Context(compute_on, "compute_on", is_closed=True),
    "pallas": Context(pallas, "pallas_call", is_closed=True),
    "custom_partitioning": Context(partitioned, "custom_partitioning", is_closed=True),
    "apply": _plain(
        lambda f: lambda x: x.at[np.arange(2)].apply(f),
        primitives="scatter",
        is_closed=True,
        is_reducer=True,
    ),
    "reduce": _plain(
        lambda f: lambda x: x * lax.reduce(x, 0.0, lambda a, b: a + b + 1e-9 * f(b), (0,)),
        primitives="reduce",
        is_closed=True,
        is_reducer=True,
    ),
    "reduce_window": _plain(
        lambda f: lambda x: lax.reduce_window(x, 0.0, lambda a, b: a + f(b), (1,), (1,), "SAME"),
        primitives="reduce_window",
        is_closed=True,
        is_reducer=True,
    ),
}


def ahead_of_time(jit):
    return lambda f: lambda x: jit(f).lower(x).compile()(x)


def orchestrated(f, **budget):
    return devplace.orchestrate(jax.jit(f), **budget)


def profiled(f):
    """The pieces that a profile runs are compiled too, and must be where their segments are."""
    return lambda x: (devplace.profile(f, x), devplace.jit(f)(x))[1]


def within_a_budget(jit, ahead=False, keeps=False):
    def run(f, x):
        layers = devplace.transfer(LAYERS, "cpu") if keeps else LAYERS
        g = jit(lambda layers, x: (f(x), through(layers, x)), max_bytes=ROOM * LAYERS[0].nbytes)
        result, beside = (g.lower(layers, x).compile() if ahead else g)(layers, x)
        if keeps:  # This call finds the copies that the first one has left.
            result, beside = g(layers, x)
        assert_same(beside, _beside())
        return result

    return lambda f: functools.partial(run, f)


@functools.cache
def _beside():
    return np.asarray(jax.jit(through)(LAYERS, X))


RUNNERS = {
    "eager": same,
    "devplace.jit": devplace.jit,
    "jax.jit": jax.jit,
    "orchestrate": orchestrated,
    "devplace.jit ahead": ahead_of_time(devplace.jit),
    "jax.jit ahead": ahead_of_time(jax.jit),
    "orchestrate ahead": ahead_of_time(orchestrated),
    "max_bytes": within_a_budget(devplace.jit),
    "orchestrate max_bytes": within_a_budget(orchestrated),
    "max_bytes ahead": within_a_budget(devplace.jit, ahead=True),
    "max_bytes with kept copies": within_a_budget(devplace.jit, keeps=True),
    "profile": profiled,
}

CELLS = list(itertools.product(FEATURES, CONTEXTS, RUNNERS))


def program(feature, context, api):
    feature, context = FEATURES[feature], CONTEXTS[context]
    middle = feature.around(api)(context.wrap(api, feature.inside(api)))

    def f(x):
        return jnp.tanh(middle(x) / 8)

    return with_gradient(f) if feature.is_reverse else f


@functools.cache
def reference(feature, context):
    """What plain JAX gives. None if it cannot run the program, or has none of the marked work."""
    pattern, f = FEATURES[feature].pattern, program(feature, context, Plain)
    try:
        lowered = jax.jit(f).lower(X)
    except (NotImplementedError, ValueError, TypeError, KeyError, AssertionError):
        return None
    if pattern is None:
        forward = CONTEXTS[context].wrap(Plain, FEATURES[feature].inside(Plain))
        saved = jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(forward, x)[1], X))
        is_there = any(x.ndim > 2 and WIDE in x.shape for x in saved)
    else:
        is_there = re.search(pattern, lowered.as_text())
    return jax.tree.map(np.asarray, lowered.compile()(X)) if is_there else None


def is_foreign(context, runner):
    """Whether a jit that is not devplace's gets the annotation."""
    return runner.startswith("jax.jit") or (runner == "eager" and CONTEXTS[context].compiles)


def applies(feature, context, runner):
    """Whether a cell asks anything of devplace."""
    held = CONTEXTS[context]
    if FEATURES[feature].needs_budget and "max_bytes" not in runner:
        return False
    if feature == "beside" and context in ("vjp rule", "nojit"):
        return False  # A backward pass stays at home, and the planner does not see uncompiled code.
    if held.is_reducer and (FEATURES[feature].has_kernel or FEATURES[feature].needs_budget):
        return False  # XLA aborts on linear algebra there, with or without devplace.
    if feature == "device_put" and (
        (runner == "eager" and held.is_closed) or is_foreign(context, runner)
    ):
        return False  # There it is JAX's own.
    if feature == "backward around" and held.differentiates:
        return False  # That derivative is taken inside the region, and so is not the region's.
    if (feature, context) == ("nojit", "jet"):
        return False  # JAX's jet fails on any custom_jvp that is in a jaxpr.
    if feature == "residuals around" and held.recomputes:
        return False
    return reference(feature, context) is not None


def may_refuse(feature, context, runner):
    """Whether the manual lists a cell as refused. Any other has to be obeyed."""
    held = CONTEXTS[context]
    is_inside = FEATURES[feature].around(Placed) is same
    if FEATURES[feature].needs_budget:
        return held.is_closed
    if FEATURES[feature].moves or feature == "mesh":
        is_whole = is_foreign(context, runner) if is_inside else runner.startswith("jax.jit")
        return is_whole or held.is_closed
    if (feature, context) == ("nojit", "inner annotation") or (
        "backward" in feature and context == "nojit"
    ):
        return runner.startswith("jax.jit")  # It names the accelerator, inside a callback.
    return held.is_reducer


def most_layers_at_home(xla):
    """The most that any one program for the accelerator takes as arguments or has as constants."""
    layer, found = f"tensor<{WIDTH}x{WIDTH}xf32>", [0]
    for devices, text in xla.modules:
        if jax.devices()[0] in devices:
            given = text.split("@main(")[1].split("\n")[0].split("->")[0]
            constants = re.findall(rf"stablehlo\.constant .*: {layer}", text)
            found.append(given.count(layer) + len(constants))
    return max(found)


def outcome(feature, context, runner):
    """Run a cell: "obeyed", "refused" or "ignored". A wrong value is an `AssertionError`."""
    want, pattern, plans = reference(feature, context), FEATURES[feature].pattern, []
    plan_for = launch.plan_for

    def recorded(*args, **kwargs):
        plans.append(plan_for(*args, **kwargs))
        return plans[-1]

    x, _ = jnp.asarray(X), _beside()
    speeds = devplace.speeds(**FEATURES[feature].speeds)
    with Compilations() as xla, mock.patch.object(launch, "plan_for", recorded), speeds:
        try:
            got = jax.block_until_ready(RUNNERS[runner](program(feature, context, Placed))(x))
        except (devplace.PlacementError, jax.errors.JaxRuntimeError) as failure:
            # XLA passes on an error from a host callback as text.
            assert re.search(r"features\.py:\d+: ", str(failure)), "it names no line of the user's"
            assert "PlacementError" in repr(failure) and "no way to obey" not in str(failure)
            return "refused"
    assert_same(got, want)
    assert xla.where(TANH) == {jax.devices()[0]}, "work that no annotation covers has left home"
    if "max_bytes" in runner and most_layers_at_home(xla) > ROOM:
        return "ignored"
    if FEATURES[feature].needs_budget and FEATURES[feature].has_kernel:
        is_obeyed = xla.on_cpu(KERNEL)
    elif FEATURES[feature].is_tiled:
        is_obeyed = xla.at_home(pattern) and any(plan.tilings for plan in plans)
    elif FEATURES[feature].needs_budget:
        is_obeyed = xla.at_home(pattern)
    elif FEATURES[feature].has_kernel:
        is_obeyed = xla.on_cpu(pattern) and (xla.on_cpu(KERNEL) or CONTEXTS[context].is_closed)
    elif pattern is None:  # Parking compiles nothing, so it is read from the plans.
        slots = [slot for plan in plans for slot in plan.slots if slot.site.is_cpu]
        is_obeyed = any(WIDE in getattr(slot.value.aval, "shape", ()) for slot in slots)
    elif feature == "mesh":
        is_obeyed = xla.on_cpu(pattern) and len(xla.where(pattern)) == cpu_mesh().size
    else:
        is_obeyed = xla.on_cpu(pattern)
    return "obeyed" if is_obeyed else "ignored"
