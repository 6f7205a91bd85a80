import json
import math
import threading
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import X, assert_same, away, normal, refused

import devplace
from devplace._core import sites
from devplace._jit.subjects import trace
from devplace._report import autoplace, pieces, timeline
from devplace._report.choose import Flow, Operation, choose, cost
from devplace._report.pieces import Cutter, Piece
from devplace._report.trial import Trial
from devplace._run.execute import script
from devplace._run.execute.orchestrator import Loader


def looping(x):
    devplace.on("cpu")(jnp.expm1)(x)
    return lax.while_loop(lambda c: c[0] < 7, lambda c: (c[0] + 1, jnp.tanh(away(c[1]))), (0, x))[1]


def test_profile_counts_crossings_and_names_dead_regions(tmp_path, xla):
    f, x = devplace.jit(looping, donate_argnums=0), jnp.asarray(X)
    f(x + 0)
    xla.modules.clear()
    report = devplace.profile(f, x)
    assert not x.is_deleted() and xla.on_cpu(), "it compiles afresh, and donates a copy"
    assert all(
        report.seconds[phase] > 0 for phase in ("trace", "split", "compile", "transfer", "run")
    )
    assert report.dead == [f"{__file__}:{looping.__code__.co_firstlineno + 1}"]
    (loop,) = [row for row in report.steps if row["kind"] == "loop"]
    assert [row["calls"] for row in loop["bodies"][0]] == [7] * 4
    assert [row["memory"] >= 16 for row in loop["bodies"][0] if row["kind"] == "segment"] == [
        True
    ] * 2
    text = str(report)
    assert "crosses devices 14 times" in text and "dead code" in text
    assert max(map(len, text.splitlines())) <= 80

    report.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [sum(e["ph"] == kind for e in events) for kind in "MX"] == [3, 29]
    report.save(tmp_path / "timeline.png")
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")
    assert "<img" in report._repr_html_()
    with refused("format"):
        report.save(tmp_path / "timeline.txt")


def test_profile_leaves_refs_alone_and_segments_have_names(xla):
    def f(ref):
        ref[...] = away(ref[...])

    ref = jax.new_ref(jnp.asarray(X))
    devplace.profile(f, ref)
    assert_same(ref[...], X)
    assert xla.on_cpu("module @jit_devplace_cpu_0_log1p")


def test_the_timeline_shows_steps_that_overlap(monkeypatch):
    """Each device's segment waits for the other's to start, which no serial run would survive."""
    meeting, run = threading.Barrier(2, timeout=20), Loader._run

    def meet_first(self, step):
        is_heavy = "dot_general" in step.segment.primitives
        return [script.do(lambda env: meeting.wait())] * is_heavy + run(self, step)

    def f(x, y):
        return devplace.on("cpu")(lambda y: jnp.log1p(y @ y @ y))(y), jnp.tanh(x @ x @ x)

    monkeypatch.setattr(Loader, "_run", meet_first)
    report = devplace.profile(f, jnp.ones((384, 384)), np.ones((384, 384), np.float32))
    one, other = [e for e in report.events if "dot_general" in e.name]
    assert one.lane != other.lane and max(one.start, other.start) < min(one.end, other.end)
    assert report.peak_bytes == report.plan.peak_bytes and "peak memory" in str(report)
    for device, peak in report.peak_bytes.items():
        held = [size for _, size in report.memory[sites.at(device).name]]
        assert min(held) >= 0 and peak / 2 <= max(held) <= 2 * peak


def test_a_device_keeps_its_colour_and_its_place(home):
    def rows(*lanes):
        events = [timeline.Event(lane, "1. a", "", i, 1.0, "1") for i, lane in enumerate(lanes)]
        axes = timeline.figure("f", events, {}).axes[0]
        pairs = zip(axes.get_yticklabels(), axes.collections, strict=True)
        return [(label.get_text(), *bars.get_facecolor()[0]) for label, bars in pairs]

    name = sites.at(home).name
    assert rows("cpu:0", name) == rows(name, "cpu:0") == rows(name) + rows("cpu:0")


