"""The QR decomposition of a thin matrix of any length, in *panels* that stay in the cache.

    rows 0 to 255       ->  R
    R, rows 256 to 508  ->  R
    R, rows 509 to 761  ->  R

Each panel starts with the R of the one before. The signs are not LAPACK's, so this serves the SVD.
"""

from devplace._kernels import code, householder
from devplace._kernels.code import Whole, backwards, loop, repeat, smaller
from devplace._kernels.matrix import (
    Array,
    Dense,
    by_columns,
    copy_into,
    identity,
    stored,
    workspace,
    zeros,
)
from devplace._kernels.tiles import inner_products, less_products, put, tiles
from devplace._kernels.vector import counter, where

THIN = 2
"""A matrix is thin if one side is at least this many times the other."""

_PANEL_ENTRIES = 768, 8192
"""About what fits in the nearest cache, and in the next."""

_PANEL_SHAPE = 8
"""A panel is at least this many times as high as wide, since its first rows are extra work."""

_FEW_PANELS = 16
"""Rounding adds up from panel to panel. With more than this many, they fill the larger cache."""


def _panel_count(m: int, n: int) -> int:
    small, large = (entries // n for entries in _PANEL_ENTRIES)
    rows = max(min(max(m // _FEW_PANELS, small), large), _PANEL_SHAPE * n)
    return -(-(m - n) // rows)


class Panels:
    def __init__(self, a: Array) -> None:
        self._shape = m, n = a.shape
        self._count = count = _panel_count(m, n)
        self._step = -(-(m - n) // count)
        self._memory = workspace((n + self._step, count * n), a.dtype)
        self._taus = Dense((count, n), a.dtype)
        self.r = by_columns(a.part((n, n)))
        for k in repeat(0, count) if count > 1 else [0]:
            panel, rows = self._panel(k)
            copy_into(self.r, panel)
            for j in repeat(0, n):
                for i in loop(n, rows):
                    panel[i, j] = a[k * self._step + i, j]
                for i in loop(rows, panel.shape[0]):
                    panel[i, j] = 0
            copy_into(householder.triangulate(panel), self._taus.row(k))
            copy_into(householder.r_of(panel, n), self.r)

    def _panel(self, k: Whole) -> tuple[Array, Whole]:
        """Also gives how many of its rows are in use. The last panel may end in zeros."""
        (m, n), height = self._shape, self._memory.shape[0]
        return self._memory.part((height, n), 0, k * n), smaller(height, m - k * self._step)

    def q_times(self, small: Array, by_rows: bool) -> Array:
        """`Q @ small` for a square matrix, laid out by rows or by columns."""
        (m, n), dtype, top = self._shape, small.dtype, stored(small)
        result = Dense((m, n), dtype) if by_rows else Dense((n, m), dtype).T
        for back in repeat(0, self._count) if self._count > 1 else [0]:
            k = self._count - 1 - back
            panel, rows = self._panel(k)
            w = _weights(panel, self._taus.row(k), top)
            target, nothing = result.part(panel.shape, k * self._step), zeros((m,), dtype)
            # A very short last panel reaches into the rows of the one before, which comes next.
            for i in tiles(0, rows, dtype, may_overlap=True):
                for j in repeat(0, n):
                    put(target.column(j), i, less_products(nothing, panel, w.column(j), i, loop(n)))
            for at in code.indices(top.shape):  # The panel before starts from these rows.
                target[at] = top[at] = top[at] + target[at]
        return result


def _weights(a: Array, tau: Array, top: Array) -> Array:
    """Overwrite `a` with the V that has its reflections as columns, and give a small W.

    Together they take `V @ W` from the matrix that is `top` over zeros. So the long result is
    written once, and not once for each reflection.
    """
    n = a.shape[1]
    for i, j in code.indices((n, n)):
        a[i, j] = where(counter(i) > counter(j), a[i, j], identity((n, n), a.dtype)[i, j])
    w, overlaps, nothing = Dense((n, n), a.dtype), Dense((n,), a.dtype), zeros((n,), a.dtype)
    for k in backwards(0, n):
        v = a.column(k)
        for later in tiles(k + 1, n, a.dtype):
            put(overlaps, later, inner_products(v, a, later, k))
        for columns in tiles(0, n, a.dtype, may_overlap=True):
            given = less_products(nothing, top.T, v.conj(), columns, loop(k, n))
            taken = less_products(nothing, w.T, overlaps, columns, loop(k + 1, n))
            put(w.row(k), columns, [(y - x) * tau[k] for x, y in zip(given, taken, strict=True)])
    return w
