import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import LOG1P, TANH, X, assert_same, away, callbacks, everywhere, python, refused, total

import devplace
from devplace._compat.arrays import private_cpu
from devplace.testing import assert_runs_on


@everywhere
def test_the_first_alternative_that_exists_is_taken(run, xla):
    run(lambda x: jnp.tanh(devplace.on("gpu:99 | TPU|cpu|gpu")(jnp.log1p)(x)))(X)
    assert xla.on_cpu() and xla.at_home()


def test_bad_alternatives():
    with refused(r"malformed.*gpu:1\|gpu\|cpu"):
        devplace.on("gpu||cpu")
    with refused(r"no device 'tpu\|cpu:9'"):
        devplace.transfer(X, "tpu|cpu:9")


@everywhere
def test_home_inside_another_region(run, xla, cpu, cpu1):
    @devplace.on("cpu:0")
    def f(x):
        return jnp.log1p(devplace.on("home")(jnp.tanh)(x * x))

    run(jax.value_and_grad(total(f)))(X)
    assert xla.on_cpu() and xla.at_home()
    if run is not jax.jit:
        xla.forget()
        assert run(f)(jax.device_put(X, cpu1)).device == cpu1
        assert (xla.where(TANH), xla.where(LOG1P)) == ({cpu1}, {cpu})


def test_home_in_transfers_jit_and_assertions(home, cpu):
    def there_and_back(x):
        return jnp.tanh(devplace.transfer(jnp.log1p(devplace.transfer(x, "cpu")), "home"))

    f = devplace.jit(there_and_back, device="home")
    assert there_and_back(X).device == f(X).device == home
    assert_runs_on(devplace.jit(there_and_back).plan(X), "tanh", "home")
    with pytest.raises(AssertionError, match="runs on cpu:0"):
        assert_runs_on(devplace.jit(there_and_back).plan(X), "log1p", "home")


@everywhere
def test_override_renames_once_and_is_part_of_the_caches(run, xla, home, cpu, cpu1):
    f = run(lambda x: devplace.on("tpu|cpu:1")(jnp.tanh)(away(x)))
    f(X)
    xla.modules.clear()
    with devplace.override({" CPU": "cpu:1"}), devplace.override({"cpu:1": "home"}):
        f(X)
    assert xla.at_home() and xla.on_cpu()
    assert xla.where(LOG1P) == {private_cpu() if run is jax.jit else cpu1}


def test_what_is_overridden_to_home_needs_no_callback_and_exports():
    f = jax.grad(total(lambda x: away(devplace.transfer(x, "cpu"))))
    with devplace.override({"cpu": "home"}):
        assert callbacks(f, X) == 0
        assert_same(jax.export.export(jax.jit(f))(X).call(X), 1 / (1 + X))
        assert 'on("cpu"), overridden to "home"' in devplace.jit(away).plan(X).explain()


def test_the_environment_overrides(monkeypatch, home, cpu1):
    monkeypatch.setenv("DEVPLACE_OVERRIDE", " CPU = cpu:1, cpu:1=home,")
    assert [devplace.transfer(X, t).device for t in ("cpu", "cpu:1")] == [cpu1, home]
    monkeypatch.setenv("DEVPLACE_OVERRIDE", "cpu:home")
    with refused("DEVPLACE_OVERRIDE holds 'cpu:home'.*cpu=home"):
        away(X)


@pytest.mark.parametrize("bad", ["cpu=home", {"cpu": 3}, {"cpu": ""}, {"cpu=home": "gpu"}])
def test_a_malformed_override(bad):
    with refused('"cpu"'):
        devplace.override(bad)


def test_an_eager_transfer_to_a_sharding():
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")), "i"), jax.P("i"))
    assert devplace.transfer(jnp.asarray(X), rows).sharding == rows
    stacked = jax.vmap(lambda x: devplace.transfer(x, rows))(jnp.ones((3, 4)))
    assert stacked.sharding.spec == jax.P(None, "i")
    with refused(r"tree\[0\] has shape \(3,\)"):
        devplace.transfer([X[:3]], rows)
    with refused("pass its mesh"):
        devplace.on(rows)


def test_device_put_to_a_mesh_of_one_cpu_is_a_transfer(xla, cpu):
    there = jax.NamedSharding(jax.sharding.Mesh(np.array([cpu]), "i"), jax.P())
    f = devplace.jit(lambda x: jnp.log1p(jax.device_put(jnp.tanh(x), there)))
    assert f(X).devices() == {cpu} and xla.on_cpu() and xla.at_home()


@pytest.mark.parametrize("wrong, right", [("gup", "gpu"), ("cudaa:1", "cuda"), ("hom", "home")])
def test_a_misspelt_alternative_warns(wrong, right):
    with pytest.warns(UserWarning, match=f"Is it '{right}'") as caught:
        devplace.on(f"{wrong}|cpu")
    assert [warning.filename for warning in caught] == [__file__]
    devplace.on("xpu|neuron|mps|cpu")  # Warnings are errors in these tests.


def test_an_override_matches_the_device_and_not_its_spelling(home, cpu, cpu1):
    def where(target):
        return devplace.jit(devplace.on(target)(jnp.sin)).plan(X).segments[0].device

    for old in ("cpu", "cpu:0", cpu):
        with devplace.override({old: "home"}):
            assert {*map(where, ("cpu", "CPU:0", cpu, "tpu|cpu:0"))} == {home}
            assert where("cpu:1") == cpu1
    with devplace.override({"cpu": "home", "cpu:0": "home", "tpu:0": "cpu", "gpu": "cpu"}):
        assert (where("tpu"), where(home), where("default")) == (cpu, cpu, home)
        with devplace.override({"cpu": "cpu:1"}):
            assert where("cpu:0") == cpu1


@pytest.mark.slow
def test_gpu_finds_a_backend_that_is_called_mps():
    code = """
    import jax, jax.extend.backend, devplace
    from jax._src.lib import xla_client
    client = xla_client.make_cpu_client()
    jax.extend.backend.register_backend_factory("mps", lambda: client)
    jax.config.update("jax_platforms", "mps,cpu")
    print(devplace.transfer(1.0, "gpu").device.client is client)
    """
    assert python(code).strip() == "True"
