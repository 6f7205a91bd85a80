"""Each pass in `_split/tune` only saves time or memory: switched off, it changes no value."""

import pathlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_same, away, normal

import devplace
from devplace._compat import lowering
from devplace._run.compile.executables import Options
from devplace._run.execute import lanes
from devplace._run.execute.orchestrator import Loader
from devplace._split import split, tune
from devplace._split.cut import schedule, segments
from devplace._split.place import assign
from devplace._split.tune import hazards, overlap

TABLE = np.random.default_rng(0).random((100, 100), np.float32)
on_cpu = devplace.on("cpu")


def layer(h, w):
    return jnp.tanh(h @ devplace.transfer(w, "home"))


def scanned(ws, h, layer=layer):
    return lax.scan(lambda h, w: (layer(h, w), None), h, ws)[0].sum()


def scan_step(x):
    ws = devplace.transfer(jnp.stack([x, -x, x.T]) / 12, "cpu")
    return on_cpu(jnp.subtract)(ws, jax.grad(scanned)(ws, x))


def list_step(x):
    def loss(ws):
        return layer(layer(layer(jnp.tile(x, (4, 1)), ws[0]), ws[1]), ws[2]).sum()

    return [on_cpu(jnp.log1p)(g * g) for g in jax.grad(loss)(devplace.transfer([x / 9] * 3, "cpu"))]


def parked_gradient(x):
    parked = devplace.on("home", residuals="cpu")(layer)
    return jax.grad(scanned, 1)(jnp.stack([x, -x, x.T]) / 12, x, parked)


def many_scales(x):
    for scale in (0.1, 0.2, 0.3, 0.4, 0.5):
        x = jnp.tanh(on_cpu(lambda x, scale=scale: x * scale)(x))
    return x


def two_products(x):
    x = jnp.tile(x, (3, 3))
    return on_cpu(jnp.matmul)(x, x), x @ x.T


def small_svds(x):
    return on_cpu(jnp.linalg.svdvals)(x.reshape(4, 64, 64))


# For each pass: where it is called, what does nothing in its place, and a program that it changes.
SWITCHES = {
    "bundle": (schedule, "bundle", lambda items, _: items, lambda x: [*map(away, abs(x[:6]))]),
    "fold": (assign, "fold_updates", lambda graph: graph, scan_step),
    "hazards": (hazards, "pooled_calls", lambda segment: 0, small_svds),
    "hoist": (split, "hoist", lambda g, _: ((), g), lambda x: away(TABLE).T * x[0, 0]),
    "overlap": (overlap, "overlaps", lambda *_: False, two_products),
    "recompute": (
        segments,
        "recomputed",
        lambda *_: {},
        jax.grad(lambda x: away(jax.nn.gelu(x @ x).sum() ** 2)),
    ),
    "scalars": (schedule, "share_scalars", lambda items: items, many_scales),
    "row_lists": (schedule, "as_row_lists", lambda graph: graph, parked_gradient),
    "updates": (schedule, "start_updates_early", lambda nodes, _: nodes, list_step),
}


def test_every_pass_has_a_switch():
    files = pathlib.Path(tune.__file__).parent.glob("[a-z]*.py")
    assert {path.stem for path in files} == set(SWITCHES)


@pytest.mark.parametrize("name", SWITCHES)
def test_a_pass_changes_how_a_program_runs_and_not_its_values(name, monkeypatch, xla):
    *switch, program = SWITCHES[name]
    monkeypatch.setattr(lowering, "BATCHES_CAN_DEADLOCK", True)  # As on older JAX.

    def run(x):
        xla.forget()
        f = devplace.jit(program)
        with mock.patch.object(lanes, "_Task", wraps=lanes._Task) as on_lanes:
            values = f(x)
        loader = Loader(f.plan(x), Options())
        kinds = [type(executable) for executable in loader.parts()]
        return values, (str(loader.plan), sorted(t for _, t in xla.modules), on_lanes.called, kinds)

    x = normal(128, 128)
    want, tuned = run(x)
    monkeypatch.setattr(*switch)
    got, plain = run(x)
    assert tuned != plain
    assert_same(got, want)
