import csv
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TESTS, assert_same, normal

from devplace._cli import bench, by_qr, demo, measure, plot, results, workloads
from devplace._cli.main import main
from devplace._report.display import is_stand_in
from devplace._report.stopwatch import Timing, interleaved


def test_devices(capsys):
    assert main(["devices"]) == 0
    assert "cpu:1" in capsys.readouterr().out


def test_demo(capsys):
    assert demo.run((8, 3, 5), budget=0) == 0
    out = capsys.readouterr().out
    assert "5 segments" in out and "matches" in out and out.count(" demo.py:") == 5
    assert ("overhead only" in " ".join(out.split())) == is_stand_in()
    assert max(map(len, out.splitlines())) <= 80


@pytest.mark.parametrize(
    "words",
    [
        ["4096x7x64"], ["4096X7X64"], ["4096", "x", "7", "x", "64"], ["4096\u00d77\u00d764"],
        ["4096*7*64"], ["4096,7,64"], ["(4096, 7, 64)"], ["[4096,7,64]"], ["4096", "7", "64"],
        ["4,096x7x64"], ["4_096x7x64"], [" 4096x7x64\r\n"], ["\uff14096x7x64"],
    ],
)  # fmt: skip
def test_ways_to_type_a_shape(words):
    assert bench.parse_shapes(words) == [(4096, 7, 64)]


@pytest.mark.parametrize(
    "words", [["8x8,128x128"], ["8x8", "128x128"], ["(8,8)", "(128,128)"], ["8;128"], ["8x8, 128"]]
)
def test_several_shapes(words):
    assert bench.parse_shapes(words) == [(8, 8), (128, 128)]


