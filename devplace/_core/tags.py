"""The tag: what one `on(...)` asks for, as the operations inside it carry it.

tag = Tag(cpu, only=frozenset({"solve"}))    # From on("cpu", only="solve").
tag.at({"solve"}, source).is_total           # Inside `jnp.linalg.solve` it places everything.
"""

import dataclasses
from collections.abc import Iterable

from devplace._core.errors import Line, Source
from devplace._core.sites import Site

UNSUPPORTED = "unsupported"


@dataclasses.dataclass(frozen=True)
class Tag:
    """The arguments of `on`, with their targets resolved."""

    site: Site
    only: frozenset[str] | None = None
    backward: Site | None = None
    line: Line | None = None
    """If given, `only` applies on this source line alone. `autoplace` uses that."""
    matched: bool = False
    """Whether this is the tag as it stands inside a scope or a call that `only` names."""
    written: str | None = None
    """The target as the user wrote it, if `override` has renamed it."""
    residuals: Site | None = None
    """Where the values that are saved for the backward pass wait."""
    is_home: bool = False
    """Whether it comes from `jit(device=...)`, which is a region only inside another jit."""

    @property
    def is_total(self) -> bool:
        """Whether it places every operation that carries it."""
        return self.only is None or self.matched

    def transposed(self) -> "Tag":
        """The tag of the backward pass."""
        site = self.backward or self.site
        return dataclasses.replace(self, site=site, backward=None, residuals=None)

    def names(self, found: Iterable[str], source: Source) -> bool:
        """Whether `only` has one of the names that were found at a source line."""
        named = self.only is not None and not self.only.isdisjoint(found)
        return named and self.line in (None, source.line)

    def at(self, found: Iterable[str], source: Source) -> "Tag":
        """The tag as it stands inside a scope or a call that has these names."""
        return dataclasses.replace(self, matched=True) if self.names(found, source) else self

    def __str__(self) -> str:
        only = "" if self.only is None else f", only={sorted(self.only)}".replace("'", '"')
        if self.written:
            return f'on("{self.written}"{only}), overridden to "{self.site.name}"'
        return f'on("{self.site.name}"{only})'
