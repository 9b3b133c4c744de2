"""Explained variance: Snijders and Bosker's, Nakagawa and Schielzeth's, the intraclass correlations, and I²."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from ..design import Grouping, check_comparable, enclosing, examples, is_within
from ..design.terms.predictors import MEAN, intercept_of
from ..fit.estimates import row_loadings
from ..fit.fitted import Fitted, relied_on
from ..formula import INTERCEPT, variable_name
from ..support import CrossedError, Floats, Indices


def explained_at_level(scale: float, variance: float, null_scale: float, null_variance: float, n: float = 1) -> float:
    """The proportional reduction in σ²/n + τ², the mean squared error in predicting the mean of n rows."""
    return 1 - (scale / n + variance) / (null_scale / n + null_variance)


def factor_variances(fit: Fitted, factors: Sequence[tuple[Floats, Floats]] | None = None) -> pd.Series:
    """For each factor, the mean over the rows of z′Gz, or of z′AB′z. Related levels have their own multiples of G."""
    sides = zip(*factors, strict=True) if factors else [fit.estimates.roots] * 2
    left, right = (row_loadings(fit.design, side) for side in sides)
    terms = fit.recipe.noise_in(MEAN)
    found = {part.grouping.name: 0.0 for part in terms.values()}
    for position, part in terms.items():
        found[part.grouping.name] += np.average(np.vecdot(left[position], right[position]), weights=fit.trials)
    return pd.Series(found, dtype=float)


def _changes(fit: Fitted, factors: pd.Index) -> Floats:
    """The errors (errors × variances) in some factors' variances, and last in the rest of a row's variance."""
    errors = fit.variance_errors
    variances = factor_variances(fit)
    found = np.outer(errors.log_scale * np.ones(len(errors.coefficients)), [*variances, fit.residual_variance])
    for index, row in enumerate(found):
        row[:-1] += fit.estimates.scale * factor_variances(fit, [(a[index], b) for a, b in errors.factors]).to_numpy()
    own = found[:, variances.index.get_indexer(factors)]
    return np.column_stack([own, found.sum(axis=1) - own.sum(axis=1)])


def _codes(fit: Fitted) -> dict[str, Indices]:
    """Each row's level, among those that have rows, for the factors that give a row one level."""
    pairs = [(part, fit.design.random_rows[position]) for position, part in fit.recipe.noise_in(MEAN).items()]
    return {part.grouping.name: pd.factorize(rows.codes[:, 0])[0] for part, rows in pairs if rows.codes.shape[1] == 1}


def null_model(fit: Fitted) -> Fitted:
    """An intercept, and one random intercept for each factor. A component with arbitrary columns stays as it is."""
    parts = {}
    for position, part in fit.recipe.noise_terms.items():
        rows = fit.design.random_rows[position]
        parts[part.grouping.name] = intercept_of(part, rows) if rows.codes.shape[1] == 1 else (part, rows)
    design = fit.design.with_fixed([INTERCEPT], keeps_smooths=False).with_random_terms(list(parts.values()))
    return fit.refit(design)


