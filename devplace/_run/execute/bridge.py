"""A plan inside a program that someone else compiles.

Home segments become part of that program. Each other segment is reached by one host callback,
which calls an executable that was compiled beforehand.

    jax.jit(lambda x: tanh(on("cpu")(svd)(sin(x))))
    # XLA compiles  sin; callback; tanh.  The callback launches the CPU's own executable for `svd`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from devplace._compat import arrays, lowering, traces
from devplace._compat.types import Array, HostArray, LoweringContext
from devplace._core import avals, sites, survey
from devplace._core.codec import Codec, Sealed, codec_for
from devplace._core.errors import Source, error
from devplace._core.operations import Kind, named
from devplace._core.program import Program
from devplace._core.sites import HOME, HOST, Foreign, Location, Site
from devplace._core.survey import Trait
from devplace._run.compile import emit, propagate
from devplace._run.compile.emit import emit_with_kernels
from devplace._run.compile.executables import Options
from devplace._run.execute.orchestrator import Loader
from devplace._run.execute.stage import Stager
from devplace._run.move import routes
from devplace._split.cut.steps import Call, Run, Step, bodies_in, walk
from devplace._split.graph import Node, Reason
from devplace._split.policy import Policy
from devplace._split.split import split

Callback = Callable[..., list[HostArray]]

_REDUCERS = named(Kind.SWEEP, Kind.ASSEMBLY)
"""If one of these holds a program, XLA compiles it into a loop over elements, and a callback there
aborts the process.
"""


def reachable(site: Site, source: Source | None = None) -> Site:
    """A site that this thread can use in place of another. JAX can deadlock in a callback."""
    if routes.thread.caller is None:
        return site
    refuse_caller(site, source)
    return sites.private_cpu() if site.is_cpu and not site.is_mesh and not site.is_remote else site


def refuse_caller(site: Site, source: Source | None = None) -> None:
    """In a callback, refuse the accelerator that waits for it."""
    caller = routes.thread.caller
    if caller is not None and site.platform == caller.platform and not site.is_cpu:
        raise error(
            f"under a jax.jit, this code runs in a host callback, which cannot use {site.name} as"
            f" it asks to. {_ORCHESTRATE}",
            source,
        )


def _private(site: Site) -> Site:
    return sites.private_cpu() if site.is_local_cpu else site


@dataclasses.dataclass(frozen=True)
class _Bridged(Policy):
    """Between two callbacks every value is in the foreign program, which owns its buffers."""

    foreign: Site
    """Where the foreign program runs. That is home too, unless tables must be kept out of it."""
    has_tables: bool

    holds_values = False

    def reach(self, target: Site) -> Site:
        foreign = self.foreign
        covered = isinstance(foreign, Foreign) and foreign.covers(target) and not self.has_tables
        is_foreign = target in (HOME, foreign) or target.devices == foreign.devices != ()
        return self.home.site if is_foreign or covered else _private(target)

    def site_for_python(self, call: Node) -> Site:
        """A callback cannot use the device that called it, so by default it gets CPU arrays."""
        return sites.private_cpu() if call.reason is Reason.HOME or call.site.is_cpu else call.site

    def keeps_constants(self, site: Site) -> bool:
        """The foreign program would embed them, which is worse than computing them again."""
        return site != self.foreign


def lower(ctx: LoweringContext, *args: object, program: Program, **_: object) -> Sequence[object]:
    """The lowering rule of `placed`."""
    devices, platform = lowering.devices_of(ctx) or (), lowering.platforms_of(ctx)[0]
    device = devices[0] if len(devices) == 1 and sites.at(devices[0]).platform == platform else None
    if device and Trait.MESHED not in survey.survey(program.jaxpr).traits:
        home = sites.at(device)
    else:
        propagates = lowering.device_count(ctx) > 1 and not lowering.has_explicit_axes(ctx)
        home = Foreign(platform, devices, propagates)
    obstacle, fix, source = lowering.callback_obstacle(ctx), remedy(ctx), Source.here()
    if reducers := [name for name in lowering.enclosing_primitives() if name in _REDUCERS]:
        obstacle = f"XLA cannot call back from the function that {reducers[0]} applies to elements"
        fix = "Annotate the whole operation instead."
    build = functools.partial(_Bridge, program, home, obstacle, fix, source)
    bridge = program.memo(("bridge", home, obstacle), build)
    with (
        jax.enable_x64(program.x64),
        jax.disable_jit(False),
        emit.explaining_failure(bridge.plan.segments),
    ):
        return lowering.lower_as(bridge, ctx, args)


class _Bridge:
    def __init__(
        self, program: Program, home: Site, obstacle: str | None, fix: str, source: Source
    ) -> None:
        self._home = home
        # Like a callback, a kernel exists only in this process, so an export cannot hold one.
        self._stays_here = obstacle is None
        # On a CPU a callback is the way to keep tables out of the executable.
        has_tables = Trait.TABLES in survey.survey(program.jaxpr).traits and obstacle is None
        base = Location(_private(home) if has_tables else home)
        arguments = [base] * len(program.jaxpr.in_avals)
        policy = _Bridged(base, home, has_tables)
        self.plan = plan = split(program, policy, arguments, source=source)
        if any(d.site.processor != base.site for d in plan.destinations):
            raise transfer_error(fix, source)
        for step in plan.steps:
            if isinstance(step, Run | Call) and self._calls_back(step):
                self._check(step, obstacle, fix)
        self._propagates = isinstance(home, Foreign) and home.propagates
        self._relayed = set() if self._propagates else self._between_callbacks()
        self._loader = Loader(plan, Options(in_callback=True))
        self._callbacks: dict[Step, Callback] = {}
        self._constants = self._loader.constants()
        self._stager = Stager(self._compute, self._embedded)

    def _calls_back(self, step: Step) -> bool:
        return isinstance(step, Call) or (isinstance(step, Run) and step.site != self._home)

    def _between_callbacks(self) -> set[int]:
        """The slots that a callback fills and that nothing but callbacks reads."""
        steps, bodies = [*walk(self.plan.main.steps)], bodies_in(self.plan.main)
        made = {slot for step in steps if self._calls_back(step) for slot in step.outputs}
        read = {slot for step in steps if not self._calls_back(step) for slot in step.inputs}
        return made - read - {slot for body in bodies for slot in body.results}

    def _codec(self, slot: int) -> Codec:
        aval = self.plan.slots[slot].aval
        return Sealed(aval) if slot in self._relayed and Sealed.suits(aval) else codec_for(aval)

    def _check(self, step: Run | Call, obstacle: str | None, fix: str) -> None:
        site, source = step.site, (step.node if isinstance(step, Call) else step.segment).source
        if obstacle is not None:
            problem = f"this runs on {site.name} through a host callback, but {obstacle}."
            raise error(f"{problem} {fix}", source)
        own_backend = site.platform == self._home.platform and not site.is_cpu
        if own_backend and isinstance(step, Call):
            raise error(
                f"under a jax.jit, nojit runs in a host callback, which cannot use {site.name}"
                f' as the enclosing annotation asks. {fix} Or place this call on "cpu".',
                source,
            )
        if own_backend or not site.is_local:
            raise error(
                f"a jax.jit on {self._home.name} cannot reach {site.name}: XLA does not"
                f" allow that from a callback. {fix}",
                source,
            )

    def __call__(self, *args: Array) -> list[Array]:
        return self._stager.body(self.plan.main, args, {})

    def _embedded(self, slot: int) -> Any:
        value = self.plan.slots[slot].value
        if avals.is_table(value.table, value.aval):
            return value.table  # This very object is what JAX may have hoisted.
        codec = codec_for(value.aval)
        data = codec.data(self._constants[slot] if value.table is None else value.table)
        return codec.from_data(arrays.constant(data, codec.data_type))

    def _compute(self, step: Run | Call, args: Sequence[Array | None]) -> Sequence[Array]:
        if isinstance(step, Run) and not self._calls_back(step):
            given = self._stager.filled(step, args)
            if any(node.after for node in step.segment.nodes):
                given = lax.optimization_barrier(given)
            if step.segment.kernels and self._stays_here:
                return emit_with_kernels(step.segment, given)
            return emit.emit(step.segment, given, keep_mesh=True)
        if not self._propagates:
            return self._call_back(step, args)
        results = self._call_back(step, jax.tree.map(propagate.replicated, args))
        if isinstance(step, Call):  # `nojit` ties its results to its arguments itself.
            meshed = (x for x in args if x is not None and avals.is_meshed(jax.typeof(x)))
            like = next(meshed, None)
            return [propagate.replicated(y, like) for y in results]
        return propagate.tie_shardings(step.segment, args, results)

    def _call_back(self, step: Run | Call, args: Sequence[Array | None]) -> list[Array]:
        env = {slot: x for slot, x in zip(step.inputs, args, strict=True) if x is not None}
        passed = list(env)
        codecs = [self._codec(slot) for slot in step.outputs]
        effects = step.segment.effects if isinstance(step, Run) else frozenset()
        if step not in self._callbacks:
            self._callbacks[step] = self._callback(step, passed, bool(effects))
        wired = [self._codec(slot).to_wire(env[slot]) for slot in passed]
        types = [codec.wire_type for codec in codecs]
        results = lowering.call_host(self._callbacks[step], wired, types, effects)
        # Without this, XLA lifts a callback out of a while_loop whose whole body it is.
        results = lax.optimization_barrier(results)
        return [codec.from_wire(x) for x, codec in zip(results, codecs, strict=True)]

    def _callback(self, step: Run | Call, passed: list[int], has_effects: bool) -> Callback:
        is_python = isinstance(step, Call)
        for x in step.node.function.captured() if isinstance(step, Call) else ():
            keep_on_host(x)
        inputs = [(slot, self._receiver(slot, is_python)) for slot in passed]
        outputs = [(slot, self._codec(slot).write_wire) for slot in step.outputs]
        action, constants = self._loader.action(step), self._constants

        def compute(args: Sequence[HostArray]) -> list[HostArray]:
            env = constants.copy()
            with arrays.explicit_transfers():
                for (slot, receive), x in zip(inputs, args, strict=True):
                    env[slot] = receive(x)
                action(env)
                return [write(env[slot]) for slot, write in outputs]

        def callback(*args: HostArray) -> list[HostArray]:
            if not (is_python or has_effects or traces.is_debugging()):
                return compute(args)
            with _as_callback(self._home):
                return compute(args)

        vars(callback)["loader"] = self._loader  # It holds the shared tables.
        return callback

    def _receiver(self, slot: int, for_python: bool) -> routes.Hop:
        """From what a callback is given to what its segment or uncompiled code takes."""
        aval, site = self.plan.slots[slot].aval, self.plan.slots[slot].site
        read = self._codec(slot).read_wire
        if for_python:
            upload = routes.route(aval, HOST, site)
            return lambda x: upload(read(x.copy()))  # XLA reuses the buffer, which Python may keep.
        upload = routes.into_executable(aval, HOST, site)
        return lambda x: upload(read(x))


def keep_on_host(x: Array) -> None:
    """Have JAX remember an array's value, since a GPU cannot be read from its own callback."""
    x = arrays.key_data(x)
    if type(x) is arrays.Concrete and not x.is_deleted() and x.is_fully_addressable:
        with arrays.explicit_transfers():
            np.asarray(x)


