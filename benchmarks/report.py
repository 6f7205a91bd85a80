"""Run the demo, the tests and the benchmarks, and write what they print to a folder.

For GPU owners. It uses this checkout and the Python that runs it, installs nothing, and goes on
after a failure.
"""

import argparse
import contextlib
import importlib.util
import os
import pathlib
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

ROOT = pathlib.Path(__file__).resolve().parents[1]
GRACE_SECONDS = 8
"""How long a section that is over its limit has to print what it found."""

DESCRIBE_MACHINE = """
import common, jax
from devplace._cli import machine
common.start()
machine.print_devices()
for device in jax.local_devices():
    print(device, "memory_stats:", device.memory_stats())
"""


class Section(NamedTuple):
    arguments: list[str]
    seconds: int
    needs: tuple[str, ...] = ()


def has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def tests(quick: bool) -> list[str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Each worker holds a context on the GPU, so their number is capped.
    workers = min(max((cores or 1) // 2, 2), 8) if has("xdist") else 1
    arguments = "-m pytest -q -rfEs --tb=short -p no:cacheprovider".split()
    arguments += ["-n", str(workers)] * (workers > 1)
    return arguments + ["-m", "not slow", "--every", str(16 // workers)] * quick


def bench(quick: bool, folder: pathlib.Path) -> list[str]:
    sizes = (
        "--op pinv svd eigh eig --shape 4096x7x64 8x48x48"
        if quick
        else "--shape 4096x7x64 256x8x8 8x48x48 1x160x160 1x1024x1024"
    )
    plot = ["--plot", str(folder / "bench.png")] * has("matplotlib")
    return ["-m", "devplace", "bench", *sizes.split(), "--json", str(folder / "bench.json"), *plot]


def sections(quick: bool, folder: pathlib.Path) -> dict[str, Section]:
    """The most telling first. The quick limits, with their grace, add up to under 8 minutes."""
    first = {
        "devices": Section(["-c", DESCRIBE_MACHINE], 30),
        "demo": Section(["-m", "devplace", "demo"], 55),
        "bench": Section(bench(quick, folder), 140),
        "tests": Section(tests(quick), 150, ("pytest", "hypothesis")),
        "memory": Section(["benchmarks/memory.py", *["--once", "MLP"] * quick], 55),
    }
    if quick:
        return first
    return {name: section._replace(seconds=1800) for name, section in first.items()} | {
        "speed": Section(["benchmarks/speed.py"], 1800),
        "kernels": Section(
            ["benchmarks/kernels.py", "float32:", "float64:", "no kernel", "small"], 1800
        ),
        "budget": Section(["benchmarks/budget.py"], 1800),
        "tiles": Section(["benchmarks/tiles.py", "500MB"], 1800),
        "generate": Section(["benchmarks/generate.py"], 1800),
        "parallel": Section(["benchmarks/parallel.py"], 1800),
        "first_call": Section(["benchmarks/first_call.py"], 1800),
        "programs": Section(["benchmarks/programs.py"], 1800),
        "soak": Section(["benchmarks/soak.py", "60"], 1800),
    }


def run(section: Section) -> tuple[str, str]:
    """What a section printed, and what went wrong, if anything."""
    if missing := [module for module in section.needs if not has(module)]:
        return "", f"not run, since it needs {' and '.join(missing)}"
    paths = [str(ROOT), str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        child = subprocess.Popen(
            [sys.executable, *section.arguments],
            cwd=ROOT,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            fault = f"exit status {status}" if (status := child.wait(section.seconds)) else ""
        except subprocess.TimeoutExpired:
            fault = f"stopped after {section.seconds} s"
            child.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_SECONDS)
        finally:
            # The section's own children too, which would keep their share of the GPU.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0)
        return output.read().strip(), fault


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="the sections to run (default: all)")
    parser.add_argument("--quick", action="store_true", help="take under 8 minutes")
    parser.add_argument(
        "--output", type=pathlib.Path, default=ROOT / "report", help="the folder (default: report)"
    )
    options = parser.parse_args(argv)
    folder = options.output.expanduser().resolve()
    known = sections(options.quick, folder)
    if unknown := [name for name in options.sections if name not in known]:
        parser.error(f"there is no section {unknown[0]!r}. Choose from {', '.join(known)}.")
    path, parts, failed = folder / "README.md", ["# devplace report"], False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as failure:
        parser.error(f"cannot write to {folder}: {failure.strerror}. Choose another --output.")

    for name, section in known.items():
        if options.sections and name not in ("devices", *options.sections):
            continue
        print(f"{name} ...", end=" ", flush=True)
        start = time.monotonic()
        text, fault = run(section)
        verdict = f"{fault or 'ok'} ({time.monotonic() - start:.0f} s)"
        print(verdict)
        failed |= bool(fault)
        command = "" if name == "devices" else f"$ python {shlex.join(section.arguments)}\n"
        parts.append(f"## {name}: {verdict}\n\n````\n{command}{text}\n````")
        path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
        if fault and name == "devices":  # Nothing else could run.
            print(text, file=sys.stderr)
            return 2
    print(f"The report is {path}.")
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
