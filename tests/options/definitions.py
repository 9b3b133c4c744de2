"""What a model's numbers mean, from SciPy's distributions and dense matrices. Only estimates are read from a fit."""

import numpy as np
import pandas as pd
from scipy import linalg, special, stats

from tests.families.laws import OrderedBeta, Tweedie, Unfrozen

INVERSE_LINKS = {"logit": special.expit, "probit": special.ndtr, "log": np.exp, "identity": lambda eta: eta}
# Each family's distribution at a mean, a dispersion and some trials, and the dispersion of the synthetic data.
LAWS = {
    "binomial": (lambda mean, phi, n: (stats.binom, n, mean), 1),
    "betabinomial": (lambda mean, phi, n: (stats.betabinom, n, mean * phi, (1 - mean) * phi), 5),
    "poisson": (lambda mean, phi, n: (stats.poisson, mean), 1),
    "negativebinomial": (lambda mean, phi, n: (stats.nbinom, phi, phi / (phi + mean)), 3),
    "nbinom1": (lambda mean, phi, n: (stats.nbinom, mean / phi, 1 / (1 + phi)), 2),
    "gamma": (lambda mean, phi, n: (stats.gamma, phi, 0, mean / phi), 6),
    "inversegaussian": (lambda mean, phi, n: (stats.invgauss, mean * phi, 0, 1 / phi), 0.03),
    "gaussian": (lambda mean, phi, n: (stats.norm, mean, phi), 0.7),
    "beta": (lambda mean, phi, n: (stats.beta, mean * phi, (1 - mean) * phi), 12),
    "lognormal": (lambda mean, phi, n: (stats.lognorm, phi, 0, mean), 0.4),
    "weibull": (lambda mean, phi, n: (stats.weibull_min, 1 / phi, 0, mean), 0.4),
    "t": (lambda mean, phi, n, log_df=1.6: (stats.t, np.exp(log_df), mean, phi), 0.7),
    "tweedie": (lambda mean, phi, n, logit=0: (Unfrozen(Tweedie), mean, phi, logit), 2),
    "orderedbeta": (lambda mean, phi, n, low=-2, high=2: (Unfrozen(OrderedBeta), mean, phi, low, high), 12),
}
DEFAULT_LINKS = {"t": "identity"} | dict.fromkeys(("binomial", "betabinomial", "beta", "orderedbeta"), "logit")
# Each residual structure's correlation of a later visit with an earlier one.
CORRELATIONS = {
    "us": lambda own, later, earlier: own[f"cor_{later}.{earlier}"],
    "cs": lambda own, later, earlier: own["cor"],
    "toep": lambda own, later, earlier: own[f"cor_lag{later - earlier}"],
    "ar1": lambda own, later, earlier: own["cor"] ** (later - earlier),
    "ou": lambda own, later, earlier: np.exp(-own["rate"] * (later - earlier)),
}
RATINGS = ["poor", "fair", "good", "best"]


def link_of(case):
    return case.arguments.get("link", DEFAULT_LINKS.get(case.family, "log"))


def law_of(case, rows, eta, phi, shapes=()):
    """A SciPy distribution and its arguments, which are far quicker than a frozen one."""
    trials = rows.trials.to_numpy() if case.has_trials else 1
    return LAWS[case.family][0](INVERSE_LINKS[link_of(case)](eta), phi, trials, *shapes)


def draw_response(case, rows, eta, rng, other=0):
    """`other` is what effects add to the dispersion or the zeros."""
    if not case.family:
        return 5 + eta + rng.normal(0, 0.7, len(rows))
    if case.family == "ordinal":
        codes = np.digitize(2 * eta + rng.logistic(size=len(rows)), [-1, 0.4, 1.8])
        return pd.Categorical.from_codes(codes, RATINGS, ordered=True)
    if case.family == "binomial" and not case.has_trials:
        eta = 2 * eta
    phi = LAWS[case.family][1] * np.exp(other)
    law, *shapes = law_of(case, rows, eta + 1.6 * (link_of(case) == "log"), phi)
    values = law.rvs(*shapes, random_state=rng)
    zeros = special.expit(special.logit(0.25) + 2 * other)
    return values * (rng.random(len(rows)) > zeros) if case.has("zero_inflation", "hurdle") else values


def weights_of(case, rows):
    return rows[case.arguments["weights"]].to_numpy() if "weights" in case.arguments else np.ones(len(rows))


def offset_of(case, rows):
    return rows.exposure.to_numpy() * case.has("offset", "offset_term")


def other_predictor(case, coefficients, part, rows):
    """That of the dispersion or of the zeros. Its one factor is the arm, and its one covariate x."""
    total = rows["shift"].to_numpy() * ("offset" in case.arguments.get(part, ""))
    is_treated = (rows.arm == "treated").to_numpy()
    for name, value in coefficients.items():
        if name.startswith("s(u)"):  # A smooth's trend, whose column is checked against mgcv's elsewhere.
            total = total + value * rows[name].to_numpy()
        elif name.startswith("arm"):
            total = total + value * (1 - 2 * is_treated if case.has("sum") else is_treated)
        else:
            total = total + value * (rows.x.to_numpy() if name == "x" else 1)
    return total


