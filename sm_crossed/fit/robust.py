"""Cluster-robust covariance of the fixed effects: Bell and McCaffrey's (2002) CR2, with their degrees of freedom.

The work is done on whitened rows, and in coordinates where the model's own covariance of β is I. There each cluster
enters only through its information G = X′V⁻¹X and its score s = X′V⁻¹(y − Xβ), which (I − G)^(-1/2) corrects.
"""

from copy import copy

import numpy as np
import pandas as pd

from ..design import Design, as_labels
from ..fit.uncertainty import Sensitivity
from ..support import CrossedError, DataError, Floats, Indices, limited_threads, record, require_memory
from ..support.blocks import chunks
from .fitted import Fitted, Robust

# A cluster that has all but this share of some direction's information is alone in determining it.
ALONE = 1e-9
# A contrast with this share of its variance from such directions has no robust error.
ALONE_IN_PART = 1e-6


def cluster_name(design: Design, cluster: str | None) -> str:
    """By default, the factor that holds all the others."""
    design.recipe.refuse_smooths("A smooth's penalty joins the clusters that CR2 needs apart", "Write ns(x, df = 4)")
    factors = design.level_codes
    if cluster is None and not factors:
        raise CrossedError("cov_type='CR2' needs cluster=, the name of the column whose levels are independent.")
    return min(factors, key=lambda name: factors[name].max()) if cluster is None else cluster


def clusters_of(design: Design, cluster: str | None) -> Indices:
    """Each row's cluster: a level of a grouping factor, or of a column."""
    factors = design.level_codes
    cluster = cluster_name(design, cluster)
    if not isinstance(cluster, str) or (cluster not in factors and cluster not in design.rows.table):
        raise CrossedError(f"cluster must name a grouping factor, such as {list(factors)}, or a column of the data.")
    codes = factors[cluster] if cluster in factors else as_labels(design.rows.table[cluster]).codes[design.rows.fitted]
    if codes.min() < 0:
        raise DataError(f"The cluster {cluster!r} is missing in {(codes < 0).sum():,} of the fitted rows.")
    codes = pd.factorize(codes)[0]
    if codes.max() < 1:
        raise DataError(f"Cluster-robust errors need several clusters, but {cluster!r} has one level.")
    for name, levels in factors.items():
        cluster_of_level = np.zeros(levels.max() + 1, dtype=int)
        cluster_of_level[levels] = codes
        if (cluster_of_level[levels] != codes).any():
            raise DataError(
                f"Cluster-robust errors need independent clusters, but the levels of {name!r} cross those of "
                f"{cluster!r}. Cluster by a factor in which all the others are nested."
            )
    known = design.sampling_correlation
    if known is not None and (codes[known.tocoo().row] != codes[known.indices]).any():
        raise DataError(
            f"Cluster-robust errors need independent clusters, but the matrix of variances links levels of {cluster!r}."
        )
    return codes


def robust_options(design: Design, cov_type: str, cluster: str | None, ddf: str | None) -> dict[str, str | None]:
    """Those arguments of `fit` as a result keeps them, checked before any work is done."""
    if str(cov_type).upper() == "CR2":
        if str(ddf).lower() == "kenward-roger":
            raise CrossedError("Kenward-Roger's method corrects the model's own errors. With CR2, leave out ddf.")
        clusters_of(design, cluster)
        return {"cov_type": "CR2", "cluster": cluster}
    if cov_type != "nonrobust":
        raise CrossedError(f"cov_type must be 'nonrobust' or 'CR2', not {cov_type!r}.")
    if cluster is not None:
        raise CrossedError("cluster is for cluster-robust errors. Add cov_type='CR2'.")
    return {}


