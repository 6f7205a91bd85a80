"""`devplace bench`: its options and its sweep."""

import argparse
import difflib
import functools
import math
import os
import pathlib
import re
import stat
import sys
import unicodedata
from collections.abc import Callable, Sequence

from devplace._cli import machine, plot, results
from devplace._cli.accelerator import ensure_accelerator
from devplace._cli.measure import Case, Result, measure
from devplace._cli.workloads import WORKLOADS, Shape
from devplace._core import sites, targets
from devplace._format.words import short_bytes, shortened
from devplace._report import display

SHAPES = [(256, 8, 8), (8, 48, 48), (1, 160, 160)]
_THIN = (256, 7, 64)
"""One more default shape, for the operations that a QR can help."""
_MOST_DIMENSIONS = 30
_BYTES_PER_ELEMENT = 200
"""The variants' inputs and results, a gradient's temporaries, and the float64 reference."""


class UsageError(Exception):
    """The command line cannot be followed."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_list = functools.partial(parser.add_argument, nargs="+", action="extend")
    add_list("--op", "--ops", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument(
        "--shape",
        "--shapes",
        nargs="+",
        action="append",
        help="batch and matrix size, such as 4096x7x64"
        f" (default: {' '.join(map(results.shape_text, SHAPES))},"
        f" and {results.shape_text(_THIN)} for svd and pinv)",
    )
    add_list("--dtype", "--dtypes", help="float32 (default), float64, or both")
    add_list("--mode", "--modes", help="value, grad, or both (default)")
    parser.add_argument(
        "--seconds",
        type=float,
        default=1.0,
        help="the most time to spend settling a row (default: 1)",
    )
    for flag, what in (
        ("json", "the results as JSON"),
        ("csv", "the results as CSV"),
        ("plot", "a plot (.png, .svg or .pdf)"),
    ):
        parser.add_argument(
            f"--{flag}",
            type=lambda text: pathlib.Path(os.path.expanduser(text)),
            metavar="FILE",
            help=f"write {what}",
        )


def parse_shapes(words: Sequence[str]) -> list[Shape]:
    """`4096x7x64`, `(4096, 7, 64)`, `4,096 x 7 x 64` and so on; a lone `64` is a square."""
    typed = " ".join(words)
    text = unicodedata.normalize("NFKC", typed).lower().strip("\ufeff\u200b \"'")
    text = re.sub(r"\s*(?:[x*\u00d7\u2715]|by)\s*", "x", text)
    if "x" in text:
        # A comma is a thousands separator only in a shape's first size; elsewhere it ends a shape.
        text = re.sub(r"(?<![\dx,])(\d{1,3}(,\d{3})+)(?=x)", lambda m: m[1].replace(",", ""), text)
        items = re.split(r"[\s,;()\[\]]+", text)
    else:
        items = [
            re.sub(r"[\s,]+", "x", part.strip(" ,"))
            for part in re.split(r"[()\[\];]", text)
            if part.strip(" ,")
        ]
    shapes = []
    for item in filter(None, items):
        if not re.fullmatch(r"\d+(_\d+)*(x\d+(_\d+)*)*", item):
            break
        if item.count("x") >= _MOST_DIMENSIONS or re.search(r"[\d_]{16}", item):
            raise UsageError(
                f"the shape {shortened(item, 30)} has over {_MOST_DIMENSIONS} dimensions,"
                " or a size that no memory holds. Choose a smaller shape."
            )
        if 0 in (sizes := tuple(map(int, item.split("x")))):
            break
        shapes.append(sizes * 2 if len(sizes) == 1 else sizes)
    else:
        if shapes:
            return shapes
    raise UsageError(
        f"cannot read the shape {shortened(typed, 60)!r}. Write positive sizes as"
        " BATCHxROWSxCOLUMNS, such as 4096x7x64."
    )


def _choices(
    words: Sequence[str] | None,
    known: Sequence[str],
    default: Sequence[str],
    aliases: dict[str, str],
) -> list[str]:
    chosen: list[str] = []
    for word in " ".join(words or default).lower().replace(",", " ").split():
        word = aliases.get(word, word)
        if word not in (*known, "all", "both"):
            near = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(word, known, 1))
            raise UsageError(f"{word!r} is not one of {', '.join(known)}.{near}")
        chosen += [word] if word in known else known
    return list(dict.fromkeys(chosen or default))


def cases_of(options: argparse.Namespace) -> list[Case]:
    operations = _choices(options.op, list(WORKLOADS), list(WORKLOADS), {})
    short = {f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (32, 64)}
    dtypes = _choices(options.dtype, ["float32", "float64"], ["float32"], short)
    modes = _choices(options.mode, ["value", "grad"], ["value", "grad"], {"gradient": "grad"})
    shapes = [shape for words in options.shape or () for shape in parse_shapes(words)]
    cases = (
        Case(name, WORKLOADS[name].shape_for(shape), dtype, mode)
        for dtype in dtypes
        for mode in modes
        for name in operations
        for shape in shapes or [*SHAPES, *[_THIN] * bool(WORKLOADS[name].by_qr)]
    )
    return list(dict.fromkeys(cases))


def _check_memory(cases: Sequence[Case]) -> None:
    for site in (sites.default(), targets.resolve("cpu")):
        limit = machine.memory_of(site.devices[0])
        for case in cases:
            need = (
                math.prod(case.shape) * _BYTES_PER_ELEMENT * (2 if case.dtype == "float64" else 1)
            )
            if limit and need > limit:
                raise UsageError(
                    f"{case.operation} at {results.shape_text(case.shape)} needs about"
                    f" {short_bytes(min(need, 10**300))}, but {site.name} has {short_bytes(limit)}."
                    " Choose a smaller shape."
                )


def _is_writable(path: pathlib.Path) -> bool:
    try:
        return not stat.S_ISDIR(path.stat().st_mode) and os.access(path, os.W_OK)
    except FileNotFoundError:
        return str(path) != "-" and os.access(os.path.dirname(os.path.realpath(path)), os.W_OK)
    except OSError:  # Such as a loop of links, or too long a name.
        return False


def _check_outputs(options: argparse.Namespace) -> None:
    paths = [path for path in (options.json, options.csv, options.plot) if path]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise UsageError("--json, --csv and --plot each need a file of their own.")
    for path in paths:
        if not _is_writable(path):
            raise UsageError(
                f"cannot write to '{path}'. Give a file in a folder that exists and is writable."
            )
    if options.plot:
        display.check_image_path(options.plot)
        display.new_figure(1, 1)
    if not 0 <= options.seconds < math.inf:
        raise UsageError(f"--seconds must be finite and zero or more, but got {options.seconds}.")


def _sweep(
    cases: Sequence[Case], budget: float, done: list[Result], save: Callable[[], None]
) -> None:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(cases))
        for case in cases:
            label = f"{case.mode} of {case.operation} {results.shape_text(case.shape)}"
            progress.update(task, description=label.ljust(30))
            try:
                done.append(measure(case, budget))
            except Exception as failure:
                reason = f"no reference: {failure!r}"
                done.append(Result(case, {}, dict.fromkeys(case.variants, reason)))
            save()
            progress.advance(task)


def run(options: argparse.Namespace) -> int:
    cases, done = cases_of(options), list[Result]()
    _check_outputs(options)
    ensure_accelerator()
    _check_memory(cases)
    machine.measure()  # Now, before NumPy's threads spin.

    def save() -> None:
        for path, render in ((options.json, results.as_json), (options.csv, results.as_csv)):
            if path and done:
                results.write(path, render(done))

    try:
        _sweep(cases, options.seconds, done, save)
    except KeyboardInterrupt:
        print(f"\nInterrupted after {len(done)} of {len(cases)} rows.", file=sys.stderr)
        save()
    try:
        if done:
            print(results.as_table(done))
    finally:  # A closed pipe must not lose the plot.
        if done and options.plot:
            display.save_figure(plot.figure(done), options.plot)
    return 0 if len(done) == len(cases) else 130