@pytest.mark.parametrize(
    "arguments, text",
    [
        (["--shape", "4x0x4"], "cannot read"),
        (["--shape", "4xx4"], "cannot read"),
        (["--shape", "2.5x4"], "cannot read"),
        (["--shape", ""], "cannot read"),
        (["--shape", "100000x1000x1000"], "Choose a smaller"),
        (["--shape", "9" * 400], "Choose a smaller"),
        (["--shape", "9" * 5000 + "x2"], "Choose a smaller"),
        (["--shape", "x".join(["9" * 15] * 30)], "Choose a smaller"),
        (["--shape", "x".join("1" * 70)], "over 30 dimensions"),
        (["--json", "~nosuchuser/x.json"], "cannot write"),
        (["--json", "loop"], "cannot write"),
        (["--csv", "dangling"], "cannot write"),
        (["--csv", "n" * 5000], "cannot write"),
        (["--csv", "no/\x1b[2J\n"], "no/\\x1b[2J"),
        (["--op", "svdd"], "Did you mean svd"),
        (["--dtype", "int8"], "float32, float64"),
        (["--json", "no/such/folder.json"], "cannot write"),
        (["--plot", "plot.txt"], ".png"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, text, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "_sweep", None)
    os.symlink("loop", "loop")
    os.symlink("no/such/file", "dangling")
    assert main(["bench", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert text in line and len(line) < 300


@pytest.mark.parametrize("arguments", [["bnech"], ["bench", "--seconds", "2s"], ["demo", "-\x1b"]])
def test_what_argparse_refuses_takes_one_line_too(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert "--help" in line and line.isprintable()


@pytest.mark.slow
def test_a_closed_pipe_is_quiet():
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "devplace", "--help"]
    done = subprocess.run(
        command, stdout=write, stderr=subprocess.PIPE, cwd=TESTS.parent, timeout=100
    )
    os.close(write)
    assert done.stderr == b"" and done.returncode in (0, 141)


def row(shape=(2, 2), operation="svd", **samples):
    timings = {name: Timing(1.0, tuple(map(float, times))) for name, times in samples.items()}
    return measure.Result(measure.Case(operation, shape, "float32", "value"), timings, {"": ""})


def test_equal_rivals_on_a_busy_machine_almost_never_give_a_winner():
    rng = np.random.default_rng(0)

    def busy(count):
        return (
            1
            + rng.normal(0, 0.02, count)
            + 50 * rng.exponential(size=count) * (rng.random(count) < 0.5)
        )

    winners = [row(accelerator=busy(n), placed=busy(n)).winner for n in (6, 12, 48) * 300]
    assert sum(winner in measure.VARIANTS for winner in winners) <= 3


def test_the_verdicts():
    quiet = np.linspace(1, 1.04, 12)
    rows = [
        row(accelerator=3 * quiet, placed=quiet, cpu=quiet / 9),
        row(accelerator=quiet * 1.01, placed=quiet),
        row(accelerator=[1] * 5 + [26] * 7, placed=[1] * 7 + [26] * 5),
        row(accelerator=[1] * 3, placed=[9] * 3),
        row(accelerator=3 * quiet, placed=quiet, compute_on=[0.5] * 5 + [9] * 7),
    ]
    assert [r.winner for r in rows] == ["placed", "tie: placed, accelerator", None, None, None]
    for r in rows:
        r.failures.update(dict.fromkeys(set(measure.VARIANTS) - set(r.timings), "not timed"))
    table = results.as_table(rows)
    assert "placed 2.9-3.1x" in table and table.count("too noisy to call") == 3
    assert max(map(len, table.splitlines())) <= 80


def test_placing_a_thin_svd_must_also_beat_a_qr():
    quiet = np.linspace(1, 1.04, 12)
    thin = row((9, 2, 8), accelerator=50 * quiet, placed=2 * quiet, by_qr=quiet)
    thin.failures.update(dict.fromkeys(set(measure.VARIANTS) - set(thin.timings), "not timed"))
    assert thin.winner == "by_qr" and measure.gain(thin.timings).median == 0.5
    assert ["by_qr", "1020"] in [line.split() for line in results.as_table([thin]).splitlines()]
    assert "by_qr" not in row((9, 2, 2)).case.variants + row((2, 8), "qr").case.variants


@pytest.mark.slow
def test_the_way_by_a_qr_is_right():
    for mode in ("value", "grad"):
        result = measure.measure(measure.Case("svd", (2, 3, 5), "float32", mode), 0)
        assert "by_qr" in result.timings
    deficient = normal(5, 2) @ normal(2, 3, seed=1)
    for a in (normal(3, 5), deficient):
        pair = (a,), (normal(*a.shape, seed=2),)
        assert_same(jax.jvp(by_qr.pinv, *pair), jax.jvp(jnp.linalg.pinv, *pair), 1e-3)


def test_sampling_stops_once_it_is_settled():
    (timing,) = interleaved({0: int}, 100, 6, lambda t: len(t[0].samples) > 20).values()
    assert len(timing.samples) == 24


def test_the_plot_keeps_the_order_of_shapes_and_joins_no_points():
    quiet, shapes = np.linspace(1, 1.04, 12), [(9, 3, 3), (1, 8, 8), (4, 2, 2)]
    rows = [row(s, op, accelerator=3 * quiet, placed=quiet) for op in ("svd", "qr") for s in shapes]
    for axes in plot.figure(rows).axes:
        assert [t.get_text() for t in axes.get_xticklabels()] == ["9x3x3", "1x8x8", "4x2x2"]
        assert [len(bar.lines[0].get_xdata()) for bar in axes.containers if bar.has_yerr] == [1] * 3
        assert list(axes.get_yticks()) == [0.5, 1, 2]


@pytest.mark.slow
def test_bench_writes_every_output_and_a_failure_is_a_row(tmp_path, capsys):
    paths = {
        kind: tmp_path / f"out.{kind if kind != 'plot' else 'svg'}"
        for kind in ("json", "csv", "plot")
    }
    flags = [word for kind, path in paths.items() for word in (f"--{kind}", str(path))]
    assert (
        main(["bench", "--op", "sqrtm,CHOLESKY", "--shape", "2x3x5", "--seconds", "0", *flags]) == 0
    )
    data, out = json.loads(paths["json"].read_text()), capsys.readouterr().out
    failures = {(r["operation"], r["mode"], r["variant"]): r["failure"] for r in data["results"]}
    assert len(failures) == len(list(csv.DictReader(paths["csv"].read_text().splitlines()))) == 20
    assert "schur" in failures["sqrtm", "value", "accelerator"]
    assert "no derivative" in failures["cholesky", "grad", "pure_callback"]
    assert failures["sqrtm", "value", "placed"] is failures["cholesky", "grad", "placed"] is None
    assert (data["version"], data["machine"]["stand_in"]) == (1, is_stand_in())
    speeds = [data["machine"][f"{way}_bytes_per_second"] for way in ("upload", "download")]
    assert min(speeds) > 0 and "link moves" in out
    for text in (out, *(path.read_text() for path in paths.values())):
        assert ("stand-in" in text.lower()) == is_stand_in()
    assert max(map(len, out.splitlines())) <= 80


def test_an_interruption_keeps_what_was_measured(tmp_path, monkeypatch, capsys):
    def interrupted(case, budget):
        if case.mode == "grad":
            raise KeyboardInterrupt
        return measure.measure(case, 0)

    monkeypatch.setattr(bench, "measure", interrupted)
    assert main(["bench", "--op", "inv", "--shape", "2", "--json", str(tmp_path / "a.json")]) == 130
    assert len(json.loads((tmp_path / "a.json").read_text())["results"]) == 5
    assert "inv" in capsys.readouterr().out


@pytest.mark.parametrize("mode", ["value", "grad"])
def test_a_wrong_result_gets_no_time(mode, monkeypatch):
    wrong = workloads.Workload(lambda a: a * 1.1, lambda a: a)
    monkeypatch.setitem(workloads.WORKLOADS, "inv", wrong)
    result = measure.measure(measure.Case("inv", (3, 3), "float32", mode), 0)
    assert "differs" in result.failures["placed"] and "placed" not in result.timings
