"""Rubin's rules: the fits of one model to several imputed tables as one `Fitted`, tested and shown as any fit is."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, cast

import numpy as np
import pandas as pd

from ..design import MEAN, Design
from ..design.expressions.transforms import EARLIER_ROWS
from ..fit.estimates import Parameter
from ..fit.fitted import Fitted
from ..fit.uncertainty import Sensitivity, Uncertainty
from ..support import CrossedError, Floats, collected_notes, issue, record
from .means.functions import MeanFunctions
from .means.marginal_means import Means
from .tests.f_tests import Tester
from .tests.hypotheses import as_mean, term_hypotheses


@record
class Analysis:
    """One fit's k quantities, which are its `rows` (k × coefficients) as `uncertainty` takes them, plus `offset`."""

    fit: Fitted
    uncertainty: Uncertainty
    rows: Floats
    offset: Floats | float = 0.0

    @cached_property
    def gradients(self) -> Floats:
        """A quantity that is not estimable has a NaN estimate, and must not spread that to the others' errors."""
        return np.nan_to_num(self.uncertainty.gradients(self.rows))

    def degrees(self, weights: Floats) -> Floats:
        """For combinations (functions × k) of the quantities. It is NaN for one that has no error in this fit."""
        gradients = weights @ self.gradients
        return np.where(self.uncertainty.has_error(gradients), self.uncertainty.degrees(gradients), np.nan)


@record
class Rubin:
    """The mean `estimates` (k,), and the two parts (k × k) of their covariance.

    `within` is the mean of the fits' own, and `between` is 1 + 1/m times the covariance of their m estimates.
    It is an `OwnDegrees`, whose `rows` or `weights` (functions × k) combine the quantities.
    """

    analyses: Sequence[Analysis]
    estimates: Floats
    within: Floats
    between: Floats

    @classmethod
    def of(cls, analyses: Sequence[Analysis]) -> "Rubin":
        count = len(analyses)
        each = np.array([one.uncertainty.estimates(one.rows) + one.offset for one in analyses])  # m × k
        estimates = each.mean(axis=0)
        deviations = np.nan_to_num(each - estimates)
        within = sum(one.gradients @ one.uncertainty.covariance @ one.gradients.T for one in analyses)
        between = (1 + 1 / count) * deviations.T @ deviations / (count - 1)
        return cls(analyses, estimates, np.divide(within, count), between)

    @cached_property
    def covariance(self) -> Floats:
        return self.within + self.between

    def uncertainty(self, transform: Floats) -> Uncertainty:
        """For quantities that `transform` takes to the data's coefficients."""
        covariance = self.covariance
        sensitivity = Sensitivity(np.empty((0, *covariance.shape)), covariance, self)
        return Uncertainty("rubin", self.estimates, transform, covariance, covariance, sensitivity, None, True)

    def __call__(self, rows: Floats) -> Floats:
        """Barnard and Rubin's (1999) df. Those of the complete data are the mean of the fits' own."""
        complete = np.mean([one.degrees(rows) for one in self.analyses], axis=0)
        share = self._missing_share(rows)
        with np.errstate(divide="ignore"):
            return 1 / (share**2 / (len(self.analyses) - 1) + 1 / ((1 - share) * _shrunk(complete)))

    def missing_information(self, weights: Floats) -> Floats:
        """The fraction of the information on each function that the missing values would have given."""
        share = self._missing_share(weights)
        return share + (1 - share) * 2 / (self(weights) + 3)

    def _missing_share(self, weights: Floats) -> Floats:
        total = np.vecdot(weights @ self.covariance, weights)
        return np.vecdot(weights @ self.between, weights) / np.where(total > 0, total, 1)

    def joint(self, rows: Floats, excess: Floats, statistic: float) -> tuple[float, float]:
        """The statistic D1. Few imputations say little of `between`, so it is taken to be a multiple of `within`."""
        within = rows @ self.within @ rows.T
        # The mean relative increase in variance that the missing values cause.
        increase = np.trace(np.linalg.solve(within, rows @ self.between @ rows.T)) / len(rows)
        wald = excess @ np.linalg.solve(within, excess)
        return float(wald / len(rows) / (1 + increase)), self._joint_degrees(rows, increase)

    def _joint_degrees(self, rows: Floats, increase: np.float64) -> float:
        rank = len(rows)
        tests = [Tester(one.fit, one.uncertainty).f_test(rows @ np.nan_to_num(one.rows)) for one in self.analyses]
        complete = _shrunk(np.mean([test.den_df for test in tests]))
        t = rank * (len(self.analyses) - 1)
        with np.errstate(divide="ignore"):
            if t <= 4:  # Li, Raghunathan and Rubin's (1991), for large samples.
                large = t * (1 + 1 / rank) * (1 + 1 / increase) ** 2 / 2
            else:
                large = 4 + (t - 4) * (1 + (1 - 2 / t) / increase) ** 2
                a = increase * t / (t - 2)
                if 4 * (1 + a) < complete < np.inf:
                    return _reiter(t, a, complete)
            # Where Reiter's expansion does not exist, the two are combined as in Barnard and Rubin's.
            return float(1 / (1 / large + (1 + increase) / complete))


