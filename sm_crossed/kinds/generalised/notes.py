"""What a user must be told of a generalised fit: unbounded estimates, limiting models and hidden variances."""

import numpy as np
from scipy import optimize

from ...design import MEAN, examples
from ...fit.effects import hidden_variances, sampling_notes
from ...fit.kind import Options
from ...fit.uncertainty import LEAST_SHARE
from ...support import ConvergenceWarning, CrossedWarning, DataWarning, Floats, IdentifiabilityWarning, Mask, Note
from . import integrators
from .integrators import LAPLACE, PROPAGATION, UNSETTLED, WORTH_A_WARNING
from .optimum import Optimum, expected_changes, offset_advice
from .response import own_names
from .restricted import RestrictedLaplace
from .search import NEAR_EDGE
from .setup import Prepared

# A row's leverage is at most 1, unless negative weights cancel the curvature of its effects.
FLAT_MODE = 10
# The logs of real exposures lie closer together than this, which is a ratio of 7 × 10¹⁰.
WIDEST_LOG_OFFSET = 25
# Among more rows than this, a few that could be fitted exactly do not draw the search away from the others.
MOST_ROWS_FOR_COLLAPSE = 500


def unbounded_parameters(prepared: Prepared, optimum: Optimum) -> Mask:
    """For each of β and the family's own parameters, whether the likelihood rises without end as it grows or falls."""
    flat = optimum.flat
    return flat.moves(prepared.to_data) if flat else np.zeros(len(prepared.to_data), dtype=bool)


def notes_on(prepared: Prepared, optimum: Optimum, options: Options) -> list[Note]:
    return [
        *sampling_notes(optimum.sampling_loss),
        *_on_offset(prepared),
        *_on_edge(prepared, optimum),
        *_on_flat_modes(optimum),
        *_on_unbounded(prepared, optimum),
        *_on_constant_levels(prepared),
        *_on_crossing_thresholds(prepared, optimum),
        *_on_collapsing_dispersion(prepared),
        *_on_hidden_variances(prepared, optimum),
        *_on_endless_variance(prepared, optimum),
        *(_on_bias(prepared, optimum) if options.nagq == "auto" and prepared.pattern.terms else ()),
    ]


def _on_offset(prepared: Prepared) -> list[Note]:
    offset = prepared.design.offset
    if offset is None or prepared.family.link.name not in ("log", "cloglog"):
        return []
    is_exposure = offset.min() >= 0 and np.ptp(offset) > WIDEST_LOG_OFFSET
    return [Note(offset_advice(offset), DataWarning)] if is_exposure else []


def _on_edge(prepared: Prepared, optimum: Optimum) -> list[Note]:
    if not optimum.is_on_edge:
        return []
    family = prepared.family
    distances = abs(prepared.problem.edge_distances(optimum.at.linear[0]))
    nearest = optimum.at.linear[0, distances.argmin()]
    with np.errstate(divide="ignore"):
        mean = float(family.link.inverse(np.array(min(family.eta_bounds, key=lambda bound: abs(bound - nearest)))))
    is_there = distances < NEAR_EDGE * prepared.problem.bend
    count = np.count_nonzero(is_there if prepared.merged_row is None else is_there[prepared.merged_row])
    text = (
        f"The optimum lies on the edge of valid means: under the {family.link.name} link, {count:,} "
        f"row{'s have' if count > 1 else ' has'} a fitted mean of {mean:g}. Standard errors and tests do not hold "
        f"there. The {family.links[0].name} link has no such edge."
    )
    return [Note(text, CrossedWarning)]


def _on_flat_modes(optimum: Optimum) -> list[Note]:
    at = optimum.at
    is_flat = not at.problem.family.is_log_concave and abs(at.leverages * at.weights).max() > FLAT_MODE
    if optimum.certificate.converged or not is_flat:
        return []
    text = (
        "Laplace's approximation breaks down here: some level's effects have a flat or a double mode, as when its "
        "zeros could come from either process. Use fewer random effects, the family's usual link, or hurdle in "
        "place of zero_inflation."
    )
    if at.problem.family.has_long_tails:
        text = (
            "Laplace's approximation breaks down here: some level's rows disagree, so that its effects have a flat or "
            "a double mode. Use quadrature, which nagq='auto' chooses for one grouping factor."
        )
    return [Note(text, ConvergenceWarning)]