def snijders_bosker(fit: Fitted, null: Fitted | None, grouping: Grouping | None, n: float | None) -> pd.DataFrame:
    if not fit.response_model.is_normal:
        raise CrossedError("Snijders and Bosker's R² is for linear models. Use r2_nakagawa().")
    if not fit.recipe.noise_terms:
        raise CrossedError("Snijders and Bosker's R² needs a random term. Use r2_nakagawa().")
    if any(grouping.series for grouping in fit.recipe.groupings.values()):
        raise CrossedError("Snijders and Bosker's R² is for groups, and not for a latent series. Use r2_nakagawa().")
    if n is not None and not (isinstance(n, int | float | np.number) and n > 0):
        raise CrossedError(
            "n is a representative group size, and must be one positive number (choose its factor with group=)."
        )
    if null:
        _check_null(fit, null)
    null = relied_on(null or null_model(fit))
    codes = _codes(fit)
    if not codes:
        raise CrossedError(
            "Snijders and Bosker's R² needs a factor of which each row has one level. Use r2_nakagawa()."
        )
    variances = factor_variances(fit)
    null_variances = factor_variances(null)
    scale = fit.residual_variance
    null_scale = null.residual_variance
    rows = {}
    for name in [grouping.name] if grouping else codes:
        if name not in codes:
            raise CrossedError(f"A row has several levels of {name!r}, so there are no groups with means.")
        null_name = _matching(fit, name, null)
        size = stats.hmean(np.bincount(codes[name])) if n is None else n
        blur = _mean_variance(fit, name)
        null_blur = _mean_variance(null, null_name)
        rows[name] = {
            "n": float(size),
            "level1": explained_at_level(scale, variances[name], null_scale, null_variances[null_name]),
            "level2": explained_at_level(scale, blur, null_scale, null_blur, size),
            "mspe": scale / size + blur,
            "mspe_null": null_scale / size + null_blur,
            "level1_total": explained_at_level(scale, variances.sum(), null_scale, null_variances.sum()),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("group")


def _check_null(fit: Fitted, null: Fitted) -> None:
    check_comparable(fit.design, null.design)
    if null.estimates.reml != fit.estimates.reml:
        raise CrossedError(
            "One of the fit and its null model is by REML and the other by ML. Use one criterion for both."
        )
    if not np.allclose(np.sort(fit.design.net_response), np.sort(null.design.net_response), rtol=1e-9):
        raise CrossedError("The fit and its null model have different offsets, so their responses differ.")


def _matching(fit: Fitted, name: str, null: Fitted) -> str:
    """The null model's factor of that name, or else the one that groups the rows alike."""
    ours = _codes(fit)[name]
    for other, codes in sorted(_codes(null).items(), key=lambda pair: pair[0] != name):
        if sorted(other.split(":")) == sorted(name.split(":")) or np.array_equal(codes, ours):
            return other
    raise CrossedError(
        f"The null model has no random term for {name!r}. Add one, or choose another factor with group=."
    )


def _mean_variance(fit: Fitted, name: str) -> float:
    """What a factor's effects, and those of each factor nested in it, add to the variance of its groups' means."""
    codes = _codes(fit)
    loadings = row_loadings(fit.design, fit.estimates.roots)
    total = 0.0
    for position, part in fit.recipe.noise_terms.items():
        inner = codes.get(part.grouping.name)
        if inner is not None and (parents := enclosing(inner, inner.max() + 1, codes[name])) is not None:
            means = pd.DataFrame(loadings[position]).groupby(inner).mean()  # levels × columns
            total += (means**2).sum(axis=1).mean() / stats.hmean(np.bincount(parents))
    return total


def _shared_and_residual(fit: Fitted) -> tuple[pd.Series, float]:
    """The variance of each factor whose levels rows share, and the residual's, which includes effects for each row."""
    variances = factor_variances(fit)
    for_each_row = [
        name
        for name, codes in _codes(fit).items()
        if fit.recipe.groupings[name].relatedness is None and np.bincount(codes, fit.design.counts).max() == 1
    ]
    return variances.drop(for_each_row), fit.residual_variance + variances[for_each_row].sum()


def nakagawa(fit: Fitted) -> pd.Series:
    if fit.estimates.unbounded:
        names = [fit.recipe.names[column] for column in fit.estimates.unbounded]
        raise CrossedError(
            f"With no finite estimate of {examples(names)}, the fixed part has no finite variance, and there is no R². "
            "Merge or drop the levels whose responses are all alike."
        )
    # A row counts as often as it has trials, so that it does not matter whether those are written out.
    counts = None if fit.trials is None else np.rint(fit.trials).astype(int)
    fixed = float(np.cov(fit.population_mean - fit.design.offset_or_zero, fweights=counts))
    shared, residual = _shared_and_residual(fit)
    random = shared.sum()
    total = fixed + random + residual
    return pd.Series({"marginal": fixed / total, "conditional": (fixed + random) / total}, name="r2")


def intraclass_correlations(fit: Fitted, average: Mapping[str, float] | float | None, alpha: float | None) -> Any:
    """With `alpha`, a table that has their intervals too."""
    if not fit.recipe.noise_terms:
        raise CrossedError("This model has no random terms. For its residuals' correlations, use residual_cov().")
    if not fit.recipe.noise_in(MEAN):
        raise CrossedError("An ICC is a share of the variance on the scale of the mean, which has no random terms.")
    variances, residual = _shared_and_residual(fit)
    if variances.empty:
        raise CrossedError("This model has only effects for each row, so no two rows are correlated.")
    counts = average if isinstance(average, Mapping) else {None: 1 if average is None else average}
    held = set(variances.index)
    weights = np.ones(len(variances) + 1)  # The last is the residual's.
    for name, count in counts.items():
        if not isinstance(count, int | float | np.number) or not count >= 1:
            raise CrossedError(f"average needs counts of at least 1, as in {{'rater': 4}}, not {count!r}.")
        is_changing = variances.index.isin([] if name in (None, "Residual") else _changing_with(fit, name))
        weights[np.append(is_changing, True)] /= count
        held.difference_update(variances.index[is_changing])
    if not held:
        raise CrossedError(
            f"A mean over {' and '.join(map(str, counts))} belongs to no level of any factor, and so has no "
            "reliability. For the mean of a level's own rows, give their number, as in average=4."
        )
    values = np.append(variances, residual)
    shares = (variances * weights[:-1] / (weights @ values)).rename("icc").rename_axis("group")
    if alpha is None:
        return shares
    lower, upper = np.transpose([*_intervals(relied_on(fit), shares.index, values, weights, alpha)])
    return pd.DataFrame({"estimate": shares, "lower": lower, "upper": upper})


def _intervals(fit: Fitted, factors: pd.Index, values: Floats, weights: Floats, alpha: float) -> Iterator[Floats]:
    """For each factor's share in a weighted sum of the variances, by an F ratio on Satterthwaite's df.

    A factor's mean square is the sum of its variance and multiples of the others that is uncorrelated with those. In a
    balanced design it is the ANOVA's, and the interval is the exact one, or Fleiss and Shrout's (1978) for raters.
    """
    changes = _changes(fit, factors)
    counts = np.array([len(fit.recipe.groupings[name]) for name in factors])
    if not (fit.response_model.is_normal or (fit.response_model.is_discrete and fit.link.latent_variance)):
        # The family's own variance has about the rows' df, and it follows the mean, which has an error too.
        of_rows = 2 * values[-1] ** 2 / max(fit.estimates.sample_size - counts.max(), 1)
        of_mean = fit.residual_slope**2 * (values[:-1] / counts).sum()
        changes = np.vstack([changes, np.append(0 * counts, (of_rows + of_mean) ** 0.5)])
    # Under a log link, the mean grows with half of each variance.
    drift = changes[:, :-1].sum(axis=1) * fit.residual_slope / 2 * (fit.link.name == "log")
    for place, levels in enumerate(counts):
        is_other = np.arange(len(values)) != place
        multiples = np.linalg.lstsq(changes * is_other, -changes[:, place], 1e-8)[0].clip(0)
        # A known residual variance has no errors that would show its part.
        multiples[-1] = max(multiples[-1], levels / fit.residual_precision.sum() / values[-1])
        noise, rest = multiples @ values, weights * is_other @ values
        square = values[place] + noise
        below = multiples + weights * is_other * values[place] / rest  # The ratio's denominator, at the estimate.
        errors = np.array([changes @ (multiples + ~is_other) - drift * below[-1], changes @ below])
        df = 1 / np.maximum(np.vecdot(errors, errors) / (2 * square**2), [1 / (levels - 1), 1e-6])
        ends = weights[place] * (square / special.fdtri(*df, [1 - alpha / 2, alpha / 2]) - noise).clip(0)
        yield ends / (ends + rest)


def total_sd(fit: Fitted) -> tuple[float, float]:
    """That of one row about the population's mean, on the scale of the linear predictor, and Satterthwaite's df."""
    if not (fit.response_model.is_normal or fit.link.latent_variance):
        raise CrossedError("This family has no one SD on its link's scale. Give sigma=, or use pairs(ratios=True).")
    variance = fit.residual_variance + factor_variances(fit).sum()
    with np.errstate(divide="ignore"):
        return variance**0.5, 2 * variance**2 / (_changes(fit, pd.Index([])) ** 2).sum()


def _changing_with(fit: Fitted, name: str) -> list[str]:
    """The factors whose level is another whenever that of `name` is: itself, its interactions, and those within it."""
    groupings = fit.recipe.groupings
    found = [other for other, grouping in groupings.items() if name in map(variable_name, grouping.variables)]
    if found and name not in groupings:
        return found
    outer = fit.design.codes_of(fit.recipe.grouping(name))
    return [other for other, inner in _codes(fit).items() if is_within(inner, outer)]


def check_meta_analysis(fit: Fitted, instead: str) -> None:
    if not fit.recipe.variances:
        raise CrossedError(
            f"This is for a meta-analysis, whose sampling variances are known: smc.mixedlm(..., variances='vi'). "
            f"For this model, use {instead}."
        )


def heterogeneity(fit: Fitted) -> pd.Series:
    check_meta_analysis(fit, "icc() and ranova()")
    if len(fit.recipe.noise_terms) < len(fit.recipe.random_terms):
        raise CrossedError("Q has no known distribution beside a smooth. Use a fixed spline, such as ns(x, 3).")
    design = relied_on(fit).design
    whitened = fit.whiten(np.column_stack([design.basis.columns / design.roots_or_one[:, None], design.net_response]))
    # The last entry of the triangle is the length of what least squares leaves of the response.
    q = np.asarray(np.linalg.qr(whitened, mode="r"))[-1, -1] ** 2
    df = len(design) - design.fixed.shape[1]
    variances = factor_variances(fit).add_prefix("I2|")
    shares = variances / (variances.sum() + fit.residual_variance)
    # With no variance to estimate, Q gives the moment estimate.
    total = shares.sum() if len(shares) else 1 - df / max(q, df)
    return pd.Series({"Q": q, "df": df, "p": special.chdtrc(df, q), "I2": total, **shares}, name="heterogeneity")
