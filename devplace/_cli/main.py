"""The command line."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import devplace
from devplace._cli import bench, demo, machine
from devplace._core.errors import printable
from devplace._format.words import shortened

_BAD_INPUT, _INTERRUPTED, _CLOSED_PIPE = 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, where argparse would print the usage too."""
        _complain(self.prog, f"{message}. See {self.prog} --help.")
        self.exit(_BAD_INPUT)


def _complain(command: str, reason: object) -> None:
    line = printable(" ".join(shortened(word, 120) for word in str(reason).split()))
    print(f"{command}: {line}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="devplace", description="Device placement for JAX.")
    parser.add_argument("--version", action="version", version=f"devplace {devplace.__version__}")
    commands = parser.add_subparsers(dest="command")
    for name, text in (
        ("devices", "list the targets on this machine"),
        ("demo", "run the gradient of a batched pinv with its SVD on the CPU"),
        ("bench", "time linear algebra on the accelerator, on the CPU, and placed"),
    ):
        command = commands.add_parser(name, help=text, description=text)
        if name == "bench":
            bench.add_arguments(command)
    return parser


def _run(argv: Sequence[str] | None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    try:
        if options.command == "demo":
            return demo.run()
        if options.command == "bench":
            return bench.run(options)
        machine.print_devices() if options.command else parser.print_help()
    except BrokenPipeError:
        raise
    except (bench.UsageError, devplace.PlacementError, OSError) as failure:
        # The line that a PlacementError names would be one of this command's.
        _complain(f"devplace {options.command}", getattr(failure, "reason", None) or failure)
        return _BAD_INPUT
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(argv)
        finally:
            print(end="", flush=True)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