def test_names_stay_text_and_arms_are_true_and_false(tmp_path):
    def inner(x):
        return x

    def f(x):
        return lax.cond(x[0] > 0, devplace.nojit(inner), away, x)

    f.__name__ = inner.__name__ = "cost_$_{$ [red]<b>\x1b[2J\n\u6f22"
    report = devplace.profile(f, X)
    for text in (str(report), str(report.plan), report.plan.explain()):
        assert "\x1b" not in text and "cost_$_{$ [red]<b>\\x1b[2J\\n" in text
        assert text.index("if false:") < text.index("log1p") < text.index("if true:")
    assert "[red]<b>" not in report.plan._repr_html_() + report._repr_html_()
    report.save(tmp_path / "a.svg")
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    with refused(r"\\x1b\[2J"):
        devplace.jit(devplace.nojit(inner, result=(X, X)))(X)


def test_a_profile_shares_the_time_out_among_the_lines(home):
    @jax.jit
    def inner(h):
        return jnp.sort(h, axis=0)

    def f(x):
        gaps = x[:, None] - x[None, :]  # As an array, this would be 17 GB.
        first = lax.slice(gaps, (0, 0, 0), (2**15, 1, 4))[:, 0]
        h = lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, inner(-c[1])), (0, first))[1]
        return away(h.sum())

    report, start = devplace.profile(f, normal(2**15, 4)), f.__code__.co_firstlineno
    (sort,) = (row for row in report.lines if "sort" in row["names"])
    assert (sort["line"], sort["names"]) == (f"{__file__}:{start - 2}", ["sort"])
    assert sort["device"] == sites.at(home).name and sort["seconds"] > 0
    assert [row["names"] for row in report.lines if row["device"] == "cpu:0"] == [["log1p"]]
    assert sum(row["seconds"] for row in report.lines) == pytest.approx(report.seconds["run"])
    assert f"test_reports.py:{start - 2}" in str(report)


def test_pieces_get_their_real_inputs_and_counts():
    def f(x):
        def step(c):
            return c[0] + 1, lax.cond(c[0] < 0, jnp.sort, jnp.linalg.cholesky, c[1] * 4)

        return lax.while_loop(lambda c: c[0] < 3, step, (0, x))[1]

    program, args, *_ = trace(devplace.jit(f), (jnp.eye(2),), {})
    (found,) = Trial(program, args).measure(lambda piece, operands: operands).values()
    named = {piece.names[0]: piece for piece in found if not piece.is_light}
    assert [(name, piece.calls) for name, piece in named.items()] == [
        ("while", 1),
        ("cond", 3),
        ("cholesky", 3),
    ]
    assert (named["cholesky"].inside, named["cond"].inside) == (named["cond"], named["while"])
    assert_same(found[named["cholesky"]], [4 * np.eye(2, dtype=np.float32)])


def test_what_is_inside_a_loop_never_costs_more_than_the_loop():
    loop, rest = Piece(None, None), Piece(None, None)
    alone = {loop: 1.0, Piece(None, loop): 6.0, Piece(None, loop): 2.0, rest: 3.0}
    assert [*pieces.own(pieces.fitted(alone)).values()] == [0, 0.75, 0.25, 3]
    assert [*pieces.own(pieces.fitted(alone, 8)).values()] == [0, 1.5, 0.5, 6]


def operations(*seconds, inside=None, after=()):
    """The caller, and operations 1, 2 and so on."""
    caller = Operation((0, *[math.inf] * (len(seconds[0]) - 1)))
    inside, after = inside or {}, dict(after)
    return [caller] + [
        Operation(times, inside.get(i), frozenset(after.get(i, ())))
        for i, times in enumerate(seconds, 1)
    ]