def _shrunk(degrees: Any) -> Any:
    """ν(ν + 1)/(ν + 3), in a form that takes infinity."""
    return degrees * (1 - 2 / (degrees + 3))


def _reiter(t: int, a: np.float64, complete: float) -> float:
    """Reiter's (2007) df for small samples, in his notation."""
    c1 = complete - 2 * (1 + a)
    c2 = complete - 4 * (1 + a)
    terms = [
        c1 / ((1 + a) ** 2 * c2),
        8 * c1 / ((1 + a) * c2**2),
        4 / ((1 + a) * c2),
        4 / (c1 * c2),
        16 * c1 / c2**3,
        8 / c2**2,
    ]
    return float(4 + 1 / (1 / c2 + a**2 * sum(terms) / (t - 4)))


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise CrossedError("This needs a single fit, and has no rule for pooling. Take it from each of pooled.fits.")


class PooledFit(Fitted):
    """Each of the `fits` is tested by its one of `methods` for the df. Variances are their means over the fits.

    It has no likelihood. Its `design` is the first fit's, and serves only for what all of them share.
    """

    has_rows = False
    criteria = (np.nan, np.nan)
    # These hide the properties of `Fitted`.
    title = details = response_model = residual_row = cast(Any, None)

    def __init__(self, fits: Sequence[Fitted], methods: Sequence[str]) -> None:
        self.fits = fits
        self.methods = methods
        first = fits[0]
        self.recipe = first.recipe
        self.robust = first.robust
        self.response_model = first.response_model
        self.title = f"{first.title}, pooled over {len(fits)} imputations"
        shared = set.intersection(*(set(fit.details.items()) for fit in fits))
        self.details = dict(line for line in first.details.items() if line in shared)
        if first.residual_row is not None:
            self.residual_row = float(np.mean([cast(float, fit.residual_row) for fit in fits]))
        self.covariances = [np.mean(each, axis=0) for each in zip(*(fit.covariances for fit in fits), strict=True)]
        self.fixed_effects = np.mean([fit.fixed_effects for fit in fits], axis=0)
        unbounded = sorted({column for fit in fits for column in fit.estimates.unbounded})
        self.estimates = replace(first.estimates, deviance=np.nan, unbounded=tuple(unbounded))

    posterior = scaled_residuals = residual_variance = variance_errors = property(_refuse)
    refit = without_random = profile = threads = _refuse

    @property
    def design(self) -> Design:
        return self.fits[0].design

    @cached_property
    def parameters(self) -> list[Parameter]:
        """An SD is the root of the mean variance."""
        pooled = []
        for each in zip(*(fit.parameters for fit in self.fits), strict=True):
            values = np.array([parameter.estimate for parameter in each])
            estimate = np.sqrt(np.mean(values**2)) if each[0].kind == "sd" else values.mean()
            pooled.append(replace(each[0], estimate=float(estimate)))
        return pooled

    def is_singular(self, tolerance: float = 0.0) -> bool:
        return all(fit.is_singular() for fit in self.fits)

    def uncertainty(self, ddf: str = "rubin") -> Uncertainty:
        return self.rubin.uncertainty(self.rubin.analyses[0].uncertainty.transform)

    @cached_property
    def rubin(self) -> Rubin:
        """Of the coefficients of the first fit's well-conditioned columns."""
        each = [fit.uncertainty(method) for fit, method in zip(self.fits, self.methods, strict=True)]
        rows = np.linalg.inv(each[0].transform)
        return Rubin.of([Analysis(fit, own, rows) for fit, own in zip(self.fits, each, strict=True)])

    def check_hypotheses(self, kind: int, part: str) -> None:
        """Tests of types 1 and 2 weigh the coefficients by the predictors' values, which may have been imputed."""
        designs = [fit.design if part == MEAN else as_mean(fit.design, part) for fit in self.fits]
        differing = [design for design in designs if not np.array_equal(design.fixed, designs[0].fixed)]
        first = term_hypotheses(designs[0], kind) if differing else {}
        for design in differing:
            for term, rows in term_hypotheses(design, kind).items():
                bases = [np.linalg.qr((one @ designs[0].basis.transform).T)[0] for one in (first[term], rows)]
                if np.linalg.matrix_rank(np.hstack(bases), 1e-6) > len(rows):
                    raise CrossedError(
                        f"The hypotheses of type {kind} depend on the predictors' values, which differ among the "
                        "fits. Use type=3, or emmeans(...).joint_tests()."
                    )

    def means(self, of_each: Callable[[Any], Sequence[Means]], at: Mapping[str, Any] | None) -> Means:
        """`of_each` takes `at` to each fit's own means. An imputed covariate is held at its mean over all tables."""
        with collected_notes() as notes:
            each = of_each(at)
            if common := _common_values(each):
                each = of_each({**(at or {}), **common})
            analyses = []
            for means in each:
                if not means.index.equals(each[0].index):
                    raise CrossedError(f"The fits have means for different levels of {list(means.index.names)}.")
                functions = means.functions.in_full
                analyses.append(Analysis(means.fit, functions.uncertainty, functions.fitted_rows(), functions.offset))
        issue(dict.fromkeys(notes))
        rubin = Rubin.of(analyses)
        # Each mean is its pooled estimate, plus an error whose own estimate is zero.
        identity = np.eye(len(rubin.estimates))
        errors = replace(rubin.uncertainty(identity), coefficients=np.zeros(len(identity)))
        rows = np.where(np.isnan(rubin.estimates)[:, None], np.nan, identity)
        functions = MeanFunctions(None, errors, rows, rubin.estimates)
        remarks = [*each[0].notes, f"Pooled over {len(each)} imputations."]
        return replace(each[0], fit=self, functions=functions, notes=remarks)