def _on_unbounded(prepared: Prepared, optimum: Optimum) -> list[Note]:
    is_unbounded = unbounded_parameters(prepared, optimum)
    if not is_unbounded.any():
        return []
    recipe = prepared.design.recipe
    family = prepared.family
    width = len(recipe.names)
    own = prepared.in_data_units(optimum.state)[0, width:]
    notes = []
    for limit in family.limits(prepared.rows):
        predictor = prepared.rows.submodel(limit.part).at(own[limit.indices])
        is_there = (limit.direction * predictor > 0).all()
        n_flat = np.linalg.matrix_rank(optimum.information.flat[width + limit.indices], LEAST_SHARE)
        if is_there and n_flat == len(limit.indices):
            notes.append(Note(f"The fit is on a boundary, and equals {limit.description}."))
            is_unbounded[width + limit.indices] = False
    names = np.array([*recipe.names, *own_names(family.parameters(prepared.rows))])[is_unbounded].tolist()
    if names:
        many = len(names) > 1
        text = (
            f"The data put no bound on {examples(names, 8)}: the likelihood keeps rising as "
            f"{'they move' if many else 'it moves'} away from zero, as when a predictor or a cell separates the "
            f"responses. {'Their estimates are' if many else 'Its estimate is'} only where the search stopped, with "
            "no Wald test. Use likelihood ratios, confint(method='profile') for a one-sided interval, or "
            "fit(prior='weak') for finite estimates."
        )
        notes.append(Note(text, IdentifiabilityWarning))
    return notes


def _on_constant_levels(prepared: Prepared) -> list[Note]:
    """Laplace's approximation has an optimum even where the likelihood has none."""
    is_zero = prepared.rows.values == 0
    ends = {MEAN: prepared.family.separable(prepared.rows), "hurdle": (is_zero, ~is_zero)}
    ends["zero_inflation"] = ends["hurdle"]
    notes = []
    design = prepared.design
    for part, rows in zip(design.recipe.random_terms, design.random_rows, strict=True):
        can_rise, can_fall = ends.get(part.predictor, (np.False_, np.False_))
        if not (can_rise | can_fall).all():
            continue
        if part.grouping.relatedness is not None or rows.codes.shape[1] > 1:
            continue  # Relatives, or a row's other levels, tie each effect down.
        codes = rows.codes[:, 0]
        is_mixed = (np.bincount(codes, ~can_rise) > 0) & (np.bincount(codes, ~can_fall) > 0)
        if f"{part.prefix}Intercept" in part.names and not is_mixed.any():
            name = design.recipe.response_name
            subject = name if part.predictor == MEAN else f"Whether {name} is zero"
            text = (
                f"{subject} never varies within a level of {part.grouping.name}, so the data put "
                "no bound on that factor's variance, and no estimate can be trusted. If the response was recorded "
                "once for each level, keep one row for each."
            )
            notes.append(Note(text, IdentifiabilityWarning))
    return notes


def _on_crossing_thresholds(prepared: Prepared, optimum: Optimum) -> list[Note]:
    if "nominal" not in prepared.rows.submodels:
        return []
    own = prepared.in_data_units(optimum.state)[0, len(prepared.design.recipe.names) :]
    count = np.isnan(prepared.family.mean(prepared.rows, np.zeros(len(prepared.rows)), own)).sum()
    text = (
        f"The nominal effects make the thresholds cross in {count:,} rows, which gives some category a negative "
        "probability. Their predictions are NaN, and the likelihood is too high. Merge categories that have few rows, "
        "or use fewer nominal effects."
    )
    return [Note(text, IdentifiabilityWarning)] if count else []


def _on_collapsing_dispersion(prepared: Prepared) -> list[Note]:
    family = prepared.family
    rows = prepared.rows
    columns = rows.submodel("dispersion").columns
    if family.is_discrete or len(columns) == 1 or rows.weights_or_one.sum() > MOST_ROWS_FOR_COLLAPSE:
        return []
    # A zero needs no fitting if it belongs to a zero part, or if the mean tends to it.
    has_zero_part = len(rows.submodels) > 1
    is_free = (rows.values == 0) & (has_zero_part or family.link.name != "identity")
    has_no_density = (is_free & has_zero_part) | np.logical_or(*family.separable(rows))
    is_free |= has_no_density
    total = (rows.weights_or_one * ~has_no_density) @ columns
    columns = columns[~is_free]
    fixed = prepared.design.basis.columns[~is_free]
    targets = (family.link(rows.values) - prepared.design.offset_or_zero)[~is_free]
    distinct, cells = np.unique(columns, axis=0, return_inverse=True)
    hat = distinct @ np.linalg.pinv(columns.T * rows.weights_or_one[~is_free] @ columns) @ distinct.T
    # Start from each of the rows whose variances are freest, and take the others as closely as they follow it.
    for cell in np.argsort(-hat.diagonal())[: 2 * len(total)]:
        order = np.argsort(-hat[cell, cells.ravel()])
        others = columns[order[_exactly_fitted(fixed[order], targets[order]) :]]
        # By Farkas's lemma, the variances can fall on the whole, though none of the others' does.
        if not len(others) or optimize.nnls(others.T, total)[1] > 1e-8 * np.linalg.norm(total):
            text = (
                "The likelihood may have no maximum: the dispersion formula can take the variance to zero in a few "
                "rows that the mean can fit exactly. The estimates are at best a local optimum, and others may be "
                "higher. Simplify the dispersion formula, or merge its levels that have few rows other than zeros."
            )
            return [Note(text, IdentifiabilityWarning)]
    return []


