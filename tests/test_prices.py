"""`speeds`, the figures that nobody set, and the time of a plan."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import refused

import devplace
from devplace._core import sites
from devplace._core.prices import DESKTOP
from devplace._run.move import calibration

LAYER = 4096 * 4096 * 4
LAYER_FLOPS = 2 * 2048 * 4096**2


def listed(ws, h):
    return functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, h)


def scanned(ws, h):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, ws)[0]


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, "float32")


@pytest.mark.parametrize("model", [listed, scanned])
def test_a_streamed_call_takes_the_longer_of_link_and_work(model, home):
    ws = [shape(4096, 4096)] * 24 if model is listed else shape(24, 4096, 4096)
    f = devplace.jit(model, max_bytes="500MB")
    for link, flops, bound in ((2e9, 50e12, "the link"), (1e11, 1e12, sites.at(home).name)):
        with devplace.speeds(link=link, home_flops=flops, cpu_memory=1e13):
            plan = f.plan(ws, shape(2048, 4096))
        longer = 24 * max(LAYER / link, LAYER_FLOPS / flops)
        assert longer <= plan.seconds <= 1.1 * longer
        assert (plan.speeds.link, plan.bound) == (link, bound) and bound in str(plan)


def test_blocks_add_to_each_other_and_to_the_environment(monkeypatch):
    monkeypatch.setenv("DEVPLACE_SPEEDS", " link = 1e9, latency=0,cpu_flops=5")

    @devplace.speeds(cpu_flops=7, home_memory=8)
    def figures():
        with devplace.speeds(home_memory=9, home_flops=10, cpu_memory=11):
            return devplace.jit(jnp.sin, max_bytes="1MB").plan(1.0).speeds

    assert figures() == (1e9, 0, 10, 7, 9, 11)


def test_figures_that_make_no_sense_are_refused(monkeypatch):
    for bad in (0, -1, "fast", True, float("nan"), float("inf")):
        with refused("speeds got link=.*positive"):
            devplace.speeds(link=bad)
    with refused("no figure 'lnk'"):
        devplace.speeds(lnk=1e9)
    monkeypatch.setenv("DEVPLACE_SPEEDS", "link=25GB")
    with refused("DEVPLACE_SPEEDS got link='25GB'"):
        devplace.jit(jnp.cos, max_bytes="1MB").plan(1.0)


def test_a_machine_is_measured_once_and_remembered(cpu, tmp_path, monkeypatch):
    site, file = sites.at(cpu), tmp_path / "cache" / "speeds.json"
    monkeypatch.setattr(calibration, "_file", lambda _: file)
    monkeypatch.setattr(calibration, "_known", {})
    assert calibration.speeds_of(site, {}, room=1e6) == DESKTOP and not file.exists()
    measured = calibration.speeds_of(site, {})
    assert json.loads(file.read_text()) == measured._asdict() != DESKTOP._asdict()

    monkeypatch.setattr(calibration, "_known", {})
    monkeypatch.setattr(calibration, "measure", lambda _: pytest.fail("it was measured again"))
    assert calibration.speeds_of(site, {"link": 3.0}) == measured._replace(link=3.0)
    for damaged in ("", "[]", '{"link": 1}'):
        monkeypatch.setattr(calibration, "_known", {})
        file.write_text(damaged)
        assert calibration.speeds_of(site, {}, room=0) == DESKTOP