def other_coefficients(case, fit):
    """A Series for each part of the model beside its mean, in the order of `params`."""
    parts = [part for part in ("dispersion", "zero_inflation", "hurdle") if case.has(part)]
    if case.family == "ordinal":
        parts = ["thresholds", *["nominal"] * case.has("nominal"), *parts]
    elif case.family not in (None, "binomial", "poisson"):
        parts = ["dispersion", *["shape"] * (case.family in ("t", "tweedie", "orderedbeta")), *parts]
    return {part: fit.coef_table(part=part).estimate for part in parts}


class Response:
    """The distribution of the response in some rows of a generalised model, as a function of η (… × rows)."""

    def __init__(self, case, rows, coefficients, added=0):
        """Random effects have `added` this to the one other predictor that has some."""
        self.case = case
        self.rows = rows
        self.thresholds = coefficients.get("thresholds")
        parts = coefficients.keys() - {"thresholds", "shape", "nominal"}
        self.moves = np.outer(rows.side, coefficients.get("nominal", 0))
        self.shapes = list(coefficients.get("shape", ()))
        predictors = {part: other_predictor(case, coefficients[part], part, rows) for part in parts}
        predictors |= {part: predictors[part] + added for part in case.random_parts}
        self.phi = np.exp(predictors.get("dispersion", 0))
        self.zero = special.expit(predictors.get("zero_inflation", predictors.get("hurdle", -np.inf)))
        self.y = (rows.y.cat.codes + 1 if case.family == "ordinal" else rows.y).to_numpy()

    def _chances(self, eta):
        below = special.expit(
            (self.thresholds.to_numpy() + self.moves - eta[..., None]) / np.reshape(self.phi, (-1, 1))
        )
        return np.diff(below, prepend=0, append=1)

    def _share(self, law, shapes):
        """What multiplies the family's own density."""
        return (1 - self.zero) / (law.sf(0, *shapes) if self.case.has("hurdle") else 1)

    def log_density(self, eta):
        if self.thresholds is not None:
            return np.log(self._chances(eta)[..., np.arange(len(self.y)), self.y - 1])
        law, *shapes = law_of(self.case, self.rows, eta, self.phi, self.shapes)
        own = (law.logpmf if hasattr(law, "pmf") else law.logpdf)(self.y, *shapes) + np.log(self._share(law, shapes))
        if self.case.is_censored:
            lower, upper = self.y + abs(self.y) * [-self.rows.below, self.rows.above]
            with np.errstate(divide="ignore"):
                return np.where(lower < upper, np.log(law.sf(lower, *shapes) - law.sf(upper, *shapes)), own)
        if not np.any(self.zero):
            return own
        return np.where(self.y > 0, own, np.log(self.zero + np.exp(own) * (not self.case.has("hurdle"))))

    def moments(self, eta):
        """The mean and the variance."""
        if self.thresholds is not None:
            scores = np.arange(1, len(self.thresholds) + 2)
            first, second = self._chances(eta) @ scores, self._chances(eta) @ scores**2
        else:
            law, *shapes = law_of(self.case, self.rows, eta, self.phi, self.shapes)
            mean, variance = law.stats(*shapes)
            share = self._share(law, shapes)
            first, second = share * mean, share * (variance + mean**2)
        return first, second - first**2


def of_predictor(table, column, part):
    """A table's rows for one predictor, without its name before their terms'."""
    pieces = table[column].str.rpartition(": ")
    return table.assign(**{column: pieces[2]})[pieces[0].replace("", "mean") == part]


def random_design(case, fit, rows, part="mean"):
    """A predictor's Z (rows × effects), the effects' covariance G, and their modes."""
    columns, blocks, modes = [np.zeros((len(rows), 0))], [np.zeros((0, 0))], [np.zeros(0)]
    if not case.random:
        return columns[0], blocks[0], modes[0]
    variances = of_predictor(fit.varcorr(), "term1", part)
    for group, effects in of_predictor(fit.ranef(), "term", part).groupby("group", sort=False):
        levels = effects.level.to_numpy()
        if group == "id:wave":  # A series.
            ids, visits = np.array([level.split(":") for level in levels]).T
            visits = visits.astype(float)
            sd, rate = variances.sdcor[variances.group == group]
            columns.append((rows.id.to_numpy()[:, None] == ids) & (rows.wave.to_numpy()[:, None] == visits))
            blocks.append(sd**2 * np.exp(-rate * abs(visits[:, None] - visits)) * (ids[:, None] == ids))
            modes.append(effects.estimate)
            continue
        if group.startswith("mm("):
            share = rows.share.to_numpy()[:, None]
            member = share * (rows.item.to_numpy()[:, None] == levels) + (rows.other.to_numpy()[:, None] == levels)
            member = member if "scale = FALSE" in case.random else member / (share + 1)
        else:
            member = rows[group].to_numpy()[:, None] == levels
        columns.append(member * rows.assign(Intercept=1)[effects.term].to_numpy())
        own = variances[variances.group == group]
        entries = dict(
            zip(map(frozenset, zip(own.term1, own.term2.fillna(own.term1), strict=True)), own.vcov, strict=True)
        )
        within = np.array([[entries[frozenset([one, other])] for one in effects.term] for other in effects.term])
        known = case.arguments.get("covariances", {}).get(group)
        blocks.append(within * (levels[:, None] == levels if known is None else known.loc[levels, levels].to_numpy()))
        modes.append(effects.estimate)
    for position, term in fit._fit.recipe.smooths.items():  # Their bases are checked against mgcv's elsewhere.
        if term.predictor != part:
            continue
        columns.append(term.block.at(rows[["u"]].to_numpy(float)))
        blocks.append(fit._fit.covariances[position])
        modes.append(fit._fit.modes[position][0])
    return np.hstack(columns), linalg.block_diag(*blocks), np.concatenate(modes)


