"""Bases with a penalty on wiggliness, from Wood (2003, 2017) and Eilers and Marx (1996).

A basis is called on points (rows × variables) and gives its columns (rows × k). It works in standard units, where
no digits cancel. Each constructor takes distinct points, and gives a basis and a root R of its penalty R′R.
Where the knots are very uneven, R′R would have no digits left for its small eigenvalues.
"""

from dataclasses import replace
from functools import cached_property
from itertools import combinations_with_replacement
from math import factorial

import numpy as np
from scipy.interpolate import BSpline, make_interp_spline
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import cdist

from ...support import Floats, record

# As in mgcv, a thin plate spline is built from no more points than this.
MOST_KNOTS = 2000
# Up to this many, finding all eigenvectors is quicker than iterating for a few.
FEW_KNOTS = 120
ROWS_AT_ONCE = 64
# Points that differ by less than this many decimals of their range are one knot.
KNOT_DECIMALS = 8


@record
class Spline:
    """B-splines of (x − `origin`) / `unit`, times `coefficients`.

    Beyond its knots it goes on as a polynomial of the degree `beyond`, or repeats itself if that is None.
    """

    origin: Floats
    unit: float
    knots: Floats
    coefficients: Floats
    degree: int
    beyond: int | None

    @cached_property
    def curves(self) -> BSpline:
        return BSpline(self.knots, self.coefficients, self.degree, "periodic" if self.beyond is None else True)

    def __call__(self, points: Floats) -> Floats:
        x = ((points - self.origin) / self.unit)[:, 0]
        if self.beyond is None:
            return self.curves(x)
        inside = x.clip(self.knots[self.degree], self.knots[-self.degree - 1])
        columns = self.curves(inside)
        outside = np.flatnonzero(x != inside)
        for order in range(1, self.beyond + 1):
            distances = (x - inside)[outside, None]
            columns[outside] += self.curves(inside[outside], order) * distances**order / factorial(order)
        return columns


@record
class ThinPlate:
    """Radial functions about the `knots` times `weights`, and then the polynomials of a degree under `order`."""

    origin: Floats
    unit: float
    knots: Floats
    weights: Floats
    order: int

    def __call__(self, points: Floats) -> Floats:
        standard = (points - self.origin) / self.unit
        chunks = np.split(standard, range(ROWS_AT_ONCE, len(standard), ROWS_AT_ONCE))
        radial = np.vstack([_radial(chunk, self.knots, self.order) @ self.weights for chunk in chunks])
        return np.hstack([radial, polynomials(standard, self.order)])

    def without_knots(self) -> "ThinPlate":
        """With zeros for its radial columns, which are all of its cost."""
        return replace(self, knots=self.knots[:0], weights=self.weights[:0])


Margin = Spline | ThinPlate


def polynomials(points: Floats, order: int) -> Floats:
    """The products of fewer than `order` of the variables (rows × products), from the constant up."""
    variables = range(points.shape[1])
    products = [chosen for degree in range(order) for chosen in combinations_with_replacement(variables, degree)]
    return np.column_stack([points[:, chosen].prod(axis=1) for chosen in products])