def _common_values(each: Sequence[Means]) -> dict[str, Any]:
    """For each covariate that the fits hold at different values, the mean of those."""
    common = {}
    for name, axis in each[0].grid.axes.items():
        if axis.codes is None and len(axis) == 1:
            held = pd.Series([means.grid.axes[name].values[0] for means in each])
            if held.nunique() > 1:
                common[name] = held.mean()
    return common


def check_poolable(fits: Sequence[Fitted]) -> None:
    """The fits' coefficients must mean the same, and each must have its errors."""
    first = dict(_traits(fits[0]))
    for place, fit in enumerate(fits):
        if not fit.estimates.converged:
            raise CrossedError(f"fits[{place}] did not converge, so it has no errors to pool.")
        for (name, advice), value in _traits(fit):
            if not _are_alike(value, first.get((name, advice))):
                values = "" if advice else f"It has {value}, and fits[0] has {first.get((name, advice))}."
                raise CrossedError(f"fits[{place}] differs from fits[0] in {name}. {advice or values}")


def _traits(fit: Fitted) -> Iterator[tuple[tuple[str, str], Any]]:
    """What must be the same in all the fits, each with its name, and with advice where the values would not help."""
    recipe = fit.recipe
    plain = {
        "its formula": str(recipe.formula),
        "its family": [fit.response_model.name, fit.link.name, recipe.fixed_dispersion],
        "its other formulas": {
            name: [*one.fixed.coding.variables, *one.offsets] for name, one in recipe.submodels.items()
        },
        "its residual structure": str(recipe.residual),
        "its weights": recipe.weights,
        "its known variances": recipe.variances,
        "its prior": fit.estimates.prior,
        "its offset": recipe.offset,
        "its criterion": "REML" if fit.estimates.reml else "ML",
        "its errors": f"CR2 by {fit.robust.cluster}" if fit.robust else "the model's",
        "its number of rows": fit.estimates.rows,
        "the levels of the response": recipe.response_levels,
        **{f"the levels of {recipe.variables[text].name}": levels.tolist() for text, levels in recipe.levels.items()},
        "its parameters": [parameter.name for parameter in fit.parameters],
    }
    yield from (((name, ""), value) for name, value in plain.items())
    for name, predictor in recipe.predictors.items():
        codings = [[block.contrasts for block in term.coding.blocks] for term in predictor.terms if term.coding]
        yield (f"the coding of the {name}'s factors", "Give every fit the same contrasts."), codings
    for name, value in recipe.scope.names.items():
        if isinstance(value, int | float | str | list | tuple):
            yield (f"the value of {name}", ""), value
    advice = (
        "Its coefficients would mean something else in each. Write fixed numbers in the formula, as in "
        "I((x - 50) / 10) or knots=, or compute it as a column of each table."
    )
    for text, variable in recipe.variables.items():
        learned: list[Any] = [one for one in variable.state.values() if not _holds_data(one.get("memory", {}))]
        # What Python code learns, as zscore(x) does, shows only in its values.
        if not variable.row_wise and fit.has_rows and text not in recipe.levels:
            learned.append(np.sort(fit.design.rows.found[text], axis=0))
        yield (f"what {variable.name} learned from the data", advice), learned
    for term in recipe.smooths.values():
        values = [np.sort(fit.design.rows.found[name], axis=0) for name in term.block.covariates if fit.has_rows]
        advice = "A smooth's basis depends on its covariate's values. Use bs() with fixed knots and boundaries."
        yield (f"what {term} learned from the data", advice), [term.block.ranges, *values]


def _holds_data(memory: Mapping[str, Any]) -> bool:
    """Groups' means, as in ave(x, g), and earlier values, as in lag(x), are predictors like any other."""
    return len(memory.get("groups", ())) > 1 or EARLIER_ROWS in memory


def _are_alike(first: Any, second: Any) -> bool:
    """For nested plain data, whose numbers may differ by rounding."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_are_alike(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_alike, first, second))
    first, second = np.asarray(first), np.asarray(second)
    if first.shape == second.shape and first.dtype.kind == second.dtype.kind == "f":
        return np.allclose(first, second, rtol=1e-9, atol=1e-12, equal_nan=True)
    return np.array_equal(first, second)
