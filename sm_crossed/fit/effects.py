"""A design's random effects as the solver holds them, and what the response says about them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import compress
from typing import NamedTuple, NoReturn

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg, splu

from ..algebra.factorisation import Factorisation
from ..algebra.pattern import Pattern, RandomEffects, Relation, factors_of
from ..algebra.plan import Plan
from ..algebra.routes import SOLVERS, idle_pattern, routed_pattern
from ..algebra.series import SeriesRelation
from ..design import MEAN, Design, GroupedTerm, Recipe, Relatedness, times_term
from ..design.terms.times import LatentSeries
from ..support import (
    ConvergenceWarning,
    CrossedError,
    Floats,
    Indices,
    LimitError,
    Mask,
    Note,
    costs,
    limited_threads,
    limits,
    progress,
    record,
)
from ..support.blocks import with_equal_rows
from .response import Evidence

# In standard errors.
MOST_SAMPLING_ERROR = 0.02
MOST_NEWTON_STEPS = 50
# Each sweep of Metropolis steps removes about two fifths of what is left of the normal approximation's error.
SWEEPS = 15
# In SDs. It is the best for a normal target in one dimension.
PROPOSAL = 2.4
FEW_EFFECTS = 500


def effects_of(design: Design) -> list[RandomEffects]:
    relations = {
        name: Relation.of(known.root, known.order, float(known.variances.mean()))
        for name, grouping in design.recipe.groupings.items()
        if isinstance(known := grouping.relatedness, Relatedness)
    }
    effects = []
    for part, rows in zip(design.recipe.random_terms, design.random_rows, strict=True):
        name = part.grouping.name
        levels = len(part.grouping)
        structure = part.covariance_structure
        term = RandomEffects(name, rows.codes, levels, rows.values, structure, rows.basis, relations.get(name))
        if series := part.grouping.series:
            values = np.pad(rows.values, ((0, 0), (0, 1)))
            term = replace(term, values=values, relation=SeriesRelation(series.structure, series.gaps))
        effects.append(term)
    return effects


def by_predictor(pattern: Pattern, recipe: Recipe) -> dict[str, sparse.csr_array]:
    """The Z of the mean, and of each other predictor that has random terms. The pattern's own is their sum."""
    if not recipe.random_predictors:
        return {MEAN: pattern.random}
    is_own = {name: np.zeros(pattern.effects) for name in (MEAN, *recipe.random_predictors)}
    for part, term in zip(recipe.random_terms, pattern.terms, strict=True):
        is_own[part.predictor][term.places] = 1
    return {name: pattern.scaled_by(scales) for name, scales in is_own.items()}


def threads_for(plan: Plan) -> AbstractContextManager[None]:
    return limited_threads(plan.is_worth_threads)


def fitting_progress(seconds: float, label: str = "Fitting") -> AbstractContextManager[Callable[..., object]]:
    """A count of steps, for work that is expected to take about that long."""
    return progress(label, "steps", None, seconds > costs.NOTICEABLE_SECONDS, seconds > costs.SLOW_SECONDS)


def pattern_of(
    design: Design, solver: str = "auto", root_weights: Floats | None = None, linked: Indices | None = None
) -> Pattern:
    """Z for any kind of model, as `routed_pattern` lays it out. Refuses a model that is past a limit."""
    if not isinstance(solver, str) or solver not in SOLVERS:
        raise CrossedError(f"solver must be 'auto', 'exact' or 'iterative', not {solver!r}.")
    effects = effects_of(design)
    if not effects:
        return idle_pattern(len(design))
    if any(isinstance(term.relation, SeriesRelation) for term in effects):
        solver = "exact"  # Its derivatives need entries of the inverse that only a sparse Cholesky factor gives.
    count = sum(term.structure.parameter_count for term in effects)
    limits.require_at_most(count, limits.COVARIANCE_PARAMETERS, "The random part", "variances and covariances")
    pattern = routed_pattern(effects, solver, root_weights, linked, lambda plan: _require_memory(plan, effects, design))
    if solver == "exact" and pattern.plan.iterative and not pattern.effort.fronts:
        _refuse_exact(pattern, design.recipe.random_terms)
    return pattern


