"""Tables and figures. rich and matplotlib are imported only when one is drawn.

print(table(["step", "time"], [["svd", "3 ms"]], numeric=[1]))    # It fits 80 columns.
"""

import base64
import html
import io
import os
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

import jax

from devplace._compat import standin
from devplace._core.errors import error, printable
from devplace._format.words import WIDTH, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STAND_IN = (
    "The accelerator is a stand-in, a second CPU: these times show overhead only, and say nothing"
    " about a GPU."
)


def is_stand_in() -> bool:
    return standin.owns(jax.devices()[0])


def paragraph(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, break_on_hyphens=False, break_long_words=False)


def table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    numeric: Iterable[int] = (),
    cut: int | None = None,
) -> str:
    """Plain text that fits 80 columns. The `numeric` columns are set to the right.

    What is too long wraps; or with `cut`, that column alone is shortened.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = [[*map(printable, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    excess = sum(widths) + len(widths) - 1 - WIDTH
    if cut is not None and excess > 0:
        room = max(widths[cut] - excess, 10)
        rows = [[shortened(x, room) if i == cut else x for i, x in enumerate(r)] for r in rows]
    gap = int(sum(widths) + 2 * (len(widths) - 1) <= WIDTH)
    grid = Table(
        box=box.Box(str(box.SIMPLE_HEAD).replace("\u2500", "-")),  # Any terminal can encode it.
        show_edge=False,
        pad_edge=False,
        padding=(0, gap, 0, 0),
        header_style="",
    )
    right = set(numeric)
    for i, title in enumerate(header):
        side: Literal["left", "right"] = "right" if i in right else "left"
        grid.add_column(Text(title), justify=side, overflow="fold", no_wrap=i in right)
    for row in rows:
        grid.add_row(*map(Text, row))
    out = io.StringIO()
    Console(file=out, width=WIDTH, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def preformatted(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>"


def new_figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise error("drawing needs matplotlib. Run `pip install matplotlib`.") from None
    return Figure(figsize=(width, height), dpi=110, layout="constrained")


def check_image_path(path: str | os.PathLike[str], other: str = "") -> None:
    if not os.fspath(path).lower().endswith((".png", ".svg", ".pdf")):
        raise error(
            f"cannot tell the format of {os.fspath(path)!r}. End it in .png, .svg or .pdf{other}."
        )


def save_figure(figure: "Figure", file: str | os.PathLike[str] | io.BytesIO) -> None:
    kind = "png" if isinstance(file, io.BytesIO) else os.fspath(file)[-3:].lower()
    with warnings.catch_warnings():
        # A name in a script that the font lacks is drawn as boxes, and the table has it whole.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format=kind)


def inline_image(figure: "Figure", description: str) -> str:
    out = io.BytesIO()
    save_figure(figure, out)
    data = base64.b64encode(out.getvalue()).decode()
    return f'<img alt="{html.escape(description)}" src="data:image/png;base64,{data}">'
