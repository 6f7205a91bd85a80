"""Targets, such as `"cpu"` or `"gpu:1"`: how users name a site.

check("gpu:1|cpu")      # When the annotation is written. No backend starts.
resolve("gpu:1|cpu")    # When it is used: the second GPU's site, or else the CPU's.
"""

import contextlib
import difflib
import functools
import re
import shutil
import warnings
from collections.abc import Hashable, Iterator
from typing import TypeAlias

import jax

from devplace._compat import arrays, standin, traces
from devplace._compat.types import Device, Mesh
from devplace._core import sites
from devplace._core.errors import Source, error
from devplace._core.sites import GPU_BACKENDS, HOME, Site

Target: TypeAlias = str | Device | Mesh

FORM = 'a target is written as "cpu", "gpu:1" or "home", and alternatives as "gpu:1|gpu|cpu"'
_NAME = re.compile(r"([a-z_]\w*)(?::([0-9]+))?", re.ASCII)
_USUAL = {"cpu", "gpu", "tpu", "metal", "home", "default", *GPU_BACKENDS}


def check(target: object) -> None:
    """Refuse what can never be a target. This starts no backend."""
    if isinstance(target, str) and "|" in target and not is_well_formed(target):
        raise error(f"{target!r} is malformed: {FORM}.")
    if isinstance(target, str) and "|" in target:
        _warn_of_misspellings(target)
    if isinstance(target, str | jax.Device) or (isinstance(target, Mesh) and not target.empty):
        return
    hint = 'write @devplace.on("cpu")' if callable(target) else 'pass "cpu", "gpu:1" or the like'
    if isinstance(target, jax.sharding.Sharding):
        hint = "only transfer takes a sharding, so pass its mesh"
    raise error(
        f"a target is a string, a jax.Device or a Mesh of devices, but got {target!r}; {hint}."
    )


def _warn_of_misspellings(target: str) -> None:
    """Any name may be a backend on some machine, so one that is missing here is simply skipped."""
    for name in {choice.partition(":")[0] for choice in str(plain(target)).split("|")} - _USUAL:
        near = [usual for usual in _USUAL if sorted(usual) == sorted(name)]
        if near := near or difflib.get_close_matches(name, _USUAL, cutoff=0.8):
            message = f"{name!r} in the target {target!r} is no usual backend. Is it {near[0]!r}?"
            warnings.warn_explicit(message, UserWarning, *Source.here().line)


def plain(target: Target) -> Target:
    """The target in lower case and without spaces."""
    return "".join(target.split()).lower() if isinstance(target, str) else target


def is_well_formed(text: str) -> bool:
    return all(map(_NAME.fullmatch, str(plain(text)).split("|")))


def resolve(target: Target, source: Source | None = None) -> Site:
    """The site that a target names. `"home"` stays `HOME`, until a call says where that is."""
    site = _cached(target) if isinstance(target, str) else None
    if site:
        return site
    check(target)
    if not isinstance(target, str):
        return sites.at(target)
    site = find(target)
    if site is None:
        last = str(plain(target)).rpartition("|")[2]
        raise error(_explain_missing(target, last.partition(":")[0]), source)
    return site


def find(text: str) -> Site | None:
    """The first of a target's alternatives that exists."""
    for name in str(plain(text)).split("|"):
        if name == "home":
            return HOME
        if name == "default":
            return _default()
        parts = _NAME.fullmatch(name)
        devices, index = (_devices_of(parts[1]), int(parts[2] or 0)) if parts else ([], 0)
        if index < len(devices):
            return sites.at(devices[index])
    return None


def identity(target: Target) -> Hashable:
    """What is the same for all spellings of a target, even on a machine that lacks the device.

    `"home"` and `"default"` are roles, which differ from the device that has them at the moment.
    """
    if not isinstance(target, str):
        return sites.at(target)
    text = str(plain(target))
    if "|" in text or text == "default":
        return text
    return _cached(text) or text.removesuffix(":0")


_displaced = jax.make_user_context((None, None))


@contextlib.contextmanager
def working_on(site: Site) -> Iterator[None]:
    """Make a site JAX's default device, though the target `"default"` keeps its meaning."""
    with _displaced((site, _default())), jax.default_device(site.handle):
        yield


def _default() -> Site:
    (imposed, before), site = _displaced.value, sites.default()
    return before if site == imposed else site


@functools.lru_cache(256)
def _cached(text: str) -> Site | None:
    """As `find`, for a good target that always names the same site."""
    is_fixed = is_well_formed(text) and "default" not in str(plain(text))
    return find(text) if is_fixed else None


traces.clear_with_jax(_cached)


def _devices_of(backend: str) -> list[Device]:
    clients = {name.lower(): client for name, client in arrays.backends().items()}
    if standin.is_installed():
        clients.setdefault(standin.like() or "cuda", clients[standin.NAME])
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