def _require_memory(plan: Plan, effects: Sequence[RandomEffects], design: Design) -> None:
    """Refuse a fit whose peak would not fit, and name the largest of its needs."""
    parts = design.recipe.random_terms
    counts = [term.structure.parameter_count for term in effects]
    widest = parts[int(np.argmax(counts))]
    width = len(widest.names)
    entries = sum(term.values.shape[1] for term in effects)
    columns = design.fixed.shape[1]
    largest = int(np.argmax(plan.panel_sizes))
    slots = max(plan.stages[largest].slots, key=lambda slots: slots.count * slots.width)
    factors, members = factors_of(effects)
    place = [factor.columns for factor in factors].index(slots.columns)
    crossed = parts[members[place][0]]

    # Each need, in numbers, by its cause.
    for_rows = f"The cause is its {len(design):,} rows, each with {entries} random and {columns} fixed columns."
    for_width = f"The cause is {widest}, whose {width} columns have {max(counts):,} variances and covariances."
    for_levels = f"The cause is {crossed}, whose {len(crossed.grouping):,} levels cross with those of another factor."
    needs = {
        for_rows: len(design) * (1.5 * entries + 2) + 5.0 * plan.starts[-1] * columns,
        # The exact Hessian has two copies of the first stage's blocks for each parameter.
        for_width: sum(counts) * (4.0 * plan.starts[-1] + 2 * plan.panel_sizes[0] * (not plan.iterative)),
        for_levels: costs.PANEL_COPIES * sum(plan.panel_sizes),
    }
    if plan.iterative:
        needs[for_rows] += len(design) * (entries**2 + 2.0) + costs.ITERATIVE_VECTORS * plan.starts[-1]
    limits.require_memory(sum(needs.values()), max(needs, key=needs.__getitem__))


def _refuse_exact(pattern: Pattern, parts: Sequence[GroupedTerm]) -> NoReturn:
    by_size = sorted(parts, key=lambda part: -len(part.grouping) * len(part.names))
    cause = next((part for part in by_size if part.grouping is not by_size[0].grouping), by_size[0])
    size = 8e-9 * costs.PANEL_COPIES * float(pattern.plan.later_spans[-1].stop) ** 2
    raise LimitError(
        f"An exact fit of this model needs about {size:,.1f} GB of memory, more than is free. The cause is "
        f"{cause}, whose {len(cause.grouping):,} levels are too closely connected. Use solver='auto'."
    )


def hidden_variances(
    parts: Sequence[GroupedTerm], pattern: Pattern, is_hidden: Mask, with_residual: bool = False
) -> str | None:
    """A sentence on the columns of Σ that have part in a change which no response could detect, if there are any."""
    names = []
    for part, term in zip(parts, pattern.terms, strict=True):
        own = [f"{name} by {part.grouping.name}" for name in compress(part.names, is_hidden[term.columns])]
        names += [str(part)] if own and (part.in_population_mean or part.grouping.series) else own
    if not names:
        return None
    names += ["the residual"] * with_residual
    return (
        f"The data cannot identify the {'variances' if len(names) > 1 else 'variance'} of {', '.join(names)}: other "
        "values fit equally well. Look for a factor that is both fixed and random, one factor under two names, an "
        "effect that is in two terms, or a slope that is constant within groups."
    )


def sampling_notes(loss: float) -> list[Note]:
    """A warning, if all the probes that were affordable leave the estimates too far from the exact ones."""
    if not loss > MOST_SAMPLING_ERROR**2:
        return []
    message = (
        f"Sampling by the iterative solver leaves the variances about {loss**0.5:.1%} of a standard error from the "
        "exact estimates. solver='exact' removes that, if there is time and memory for it."
    )
    return [Note(message, ConvergenceWarning)]


