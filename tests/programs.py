"""Random JAX programs with random placements.

A program is a nested list of statements. Each appends to a list of values that all have shape
(3,), and picks its operands counting back from the end, so values are shared or left unused.
Branches and trip counts depend on integers alone, so rounding cannot change the path.
"""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

import devplace
from devplace._split import policy


def _at_home(x):
    if x.nbytes >= policy.LARGE_BYTES:
        # Light work on a large array may run where that waits or is filled in. A product may not.
        x = jnp.dot(x, jnp.eye(3), precision="highest")
    return jnp.tanh(x)


MARKERS = (_at_home, jnp.sin, lambda x: jnp.exp(-x * x))
"""By device: an operation that is used there and nowhere else."""
PATTERNS = ("stablehlo.tanh", "stablehlo.(co)?sine", "stablehlo.exponential")

TABLE = np.linspace(-1, 1, 3 * 4096, dtype=np.float32).reshape(-1, 3)
LAYERS = np.random.default_rng(0).normal(size=(8, 96, 96)).astype(np.float32) / 10
BYTES = np.random.default_rng(0).integers(-9, 10, (384, 768), np.int8)
LISTED = [np.array(w) for w in LAYERS]
BUDGET = 6 * LAYERS[0].nbytes


def real(x):
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)[..., 0] % 8 / 8
    return jnp.real(x).astype(jnp.float32)


def _stay(x, device):
    return x


def with_ref(a, b, n):
    ref = jax.new_ref(real(a))
    ref[1] += real(b)[0]
    return jax.freeze(ref)


def through_pinned_memory(a, b, n):
    return jax.device_put(jax.device_put(real(a), jax.memory.Space.Host), jax.memory.Space.Device)


def through_layers(a, b, n):
    """Its weights are over the budget."""

    def layer(h, w):
        return jax.nn.soft_sign(jnp.dot(h, w, precision="highest")), None

    return lax.scan(layer, jnp.tile(real(a), 32), LAYERS)[0][:3]


def through_a_list(a, b, n):
    """So are these, of which some stay at home as copies."""
    h = jnp.tile(real(a), 32)
    for w in LISTED:
        h = jax.nn.soft_sign(jnp.dot(h, w, precision="highest"))
    return h[:3]


def many_systems(a, b, n):
    """In a region on the CPU, this gets a kernel."""
    entries = (jnp.arange(4096 * 64) % 61).reshape(-1, 8, 8) / 2000
    scale = jax.nn.soft_sign(real(a).sum())
    return jnp.linalg.inv(jnp.eye(8) + scale * entries)[:, 0, :3].mean(0)


def few_rows(a, b, n):
    """So does this, which reads a table of bytes as it is."""
    h = jnp.tile(jax.nn.soft_sign(real(a)), 128)
    return jnp.dot(h, jnp.asarray(BYTES) * np.float32(1e-3), precision="highest")[:3]


OPERATIONS = {
    "add": lambda a, b, n: (real(a) + real(b)) / 2,
    "multiply": lambda a, b, n: real(a) * real(b) / (1 + real(b) ** 2),
    "same": lambda a, b, n: a,
    "layout": lambda a, b, n: jnp.broadcast_to(a, (2, 3)).T.reshape(2, 3)[1],
    "reduce": lambda a, b, n: jnp.full(3, real(a).mean()),
    "where": lambda a, b, n: jnp.where(n > 1, real(a), real(b)),
    "stop": lambda a, b, n: lax.stop_gradient(a),
    "solve": lambda a, b, n: jnp.linalg.solve(jnp.eye(3) + jnp.outer(real(a), real(a)), real(b)),
    "batch": lambda a, b, n: jax.vmap(OPERATIONS["solve"], (0, None, None))(
        jnp.stack([real(a), real(b), real(a) / 2]), b, n
    ).mean(0),
    "int": lambda a, b, n: n * 3 % 4,
    "bool": lambda a, b, n: n % 2 == 0,
    "bfloat16": lambda a, b, n: n.astype(jnp.bfloat16) / 2,
    "complex": lambda a, b, n: lax.complex(real(a), real(b)) * (0.6 + 0.8j),
    "weak": lambda a, b, n: jnp.full(3, 0.5),
    "constant": lambda a, b, n: real(a) * np.array([1, -0.5, 0.25], np.float32),
    "table": lambda a, b, n: jnp.asarray(TABLE)[n[0] * 999] * real(a),
    "of table": lambda a, b, n: jnp.cumsum(TABLE, 1)[n[1] * 777] / 3,
    "random": lambda a, b, n: jax.random.uniform(jax.random.fold_in(jax.random.key(0), n[0]), (3,)),
    "keys": lambda a, b, n: jax.random.split(jax.random.fold_in(jax.random.key(0), n[1]), 3),
    "pinned": through_pinned_memory,
    "ref": with_ref,
}
OVER_BUDGET = {"layers": through_layers, "list": through_a_list, "beside": few_rows}
LARGE = OVER_BUDGET | {"kernel": many_systems, "few rows": few_rows}
"""These are slow, so a program has at most one."""

