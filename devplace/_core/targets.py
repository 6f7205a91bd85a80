"""Targets, such as `"cpu"` or `"gpu:1"`: how users name a site."""

import difflib
import re
import shutil
from typing import TypeAlias

import jax

from devplace._compat import arrays, standin
from devplace._compat.types import Device
from devplace._core import sites
from devplace._core.errors import Source, error
from devplace._core.sites import GPU_BACKENDS, Site

Target: TypeAlias = str | Device


def check(target: object) -> None:
    """Refuse what can never be a target. This starts no backend."""
    if not isinstance(target, str | jax.Device):
        hint = (
            'write @devplace.on("cpu")' if callable(target) else 'pass "cpu", "gpu:1" or the like'
        )
        raise error(f"a target is a string or a jax.Device, but got {target!r}; {hint}.")


def resolve(target: Target, source: Source | None = None) -> Site:
    check(target)
    if not isinstance(target, str):
        return sites.at(target)
    text = "".join(target.split()).lower()
    if text == "default":
        return sites.default()
    parts = re.fullmatch(r"([a-z_]\w*)(?::([0-9]+))?", text, re.ASCII)
    devices = _devices_of(parts[1]) if parts else []
    index = int(parts[2] or 0) if parts else 0
    if index >= len(devices):
        raise error(_explain_missing(target, text.partition(":")[0]), source)
    return sites.at(devices[index])


def _devices_of(backend: str) -> list[Device]:
    clients = arrays.backends()
    gpus = (*GPU_BACKENDS, standin.NAME) if standin.is_installed() else GPU_BACKENDS
    names = [name for name in (gpus if backend == "gpu" else [backend]) if name in clients]
    return clients[names[0]].local_devices() if names else []


def local_sites() -> list[Site]:
    """The devices of every backend, the default backend's first."""
    found = [sites.at(d) for client in arrays.backends().values() for d in client.local_devices()]
    return sorted(found, key=lambda site: site.platform != sites.default().platform)


def _explain_missing(target: str, backend: str) -> str:
    known = [site.name for site in local_sites()]
    message = f"there is no device {target!r}. The targets here are {', '.join(known)} and default."
    if _devices_of(backend):
        return message
    if backend == "cpu":
        return (
            f"{message} JAX_PLATFORMS={jax.config.jax_platforms} leaves the CPU backend out;"
            f" set JAX_PLATFORMS={jax.config.jax_platforms},cpu."
        )
    if backend in ("gpu", *GPU_BACKENDS):
        return f"{message} {gpu_advice()}"
    near = difflib.get_close_matches(
        backend, {name.partition(":")[0] for name in known} | {"default"}
    )
    return f"{message} Did you mean {near[0]!r}?" if near and backend != "tpu" else message


def gpu_advice() -> str:
    """Why JAX has no GPU, and what to do about it."""
    failures = [why for name, why in arrays.backend_errors().items() if name in GPU_BACKENDS]
    if failures:
        return f"JAX's GPU backend failed to start: {failures[0]}"
    seen = "This machine has an NVIDIA driver, but " if shutil.which("nvidia-smi") else ""
    return (
        f'{seen}JAX sees no GPU. For GPU support run `pip install "jax[cuda13]"` (or cuda12), and'
        " check that JAX_PLATFORMS allows it. To test without a GPU, call"
        " devplace.testing.simulate_accelerator() first."
    )
