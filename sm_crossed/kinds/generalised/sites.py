"""Expectation propagation's sites, and the one-dimensional integrals that update them.

A site is a Gaussian function of a row's η, exp(νη − τη²/2), that stands in for the row's density. With the sites, η
has a normal posterior N(m, h). Putting one row's density back in place of its site gives its *tilted* distribution.
Every array is batch × sites, unless it says otherwise.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...families import Derivatives, Outcomes
from ...families.binomial import Binomial
from ...support import costs
from ...support.blocks import runs
from ...support.types import Floats, Indices
from .clusters import hermite_rule
from .problem import GeneralisedProblem

# Up to each posterior SD, in units of `Regression.bend`, so many points give a row's moments to about five digits.
WIDEST = (0.2, 0.4, 0.65, 1.0, 1.5, 2.2, 3.5)
POINTS = (5, 7, 9, 13, 19, 31, 51, 101)
# The nodes spread over at least this share of a site's own variance, so that its moments keep their digits.
LEAST_VARIANCE = 1e-5


class Bends(NamedTuple):
    """Second derivatives of a row's part of the deviance, beyond a Gaussian's: in its mean m, its variance h and the
    family's other predictors. Each of those adds a leading axis."""

    mm: Floats
    mh: Floats
    hh: Floats
    om: Floats
    oh: Floats
    oo: Floats


