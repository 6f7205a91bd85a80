"""A call that devplace owns: choose the home, load the plan once, and run it.

launcher = load(program, args)    # Plans and compiles, unless arguments like these came before.
results = launcher(args)          # Fills the plan's first slots, runs it, and reads the last.
"""

import copy
import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from devplace._compat import arrays, jaxprs, jits, traces
from devplace._compat.types import Array
from devplace._core import avals, operations, prices, sites, tables
from devplace._core.boundary import Shardings
from devplace._core.errors import Source, error
from devplace._core.operations import Kind, named
from devplace._core.program import Program
from devplace._core.sites import HOST, Location, locate, of_sharding
from devplace._run import arguments, budgets, callers, homes, one_device
from devplace._run.compile import propagate
from devplace._run.compile.executables import Options
from devplace._run.execute.orchestrator import Loader, compiled_segments, reader, span
from devplace._run.move import calibration, copies, pinned, placing, remote
from devplace._run.move.routes import commit, route
from devplace._split.plan import Plan
from devplace._split.policy import Policy
from devplace._split.split import split

L = TypeVar("L", bound=Loader)


def signatures(args: Sequence[Array]) -> list[Hashable]:
    """All that a plan depends on in each argument."""
    try:
        return [*map(jits.local_signature, args)]
    except AttributeError:
        return [*map(_signature, args)]


def _signature(x: Array) -> Hashable:
    if type(x) is arrays.Concrete:
        is_local = type(x.sharding) is jits.OneDeviceSharding
        return (jits.local_signature if is_local else jits.array_signature)(x)
    if isinstance(x, np.ndarray):
        return jax.typeof(x), "writable" if tables.can_change(x) else "read-only"
    is_nowhere = isinstance(x, _NOT_ON_A_DEVICE)
    return (jax.typeof(x), isinstance(x, traces.Tracer) if is_nowhere else locate(x))


_NOT_ON_A_DEVICE = (float, int, np.generic, complex, traces.Tracer)


def plan_for(
    program: Program, locations: Sequence[Location], copyable: frozenset[int] = frozenset()
) -> Plan:
    def build() -> Plan:
        program.refuse_budgets_beyond(program.options)
        if program.options.max_bytes:
            return _search(program, locations, copyable).for_call()
        home = homes.of_call(program, locations)
        shared = remote.as_all_see(locations, home, homes.targets_of(program))
        return compilable(program)(split(program, Policy(home), shared, program.donated))

    return program.memo(("plan", tuple(locations), copyable, traces.current_mesh()), build)


def _search(
    program: Program, locations: Sequence[Location], copyable: frozenset[int]
) -> budgets.Search:
    home, plain = homes.of_call(program, locations), one_device.program(program)
    if home != homes.of_call(plain, ()):
        plain = plain.changed(home=home)
    return budgets.Search(
        plain, [*map(one_device.location, locations)], compilable(program), copyable
    )


def compilable(program: Program) -> budgets.Compilable:
    """Gives a program's plan the means to compile itself and to learn the speeds that price it."""
    pricing = functools.partial(calibration.speeds_of, given=prices.given())
    compiler = functools.partial(compiled_segments, options=options_of(program))
    names = jaxprs.argument_names(program.jaxpr)
    pageable = frozenset(program.donated)  # XLA cannot update a pinned array in place.
    return functools.partial(
        dataclasses.replace, compiler=compiler, pricing=pricing, names=names, pageable=pageable
    )


def place(program: Program, args: Sequence[Array]) -> list[Array]:
    """The arguments, where the best plan within the program's budget wants them."""
    if not program.options.max_bytes:
        raise error(
            f"place() puts arguments where a budget wants them, but {program.name} has none. Give"
            " it max_bytes=, or move the arrays yourself with devplace.transfer."
        )
    traces.refuse_tracers(args)
    program.refuse_budgets_beyond(program.options)
    locations = [*map(locate, arguments.as_sharded(program, args))]
    movable = placing.movable(args, program.donated).difference(arguments.wanted(program))
    for i in movable:
        if isinstance(args[i], jax.ShapeDtypeStruct):  # It holds no memory that a move would free.
            locations[i] = Location(sites.beside_host(), True)
    resting = {i for i in movable if placing.is_left_alone(args[i], i in program.donated)}
    copyable = copies.copyable(program, args).difference(movable, arguments.wanted(program))
    with jax.enable_x64(program.x64):
        plan = _search(program, locations, copyable | resting).plan([movable])
    return placing.placed(plan, args, program.donated)