def other_design(case, fit, rows):
    """As `random_design`, for the one other predictor that has effects, if any does."""
    return random_design(case, fit, rows, "".join(case.random_parts))


def with_trends(fit, rows):
    """With a column for the trend of any smooth in the dispersion."""
    recipe = fit._fit.recipe
    if not any(term.predictor == "dispersion" for term in recipe.smooths.values()):
        return rows
    trend = recipe.predictors["dispersion"].fixed.coding.smooth_part
    return rows.assign(**{trend.names[0]: trend.blocks[0].at(rows[["u"]].to_numpy(float))[:, 0]})


def residual_covariance(case, fit, rows):
    """R (rows × rows) of a linear model."""
    if case.has("variances"):
        return np.diag(rows.v)
    sds = weights_of(case, rows) ** -0.5
    if case.has("dispersion"):
        sds = sds * np.exp(other_predictor(case, fit.coef_table(part="dispersion").estimate, "dispersion", rows))
    if not case.has("residual"):
        return np.diag(sds**2) * (1 if case.has("dispersion") else fit.scale)
    estimates = fit.parametric_bootstrap(1, seed=0).estimate  # The one public list of all the parameters.
    R = np.zeros((len(rows), len(rows)))
    for places in rows.groupby("id", observed=True).indices.values():
        by = f":{rows.arm.iloc[places[0]]}" if "by =" in case.arguments["residual"] else ""
        own = {name.replace(f"|residual{by}", ""): value for name, value in estimates.items()}
        visits = rows.visit.to_numpy()[places]
        sds[places] *= [own.get(f"sd_{visit}", own.get("sigma")) for visit in visits]
        correlation = CORRELATIONS[case.arguments["residual"].partition("(")[0]]
        R[np.ix_(places, places)] = [
            [correlation(own, max(s, t), min(s, t)) if s != t else 1 for s in visits] for t in visits
        ]
    return R * np.outer(sds, sds)


def laplace(response_with, weights, fixed_part, mean, other):
    """The log likelihood, and the step that would still take the modes to the integrand's peak.

    `mean` and `other` are two predictors' Z, G and modes. `response_with` takes what the second's effects add.
    """
    step = 1e-3
    steps = np.array([[-step], [0], [step]])
    eta = fixed_part + mean[0] @ mean[2] + steps
    grid = weights * np.array([response_with(added).log_density(eta) for added in other[0] @ other[2] + steps])
    at = grid[1, 1]
    Z = linalg.block_diag(mean[0], other[0])
    G, modes = linalg.block_diag(mean[1], other[1]), np.append(mean[2], other[2])
    score = Z.T @ np.append(grid[1, 2] - grid[1, 0], grid[2, 1] - grid[0, 1]) / (2 * step)
    mixed = np.diag(grid[0, 2] + grid[2, 0] - grid[0, 0] - grid[2, 2]) / 4
    W = np.block(
        [[np.diag(2 * at - grid[1, 0] - grid[1, 2]), mixed], [mixed, np.diag(2 * at - grid[0, 1] - grid[2, 1])]]
    )
    curvature = np.eye(len(G)) + G @ Z.T @ W @ Z / step**2
    penalty = modes @ np.linalg.pinv(G, hermitian=True) @ modes
    return at.sum() - (penalty + np.linalg.slogdet(curvature)[1]) / 2, np.linalg.solve(curvature, G @ score - modes)


def integrated(response, weights, fixed_part, Z, G):
    """The log likelihood of one random intercept, by the trapezium rule."""
    nodes, width = np.linspace(-7, 7, 281, retstep=True)
    by_level = (weights * response.log_density(fixed_part + np.sqrt(G[0, 0]) * nodes[:, None])) @ Z
    return special.logsumexp(by_level + stats.norm.logpdf(nodes)[:, None], axis=0, b=width).sum()