def _exactly_fitted(columns: Floats, targets: Floats) -> int:
    """How many of the first rows some coefficients fit exactly."""
    for count in range(1, len(targets) + 1):
        errors = columns[:count] @ np.linalg.lstsq(columns[:count], targets[:count])[0] - targets[:count]
        if not abs(errors).max() <= 1e-9 * abs(targets[:count]).max():
            return count - 1
    return len(targets)


def _on_hidden_variances(prepared: Prepared, optimum: Optimum) -> list[Note]:
    at = optimum.at
    is_hidden = at.absorbed if isinstance(at, RestrictedLaplace) else np.zeros(prepared.pattern.width, dtype=bool)
    if optimum.certificate.converged and not optimum.information.knows_theta:
        is_hidden |= expected_changes(at)[1]
    text = hidden_variances(prepared.design.recipe.random_terms, prepared.pattern, is_hidden)
    return [Note(text, IdentifiabilityWarning)] if text else []


def _on_endless_variance(prepared: Prepared, optimum: Optimum) -> list[Note]:
    if not optimum.runs_on:
        return []
    text = (
        f"The data put no bound on the variance of {_widest_factor(prepared, optimum)}: its effects and the "
        "predictors together separate the responses, and more accurate integrals do not settle the estimates. "
        f"Those shown are by {optimum.integrator}, and neither the variance nor the coefficients can be trusted."
    )
    return [Note(text, IdentifiabilityWarning)]


def _widest_factor(prepared: Prepared, optimum: Optimum) -> str:
    covariance = optimum.at.charts.covariance[0]
    variances = [(covariance[term.columns, term.columns] * term.gram).sum() for term in prepared.pattern.terms]
    return prepared.design.recipe.random_terms[int(np.argmax(variances))].grouping.name


def _on_bias(prepared: Prepared, optimum: Optimum) -> list[Note]:
    """Where "auto" has no accurate integration."""
    if optimum.is_accurate or optimum.is_on_edge or optimum.runs_on or not optimum.certificate.converged:
        return []
    at = optimum.at
    if at.problem.is_coupled:  # No other integration is at hand to measure the bias by.
        return []
    integrator = optimum.integrator
    if integrator == LAPLACE:
        shift = integrators.laplace_shift(at, optimum.local, prepared.to_data)
        cause = "Either no better integration found an optimum, or this fit keeps that of an earlier one"
        if at.problem.is_restricted:
            cause = "REML has no better integration, whereas reml=False does"
        elif integrators.meets_invalid_means(at):
            cause = f"No better integration applies under the {at.problem.family.link.name} link"
    elif integrator == PROPAGATION:
        shift = integrators.propagation_shift(at, optimum.information.theta_root)
        cause = "Both are probably too near zero, and quadrature cannot take a model of this design or size"
    elif integrators.are_enough(at, optimum.local, prepared.to_data, int(integrator.nagq), UNSETTLED):
        return []
    else:
        text = (
            f"Even {integrator.nagq} quadrature points do not settle the estimates. Try a larger nagq. The variance of "
            f"{_widest_factor(prepared, optimum)} may have no bound, as when nearly every level's responses are all "
            "alike, and then neither it nor the coefficients can be trusted."
        )
        return [Note(text, IdentifiabilityWarning)]
    if shift <= WORTH_A_WARNING:
        return []
    text = (
        f"The levels of {_widest_factor(prepared, optimum)} have too little data each for {integrator}, which may bias "
        f"the variances and the coefficients by half a standard error or more. {cause}. Check the bias by simulation "
        f"with parametric_bootstrap(). nagq={integrator.nagq!r} accepts the approximation."
    )
    return [Note(text, CrossedWarning)]
