"""The compile table: how each kind of site lowers, compiles and launches a segment.

Lowering and compiling are separate steps, and need no arrays. Equal segments share an executable
for as long as some plan holds it.

    ready = executable(step, options)
    ready.lower(); ready.compile()    # The second may be on another thread.
    outputs = ready.call(*inputs)
"""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
from jax.stages import Compiled, Lowered

from devplace._compat import arrays, jits, traces
from devplace._compat.types import Array, Aval, Eqn, Mesh
from devplace._core import avals, survey
from devplace._core.cache import Shared
from devplace._core.codec import codec_for
from devplace._core.sites import Host, Local, Remote, Sharded, Site
from devplace._core.survey import Trait
from devplace._run.compile import host_segments
from devplace._run.compile.emit import emit, emit_with_kernels, explaining_failure, mesh_for
from devplace._run.move import meshes, remote, routes
from devplace._split import describe
from devplace._split.cut.steps import Run, Segment
from devplace._split.graph import Op
from devplace._split.walks import walk

Launch = Callable[..., Sequence[Array]]
"""Takes a segment's inputs at its site, and gives its outputs there."""


class Options(NamedTuple):
    on_caller: bool = False
    """Whether CPU segments must run on the calling thread, whose heap can keep its pages."""
    compiler: tuple[tuple[str, Hashable], ...] = ()
    """The `compiler_options` of `jax.jit`."""
    apart: object = None
    """Any object, to compile afresh and share executables only with those who pass the same."""
    in_callback: bool = False
    """Whether an accelerator waits for the segments, which must then ask nothing of it."""
    uploads: tuple[tuple[int, Site], ...] = ()
    """For one segment, the positions of the results that go on to a GPU, each with its GPU."""


class Executable:
    """A segment on its way to running. Call `lower`, then `compile`, which any thread may do."""

    call: Launch
    compiled: Compiled | None = None

    def __init__(self, step: Run, options: Options) -> None:
        self.step, self.segment, self.options = step, step.segment, options
        self.x64 = self.segment.needs_x64

    @property
    def is_ready(self) -> bool:
        return hasattr(self, "call")

    def lower(self) -> list[Lowered]:
        """The XLA programs that the segment consists of."""
        return []

    def lower_for(self, shardings: Sequence[jax.sharding.Sharding | None]) -> list[Lowered]:
        """The same, given the shardings of the inputs, which matter only on a mesh."""
        return self.lower()

    def compile(self) -> None:
        """Set `call`."""

    def scratch_bytes(self) -> int:
        """The memory that a launch needs besides its inputs and outputs, once compiled."""
        usage = self.compiled and self.compiled.memory_analysis()
        eqns = (node.eqn for node in walk(self.segment.nodes) if isinstance(node, Op))
        return (usage.temp_size_in_bytes if usage else 0) + sum(_hidden_tables(eqns).values())

    @contextlib.contextmanager
    def _as_traced(self) -> Iterator[None]:
        with jax.enable_x64(self.x64), explaining_failure([self.segment]):
            yield

    def _jit(self, function: Launch) -> jax.stages.Wrapped:
        function.__name__ = function.__qualname__ = label(self.segment)
        options = dict(self.options.compiler) or None
        return jax.jit(function, donate_argnums=self.step.donated, compiler_options=options)


class OnDevice(Executable):
    _lowered: Lowered | None = None

    def lower(self) -> list[Lowered]:
        segment = self.segment
        types = enumerate(v.aval for v in segment.inputs)
        self._tokens = tokens = {
            i: codec_for(aval) for i, aval in types if not avals.is_array(aval)
        }

        def function(*args: Array) -> list[Array]:
            return self._emit(
                [tokens[i].from_wire(x) if i in tokens else x for i, x in enumerate(args)]
            )

        if self._lowered is None:
            self._jitted, given = self._jit(function), [*map(self._argument, self._parameters())]
            with self._at_its_device():
                self._lowered = self._jitted.trace(*given).lower()
        return [self._lowered]

    @contextlib.contextmanager
    def _at_its_device(self) -> Iterator[None]:
        with traces.top_level(), jax.default_device(self.segment.site.handle), self._as_traced():
            yield

    def _parameters(self) -> list[Aval]:
        return [v.aval for v in self.segment.inputs]

    def _emit(self, args: Sequence[Array]) -> list[Array]:
        return emit_with_kernels(self.segment, args)

    def _argument(self, aval: Aval) -> Aval | jax.ShapeDtypeStruct:
        site = self.segment.site.keeping(aval)
        if not site.memory:
            return avals.unsharded(aval) if avals.is_array(aval) else codec_for(aval).wire_type
        return avals.typed(aval, arrays.sharding_on(site.devices[0], site.memory))

    def compile(self) -> None:
        self.compiled = self.lower()[0].compile()
        if self.options.on_caller and self.segment.site.devices[0].device_kind == "cpu":
            arrays.keep_on_calling_thread(self.compiled)
        direct, tokens = jits.direct_call(self.compiled), self._tokens

        def call(*args: Array) -> Sequence[Array]:
            given: Sequence[Any] = args
            if tokens:
                given = [tokens[i].write_wire(x) if i in tokens else x for i, x in enumerate(args)]
            try:
                return direct(*given)
            except ValueError as failure:
                if "compiled for input layouts" not in str(failure):
                    raise
            # An argument has a layout of its own, for which `jax.jit` compiles the segment again.
            # Asking each argument for its layout beforehand would cost more than a launch.
            with self._at_its_device():
                return [routes.commit(y, False) for y in self._jitted(*given)]

        self.call = self._guarded(call)

    def _guarded(self, launch: Launch) -> Launch:
        return launch