@record
class Posterior:
    """Given the response and β, the pattern's effects have the mean `modes` and the covariance `scale` × K.

    K = (Σ⁻¹ + Z′WZ)⁻¹ comes from `factorisation`. `fixed_response` (effects × p) is K Z′WX, for the columns of
    `Estimates.coefficients`: how far the modes fall when one of those rises by 1. `other_response` is the same for
    a family's own coefficients, such as thresholds.
    """

    pattern: Pattern
    factorisation: Factorisation
    scale: float
    modes: Floats
    fixed_response: Floats
    other_response: Floats | None = None

    def response(self, rows: sparse.csr_array, width: int) -> Floats:
        """How far some combinations of the modes fall as each of the `width` coefficients of `Uncertainty` rises."""
        found = np.hstack([rows @ part for part in (self.fixed_response, self.other_response) if part is not None])
        return np.pad(found, ((0, 0), (0, width - found.shape[1])))

    def effect_rows(self, *positions: int) -> sparse.csr_array:
        """Some terms' effects in the data's units, as combinations of the pattern's. A level's rows are together."""
        return sparse.vstack([self.pattern.effect_rows(position) for position in positions], format="csr")

    def design_rows(self, terms: Mapping[int, tuple[Indices, Floats]], count: int) -> sparse.csr_array:
        """Z for `count` rows, from the level codes and columns of some terms. A negative code has no effect."""
        places = []
        values = []
        for position, (codes, columns) in terms.items():
            term = self.pattern.terms[position]
            places.append(term.used_places[np.maximum(codes, 0)].reshape(count, codes.shape[1] * term.size))
            values.append(np.nan_to_num(times_term(columns, term.effect_transform)) * (codes >= 0))
        return with_equal_rows(np.hstack(values), np.hstack(places), self.pattern.effects)

    def covariances(self, rows: sparse.csr_array, others: sparse.csr_array | None = None) -> Floats:
        """The covariance of each of `rows` with the same one of `others`, or with itself."""
        with threads_for(self.pattern.plan):
            return self.scale * self.factorisation.conditional_products(rows, others)

    def covariance_blocks(self, rows: sparse.csr_array, sizes: Sequence[int]) -> Iterator[Floats]:
        """The covariance matrix of each run of `rows`, for runs of these `sizes`."""
        return (self.scale * block for block in self.factorisation.conditional_blocks(rows, sizes))


class CodedTerm(NamedTuple):
    """A term, a `root` of its covariance, some rows' `codes` and `columns`, and any relation among those levels."""

    term: GroupedTerm
    root: Floats
    codes: Indices
    columns: Floats
    relatedness: Relatedness | LatentSeries | None = None