@contextlib.contextmanager
def _as_callback(caller: Site) -> Iterator[None]:
    before, routes.thread.caller = routes.thread.caller, caller
    try:
        with traces.top_level(), arrays.separate_effects():
            yield
    finally:
        routes.thread.caller = before


_ORCHESTRATE = (
    "Put devplace.orchestrate around the call of that jit, which also works for a library's own,"
    " such as nnx.jit. If it is your own jax.jit, you can write devplace.jit in its place."
)


def remedy(ctx: LoweringContext) -> str:
    """What to do about a placement that the program being lowered cannot carry out."""
    if lowering.is_exporting(ctx):
        return "Export each part by itself, or turn the annotation off with devplace.override."
    if lowering.is_in_shard_map(ctx):
        return "Move it out of the shard_map, which XLA always compiles whole."
    if lowering.module_name(ctx).startswith("jit_devplace_"):  # This is a segment of a plan.
        return "Move it out of the primitive around it, which devplace cannot open."
    return _ORCHESTRATE


def transfer_error(fix: str, source: Source | None = None) -> Exception:
    return error(
        "a program that XLA compiles whole, such as a jax.jit or a lax loop that is called eagerly,"
        f" keeps all of its values on one device, so it cannot honour this transfer. {fix}",
        source,
    )
