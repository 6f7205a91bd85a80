"""Choosing between a real accelerator and the stand-in, for the commands, tests and benchmarks."""

import contextlib
import logging
import os
import shutil
import subprocess
from collections.abc import Iterator

import jax
import jax.extend.backend

import devplace
from devplace._compat import arrays, standin

STAND_IN = "DEVPLACE_STAND_IN"


class NoAccelerator(devplace.PlacementError):
    """JAX cannot use this machine's GPU. No line of the user's is at fault."""


def ensure_accelerator(devices: int = 2) -> None:
    """Use the real accelerator, or a stand-in with this many devices on a machine without one.

    Where there is a GPU that JAX cannot use, its owner would take the stand-in's results for the
    GPU's. So that is an error, unless DEVPLACE_STAND_IN=1 asks for the stand-in.
    """
    if standin.is_installed():
        return
    if not _is_stand_in_wanted():
        with _logged_failures() as failures:
            try:
                if jax.default_backend() != "cpu":
                    return
            except (RuntimeError, AssertionError) as failure:  # JAX asserts that one started.
                raise _unusable(
                    "JAX cannot start.", [*failures, str(failure) or "No GPU was found"]
                ) from failure
        if driver := _nvidia_driver():
            errors = [why for name, why in arrays.backend_errors().items() if name == "cuda"]
            raise _unusable(f"JAX cannot use this machine's GPU ({driver}).", failures + errors)
    if standin.is_too_late():
        jax.extend.backend.clear_backends()
    devplace.testing.simulate_accelerator(devices, like="cuda")


def _is_stand_in_wanted() -> bool:
    value = os.environ.get(STAND_IN, "")
    if value.strip().lower() not in ("", "0", "1", "false", "true"):
        raise NoAccelerator(f"{STAND_IN} must be 1 or 0, but it is {value!r}.")
    return value.strip().lower() in ("1", "true")


def _nvidia_driver() -> str | None:
    """What `nvidia-smi` says of the first GPU, or of its own failure; None without a driver."""
    if not shutil.which("nvidia-smi"):
        return None
    try:
        done = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, errors="replace", timeout=20
        )
    except (OSError, subprocess.TimeoutExpired) as failure:
        return f"nvidia-smi: {failure}"
    said = (done.stdout + done.stderr).strip().partition("\n")[0].partition(" (UUID")[0]
    return f"nvidia-smi: {said or 'no output'}"


@contextlib.contextmanager
def _logged_failures() -> Iterator[list[str]]:
    """The exceptions that JAX logs meanwhile. It keeps no other record of a plugin that fails."""
    failures: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.exc_info:
                failures.append(f"{record.getMessage()}: {record.exc_info[1]}")

    logger, collector = logging.getLogger("jax"), Collector()
    logger.addHandler(collector)
    try:
        yield failures
    finally:
        logger.removeHandler(collector)


def _unusable(problem: str, failures: list[str]) -> NoAccelerator:
    platforms = jax.config.jax_platforms
    if platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        cause = f"JAX_PLATFORMS={platforms} leaves the GPU out: unset it."
    elif failures:
        cause = " ".join(f"{failure.strip().rstrip('.')}." for failure in failures)
    else:
        cause = (
            'Install its CUDA plugin with `pip install "jax[cuda13]"` (or cuda12), and check that'
            " CUDA_VISIBLE_DEVICES leaves it a GPU."
        )
    return NoAccelerator(
        f"{problem} {cause} To go on with a stand-in, which is a second CPU, set {STAND_IN}=1."
    )
