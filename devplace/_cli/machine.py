"""What this machine has."""

import os
import pathlib
import platform

import jax

import devplace
from devplace._core import host_memory, sites, targets
from devplace._format.words import short_bytes
from devplace._report import display
from devplace._run.move import bandwidth, calibration


def _first_line(path: str, prefix: str = "") -> str:
    try:
        lines = pathlib.Path(path).read_text().splitlines()
    except OSError:
        return ""
    return next((line for line in lines if line.startswith(prefix)), "")


def cpu_name() -> str:
    model = _first_line("/proc/cpuinfo", "model name").partition(":")[2].strip()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{model or platform.machine()}, {cores} cores"


def memory_of(device: jax.Device) -> int | None:
    """The bytes that a device can hold, if that is known."""
    if device.device_kind != "cpu":  # The stand-in says that it is a GPU, but is of this kind.
        return (device.memory_stats() or {}).get("bytes_limit")
    return host_memory.total()


def facts() -> dict[str, str | bool]:
    """The hardware and versions that belong with any measurement."""
    return {
        "accelerator": "stand-in (a second CPU client)"
        if display.is_stand_in()
        else jax.devices()[0].device_kind,
        "stand_in": display.is_stand_in(),
        "cpu": cpu_name(),
        "devplace": devplace.__version__,
        "jax": jax.__version__,
        "python": platform.python_version(),
    }


def link_facts() -> dict[str, float]:
    """The speed of the link to the default device, each way."""
    speed = bandwidth.speed(sites.default())
    return {"upload_bytes_per_second": speed.upload, "download_bytes_per_second": speed.download}


def measure() -> None:
    """Measure the link, and with it the speeds by which plans are priced, which are remembered."""
    bandwidth.speed(sites.default())
    calibration.measure(sites.default())


def link_summary() -> str:
    up, down = map(short_bytes, bandwidth.speed(sites.default()))
    whose = "The stand-in's link" if display.is_stand_in() else "The link"
    return display.paragraph(f"{whose} moves {up}/s from the CPU, and {down}/s to it.")


def summary() -> str:
    found = facts()
    return display.paragraph(f"{found['accelerator']}; {found['cpu']}; JAX {found['jax']}")


def print_devices() -> None:
    rows = []
    for site in targets.local_sites():
        (device,) = site.devices
        memory = memory_of(device)
        kind = cpu_name() if device.device_kind == "cpu" else device.device_kind
        default = "default" if site == sites.default() else ""
        rows.append([site.name, kind, short_bytes(memory) if memory else "", default])
    print(display.table(["target", "device", "memory", ""], rows, [2]))
    print(f"\ndevplace {devplace.__version__}, JAX {jax.__version__}")
    if sites.default().is_cpu:
        print(f"\n{display.paragraph(targets.gpu_advice())}")
