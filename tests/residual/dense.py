"""Synthetic repeated measures, and their covariance written out plainly from the parameters that a fit reports."""

from itertools import combinations

import numpy as np
import pandas as pd

from tests.dense import gls

WEEKS = np.array([0, 1, 2, 4])


def panel(subjects=36, seed=0, kept=0.85):
    """Shuffled, with gaps. Raters cross the subjects, and sites hold them."""
    random = np.random.default_rng(seed)
    subject = np.arange(subjects).repeat(4)
    visit = np.tile(np.arange(4), subjects)
    rater = random.integers(7, size=len(subject))
    x = random.normal(size=len(subject))
    root = np.linalg.cholesky(0.55 ** abs(WEEKS[:, None] - WEEKS))
    errors = (random.normal(size=(subjects, 4)) @ root.T).ravel() * (1 + 0.15 * visit) * np.exp(0.2 * x)
    effects = random.normal(size=7)[rater] + random.normal(size=6)[subject // 2 % 6]
    frame = pd.DataFrame(
        {
            "id": [f"s{number}" for number in subject],
            "site": subject // 2 % 6,
            "arm": np.where(subject % 2, "drug", "placebo"),
            "week": WEEKS[visit],
            "rater": rater,
            "x": x,
            "w": random.uniform(20, 60, len(x)),
            "y": 3 + 0.5 * x + 0.2 * visit + effects + errors,
        }
    )
    return frame.sample(frac=kept, random_state=seed).reset_index(drop=True)


class Rows:
    """A table's columns as plain arrays."""

    def __init__(self, data):
        self.x = data.x.to_numpy()
        self.weights = data.w.to_numpy()
        self.arms, self.arm_names = pd.factorize(data.arm)
        self.visits = np.searchsorted(WEEKS, data.week)
        codes = {factor: pd.factorize(data[factor])[0] for factor in ("id", "site", "rater")}
        self.share = {factor: own[:, None] == own for factor, own in codes.items()}

    def residual_covariance(self, values, structure):
        """R, from a dict of parameters by name. The dispersion may have an intercept and x."""
        sds = np.exp(values.get("dispersion: Intercept", 0) + values.get("dispersion: x", 0) * self.x)
        sds /= np.sqrt(self.weights)
        if structure is None:
            return np.diag(sds**2)
        matrices = np.array([_by_visit(values, structure, arm) for arm in self.arm_names])
        return self.share["id"] * matrices[self.arms, self.visits][:, self.visits] * np.outer(sds, sds)

    def covariance(self, values, structure):
        """V. A factor may have an intercept and a slope on x."""
        total = self.residual_covariance(values, structure)
        columns = np.column_stack([np.ones(len(self.x)), self.x])
        for factor, share in self.share.items():
            sds = np.array([values.get(f"sd_{name}|{factor}", 0) for name in ("Intercept", "x")])
            correlation = np.nan_to_num(values.get(f"cor_x.Intercept|{factor}", 0))
            if sds.any():
                total += share * (columns @ (np.outer(sds, sds) * [[1, correlation], [correlation, 1]]) @ columns.T)
        return total


def _by_visit(values, structure, arm):
    def value(*stems):
        names = [f"{stem}|residual{group}" for stem in stems for group in ("", f":{arm}")]
        return next(values[name] for name in [*names, "sigma"] if name in values)

    matrix = np.eye(len(WEEKS))
    for first, second in combinations(range(len(WEEKS)), 2):
        lag = WEEKS[second] - WEEKS[first]
        own = value("cor", "rate", f"cor_lag{lag}", f"cor_{WEEKS[second]}.{WEEKS[first]}")
        matrix[first, second] = matrix[second, first] = {"ar1": own**lag, "ou": np.exp(-own * lag)}.get(structure, own)
    sds = [value("sd", f"sd_{week}") for week in WEEKS]
    return matrix * np.outer(sds, sds)


def fixed_columns(data):
    """Those of `y ~ x + week`."""
    return np.column_stack([np.ones(len(data)), data.x, data.week])


def deviance(y, fixed, total, reml):
    _, uncertainty, squares = gls(y, fixed, total)
    determinants = np.linalg.slogdet(total)[1] - reml * np.linalg.slogdet(uncertainty)[1]
    return determinants + squares + (len(y) - reml * fixed.shape[1]) * np.log(2 * np.pi)


def reported(fit):
    """The covariance parameters, by name."""
    return {one.name: one.estimate for one in fit._fit.parameters if one.part != "mean"}