class _OnMesh(Executable):
    """The shardings of the arguments are XLA's choice, so `jax.jit` dispatches on them."""

    def __init__(self, step: Run, options: Options) -> None:
        super().__init__(step, options)
        segment, self._own = step.segment, cast(Mesh, step.site.mesh)
        self._mesh = mesh_for(segment, self._own)
        self._jitted = self._jit(lambda *args: emit(segment, args, keep_mesh=True))

    def lower_for(self, shardings: Sequence[jax.sharding.Sharding | None]) -> list[Lowered]:
        """Once this is compiled, `jax.jit` finds it for arguments with these shardings."""
        types = [
            avals.typed(v.aval, meshes.with_axes_of(self._mesh, sharding)) if sharding else v.aval
            for v, sharding in zip(self.segment.inputs, shardings, strict=True)
        ]
        with traces.top_level(), traces.ambient_mesh(self._mesh), self._as_traced():
            return [self._jitted.trace(*types).lower()]

    def scratch_bytes(self) -> int:
        """A plan does not know how XLA will split the inputs, so they are split as typed."""

        def sharding_of(aval: Aval) -> jax.NamedSharding | None:
            if not avals.is_array(aval):
                return None
            is_split = aval.sharding.mesh == self._own.abstract_mesh
            return jax.NamedSharding(self._own, aval.sharding.spec if is_split else jax.P())

        # Compiling can wait for the mesh's other processes, which may not be asking.
        if self.compiled is None and not self._own.is_multi_process:
            (lowered,) = self.lower_for([sharding_of(v.aval) for v in self.segment.inputs])
            self.compiled = lowered.compile()
        return super().scratch_bytes()

    def call(self, *args: Array) -> Sequence[Array]:
        with traces.ambient_mesh(self._mesh), self._as_traced():
            if self._mesh == self._own:
                return self._jitted(*args)
            outputs = self._jitted(*(meshes.relabelled(x, self._mesh) for x in args))
            return [meshes.relabelled(y, self._own) for y in outputs]


class _InAnotherProcess(Executable):
    def call(self, *args: Array) -> Sequence[Array]:
        return [remote.handle(v.aval, self.segment.site) for v in self.segment.outputs]


class _OnHost(Executable):
    def call(self, *args: Array) -> Sequence[Any]:
        return host_segments.take_views(self.segment, *args)


_TABLE: dict[type[Site], type[Executable]] = {
    Local: OnDevice,
    Host: _OnHost,
    Sharded: _OnMesh,
    Remote: _InAnotherProcess,
}

_executables = Shared()


def executable(step: Run, options: Options, kind: type[Executable] | None = None) -> Executable:
    """The executable for a step: of the kind that the table has, unless one is given."""
    kind = kind or _TABLE[type(step.site)]
    key = kind, step.segment.key(), step.donated, options, traces.configuration()
    return _executables.get(key, lambda: kind(step, options))


def _hidden_tables(eqns: Iterable[Eqn]) -> dict[int, int]:
    """The bytes of each table in a call that devplace cannot open. XLA keeps those at the site."""
    found: dict[int, int] = {}
    for body in (body for eqn in eqns for body in survey.bodies(eqn)):
        if Trait.TABLES in survey.survey(body).traits:
            held = [*zip(getattr(body, "consts", ()), body.constvars, strict=False)]
            held += [(v.val, v) for eqn in body.eqns for v in eqn.invars if hasattr(v, "val")]
            found |= {id(x): avals.nbytes(v.aval) for x, v in held if avals.is_table(x, v.aval)}
            found |= _hidden_tables(body.eqns)
    return found


def label(segment: Segment) -> str:
    """The name that a segment has in `jax.profiler` and XLA's dumps."""
    words = ["devplace", segment.site.name, *describe.main_operations(segment, 2)]
    return re.sub(r"\W+", "_", "_".join(words))
