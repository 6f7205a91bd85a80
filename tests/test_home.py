"""Which device is home, when weights wait on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import X, refused

import devplace

FETCHES = {
    "whole": lambda ws, h: h * devplace.transfer(ws, "gpu")[0],
    "to home": lambda ws, h: h * devplace.transfer(ws[1], "home"),
    "device_put": lambda ws, h: h * jax.device_put(jnp.take(ws, 1, axis=0), jax.devices()[0]),
    "scan": lambda ws, h: lax.scan(lambda h, w: (h * devplace.transfer(w, "gpu"), None), h, 2 * ws)[
        0
    ],
    "fori_loop": lambda ws, h: lax.fori_loop(
        0, 2, lambda i, h: h * devplace.transfer(ws[i], "gpu"), h
    ),
}


@pytest.mark.parametrize("fetch", FETCHES.values(), ids=FETCHES)
def test_fetched_weights_do_not_choose_home(fetch, xla):
    def step(ws, moment, x):
        y = fetch(ws, jnp.tanh(x))
        return y, devplace.on("cpu")(jnp.add)(moment, y)

    devplace.jit(step)(*devplace.transfer((np.stack([X, X]), X), "cpu"), X)
    assert xla.at_home()


def test_an_argument_that_is_worked_on_before_its_transfer_chooses_home(xla):
    f = devplace.jit(lambda x: devplace.transfer(jnp.log1p(x) @ x, "gpu"))
    f(devplace.transfer(X, "cpu"))
    assert xla.on_cpu()


def test_peak_bytes_takes_any_target(home, cpu):
    peaks = devplace.jit(lambda x: jnp.tanh(devplace.on("cpu")(jnp.sum)(x))).plan(X).peak_bytes
    assert peaks["gpu"] == peaks["home"] == peaks["cuda:0"] == peaks[home] != peaks[cpu]
    assert peaks["cpu"] == peaks[cpu] > peaks["cpu:1"] == 0
    with refused("no device 'tpu'"):
        peaks["tpu"]


FETCHES = {
    "unused": lambda fetch, w, i, x: (fetch(w), x)[1],
    "a bias": lambda fetch, w, i, x: jax.grad(lambda w: (x + fetch(w)[0]).sum())(w),
    "an index": lambda fetch, w, i, x: x + fetch(w[i]),
    "after a loop": lambda fetch, w, i, x: x + fetch(jax.lax.map(jnp.negative, w)),
}


@pytest.mark.parametrize("form", FETCHES)
def test_home_does_not_depend_on_what_becomes_of_a_fetch(form, home, cpu):
    def f(*args):
        return FETCHES[form](lambda w: devplace.transfer(w, "default"), *args)

    w, i = jax.device_put((np.ones((3, 4), np.float32), 1), cpu)
    plan = devplace.jit(f).plan(w, i if form == "an index" else 1, np.ones(4, np.float32))
    assert plan.home.site.handle == home