def test_a_shared_input_is_paid_for_once_and_a_loop_takes_its_body_along():
    assert choose(operations((5, 1)), [Flow({0, 1}, (0, 6))]) == [0, 0]
    assert choose(operations((5, 1), (5, 1), after={2: [1]}), [Flow({0, 1, 2}, (0, 6))]) == [
        0,
        1,
        1,
    ]
    nest = operations((1, 3), (9, 1), inside={2: 1})
    assert cost(nest, [Flow({1, 2}, (0, 5))], (0, 1, 1))[0] == 4
    assert (choose(nest, [Flow({1, 2}, (0, 5))]), choose(nest, [])) == ([0, 1, 1], [0, 0, 1])


def test_independent_operations_are_spread_over_equal_devices():
    three, moves = [(4, 4, 4)] * 3, [Flow({0, i}, (0, 1, 1)) for i in (1, 2, 3)]
    assert sorted(choose(operations(*three), moves)[1:]) == [0, 1, 2]
    assert choose(operations(*three, after={2: [1], 3: [2]}), moves) == [0] * 4
    many = operations(*[(4.0,) * 9] * 16)
    assert cost(many, [], choose(many, []))[0] == 8


@pytest.fixture
def clock(monkeypatch, home):
    """Times by decree: a piece takes what `clock` has for its name, at home and on a CPU."""
    times, real = {}, Trial.seconds.func

    def alone(self, piece, args, site):
        return piece.calls * times.get(piece.names[0], (0, 0))[site.is_cpu]

    def steps(trial):
        real(trial)
        return {step: sum(pieces.own(t).values()) for step, t in trial.pieces().items()}

    monkeypatch.setattr(Cutter, "seconds", alone)
    monkeypatch.setattr(Trial, "seconds", property(steps))
    monkeypatch.setattr(autoplace, "time_programs", lambda ps, args: [2.0, 1.0][: len(ps)])
    return times


def test_any_slow_line_is_a_candidate_and_the_rest_is_accounted_for(clock, xla):
    def f(x):
        h = jnp.tanh(x @ x)
        h = jnp.sort(h)
        h = lax.cumsum(h)
        return jnp.sin(h)

    clock |= dict(dot_general=(30, 90), sort=(50, 1), cumsum=(19.5, 1), sin=(0.5, 0))
    advice, x = devplace.autoplace(f, jnp.eye(4)), normal(4, 4)
    start = f.__code__.co_firstlineno
    assert [(r.names, r.line[1] - start, r.device == "cpu:0") for r in advice.table] == [
        (("dot_general",), 1, False),
        (("sort",), 2, True),
        (("cumsum",), 3, True),
    ]
    assert advice.accounted == pytest.approx(0.995) and "100% of the call" in str(advice)
    assert advice.lines[0].endswith(f'only="sort"):  # around test_reports.py:{start + 2}')
    xla.modules.clear()
    got = advice.fun(x)
    assert xla.on_cpu("stablehlo.sort") and xla.at_home("dot_general|sine")
    assert_same(got, f(x))


def test_a_line_whose_slow_parts_all_go_is_moved_whole(clock, xla):
    def f(x):
        h = jnp.cos(jnp.sort(x @ x))
        return jnp.tanh(h)

    clock |= dict(dot_general=(9, 1), sort=(9, 1))
    advice = devplace.autoplace(f, jnp.eye(4))
    assert [line.partition("  #")[0] for line in advice.lines] == ['with devplace.on("cpu"):']
    xla.modules.clear()
    advice.fun(jnp.eye(4))
    assert xla.on_cpu("cosine|dot_general") and xla.at_home()


@pytest.mark.parametrize("latency, moved", [(1e-3, "cholesky"), (0.2, "scan"), (1e3, None)])
def test_crossings_are_priced_for_every_trip(latency, moved, clock):
    def f(x):
        return lax.scan(lambda h, _: (jnp.linalg.cholesky(h), None), x, length=10)[0]

    clock |= dict(scan=(11, 3), cholesky=(1, 0.1))
    with devplace.speeds(latency=latency):
        lines = devplace.autoplace(f, jnp.eye(2)).lines
    assert [line.split('"')[3] for line in lines] == [moved] * bool(moved)


