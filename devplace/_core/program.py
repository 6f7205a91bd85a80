"""The program that the `placed` primitive carries.

program = Program(jaxpr, "sin", tag=Tag(cpu))
program(x)    # Binds `placed`: this runs a plan, or adds one equation to the current trace.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax

from devplace._compat import hooks, jaxprs, traces
from devplace._compat.types import Array, Aval, Jaxpr, Params
from devplace._core import avals, sites, survey
from devplace._core.boundary import Boundary
from devplace._core.cache import Cache
from devplace._core.errors import Source, error, explaining_recursion
from devplace._core.options import NO_OPTIONS, JitOptions
from devplace._core.primitives import placed_p
from devplace._core.sites import Location
from devplace._core.survey import Trait
from devplace._core.tags import Tag

T = TypeVar("T")

_NO_BOUNDARY = Boundary()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A jaxpr, and where it runs. JAX cannot see inside, so it never embeds the constants.

    With a `tag` it is a region, made by `on`. Without one it is the body of a `devplace.jit`.
    """

    jaxpr: Jaxpr
    name: str
    tag: Tag | None = None
    home: Location | None = None
    """The home when this is the outermost program; None to choose it from the arguments."""
    left_in_place: tuple[bool, ...] = ()
    """For each output, whether it is left where it was computed. By default all are sent home."""
    reverse_only: str | None = None
    """The feature, if any, that leaves this program without a forward derivative."""
    linear: bool = False
    """Whether this is such a missing forward derivative, which can be transposed but not run."""
    x64: bool = dataclasses.field(default_factory=lambda: jax.config.jax_enable_x64)
    saved: int = 0
    """How many of the last outputs are residuals. Only those may share an argument's buffer."""
    boundary: Boundary = _NO_BOUNDARY
    options: JitOptions = NO_OPTIONS

    def __post_init__(self) -> None:
        vars(self)["left_in_place"] = self.left_in_place or (False,) * len(self.jaxpr.outvars)

    @functools.cached_property
    def _memo(self) -> Cache:
        return Cache(256)

    def memo(self, key: Hashable, build: Callable[[], T]) -> T:
        """Something derived from this program, built once under the x64 setting of its trace."""

        def build_as_traced() -> T:
            with explaining_recursion, jax.enable_x64(self.x64):
                return build()

        return self._memo.get((key, traces.configuration()), build_as_traced)

    def derive(self, jaxpr: Jaxpr, left_in_place: Sequence[bool] = (), **changes: Any) -> "Program":
        """The program for a transformed jaxpr, whose arguments and results are other ones."""
        changes.update(jaxpr=jaxpr, left_in_place=tuple(left_in_place), boundary=_NO_BOUNDARY)
        return dataclasses.replace(self, **{"saved": 0, **changes})

    def within(self, outer: JitOptions) -> "Program":
        """The same program, under the options of what is around it too."""
        options = self.options.within(outer)
        return self if options == self.options else self.changed(options=options)

    def changed(self, **changes: Any) -> "Program":
        """As `dataclasses.replace`, but the same object each time, so that its memo serves."""
        return self.memo((*changes.items(),), lambda: dataclasses.replace(self, **changes))

    @functools.cached_property
    def donations(self) -> tuple[tuple[int, ...], list[Aval]]:
        """The arguments that a call gives up, and the types of those that it cannot use."""
        return self.boundary.donations(self.jaxpr)

    @property
    def donated(self) -> tuple[int, ...]:
        return self.donations[0]

    def __call__(self, *args: Array) -> list[Array]:
        return placed_p.bind(*args, **self.params)

    @functools.cached_property
    def params(self) -> Params:
        """The parameters of `placed`.

        Under a foreign jit, a table that the accelerator reads must be part of that jit's program.
        Newer JAX passes such constants in, but only those that it finds in a parameter that is a
        jaxpr. So `tables` is a jaxpr that holds them.
        """
        if not self.needs_devices:
            hooks.ask_for_devices_only_if(placed_p, _needs_devices)
        on_cpu = self.tag and self.tag.is_total and self.tag.site.is_cpu
        if on_cpu or sites.default().is_cpu:
            return {"program": self}
        tables = [x for x, aval in jaxprs.hoisted(self.jaxpr) if avals.is_table(x, aval)]
        return {"program": self} | ({"tables": jaxprs.trace(lambda: tables, [])} if tables else {})

    @functools.cached_property
    def needs_devices(self) -> bool:
        """Whether a target could be just where a foreign jit runs, which only its devices tell."""
        meshes = {aval.sharding.mesh for aval in self.jaxpr.in_avals if avals.is_meshed(aval)}
        targets = [*survey.survey(self.jaxpr).targets, *([self.tag.site] if self.tag else [])]
        if not meshes or any(site.is_mesh for site in targets):
            return True
        if any(mesh.size > 1 for mesh in meshes):
            return False
        # The jit runs on one device, of which a mesh gives the kind.
        kinds = {device.device_kind for site in targets for device in site.devices}
        homes = [mesh.abstract_device for mesh in meshes]
        return any(home is None or home.device_kind in kinds for home in homes)

    def refuse_budgets_beyond(self, outermost: JitOptions) -> None:
        """Only the outermost program is planned, so it must answer for each budget inside it.

        That is not asked while tracing, since a jaxpr may be evaluated eagerly, or never run.
        """
        _refuse_budgets([self], outermost, Source.here(), set())

    def no_forward_mode(self, source: Source | None = None) -> Exception:
        return error(
            f"{self.reverse_only} is reverse-mode only, but a forward derivative (jvp, jacfwd,"
            " linearize or hessian) was asked for. Use jax.grad, jax.vjp or jax.jacrev.",
            source,
        )

    def __repr__(self) -> str:
        return f"{self.tag or self.name} {self.jaxpr}"


def _refuse_budgets(
    parts: Iterable[Program | Jaxpr], outermost: JitOptions, source: Source, seen: set[int]
) -> None:
    for part in parts:
        if isinstance(part, Program) and not outermost.answers_for(part.options):
            raise error(
                f"{part.name} has max_bytes, but it is part of another program, whose memory it"
                " cannot answer for. Give max_bytes to the outermost devplace.jit, or to a"
                " devplace.orchestrate around the outermost jax.jit.",
                source,
            )
        jaxpr = part.jaxpr if isinstance(part, Program) else part
        if id(jaxpr) not in seen and Trait.PLACED in survey.survey(jaxpr).traits:
            seen.add(id(jaxpr))
            for eqn in jaxpr.eqns:
                inner = [eqn.params["program"]] if eqn.primitive is placed_p else survey.bodies(eqn)
                _refuse_budgets(inner, outermost, Source(eqn.source_info, source), seen)


def _needs_devices(params: Params) -> bool:
    return params["program"].needs_devices