def _radial(points: Floats, knots: Floats, order: int, unit: float = 1.0) -> Floats:
    """The thin plate spline's Green's function, up to a factor of either sign."""
    squares = cdist(points, knots, "sqeuclidean")
    radial = np.sqrt(squares) if points.shape[1] % 2 else np.log(unit**2 * squares + 1e-300)
    for _ in range((2 * order - points.shape[1]) // 2):
        radial *= squares
    return radial


def thin_plate(points: Floats, size: int, order: int) -> tuple[Margin, Floats]:
    """The full spline has a knot at each point. This keeps its `size` leading eigenvectors."""
    origin = points.mean(axis=0)
    unit = float(np.ptp(points, axis=0).max())
    knots = (points - origin) / unit
    if len(knots) > MOST_KNOTS:
        evenly = np.linspace(0, len(knots) - 1, MOST_KNOTS).astype(int)
        at_random = np.random.default_rng(0).choice(len(knots), MOST_KNOTS, replace=False)
        knots = knots[evenly if points.shape[1] == 1 else at_random]
    # A logarithm's unit adds only a polynomial to the spline. But it turns the eigenvectors, so mgcv's is taken.
    energy = _radial(knots, knots, order, unit)
    if len(knots) <= max(FEW_KNOTS, 3 * size):
        values, vectors = np.linalg.eigh(energy)
    else:
        values, vectors = eigsh(energy, size, v0=np.random.default_rng(0).standard_normal(len(knots)))
    leading = np.argsort(-abs(values))[:size]
    values, vectors = values[leading], vectors[:, leading]

    # The radial part must leave the polynomials to their own columns.
    unpenalised = polynomials(knots, order)
    free = np.linalg.qr(vectors.T @ unpenalised, mode="complete")[0][:, unpenalised.shape[1] :]
    # Rotating to the penalty's axes and scaling them keeps the digits of its smallest eigenvalues.
    energies, axes = np.linalg.eigh(free.T * values @ free)
    free = free @ axes / np.sqrt(abs(energies))
    root = np.diag(np.arange(size) < len(energies)).astype(float)
    if points.shape[1] > 1:
        return ThinPlate(origin, unit, knots, vectors @ free, order), root
    # In one variable it is a natural spline, whose cost for a row does not grow with the knots.
    at_knots = np.hstack([vectors * values @ free, unpenalised])
    return _through(origin, unit, knots[:, 0], at_knots, order), root


def _through(origin: Floats, unit: float, knots: Floats, values: Floats, order: int = 2) -> Spline:
    """The natural splines of the degree 2 × `order` − 1 through some `values` (knots × columns)."""
    flat = [(derivative, np.zeros(values.shape[1])) for derivative in range(order, 2 * order - 1)]
    curves = make_interp_spline(knots, values, 2 * order - 1, bc_type=(flat, flat) if flat else None)
    return Spline(origin, unit, curves.t, curves.c, curves.k, order - 1)


def cubic(points: Floats, size: int) -> tuple[Margin, Floats]:
    """A natural cubic spline, whose coefficients are its values at knots spread evenly through the points."""
    origin, unit = points.min(axis=0), float(np.ptp(points))
    knots = np.quantile((points - origin) / unit, np.linspace(0, 1, size))
    spline = _through(origin, unit, knots, np.eye(size))
    return spline, _curvature(spline, knots)


def cyclic(points: Floats, size: int, period: Floats | None) -> tuple[Margin, Floats]:
    """The same, with its last knot joined to its first, so that it has one column fewer than knots."""
    if period is not None:
        wrapped = np.where((points < period[0]) | (points > period[1]), (points - period[0]) % np.ptp(period), np.nan)
        points = np.unique(np.append(np.where(np.isnan(wrapped), points, period[0] + wrapped), period))[:, None]
    origin, unit = points.min(axis=0), float(np.ptp(points))
    knots = np.quantile((points - origin) / unit, np.linspace(0, 1, size))
    curves = make_interp_spline(knots, np.eye(size - 1)[np.arange(size) % (size - 1)], bc_type="periodic")
    spline = Spline(origin, unit, curves.t, curves.c, 3, None)
    return spline, _curvature(spline, knots)


def _curvature(spline: Spline, knots: Floats) -> Floats:
    """A root of ∫f″², by Simpson's rule, which is exact as f″ is linear between the knots."""
    bends = spline.curves(knots, 2)
    left, right = bends[:-1], bends[1:]
    return np.vstack([part * np.sqrt(np.diff(knots) / 6)[:, None] for part in (left, left + right, right)])


def p_spline(points: Floats, size: int, degree: int, order: int) -> tuple[Margin, Floats]:
    """B-splines on even knots, with a penalty on their coefficients' differences of this `order`."""
    # As in mgcv, the knots reach a thousandth of the range beyond the points.
    knots = -0.001 + 1.002 * np.arange(-degree, size + 1) / (size - degree)
    differences = np.diff(np.eye(size), order, axis=0)
    spline = Spline(points.min(axis=0), float(np.ptp(points)), knots, np.eye(size), degree, 1)
    return spline, differences
