"""The splitter's result."""

import dataclasses

from devplace._core.sites import Location
from devplace._format import plans
from devplace._split import describe
from devplace._split.assign import Destination
from devplace._split.graph import record
from devplace._split.steps import Body, Move, Run, Segment, Slot, Transfer, walk


@record
class Plan:
    """What a call does: the segments that it runs, and the arrays that it moves between them.

    Print it for an overview. `explain()` says why each operation is where it is, and `to_dict()`
    gives the same as plain data.
    """

    name: str
    home: Location
    setup: Body
    """The steps that run once: placing tables, and what depends on them alone."""
    main: Body
    slots: tuple[Slot, ...]
    destinations: tuple[Destination, ...]
    written_refs: tuple[int, ...]
    """The arguments that are `Ref`s and take the last results as their new values."""

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The segments of a call in launch order; those in loops and branches count once."""
        return tuple(step.segment for step in walk(self.main.steps) if isinstance(step, Run))

    @property
    def setup_segments(self) -> tuple[Segment, ...]:
        """The segments that depend on tables alone, and so run only once."""
        return tuple(step.segment for step in self.setup.steps if isinstance(step, Run))

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        """One for each array that a call moves from a device to another."""
        moves = (step for step in walk(self.main.steps) if isinstance(step, Move))
        hops = (t for move in moves for t in move.transfers if t.crosses)
        return tuple(
            dataclasses.replace(t, aval=a, parts=()) for t in hops for a in t.parts or [t.aval]
        )

    def to_dict(self) -> plans.Data:
        """The plan as data that `json.dumps` takes."""
        return describe.as_data(self.name, self.home.site, self.setup, self.main)

    def explain(self) -> str:
        """The plan with every operation, its line, and the reason for its device."""
        return plans.as_text(self.to_dict(), reasons=True)

    def __repr__(self) -> str:
        return plans.as_text(self.to_dict())

    def _repr_html_(self) -> str:
        return plans.as_html(self.to_dict())
