"""A call that devplace owns: choose the home, load the plan once, and run it."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from devplace._compat import arrays, jits, traces
from devplace._compat.types import Array
from devplace._core.errors import Source
from devplace._core.program import Program
from devplace._core.sites import Location, locate
from devplace._run import homes, propagate, remote
from devplace._run.executables import Options
from devplace._run.orchestrator import Loader, compiled_segments, reader, span
from devplace._run.routes import commit
from devplace._split.plan import Plan
from devplace._split.policy import Policy
from devplace._split.split import split

L = TypeVar("L", bound=Loader)


def signature(x: Array) -> Hashable:
    """All that a plan depends on in one argument."""
    return jits.array_signature(x) if type(x) is arrays.Concrete else (jax.typeof(x), locate(x))


def plan_for(
    program: Program, locations: Sequence[Location], donated: tuple[int, ...] = ()
) -> Plan:
    def build() -> Plan:
        home = homes.of_call(program, locations)
        shared = remote.as_all_see(locations, home, homes.targets_of(program))
        plan = split(program, Policy(home), shared, donated)
        return dataclasses.replace(plan, compiler=compiled_segments)

    return program.memo(("plan", tuple(locations), donated), build)


class Launcher:
    """A loaded plan. It traces, resolves and compiles nothing when called."""

    def __init__(
        self, loader: Loader, args: Sequence[Array], donated: tuple[int, ...] = ()
    ) -> None:
        self.loader, plan = loader, loader.plan
        self._actions = loader.main()
        self._constants = loader.constants()
        self._params = span(plan.main.params)
        self._results, self._donated = reader(plan.main.results), donated
        self._written = plan.written_refs[::-1]
        self._refs = [i for i, x in enumerate(args) if isinstance(x, jax.Ref)]
        is_shared = remote.is_shared(plan)
        # An executable leaves its results uncommitted, unless it uses another kind of memory.
        is_unsure = any(slot.site.memory for slot in plan.slots)
        self._commits = [
            (i, d.committed or is_shared or d.site.memory is not None)
            for i, d in enumerate(plan.destinations)
            if d.committed or is_shared or is_unsure
        ]
        self._shardings = [
            (i, jax.NamedSharding(mesh, loader.specs[slot]))
            for i, slot in enumerate(plan.main.results)
            if slot in loader.specs and (mesh := plan.slots[slot].site.mesh)
        ]

    def __call__(self, args: Sequence[Array]) -> list[Array]:
        if traces.is_debugging():
            return self._debug(args)
        env = self._constants.copy()
        env[self._params] = args
        for i in self._refs:
            env[self._params.start + i] = arrays.ref_value(args[i])
        with arrays.explicit_transfers():
            for action in self._actions:
                action(env)
        results = list(self._results(env))
        for i, sharding in self._shardings:
            if not results[i].sharding.is_equivalent_to(sharding, results[i].ndim):
                results[i] = jax.device_put(results[i], sharding)
        for i, committed in self._commits:
            results[i] = commit(results[i], committed)
        for i in self._written:
            arrays.set_ref_value(args[i], results.pop())
        for i in self._donated:
            if isinstance(args[i], jax.Array) and not args[i].is_deleted():
                args[i].delete()
        return results

    def _debug(self, args: Sequence[Array]) -> list[Array]:
        """As under `jax.jit`, only results are checked: a NaN between two segments is no error."""
        checks = {
            "nan": jax.config.jax_debug_nans and jnp.isnan,
            "inf": jax.config.jax_debug_infs and jnp.isinf,
        }
        with traces.not_debugging():
            results = self(args)
            floats = [x for x in results if jax.dtypes.issubdtype(x.dtype, jnp.inexact)]
            for kind, check in checks.items():
                if check and any(check(x).any() for x in floats):
                    raise FloatingPointError(
                        f"{Source.here()}: invalid value ({kind}) encountered in"
                        f" {self.loader.plan.name}"
                    )
        return results


def loader_for(plan: Plan, args: Sequence[Array], kind: type[L], options: Options) -> L:
    remote.agree(plan)
    values = [arrays.ref_value(x) if isinstance(x, jax.Ref) else x for x in args]
    return kind(plan, options, propagate.plan_specs(plan, values))


def load(
    program: Program,
    args: Sequence[Array],
    donated: tuple[int, ...] = (),
    options: Options | None = None,
) -> Launcher:
    def build() -> Launcher:
        plan = plan_for(program, [locate(x) for x in args], donated)
        return Launcher(loader_for(plan, args, Loader, options or Options()), args, donated)

    return program.memo(("launcher", *map(signature, args), donated, options), build)
