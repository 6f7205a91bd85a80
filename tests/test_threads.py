"""No thread works on after its call, and the threads keep to the limits that the process has."""

import atexit
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import in_child, refused

import devplace
from devplace._core import cores
from devplace._run.execute import workers


def heavy(x):
    return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: c + 1, x)


def beside(callback):
    """A function whose two branches get lanes. The one on the CPU calls Python."""
    away = devplace.on("cpu")(lambda x: jax.pure_callback(callback, x, heavy(x)))
    return devplace.jit(lambda x: heavy(x) + away(x))


def interrupt_the_caller():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def interrupted_once_then_twice():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    presses, left = [], threading.Event()

    def callback(x):
        for press in range(presses.pop() if presses else 0):
            time.sleep(0.2)
            interrupt_the_caller()
            left.wait(60 if press else 0.2)
            time.sleep(0.2)
            print("worked", flush=True)
        return np.asarray(x)

    f, x = beside(callback), jnp.zeros(1)
    for count in (0, 1, 0, 2):
        presses.append(count)
        try:
            print(f(x), flush=True)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
    left.set()


@pytest.mark.slow
def test_ctrl_c_waits_for_the_lanes_and_a_second_leaves_the_wait_to_the_exit():
    once, twice = ["worked", "interrupted"], ["worked", "interrupted", "worked"]
    assert in_child(interrupted_once_then_twice).split() == ["[6.]", *once, "[6.]", *twice]


def test_an_error_waits_for_work_that_has_begun():
    begun, log = threading.Event(), []

    def work():
        begun.set()
        time.sleep(0.05)
        log.append("ended")

    with pytest.raises(KeyError), workers.Team() as team:
        team.start(work)
        begun.wait(60)
        raise KeyError
    assert log == ["ended"]


def first_calls_at_exit():
    batch = np.ones((2048, 8, 8), np.float32)
    atexit.register(lambda: print(beside(np.asarray)(jnp.zeros(1))))
    factor = devplace.jit(devplace.on("cpu")(lambda x: jnp.linalg.qr(x, "r")))
    atexit.register(lambda: print(len(factor(batch))))


def test_compiling_lanes_and_kernels_work_in_an_exit_handler():
    assert in_child(first_calls_at_exit).split() == ["2048", "[6.]"]


@pytest.mark.parametrize("ours, xlas, want", [("", "3", 3), ("2", "3", 2), ("", "99", 8)])
def test_the_threads_keep_to_xlas_limit(monkeypatch, ours, xlas, want):
    monkeypatch.setattr(cores, "available", lambda: 8)
    monkeypatch.setenv("DEVPLACE_THREADS", ours)
    monkeypatch.setenv("PJRT_NPROC", xlas)
    assert cores.threads() == want


@pytest.mark.parametrize("bad", ["0", "two", "-1", "1.5"])
def test_a_bad_number_of_threads_is_refused(monkeypatch, bad):
    monkeypatch.setenv("DEVPLACE_THREADS", bad)
    with refused("DEVPLACE_THREADS must be a positive whole number"):
        cores.threads()


@pytest.mark.parametrize(
    "files, want",
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_the_cores_keep_to_a_containers_quota(monkeypatch, tmp_path, files, want):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    assert cores.available.__wrapped__() == want