class Sites:
    """Each observation has a site, however its rows were tallied or merged, so that every such form gives one fit.

    Equal sites are kept once, with their `counts`. A binomial row has two `copies`: its successes, then its failures.
    A weight under 1 is a `power` of the density.
    """

    def __init__(self, problem: GeneralisedProblem, rows: Outcomes) -> None:
        self.problem = problem
        self.outcomes = replace(rows, weights=None)
        self.copies = 1
        self.constant = problem.constant
        weights = rows.weights_or_one
        if isinstance(problem.family, Binomial) and rows.trials is not None:
            self.outcomes = Outcomes(np.repeat([1.0, 0.0], len(rows)))
            self.copies = 2
            self.constant += np.vecdot(rows.log_choose, weights)
            weights = np.concatenate([weights * rows.values, weights * rows.failures], axis=-1)
        self.counts = np.maximum(weights, 1)
        self.powers = np.minimum(weights, 1)
        self._ranks = np.empty(0, dtype=int)
        self._runs: list[tuple[Indices, Outcomes, int]] = []

    def of_rows(self, values: Floats) -> Floats:
        """Each site's row's value, from (… × rows)."""
        return np.tile(values, self.copies)

    def summed(self, values: Floats) -> Floats:
        """Each row's sum over its sites, from (… × sites)."""
        totals = self.counts * values
        return totals if self.copies == 1 else np.add(*np.split(totals, 2, axis=-1))

    def tangent(self, linear: Floats, own: Floats, least: float = 0.0) -> Floats:
        """τ and ν (2 × batch × sites) at the rows' η, as Laplace has them, but with no τ below `least`.

        Negative ones can leave another row's cavity without a distribution, from which the sweeps do not recover.
        """
        means = self.of_rows(linear)
        found = self.problem.family.derivatives(self.outcomes, means, own, 2)
        precisions = np.maximum(-found[2], least)
        return self.powers * np.stack([precisions, found[1] + precisions * means])

    def runs(self, sds: Floats, may_change: bool) -> list[tuple[Indices, Outcomes, int]]:
        """Sites that need the same number of points, few enough to stay in the cache."""
        ranks = np.searchsorted(WIDEST, np.fmax.reduce(sds) / self.problem.bend) if may_change else self._ranks
        if not np.array_equal(ranks, self._ranks):
            self._ranks = ranks
            self._runs = []
            for rank, points in enumerate(POINTS):
                alike = np.flatnonzero(ranks == rank)
                for run in runs(len(alike), max(costs.LARGE_PANEL // (points * len(sds)), 1)):
                    self._runs.append((alike[run], self.outcomes.take(alike[run]), points))
        return self._runs


class Tilted:
    """The tilted distributions, for `natural` parameters τ and ν and the rows' posterior means and variances.

    Attributes
    ----------
    log_masses
        The log of the posterior mean of a density over its site, if that is 1 at m.
    shifts, ratios
        The mean less m, in posterior SDs, and the variance over h.
    """

    def __init__(
        self, sites: Sites, natural: Floats, linear: Floats, leverages: Floats, own: Floats, may_regroup: bool = True
    ) -> None:
        self.sites = sites
        self.own = own
        self.precisions = natural[0]
        self.means = sites.of_rows(linear)
        self.slopes = natural[1] - self.precisions * self.means
        least = LEAST_VARIANCE / np.maximum(abs(self.precisions), sites.problem.bend**-2)
        self.variances = np.maximum(sites.of_rows(leverages), least)
        self.sds = np.sqrt(self.variances)
        self._runs = sites.runs(self.sds, may_regroup)
        self.log_masses = np.empty(self.means.shape)
        moments = np.empty((4, *self.means.shape))
        for chosen, outcomes, points in self._runs:
            nodes, _, masses, highest = self._at_nodes(chosen, outcomes, points, 0)
            sums = np.tensordot(nodes ** np.arange(5)[:, None], masses, 1)
            self.log_masses[:, chosen] = highest + np.log(sums[0])
            moments[:, :, chosen] = sums[1:] / sums[0]
        self.shifts = moments[0]
        self.ratios = moments[1] - self.shifts**2
        self._higher = moments[2:]

    def _at_nodes(
        self, chosen: Indices, outcomes: Outcomes, points: int, order: int
    ) -> tuple[Floats, Derivatives, Floats, Floats]:
        """Standard nodes, then the densities and masses there (nodes × batch × chosen), and the masses' log unit."""
        rule = hermite_rule(points, 1)
        nodes = rule.nodes[:, 0]
        sds = self.sds[:, chosen]
        linear = self.means[:, chosen] + nodes[:, None, None] * sds
        found = self.sites.problem.family.derivatives(outcomes, linear, self.own, order, order)
        # The rule's log weight less the site's log is a quadratic in the node.
        powers = np.column_stack([rule.log_weights[:, 0] - nodes**2 / 2, -nodes, nodes**2 / 2])
        terms = np.stack([np.ones(sds.shape), self.slopes[:, chosen] * sds, self.precisions[:, chosen] * sds**2])
        logs = np.tensordot(powers, terms, 1)
        logs += self.sites.powers[..., chosen] * np.maximum(found[0], -1e300)
        highest = logs.max(axis=0)
        logs -= highest
        return nodes, found, np.exp(logs, out=logs), highest

    @property
    def mismatch(self) -> Floats:
        """How far the moments are from the posterior's (2 × batch × sites). The squares add up to a deviance."""
        counts = self.sites.counts
        # About so many sites share each effect, and their errors add up before they are squared.
        together = counts.sum(axis=-1) / np.vecdot(counts, abs(self.precisions) * self.variances)
        weights = counts * together.clip(1, 1 / LEAST_VARIANCE)[:, None]
        return np.sqrt(weights) * np.stack([self.shifts, (self.ratios - 1) / np.sqrt(2)])

    @property
    def changes(self) -> Floats:
        """Those in τ and ν that would give the posterior these moments, if the other sites stayed as they are."""
        in_precisions = (1 / self.ratios - 1) / self.variances
        return np.stack([in_precisions, self.shifts / (self.ratios * self.sds) + in_precisions * self.means])

    def derivatives(self, count: int) -> tuple[Floats, Bends]:
        """For the rows: the mean slopes (count × batch × rows) in the family's other predictors, and the `Bends`."""
        shifts = self.shifts
        third, fourth = self._higher
        skews = (third - shifts * (3 * self.ratios + shifts**2)) / self.ratios**1.5
        kurtoses = (fourth - shifts * (4 * third - shifts * (6 * self.ratios + 3 * shifts**2))) / self.ratios**2
        # The variance of a standardised square, beyond what the value itself explains. A Gaussian's is 2.
        spreads = kurtoses - 1 - skews**2
        (slopes, with_value, with_square), curvatures = self._other_moments(count)
        on_square = (with_square - skews * with_value) / spreads
        on_value = with_value - skews * on_square
        explained = with_value[:, None] * on_value + with_square[:, None] * on_square
        bends = Bends(
            mm=2 * skews**2 / (spreads * self.variances),
            mh=-2 * skews / (spreads * self.variances * self.sds),
            hh=(2 / spreads - 1) / self.variances**2,
            om=-2 * on_value / self.sds,
            oh=-2 * on_square / self.variances,
            oo=-2 * (curvatures - explained),
        )
        if not self.sites.problem.family.has_intercept:
            self._tie_thresholds(slopes, bends)
        return self.sites.summed(slopes), Bends._make(map(self.sites.summed, bends))

    def _tie_thresholds(self, slopes: Floats, bends: Bends) -> None:
        """Moving η and its two thresholds together changes nothing. Take the rule's errors out of that, in place.

        They would otherwise hide a separation, along which the other rows move in just this way.
        """
        shares = np.zeros(slopes.shape)  # Of each error. An end category has only one threshold.
        shares[:2] = np.nan_to_num(abs(slopes[:2]) / abs(slopes[:2]).sum(axis=0))
        slopes -= shares * (self.slopes + slopes[:2].sum(axis=0))
        bends.om[:] -= shares * (2 * self.precisions + bends.mm + bends.om[:2].sum(axis=0))
        bends.oh[:] -= shares * (bends.mh + bends.oh[:2].sum(axis=0))
        errors = bends.om + bends.oo[:2].sum(axis=0)
        errors -= shares * errors[:2].sum(axis=0) / 2
        bends.oo[:] -= shares[:, None] * errors + errors[:, None] * shares

    def _other_moments(self, count: int) -> tuple[Floats, Floats]:
        """Of the slopes in the other predictors: their means and their covariances with the standardised η and its
        square (3 × count × …), and the second derivatives of `log_masses` (count × count × …)."""
        firsts = np.empty((3, count, *self.means.shape))
        seconds = np.empty((count, count, *self.means.shape))
        for chosen, outcomes, points in self._runs if count else ():
            nodes, found, masses, _ = self._at_nodes(chosen, outcomes, points, 2)
            chances = masses / masses.sum(axis=0)
            powers = self.sites.powers[..., chosen]
            standard = (nodes[:, None, None] - self.shifts[:, chosen]) / np.sqrt(self.ratios[:, chosen])
            centred = []
            for one in range(count):
                slopes = np.where(chances > 0, powers * found[0, one], 0)
                mean = (chances * slopes).sum(axis=0)
                centred.append(slopes - mean)
                weighted = chances * centred[one] * standard
                firsts[:, one][..., chosen] = mean, weighted.sum(axis=0), (weighted * standard).sum(axis=0)
                for other in range(one + 1):
                    terms = np.where(chances > 0, powers * found[0, one, other], 0) + centred[one] * centred[other]
                    seconds[one, other][:, chosen] = seconds[other, one][:, chosen] = (chances * terms).sum(axis=0)
        return firsts, seconds
