"""Planning, lowering and compiling from the types of the arguments alone.

types = abstract(program, args)              # `jax.ShapeDtypeStruct`s.
lower(plan(program, args), types, options)   # Each segment's XLA programs. Nothing is run.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Sharding

from devplace._compat import arrays, traces
from devplace._compat.types import Array, Aval
from devplace._core import avals, sites
from devplace._core.program import Program
from devplace._core.sites import HOST, Location, Site
from devplace._run import arguments, homes, launch, one_device
from devplace._run.compile import propagate
from devplace._run.compile.executables import Executable, Options
from devplace._run.execute.orchestrator import Loader
from devplace._run.move import meshes
from devplace._split.cut.steps import Run, walk
from devplace._split.plan import Plan


class Segment(NamedTuple):
    title: str
    programs: list[jax.stages.Lowered]
    executable: Executable
    """Held so that loading the plan finds it, and does not lower it again."""


def abstract(program: Program, args: Sequence[Array]) -> list[Any]:
    """Stand-ins for arguments. Only those that are committed have a sharding."""

    def stand_in(x: Array, aval: Aval) -> object:
        if not avals.is_array(aval) or isinstance(x, jax.Ref):
            return x
        is_committed = not isinstance(x, traces.Tracer) and sites.locate(x).committed
        return avals.typed(aval, x.sharding if is_committed else None)

    placed = arguments.as_sharded(program, args)
    return [stand_in(x, aval) for x, aval in zip(placed, program.jaxpr.in_avals, strict=True)]


def plan(program: Program, args: Sequence[Array]) -> Plan:
    """The plan for arguments that are known by their types. Uncommitted ones will be brought home.

    But a budget counts the arguments where they are, as it does in a call.
    """
    if program.options.max_bytes:
        return launch.plan_of(program, args)
    locations = [*map(sites.locate, abstract(program, args))]
    loose = Location(sites.default())
    home = homes.of_call(program, [loose if at.site == HOST else at for at in locations])
    start = Location(home.site if home.site.is_local else HOST)
    locations = [start if at.site == HOST else at for at in locations]
    return launch.plan_for(program.changed(home=home), locations)


def input_shardings(program: Program, plan: Plan, args: Sequence[Array]) -> list[Sharding | None]:
    found = arguments.places(program, plan, args)
    wanted = (found.get(i, plan.home.site) for i in range(len(args)))
    return [at if isinstance(at, Sharding) else _sharding(at, jax.P()) for at in wanted]


def results(
    program: Program, plan: Plan, args: Sequence[Array]
) -> list[jax.ShapeDtypeStruct | Aval]:
    """The types of a call's results, each with the sharding that it will have."""
    specs = propagate.plan_specs(plan, [*map(arguments.held, args)])
    asked = dict(one_device.out_shardings(program, plan, args))
    found: list[jax.ShapeDtypeStruct | Aval] = []
    for i, aval in enumerate(program.jaxpr.out_avals):
        if not avals.is_array(aval):
            found.append(aval)
            continue
        spec = specs.get(plan.main.results[i], aval.sharding.spec)
        found.append(avals.typed(aval, asked.get(i) or _sharding(plan.destinations[i].site, spec)))
    return found


def _sharding(site: Site, spec: meshes.Split) -> Sharding | None:
    if site.mesh:
        return meshes.named(site.mesh, spec)
    return arrays.sharding_on(site.devices[0], site.memory) if site.devices else None


def lower(
    plan: Plan, args: Sequence[Array], options: Options, compile: bool = False
) -> list[Segment]:
    """Lower every segment of a plan.

    A segment on a mesh is lowered for the shardings of its inputs. Where another segment makes
    those, they are XLA's choice, which is known only once that one is compiled.
    """
    specs = propagate.plan_specs(plan, [*map(arguments.held, args)])
    known = dict(zip(plan.main.params, (getattr(x, "sharding", None) for x in args), strict=True))

    def sharding_of(slot: int) -> Sharding | None:
        aval, site = plan.slots[slot].aval, plan.slots[slot].site
        if known.get(slot) or not avals.is_array(aval):
            return known.get(slot)
        return _sharding(site, specs.get(slot, aval.sharding.spec))

    found, loader = [], Loader(plan, options)
    for kind, body in (("setup", plan.setup), ("segment", plan.main)):
        runs = [step for step in walk(body.steps) if isinstance(step, Run)]
        for number, step in enumerate(runs, 1):
            ready = loader.executable(step)
            programs = ready.lower_for([*map(sharding_of, step.inputs)])
            if compile and step.site.is_mesh:
                known.update(zip(step.outputs, programs[0].compile().output_shardings, strict=True))
            found.append(Segment(f"{kind} {number} on {step.site.name}", programs, ready))
    return found
