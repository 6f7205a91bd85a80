"""What a GPU's owner meets first: `make`, a driver that JAX cannot use, and the report."""

import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys

import pytest
from manual import ROOT

from devplace._report.display import is_stand_in

spec = importlib.util.spec_from_file_location("report", ROOT / "benchmarks" / "report.py")
report = importlib.util.module_from_spec(spec)
spec.loader.exec_module(report)

without_a_gpu = pytest.mark.skipif(not is_stand_in(), reason="JAX would find the real GPU")


def with_driver(folder, says="GPU 0: Some GPU (UUID: 1)"):
    """An environment whose `nvidia-smi` prints this."""
    program = folder / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho '{says}'\n")
    program.chmod(0o755)
    inherited = ("DEVPLACE_STAND_IN", "JAX_PLATFORMS", "GPU", "MAKEFLAGS")
    env = {name: value for name, value in os.environ.items() if name not in inherited}
    return env | {"PATH": f"{folder}{os.pathsep}{env['PATH']}", "PYTHONPATH": str(folder)}


def run(env, *command):
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=100)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize(
    "says, extras",
    [
        ("| NVIDIA-SMI 550.54  Driver Version: 550.54  CUDA Version: 12.4 |", "[test,cuda12]"),
        ("| NVIDIA-SMI 580.65  Driver Version: 580.65  CUDA Version: 13.0 |", "[test,cuda13]"),
        ("| NVIDIA-SMI 610.43  KMD Version: 610.43  CUDA UMD Version: 13.3 |", "[test,cuda13]"),
        ("| NVIDIA-SMI 470.82  Driver Version: 470.82  CUDA Version: 11.4 |", "[test]"),
    ],
)
def test_make_installs_the_plugin_for_the_driver(says, extras, tmp_path):
    _, commands = run(with_driver(tmp_path, says), "make", "-n", "test", f"VENV={tmp_path}/v")
    assert f'".{extras}"' in commands


@without_a_gpu
@pytest.mark.parametrize(
    "command",
    [
        "-m devplace demo",
        "-m devplace bench",
        "-m pytest tests/test_layout.py",
        "benchmarks/report.py --quick --output {}",
    ],
)
@pytest.mark.slow
def test_a_gpu_that_jax_cannot_use_is_explained(command, tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "broken.py").write_text(
        "def initialize(): raise RuntimeError('cuSPARSE is missing')"
    )
    env = with_driver(tmp_path) | {"CUDA_VISIBLE_DEVICES": ""}
    status, text = run(env, sys.executable, *command.format(tmp_path).split())
    explanation = text.partition("JAX cannot use this machine's GPU (nvidia-smi: GPU 0: Some")[2]
    assert status in (2, pytest.ExitCode.USAGE_ERROR)
    assert "cuSPARSE is missing" in explanation and "DEVPLACE_STAND_IN=1" in explanation


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting, text",
    [
        ({"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS=cpu leaves the GPU out"),
        ({"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": ""}, "JAX cannot start"),
        ({"DEVPLACE_STAND_IN": "please"}, "must be 1 or 0"),
    ],
)
def test_a_setting_that_is_in_the_way(setting, text, tmp_path):
    status, said = run(with_driver(tmp_path) | setting, sys.executable, "-m", "devplace", "demo")
    assert status == 2 and text in said


@pytest.mark.slow
def test_the_report_can_be_told_to_use_the_stand_in(tmp_path):
    env, folder = with_driver(tmp_path) | {"DEVPLACE_STAND_IN": "1"}, tmp_path / "new folder"
    status, _ = run(env, sys.executable, "benchmarks/report.py", "devices", "--output", str(folder))
    assert status == 0 and "sim:1" in (folder / "README.md").read_text()


def test_the_quick_report_cannot_take_eight_minutes():
    sections = report.sections(True, pathlib.Path("out"))
    assert list(sections)[:4] == ["devices", "demo", "bench", "tests"]
    assert sum(section.seconds + report.GRACE_SECONDS for section in sections.values()) < 8 * 60


def test_a_section_that_ignores_its_limit_is_ended_and_its_output_kept(monkeypatch):
    monkeypatch.setattr(report, "GRACE_SECONDS", 0.1)
    code = "import signal, time; signal.signal(2, signal.SIG_IGN); print('so far'); time.sleep(60)"
    found = report.run(report.Section(["-S", "-c", f"{code}; print('the end')"], 1))
    assert found == ("so far", "stopped after 1 s")