@record
class RowEffects:
    """Effects that are found from some observed rows, with the parameters held, for `given=` and for imputation.

    They add `loadings` (rows × effects) times some w, for which `root` @ w is standard normal.

    The rows are there once for each predictor that has effects.
    `observed` has the loadings of the observed rows. Each of the `blocks` is one column of a term, over its levels.
    """

    loadings: sparse.csr_array
    observed: sparse.csc_array
    root: sparse.csr_array
    blocks: list[Indices]
    is_iterative: bool = False

    @classmethod
    def of(cls, terms: Sequence[CodedTerm], count: int, observed: Indices, parts: Sequence[str] = ()) -> "RowEffects":
        """For `count` rows, of which some are `observed`. The predictors are the mean and the other `parts`."""
        predictors = [MEAN, *parts]
        stacked = np.arange(len(predictors) * count).reshape(-1, count)
        loadings = [sparse.csr_array((stacked.size, 0))]
        roots = [sparse.csr_array((0, 0))]
        for term, factor, codes, columns, known in sorted(terms, key=lambda one: -len(one.term.grouping)):
            prior = sparse.eye_array(max(codes.max() + 1, 0))
            if isinstance(known, Relatedness):
                prior = known.root[:, np.argsort(known.order)]
            elif known is not None:
                covariance = factor @ factor.T
                prior = SeriesRelation(known.structure, known.gaps).at(covariance).whitening
                factor = np.sqrt(covariance[:1, :1])
            has_level = codes.ravel() >= 0
            places = stacked[predictors.index(term.predictor)].repeat(codes.shape[1])[has_level], codes[codes >= 0]
            for values in np.nan_to_num(times_term(columns, factor)).reshape(codes.size, -1)[has_level].T:
                loadings.append(sparse.csr_array((values, places), (stacked.size, prior.shape[0])))
                roots.append(prior)
        every = sparse.hstack(loadings, format="csr")
        blocks = np.split(np.arange(every.shape[1]), np.cumsum([one.shape[1] for one in loadings]))[1:-1]
        return cls(every, every[stacked[:, observed].ravel()].tocsc(), sparse.block_diag(roots, format="csr"), blocks)

    def prior_noise(self, generator: np.random.Generator) -> Floats:
        """It has the prior's precision as its covariance."""
        return self.root.T @ generator.standard_normal(self.root.shape[0])

    def information(self, weights: sparse.csr_array) -> sparse.csc_array:
        return sparse.csc_array(self.observed.T @ weights @ self.observed + self.root.T @ self.root)

    def solver(self, weights: sparse.csr_array) -> Callable[[Floats], Floats]:
        information = self.information(weights)
        if self.is_iterative:
            return lambda right: cg(information, right, rtol=1e-8, M=sparse.diags_array(1 / information.diagonal()))[0]
        # The largest factor is first, and among few other effects no order could save much fill.
        others = sum(map(len, self.blocks[1:]))
        is_ordered = others <= FEW_EFFECTS and self.root.nnz == self.root.shape[0]
        order = "NATURAL" if is_ordered else "MMD_AT_PLUS_A"
        return splu(information, order, diag_pivot_thresh=0, options={"SymmetricMode": True}).solve

    def mode(self, evidence: Evidence, linear: Floats, tolerance: float) -> tuple[Floats, sparse.csr_array]:
        """The most probable w, by Newton's method with halved steps, and the rows' weights before the last step."""

        def at(effects: Floats) -> tuple[float, Floats, sparse.csr_array]:
            value, scores, weights = evidence.density(linear + self.observed @ effects)
            standard = self.root @ effects
            return value - standard @ standard / 2, self.observed.T @ scores - self.root.T @ standard, weights

        effects = np.zeros(self.root.shape[0])
        value, gradient, weights = at(effects)
        for _ in range(MOST_NEWTON_STEPS):
            step = self.solver(weights)(gradient)
            while step @ gradient > tolerance and not (found := at(effects + step))[0] > value:
                step /= 2
            effects = effects + step
            if not step @ gradient > tolerance:
                break
            value, gradient, weights = found
        return effects, weights

    def sampled(self, evidence: Evidence, linear: Floats, generator: np.random.Generator) -> Floats:
        """A draw of w given a response that is not normal. It starts from the normal approximation at the mode.

        Metropolis steps follow, for a level with few rows has a skewed effect. Levels that share nothing step together.
        """
        assert evidence.by_row is not None
        effects, weights = self.mode(evidence, linear, 0.1)
        noise = self.observed.T @ (np.sqrt(weights.diagonal()) * generator.standard_normal(len(linear)))
        effects += self.solver(weights)(noise + self.prior_noise(generator))
        precision = self.root.T @ self.root
        sds = self.information(weights).diagonal() ** -0.5
        linear = linear + self.observed @ effects
        densities = evidence.by_row(linear)
        parts = []
        to_rows = sparse.hstack([sparse.eye_array(len(densities))] * (len(linear) // len(densities)), format="csr")
        for block in self.blocks:
            loadings = self.observed[:, block]
            links = sparse.triu(abs(loadings).T @ abs(loadings) + abs(precision[block][:, block]), 1, format="coo")
            parts.append((block, loadings, to_rows @ (loadings != 0), links))
        for block, loadings, touched, links in parts * SWEEPS:
            steps = PROPOSAL * sds[block] * generator.standard_normal(len(block))
            ranks = generator.random(len(block))  # Of two levels that are related or share a row, one waits.
            steps[np.where(ranks[links.row] < ranks[links.col], links.row, links.col)] = 0
            proposed = evidence.by_row(linear + loadings @ steps)
            with np.errstate(invalid="ignore"):
                gains = touched.T @ (proposed - densities)
            gains -= steps * ((precision @ effects)[block] + steps * precision.diagonal()[block] / 2)
            steps[~(gains > -generator.exponential(size=len(block)))] = 0
            effects[block] += steps
            linear += loadings @ steps
            densities = np.where(touched @ abs(steps) > 0, proposed, densities)
        return effects