def options_of(program: Program, **others: Any) -> Options:
    """Options with the `compiler_options` that the program's `jit` was given."""
    return Options(compiler=program.options.compiler_options, **others)


def plan_of(program: Program, args: Sequence[Array]) -> Plan:
    """The plan of a call, with the shardings and donation that its `jit` asks for."""
    expected = arguments.as_sharded(program, args)
    copyable = copies.copyable(program, expected) if program.options.max_bytes else frozenset()
    plan = plan_for(program, [*map(locate, expected)], copyable)
    pageable = plan.pageable | pinned.pageable(plan, args)
    if pageable == plan.pageable:
        return plan
    return program.memo(("priced", plan, pageable), lambda: plan.with_pageable(pageable))


class Launcher:
    """A loaded plan. It traces, resolves and compiles nothing when called."""

    def __init__(
        self,
        loader: Loader,
        args: Sequence[Array],
        donated: tuple[int, ...] = (),
        out_shardings: Shardings = (),
    ) -> None:
        self.loader, plan = loader, loader.plan
        self._run = loader.main()
        self._supply = copies.Supply(plan) if plan.max_bytes else None
        self._copied: dict[int, int] = {}
        self._constants = loader.constants(self._supply.constants if self._supply else ())
        self._params = span(plan.main.params)
        self._results, self._donated = reader(plan.main.results), donated
        self._written = plan.written_refs[::-1]
        self._refs = [i for i, x in enumerate(args) if arguments.is_ref(x)]
        is_shared = remote.is_shared(plan)
        # An executable leaves its results uncommitted, unless it names a sharding or a kind of
        # memory. A primitive that the table does not know may do that, as `compute_on` does.
        names = {name for segment in plan.segments for name in segment.contents.primitives}
        is_known = all(map(operations.has_row, names)) and names.isdisjoint(named(Kind.PLACEMENT))
        is_unsure = not is_known or any(slot.site.memory for slot in plan.slots)
        self._commits = [
            (i, d.committed or is_shared or d.site.memory is not None)
            for i, d in enumerate(plan.destinations)
            if d.committed or is_shared or is_unsure
        ]
        chosen = {i: loader.specs[s] for i, s in enumerate(plan.main.results) if s in loader.specs}
        self._shardings = list((chosen | dict(filter(_is_settled, out_shardings))).items())
        self._arrange: arguments.Arrangement | None = None
        self._must_prepare = bool(self._refs or donated)
        self._must_finish = bool(self._shardings or self._commits or self._refs or donated)

    def given(self, program: Program, expected: Sequence[Any], args: Sequence[Array]) -> "Launcher":
        """The same for arguments like `args`, which may be elsewhere than the plan `expected`."""
        launcher, plan = copy.copy(self), self.loader.plan
        arrange = arguments.arrangement(program, plan, expected, args)
        launcher._copied = {
            plan.main.params[i]: i for i in sorted(arguments.copied(program, plan, args))
        }
        launcher._arrange, launcher._must_prepare = arrange, self._must_prepare or bool(arrange)
        return launcher

    def __call__(self, args: Sequence[Array], is_checked: bool = False) -> list[Array]:
        if not is_checked and traces.is_checking():
            with arrays.explicit_transfers():
                return self._debug(args) if traces.is_debugging() else self(args, True)
        env, supply = self._constants.copy(), self._supply
        keeper = callers.note(self.loader.plan) if callers.thread.open else None
        if supply:
            wanted = supply.prepare({slot: args[i] for slot, i in self._copied.items()})
        env[self._params] = self._values(args) if self._must_prepare else args
        if supply:
            supply.fill(env, wanted, keeper)
        self._run(env)
        results = [*self._results(env)]
        return self._finish(args, results) if self._must_finish else results

    def _values(self, args: Sequence[Array]) -> list[Array]:
        """The arrays that the plan starts from."""
        values = list(self._arrange(args) if self._arrange else args)
        for i in self._refs:
            values[i] = arrays.ref_value(args[i])
        if len({id(values[i]) for i in self._refs}) < len(self._refs):
            raise error(
                f"{self.loader.plan.name} got the same Ref twice, or both closes over it and got it"
                " as an argument. As with jax.jit, give it each Ref in one way only."
            )
        if self._donated and len({*map(id, values)}) < len(values):
            # One array in two roles must outlive its donation, until the other has been read.
            uses = Counter(map(id, values))
            for i in self._donated:
                if uses[id(values[i])] > 1 and isinstance(values[i], jax.Array):
                    values[i] = copied(values[i])
        return values

    def _finish(self, args: Sequence[Array], results: list[Array]) -> list[Array]:
        if self._refs:
            # A write changes a Ref's buffer in place, so what was only read from it is copied.
            buffers = {id(arrays.ref_value(args[i])) for i in self._refs}
            results = [copied(x) if id(x) in buffers else x for x in results]
        for i, sharding in self._shardings:
            x = results[i]
            if isinstance(x, jax.Array) and not _has(x, sharding):
                results[i] = jax.device_put(x, sharding)
        for i, committed in self._commits:
            results[i] = commit(results[i], committed)
        for i in self._written:
            arrays.set_ref_value(args[i], commit(results.pop(), locate(args[i]).committed))
        for i in self._donated:
            if isinstance(args[i], jax.Array) and not args[i].is_deleted():
                args[i].delete()
        return results

    def _debug(self, args: Sequence[Array]) -> list[Array]:
        """As under `jax.jit`, only results are checked: a NaN between two segments is no error."""
        nans, infs = jax.config.jax_debug_nans, jax.config.jax_debug_infs
        with traces.not_debugging():
            results = self(args)
            floats = [x for x in results if jax.dtypes.issubdtype(x.dtype, jnp.inexact)]
            for kind, check, is_on in (("nan", jnp.isnan, nans), ("inf", jnp.isinf, infs)):
                if is_on and any(check(x).any() for x in floats):
                    raise FloatingPointError(
                        f"{Source.here()}: invalid value ({kind}) encountered in"
                        f" {self.loader.plan.name}"
                    )
        return results