_index, _device = st.integers(0, 4), st.integers(0, 2)
_leaves = st.one_of(
    st.tuples(st.just("mark"), _index),
    st.tuples(st.just("operation"), st.sampled_from(list(OPERATIONS)), _index, _index),
    st.tuples(st.sampled_from(["effect", "nojit", "transfer"]), _index),
)


def blocks(depth):
    if not depth:
        return st.lists(_leaves, max_size=3)
    body = blocks(depth - 1)
    region = st.tuples(
        st.sampled_from(["block", "decorator", "scope", "device_jit", "outer_ref", "whole_loop"]),
        _device,
        body,
    )
    nested = st.one_of(
        st.tuples(st.just("scan"), st.integers(0, 3), st.booleans(), body),
        st.tuples(st.just("switch"), body, body),
        st.tuples(st.just("streamed"), st.booleans(), blocks(0)),
        st.tuples(st.sampled_from(["loop", "jit", "checkpoint", "custom_jvp", "custom_vjp"]), body),
    )
    return st.lists(st.one_of(_leaves, region, nested), min_size=1, max_size=3)


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Runs statements. Without `targets` it leaves out every annotation."""

    targets: tuple | None
    log: list
    derivatives: tuple
    """The mode of each derivative that will be taken, innermost first."""
    way: str
    device: int = 0
    depth: int = 0
    in_custom_rule: bool = False

    def run(self, block, values, n):
        values = list(values)
        for kind, *fields in block:
            values += getattr(self, f"_{kind}")(values, n, *fields)
        return values

    def result(self, block, values, n):
        """A block's last two values, joined by this device's marker."""
        *_, a, b = self.run(block, [values[0], *values], n)
        return MARKERS[self.device](real(a) / 2 + real(b))

    def _mark(self, values, n, i):
        return [MARKERS[self.device](real(values[~i % len(values)]))]

    def _operation(self, values, n, name, i, j):
        if name == "ref" and self.in_custom_rule:
            name = "add"  # JAX cannot compile a Ref there.
        return [(OPERATIONS | LARGE)[name](values[~i % len(values)], values[~j % len(values)], n)]

    def _effect(self, values, n, i):
        jax.debug.callback(lambda k: self.log.append((i, int(k))), n[i % 3], ordered=True)
        return []

    def _nojit(self, values, n, i):
        x = real(values[~i % len(values)])
        # A callback cannot use the accelerator that calls it.
        refused = self.depth and self.device == 0 and self.way != "devplace.jit"
        if self.targets is None or refused or self.derivatives not in ((), ("reverse",)):
            return [x[::-1]]
        flip = devplace.nojit(
            lambda x: np.asarray(x)[::-1],
            result=lambda x: x,
            vjp=lambda args, out, cotangent: (np.asarray(cotangent)[::-1],),
        )
        return [flip(x)]

    def _transfer(self, values, n, i):
        x, device = values[~i % len(values)], 1 + i % 2
        if self.way != "devplace.jit":
            return [x]
        move = (lambda x, d: devplace.transfer(x, self.targets[d])) if self.targets else _stay
        # Outside a region, work follows the transfer.
        return [move(MARKERS[self.device if self.depth else device](real(move(x, device))), 0)]

    def _on(self, device, **options):
        inner = dataclasses.replace(self, device=device, depth=self.depth + 1)
        return inner, self.targets and devplace.on(self.targets[device], **options)

    def _block(self, values, n, device, body, **options):
        inner, on = self._on(device, **options)
        with on or contextlib.nullcontext(), jax.named_scope(f"level{self.depth}"):
            return inner.run([*body, ("mark", 0)], values, n)[len(values) :]

    def _scope(self, values, n, device, body):
        return self._block(values, n, device, body, only=f"level{self.depth}")

    def _decorator(self, values, n, device, body):
        inner, on = self._on(device)
        return [(on or (lambda f: f))(lambda xs: inner.result(body, xs, n))(values)]

    def _device_jit(self, values, n, device, body):
        inner, on = self._on(device)
        jit = devplace.jit(device=self.targets[device]) if on else jax.jit
        f = jit(lambda x: inner.result(body, [*values, x], n))
        # Outermost, `device=` would be the home and commit the result there, as in `jax.jit`.
        return [(devplace.jit(f) if on and self.way == "eager" else f)(values[-1])]

    def _outer_ref(self, values, n, device, body):
        """A region reads and writes a Ref from outside, which is overwritten afterwards."""
        if self.in_custom_rule:
            return self._block(values, n, device, body)
        inner, on = self._on(device)
        ref = jax.new_ref(real(values[-1]))
        with on or contextlib.nullcontext():
            before = ref[...]
            ref[...] = MARKERS[device](before)
            after = inner.result(body, [*values, ref[...]], n)
        ref[...] += 1
        return [before, after, ref[...]]

    def _whole_loop(self, values, n, device, body):
        """A loop whose whole body is a region, its counter included."""
        inner, on = self._on(device)
        step = (on or (lambda f: f))(lambda s: (s[0] + 1, inner.result(body, [*values, s[1]], n)))
        start = jnp.int32(0), real(values[-1])
        if "reverse" in self.derivatives:
            return [lax.scan(lambda s, _: (step(s), None), start, length=2)[0][1]]
        return [lax.while_loop(lambda s: s[0] < n[0] % 3, step, start)[1]]

    def _scan(self, values, n, length, reverse, body):
        def step(carry, x):
            return self.result(body, [*values, x, carry], n), carry

        xs = jnp.outer(jnp.arange(length), real(values[0]))
        carry, ys = lax.scan(step, real(values[-1]), xs, reverse=reverse)
        return [ys.sum(0), carry]

    def _streamed(self, values, n, reverse, body):
        """A step of training, with the layers and their update on the CPU."""
        if self.depth or self.way != "devplace.jit" or self.in_custom_rule:
            return self._scan(values, n, 3, reverse, body)
        move = (lambda x, d: devplace.transfer(x, self.targets[d])) if self.targets else _stay
        inner = dataclasses.replace(self, derivatives=("reverse", *self.derivatives))
        *_, a, b = map(real, [values[0], *values])

        def loss(layers, b):
            def step(h, w):
                w = move(w, 0)
                return h * inner.result(body, [*values, h * w, w], n), None

            return lax.scan(step, b, layers, reverse=reverse)[0].sum()

        layers, moment = move(jnp.outer(b, a), 1), move(jnp.outer(a, b), 1)
        (gradient, b), on = jax.grad(loss, (0, 1))(layers, b), self._on(1)[1]
        with on or contextlib.nullcontext():
            moment = 0.9 * moment + gradient
            results = [(layers - MARKERS[1](moment)).sum(0), moment[1]]
        return [b, *(move(x, 0) for x in results)]

    def _loop(self, values, n, body):
        trips = 2 if "reverse" in self.derivatives else n[0] % 3
        return [
            lax.fori_loop(
                0, trips, lambda i, x: self.result(body, [*values, x], n + i), real(values[-1])
            )
        ]

    def _switch(self, values, n, *arms):
        arms = [lambda arm=arm: self.result(arm, values, n) for arm in arms]
        return [lax.switch(n[2] % 3, [*arms, lambda: real(values[-1])])]

    def _jit(self, values, n, body):
        return [jax.jit(lambda x: self.result(body, [*values, x], n))(values[-1])]

    def _checkpoint(self, values, n, body):
        return [jax.checkpoint(lambda x: self.result(body, [*values, x], n))(values[-1])]

    def _custom_jvp(self, values, n, body):
        inner = dataclasses.replace(self, in_custom_rule=True)
        f = jax.custom_jvp(lambda x, n: inner.result(body, [x], n))
        f.defjvp(lambda xs, ts: (f(*xs), ts[0] * MARKERS[self.device](xs[0])))
        return [f(real(values[-1]), n)]

    def _custom_vjp(self, values, n, body):
        if self.derivatives[:1] == ("forward",):
            return self._custom_jvp(values, n, body)
        inner = dataclasses.replace(self, in_custom_rule=True)
        f = jax.custom_vjp(lambda x, n: inner.result(body, [x], n))
        f.defvjp(
            lambda x, n: (inner.result(body, [x], n), x),
            lambda x, cotangent: (cotangent * MARKERS[self.device](x), None),
        )
        return [f(real(values[-1]), n)]


def _linearized(f, x):
    y, push = jax.linearize(f, x)
    return y + push(x + 1)


def _batched(f, x, n):
    return jax.vmap(f)(jnp.stack([x, x / 2]), jnp.stack([n, n + 1])).sum(0)


TRANSFORMATIONS = {
    "grad": ("reverse", lambda f, x, n: jax.grad(lambda x: (f(x, n) ** 2).sum())(x)),
    "jacrev": ("reverse", lambda f, x, n: jax.jacrev(f)(x, n).sum(0)),
    "jvp": ("forward", lambda f, x, n: sum(jax.jvp(lambda x: f(x, n), (x,), (x + 1,)))),
    "jacfwd": ("forward", lambda f, x, n: jax.jacfwd(f)(x, n).sum(0)),
    "linearize": ("forward", lambda f, x, n: _linearized(lambda x: f(x, n), x)),
    "vmap": (None, _batched),
    "vmap of x": (None, lambda f, x, n: jax.vmap(f, (1, None))(jnp.stack([x, -x], 1), n)[1]),
    "checkpoint": (None, lambda f, x, n: jax.checkpoint(f)(x, n)),
}

WAYS = {
    "devplace.jit": devplace.jit,
    "jax.jit": jax.jit,
    "eager": lambda f: f,
    "jax.jit of devplace.jit": lambda f: jax.jit(devplace.jit(f)),
}


def _ahead(f, **options):
    return lambda *args: devplace.jit(f, **options).lower(*args).compile()(*args)


def _orchestrated(f, max_bytes, **options):
    return devplace.orchestrate(jax.jit(f, **options), max_bytes=max_bytes)


BUDGETED = {"jit": devplace.jit, "orchestrate": _orchestrated, "ahead": _ahead}
"""Each takes the place of `devplace.jit`."""


@dataclasses.dataclass(frozen=True)
class Case:
    block: list
    inside: list
    """The transformations inside the way of calling."""
    way: str
    outside: list
    donates: bool = False
    budgeted: str | None = None
    max_bytes: int | str = BUDGET
    is_beside: bool = False
    """Whether the speeds are such that a product with few rows is quicker beside its weights."""

    def function(self, targets, log):
        """A function of three floats and three integers."""
        modes = (TRANSFORMATIONS[name][0] for name in (*self.inside, *self.outside))
        interpreter = Interpreter(targets, log, tuple(filter(None, modes)), self.way)

        def f(x, n):
            return interpreter.run(self.block, [x], n)[-3:]

        way = WAYS[self.way] if targets or self.way == "eager" else jax.jit
        if targets and self.way == "devplace.jit":
            budget = {"max_bytes": self.max_bytes} if self.budgeted else {}
            donated = (0, 1) if self.donates else ()
            way = functools.partial(
                BUDGETED[self.budgeted or "jit"], donate_argnums=donated, **budget
            )
        return _transformed(way(_transformed(f, self.inside)), self.outside)


def _transformed(f, names):
    for name in names:

        def f(x, n, f=f, transformation=TRANSFORMATIONS[name][1]):
            return [transformation(lambda x, n: sum(map(real, f(x, n))), x, n)]

    return f


@st.composite
def cases(draw, depth=3, transformations=3, extra=st.just([])):  # noqa: B008
    region = st.tuples(st.just("block"), st.integers(1, 2), blocks(0))
    large = draw(st.sampled_from([None, None, None, *LARGE]))
    heavy = [("operation", large, 0, 1)] if large else []
    if large in ("kernel", "few rows"):
        heavy = [("block", 1, heavy)]
    elif large:
        holder = draw(st.sampled_from([None, "loop", "jit", "checkpoint", "custom_vjp"]))
        heavy = [(holder, heavy)] if holder else heavy
    block = draw(st.permutations([draw(region), *draw(extra), *draw(blocks(depth))]))
    late = len(block) - draw(st.integers(0, 1))  # Early results are mostly dead code.
    block[late:late] = heavy
    stack = draw(st.lists(st.sampled_from(list(TRANSFORMATIONS)), max_size=transformations))
    cut, way = draw(st.integers(0, len(stack))), draw(st.sampled_from(list(WAYS)))
    budgeted = draw(st.sampled_from([*BUDGETED] if large in OVER_BUDGET else [None, *BUDGETED]))
    if large in OVER_BUDGET:
        way = "devplace.jit"
    if budgeted == "ahead":
        cut = len(stack)  # What is compiled cannot be transformed.
    return Case(
        block,
        stack[:cut],
        way,
        stack[cut:],
        draw(st.booleans()),
        budgeted,
        is_beside=large == "beside",
    )
