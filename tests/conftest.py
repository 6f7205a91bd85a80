"""The default backend is a real GPU where there is one, and the CUDA-like stand-in otherwise.

DEVPLACE_STAND_IN=1 chooses the stand-in on any machine, and DEVPLACE_TEST_DEVICES=1 gives it one
device, as most machines with a GPU have.

In most tests `log1p` marks work that must run on the CPU, and `tanh` work that must stay home.
"""

import collections
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The same plans on any machine, with products too slow on the CPU to leave home.
os.environ.setdefault(
    "DEVPLACE_SPEEDS",
    "link=25e9,latency=2e-4,home_flops=50e12,home_memory=900e9,cpu_flops=1e6,cpu_memory=60e9",
)

import hypothesis
import jax
import pytest
import support

from devplace._cli.accelerator import NoAccelerator, ensure_accelerator
from devplace._kernels import limits

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_matmul_precision", "highest")
try:
    ensure_accelerator(int(os.environ.get("DEVPLACE_TEST_DEVICES", "2")))
    obstacle = None
except NoAccelerator as failure:
    obstacle = str(failure)
support.verify_every_plan()
support.share_executables()
support.leave_overheads_out_of_peaks()

# It needs the CUDA plugin, so it runs only when it is named, as by `make test-h100`.
collect_ignore = ["test_h100.py"]

patient = hypothesis.settings(
    deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.register_profile("thorough", patient, max_examples=250, derandomize=False)
# Shrinking a failing program takes minutes, so only the thorough profile does it.
hypothesis.settings.register_profile(
    "quick", patient, max_examples=10, derandomize=True, phases=["explicit", "generate"]
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run every Nth test")


def pytest_configure(config):
    if obstacle:
        raise pytest.UsageError(obstacle)
    if config.getoption("every") < 1:
        raise pytest.UsageError("--every must be 1 or more.")


def pytest_itemcollected(item):
    if marker := item.get_closest_marker("quick_every"):
        if _cases[item.function] % marker.args[0]:
            item.add_marker(pytest.mark.slow)
        _cases[item.function] += 1


_cases = collections.Counter()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    step = config.getoption("every")
    config.hook.pytest_deselected(items=[item for i, item in enumerate(items) if i % step])
    items[:] = items[::step]


@pytest.fixture
def xla():
    with support.Compilations() as seen:
        yield seen


@pytest.fixture
def home():
    return jax.devices()[0]


@pytest.fixture
def cpu():
    return jax.devices("cpu")[0]


@pytest.fixture
def cpu1():
    return jax.devices("cpu")[1]


@pytest.fixture(scope="module")
def light_batches_too():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "FEWEST_FLOPS", 0)
        jax.clear_caches()
        yield
    jax.clear_caches()