def copied(x: Array) -> Array:
    site, committed = locate(x)
    return commit(route(x.aval, site, site, copy=True)(x), committed)


def _has(x: Array, sharding: jax.sharding.Sharding) -> bool:
    lacks_mesh = isinstance(sharding, jax.NamedSharding) and not locate(x).site.is_mesh
    return x.sharding.is_equivalent_to(sharding, x.ndim) and not lacks_mesh


def _is_settled(entry: tuple[int, jax.sharding.Sharding]) -> bool:
    """Whether a result's sharding names its devices, and leaves no dimension to XLA."""
    spec = getattr(entry[1], "spec", ())
    return of_sharding(entry[1]) != HOST and jax.P.UNCONSTRAINED not in spec


def loader_for(plan: Plan, args: Sequence[Array], kind: type[L], options: Options) -> L:
    remote.agree(plan)
    values = [*map(arguments.held, args)]
    return kind(plan, options, propagate.plan_specs(plan, values))


def launcher_for(program: Program, plan: Plan, args: Sequence[Array], options: Options) -> Launcher:
    donated, unusable = program.donations
    if unusable:
        types = ", ".join(map(avals.describe, unusable))
        message = f"Some donated buffers were not usable: {types}. No result has their size."
        warnings.warn_explicit(message, UserWarning, *Source.here().line)
    loader = loader_for(plan, args, Loader, options)
    return Launcher(loader, args, donated, one_device.out_shardings(program, plan, args))


def load(program: Program, args: Sequence[Array], on_caller: bool = False) -> Launcher:
    """The launcher for arguments like these, which is made once."""

    def build() -> Launcher:
        plan, expected = plan_of(program, args), arguments.as_sharded(program, args)
        options = options_of(program, on_caller=on_caller)
        return launcher_for(program, plan, expected, options).given(program, expected, args)

    return program.memo(("launcher", *signatures(args), traces.current_mesh(), on_caller), build)