@record
class ClusterDegrees:
    """Satterthwaite's df for rows of contrasts, found as if the model were right.

    `root` (coefficients × p) leads to the coordinates of the work. In them, each cluster's information has the
    eigenvectors `axes` (clusters × p × p) and the eigenvalues `shares` (clusters × p), which are 0 where it is alone.
    """

    root: Floats
    axes: Floats
    shares: Floats

    def __call__(self, rows: Floats) -> Floats:
        runs = chunks(len(rows), self.shares.size + len(self.root) ** 2 + 1)
        return np.concatenate([np.empty(0), *(self._degrees(rows[run] @ self.root) for run in runs)])

    def _parts(self, rows: Floats) -> tuple[Floats, Floats]:
        """The estimated covariance is a sum of outer products of normal vectors, one a cluster. Those of clusters
        i and j have the covariance Aᵢ′Aᵢ if i = j, and otherwise −Uᵢ′Uⱼ. A and U are clusters × p × rows.
        """
        shares = self.shares[..., None]
        turned = self.axes.mT @ rows.T
        return turned * np.sqrt(shares), self.axes @ (turned * shares / np.sqrt(1 - shares))

    def _degrees(self, rows: Floats) -> Floats:
        """A contrast that rests on one cluster alone has no estimate of its variance, and gets NaN."""
        own, shared = self._parts(rows)
        variances = (own**2).sum(axis=1)  # clusters × rows
        shared = shared.transpose(2, 0, 1)  # rows × clusters × p
        between = ((shared.mT @ shared) ** 2).sum(axis=(1, 2)) - (np.vecdot(shared, shared) ** 2).sum(axis=1)
        with np.errstate(invalid="ignore"):
            degrees = variances.sum(axis=0) ** 2 / ((variances**2).sum(axis=0) + between)
        degrees[~rows.any(axis=1)] = np.inf
        return np.where(variances.sum(axis=0) >= (1 - ALONE_IN_PART) * np.vecdot(rows, rows), degrees, np.nan)

    def joint(self, rows: Floats, excess: Floats, statistic: float) -> tuple[float, float]:
        """Pustejovsky and Tipton's (2018) HTZ: Hotelling's T², for a Wishart with the estimate's total variance.

        Pooling the rows' own df would reject 14% of true hypotheses of 5 df in 16 clusters.
        """
        rows = rows[:, : len(self.root)] @ self.root
        if not rows.any():  # Only the mean's coefficients have robust df.
            return statistic, np.inf
        count = len(rows)
        own, shared = self._parts(np.linalg.qr(rows.T)[0].T)
        if (own**2).sum() < count - ALONE_IN_PART:
            return np.nan, np.nan
        # Each pair of clusters, with the covariance P, adds tr(P²) + tr(P)².
        total = _trace_terms(own.mT @ own) - _trace_terms(shared.mT @ shared)
        for column in range(shared.shape[1]):
            products = np.tensordot(shared[:, column], shared, (0, 0))  # rows × p × rows
            total += np.einsum("sbt,tbs", products, products) + (products**2).sum()
        wishart = count * (count + 1) / total
        degrees = wishart - count + 1 if wishart > count - 1 else np.nan
        return statistic * degrees / wishart, degrees


def _trace_terms(symmetric: Floats) -> float:
    """The sum of tr(P²) + tr(P)² over a stack of matrices."""
    return float((symmetric**2).sum() + (symmetric.trace(0, 1, 2) ** 2).sum())


def with_errors_of(fit: Fitted, original: Fitted) -> Fitted:
    """A refit, with the kind of errors that the `original` has."""
    return with_cr2(fit, original.robust.cluster) if original.robust else fit


def with_cr2(fit: Fitted, cluster: str | None) -> Fitted:
    """The same fit, whose tests of β do not rely on the model's covariance."""
    clusters = clusters_of(fit.design, cluster)
    numbers = 4.0 * (clusters.max() + 1) * fit.estimates.covariance.size
    require_memory(numbers, "That is for cluster-robust errors of so many fixed effects.")
    with limited_threads(large=False):
        root, left, right, apart, is_mean, merged_row = fit.working_rows()
        if merged_row is not None:
            clusters = clusters[np.unique(merged_row, return_index=True)[1]]
        products = _by_cluster(left, right, clusters)
        shares, axes = np.linalg.eigh(products[..., :-1])
        is_alone = shares > 1 - ALONE
        shares = np.where(is_alone, 0, shares.clip(0))
        corrections = np.where(is_alone, 0, (1 - shares) ** -0.5)
        scores = (axes @ (corrections[..., None] * (axes.mT @ products[..., -1:])))[..., 0] @ root.T
    degrees = ClusterDegrees(np.where(is_mean, root.T, 0).T, axes, shares)
    covariance = scores.T @ scores + apart
    robust = copy(fit)
    robust.robust = Robust(cluster, Sensitivity(np.empty((0, *covariance.shape)), covariance, degrees))
    return robust


def _by_cluster(left: Floats, right: Floats, clusters: Indices) -> Floats:
    """left′ right over each cluster's rows. Clusters of one size share a call."""
    sizes = np.bincount(clusters)
    order = np.argsort(clusters, kind="stable")
    starts = np.cumsum(sizes) - sizes
    products = np.empty((len(sizes), left.shape[1], right.shape[1]))
    for size in np.unique(sizes):
        chosen = np.flatnonzero(sizes == size)
        rows = order[starts[chosen, None] + np.arange(size)]
        products[chosen] = left[rows].mT @ right[rows]
    return products