def test_every_device_is_a_candidate_and_branches_are_independent(clock, monkeypatch):
    def f(x):
        a = jnp.linalg.cholesky(x)
        b = jnp.linalg.cholesky(2 * x)
        return jnp.linalg.cholesky(a + b + 9 * x)

    seen, clock["cholesky"] = [], (1, 1)
    monkeypatch.setattr(autoplace, "choose", lambda *graph: seen.append(graph) or choose(*graph))
    advice = devplace.autoplace(f, jnp.eye(2))
    assert [operation.after for operation in seen[0][0][1:]] == [set(), set(), {1, 2}]
    assert len(advice.table[0].seconds) == len({*jax.local_devices(), *jax.devices("cpu")})
    assert len(advice.lines) == 1


def slow_on_the_accelerator(x):
    trips = 50_000 if jax.devices()[0].device_kind == "cpu" else 2000  # A GPU launches each.

    def slow(x):
        return x + 0 * lax.fori_loop(0, trips, lambda _, c: jnp.cos(c[::-1]), jnp.tile(x, 64))[:4]

    return lax.platform_dependent(x, cpu=lambda x: x + 0, default=slow)


@pytest.mark.slow
def test_autoplace_moves_what_pays_and_leaves_what_does_not(cpu, home):
    def f(x, n):
        def step(c, _):
            return jnp.tanh(slow_on_the_accelerator(c)), None

        y = lax.scan(step, x, length=n)[0]
        return jnp.linalg.cholesky(jnp.diag(y)).sum(0)

    x = jnp.asarray(X)
    advice = devplace.autoplace(devplace.jit(f, static_argnums=1, donate_argnums=0), x, 2)
    choices = {row.names: row.device for row in advice.table}
    assert "cpu:0" in (choices["cond",], choices["scan",]) and advice.accounted > 0.5, advice
    assert advice.after < advice.before and advice.lines and not x.is_deleted()
    assert max(map(len, str(advice).splitlines())) <= 80
    devplace.testing.assert_runs_on(advice.fun.plan(x, 2), "cholesky", home)
    assert cpu in [segment.device for segment in advice.fun.plan(x, 2).segments]
    assert_same(advice.fun(x, 2), np.sqrt(np.tanh(np.tanh(X))))


def test_autoplace_never_returns_what_measured_slower(clock, monkeypatch):
    clock["cholesky"] = 9, 1
    monkeypatch.setattr(autoplace, "time_programs", lambda programs, args: [1.0, 2.0])
    advice = devplace.autoplace(jnp.linalg.cholesky, jnp.eye(2))
    assert (advice.lines, advice.after, advice.rejected) == ([], 1.0, 2.0)
    assert len(advice.fun.plan(jnp.eye(2)).transfers) == 0


def test_autoplace_moves_what_the_accelerator_cannot_compile():
    advice = devplace.autoplace(lambda x: jax.scipy.linalg.schur(x)[0], jnp.eye(2))
    assert math.isinf(advice.before) and 'on("cpu", only="schur")' in advice.lines[0]
    assert_same(advice.fun(jnp.eye(2)), np.eye(2, dtype=np.float32))


def test_autoplace_reaches_a_library_function_and_a_branch_not_taken():
    def untaken(x):
        return lax.cond(x[0, 0] < 0, lambda: jax.scipy.linalg.schur(x)[0], lambda: x)

    for f, name in ((jax.scipy.linalg.schur, "schur"), (untaken, "unsupported")):
        advice = devplace.autoplace(f, jnp.eye(2))
        assert advice.lines == [f'with devplace.on("cpu", only="{name}"):  # around the call']
        devplace.testing.assert_runs_on(advice.fun.plan(jnp.eye(2)), "schur", "cpu")


def test_profile_needs_real_arrays():
    with refused("real arrays"):
        devplace.profile(jnp.sin, jax.ShapeDtypeStruct((3,), np.float32))


def test_autoplace_refuses_effects():
    with refused("repeat its prints"):
        devplace.autoplace(lambda x: jax.debug.print("{}", x), normal(2))
