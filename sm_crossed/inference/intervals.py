"""Confidence intervals for the parameters, by the method that the caller names.

Each end of a profile interval is where the ML deviance has risen by a χ² quantile. Bootstrap intervals keep their
level with few groups, unlike percentile ones, whose draws take the fitted variances for the true ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import pandas as pd
from scipy import special

from ..fit.estimates import Parameter
from ..fit.fitted import Fitted, Profiles, relied_on
from ..support import ConvergenceWarning, CrossedError, Floats, Indices, Mask, noted, progress, record, warn
from ..support.blocks import runs
from .coefficients import check_alpha, coefficient_table
from .resampling import Bootstrap
from .tests.ratios import notes_on_few_levels

ENDS = ["lower", "upper"]
TOO_NARROW = "profile intervals may be too narrow. Use coef_table(), or confint('bootstrap')"


def intervals(
    fit: Fitted,
    method: str,
    ddf: str,
    alpha: float,
    names: str | Sequence[str] | None,
    resample: Callable[[Fitted], Bootstrap],
) -> pd.DataFrame:
    check_alpha(alpha)
    known = [parameter.name for parameter in fit.parameters]
    wanted = [names] if isinstance(names, str) else list(known if names is None else names)
    if unknown := [name for name in wanted if name not in known]:
        raise CrossedError(f"{unknown[0]!r} is not a parameter. Choose from {known}.")

    notes = []
    match str(method).lower():
        case "profile":
            table = profile_intervals(fit, alpha, wanted)
            notes = notes_on_few_levels(fit.recipe, TOO_NARROW)
        case "bootstrap" | "boot":
            plain = fit.without_prior
            table = bootstrap_intervals(plain, resample(plain), ddf, alpha)
        case "wald":
            # As in lme4, Satterthwaite's df play no part. A method that changes the errors gives its own intervals.
            table = coefficient_table(fit, fit.method_for_errors(ddf), alpha)[ENDS]
        case _:
            raise CrossedError(f"method must be 'profile', 'bootstrap' or 'wald', not {method!r}.")
    if fit.robust or fit.estimates.prior:
        # The likelihood and its draws know nothing of a prior, and rely on the model's covariance, as CR2 does not.
        own = coefficient_table(fit, ddf, alpha)[ENDS].iloc[: None if fit.estimates.prior else len(fit.fixed_effects)]
        table = pd.concat([table.drop(own.index, errors="ignore"), own])
    table = table if table.index.tolist() == wanted else table.reindex(wanted)
    return noted(table, notes) if notes else table


MOST_ROUNDS = 25
MOST_SEARCHES = 4
# One Newton step from this near the wanted signed root leaves an error of about its square.
CLOSE = 2e-3


@record
class EndSearch:
    """Searches along a scale x on which ζ, the signed root of the rise, is nearly linear.

    Each member starts at its `centre`, and measures distance in its `unit`: a rough standard error, which is negative
    for a search downwards. `point` gives the rise and its slope in x. No search passes its `bound`.
    """

    point: Callable[[Indices, Floats, bool], tuple[Floats, Floats]]
    centres: Floats
    units: Floats
    bounds: Floats

    def find(self, root: float, thorough: bool) -> Floats:
        """Each x at which ζ is `root`: the bound if it stays lower, or NaN if the search fails.

        An end that seems found is searched from other starts if `thorough`, in case a lower branch passes it.
        """
        room = (self.bounds - self.centres) / self.units
        distances = np.minimum(root, room)
        settled = room <= 0
        for _ in range(MOST_SEARCHES):
            active = np.flatnonzero(~settled)
            settled[active] = self._follow(active, distances, room, root)
            is_inside = distances[active] < room[active]
            doubted = active[is_inside & (thorough | ~settled[active])]
            if not len(doubted):
                break
            rise, _ = self.point(doubted, self.centres[doubted] + self.units[doubted] * distances[doubted], True)
            settled[doubted] = abs(np.sqrt(rise.clip(0)) - root) < CLOSE
            if settled.all():
                break
        ends = np.where(distances < room, self.centres + self.units * distances, self.bounds)
        return np.where(settled, ends, np.nan)

    def _follow(self, members: Indices, distances: Floats, room: Floats, root: float) -> Mask:
        """Newton's method on ζ, within a bracket. Moves `distances`, and says which members arrived."""
        active = members
        arrived = np.zeros(len(distances), dtype=bool)
        inside = np.zeros(len(distances))
        outside = np.full(len(distances), np.inf)
        for _ in range(MOST_ROUNDS):
            if not len(active):
                break
            here = distances[active]
            rise, slope = self.point(active, self.centres[active] + self.units[active] * here, False)
            zeta = np.sqrt(rise.clip(1e-12))
            is_short = zeta < root
            inside[active[is_short]] = here[is_short]
            outside[active[~is_short]] = here[~is_short]

            # Below the fit's own deviance there is no root to take, and the step is Newton's on the rise itself.
            wanted = np.where(rise > 0, (root - zeta) * 2 * zeta, root**2 - rise)
            newton = here + wanted / np.fmax(slope * self.units[active], 1e-9)
            newton = np.minimum(newton, np.minimum(4 * here, room[active]))
            is_bracketed = (inside[active] <= newton) & (newton < outside[active])
            arrived[active] = (abs(root - zeta) < CLOSE) | ((here >= room[active]) & is_short)
            middle = (inside[active] + np.minimum(outside[active], 4 * here)) / 2
            distances[active] = np.where(is_bracketed, newton, np.where(arrived[active], here, middle))
            active = active[~arrived[active] & (outside[active] - inside[active] > 1e-7)]
        return arrived[members]


# A bound is tried this far inside, where the constraint is still smooth.
MARGIN = 1e-5
# A profile that is still low so many standard errors away has no end.
FARTHEST = 25
# A deviance this far below the fit's is no error of rounding or sampling.
NOTABLE_FALL = 0.1


def profile_intervals(fit: Fitted, alpha: float, names: Sequence[str]) -> pd.DataFrame:
    fit = relied_on(fit.by_ml)
    root = -special.ndtri(alpha / 2)
    wanted = [parameter for parameter in fit.parameters if parameter.name in names]
    paired = {name for parameter in wanted for pair in parameter.pairs for name in pair}
    sds = [p for p in fit.parameters if p.kind == "sd" and (p.name in names or p.name in paired)]
    correlations = [parameter for parameter in wanted if parameter.kind == "correlation"]
    coefficients = [parameter for parameter in wanted if parameter.kind == "coefficient"]
    ends: dict[str, Floats] = {}
    falls: dict[str, float] = {}
    with fit.threads(), progress("Profiling", "parameters", len([*sds, *correlations, *coefficients])) as advance:

        def run(search: Callable[[Profiles, Sequence[Parameter], float], Floats], chosen: Sequence[Parameter]) -> None:
            by_part = [list(found) for _, found in groupby(chosen, lambda parameter: parameter.part)]
            for batch in (own[span] for own in by_part for span in runs(len(own), max(fit.batch_size // 2, 1))):
                # Each parameter has two members: a search downwards, and one upwards.
                members = [parameter for parameter in batch for _ in range(2)]
                profile = _noting_falls(fit.profile(members, (root + 0.1) ** 2), members, falls)
                found = search(profile, members, root)
                ends.update(zip((parameter.name for parameter in batch), found.reshape(-1, 2), strict=True))
                advance(len(batch))

        run(_sd_ends, sds)
        vanishing = {name for name, (lower, _) in ends.items() if lower == 0}
        for parameter in correlations:
            if parameter.pairs and all(vanishing.intersection(pair) for pair in parameter.pairs):
                ends[parameter.name] = np.array([parameter.lowest, 1.0])
        run(_correlation_ends, [parameter for parameter in correlations if parameter.name not in ends])
        run(_coefficient_ends, [parameter for parameter in coefficients if not fit.is_unbounded(parameter)])
        run(_one_sided_ends, [parameter for parameter in coefficients if fit.is_unbounded(parameter)])
    shown = [parameter.name for parameter in wanted]
    table = pd.DataFrame([ends[name] for name in shown], shown, ENDS, dtype=float)
    if len(lost := table.index[table.isna().any(axis=1)]):
        warn(f"The profile of {', '.join(lost)} could not be followed to an end, which is NaN.", ConvergenceWarning)
    if falls:
        warn(
            f"The profile of {max(falls, key=falls.__getitem__)} met a deviance {max(falls.values()):.3g} below the "
            "fit's, so the fit is only a local optimum, and these intervals may be too wide or too narrow. This "
            "happens where the data say little of some parameters, such as a zero part's. Try fewer of those.",
            ConvergenceWarning,
        )
    return table


def _noting_falls(profile: Profiles, members: Sequence[Parameter], falls: dict[str, float]) -> Profiles:
    """The same profile, which writes into `falls` how far below the fit's deviance each parameter has led."""

    def point(chosen: Indices, targets: Floats, thorough: bool) -> tuple[Floats, Floats]:
        rises, slopes = profile.point(chosen, targets, thorough)
        for member, rise in zip(chosen, rises, strict=True):
            if rise < -NOTABLE_FALL:
                name = members[member].name
                falls[name] = max(falls.get(name, 0), -rise)
        return rises, slopes

    return replace(profile, point=point)


def _column(members: Sequence[Parameter], field: str) -> Floats:
    return np.array([getattr(parameter, field) for parameter in members], dtype=float)


def _sides(members: Sequence[Parameter]) -> Floats:
    return np.tile([-1.0, 1.0], len(members) // 2)


def _sd_ends(profile: Profiles, members: Sequence[Parameter], root: float) -> Floats:
    """On the scale log(SD + its sampling noise), which is linear near zero."""
    noise = _column(members, "noise")
    sides = _sides(members)

    def point(chosen: Indices, x: Floats, thorough: bool) -> tuple[Floats, Floats]:
        rise, slope = profile.point(chosen, np.exp(x) - noise[chosen], thorough)
        return rise, slope * np.exp(x)

    with np.errstate(divide="ignore"):
        bounds = np.log(np.where(sides > 0, _column(members, "highest"), noise * (1 + MARGIN)))
    search = EndSearch(point, np.log(_column(members, "estimate") + noise), sides * _column(members, "error"), bounds)
    ends = search.find(root, profile.may_have_branches)
    return np.where(ends == bounds, np.where(sides < 0, 0, np.inf), np.exp(ends) - noise)


def _correlation_ends(profile: Profiles, members: Sequence[Parameter], root: float) -> Floats:
    sides = _sides(members)
    limits = np.where(sides > 0, 1, _column(members, "lowest"))
    bounds = limits - sides * MARGIN * np.where(_column(members, "noise") > 0, _column(members, "noise"), 1)
    centres = np.nan_to_num(_column(members, "estimate"))
    search = EndSearch(profile.point, centres, sides * _column(members, "error"), bounds)
    ends = search.find(root, profile.may_have_branches)
    return np.where(ends == bounds, limits, ends)


def _coefficient_ends(profile: Profiles, members: Sequence[Parameter], root: float) -> Floats:
    sides = _sides(members)
    centres = _column(members, "estimate")
    units = sides * _column(members, "error")
    # Far out, a dispersion or a zero part leaves a simpler model, and the profile is level.
    bounds = centres + units * (np.inf if members[0].part == "mean" else FARTHEST)
    ends = EndSearch(profile.point, centres, units, bounds).find(root, profile.may_have_branches)
    return np.where(ends == bounds, sides * np.inf, ends)


def _one_sided_ends(profile: Profiles, members: Sequence[Parameter], root: float) -> Floats:
    """The estimate has run off towards one infinity. The other end is bracketed, starting from zero."""
    estimates = _column(members, "estimate")
    ends = _sides(members) * np.inf
    for member in np.flatnonzero(_sides(members) != np.sign(estimates)):
        ends[member] = _finite_end(profile, int(member), estimates[member], root)
    return ends


def _finite_end(profile: Profiles, member: int, estimate: float, root: float) -> float:
    def is_outside(target: float) -> bool:
        return not profile.point(np.array([member]), np.array([target]), False)[0][0] < root**2

    inside = estimate
    for outside in estimate * (1 - np.array([0.5, 0.75, 1, 1.25, 1.5, 2, 3])):
        if is_outside(outside):
            break
        inside = outside
    else:
        return -np.sign(estimate) * np.inf
    while abs(inside - outside) > 1e-6 * abs(estimate):
        middle = (inside + outside) / 2
        inside, outside = (inside, middle) if is_outside(middle) else (middle, outside)
    return float(inside + outside) / 2


# Under this share of its sampling noise, an SD is on the boundary.
VANISHED = 0.01
# A line through fewer draws than this says nothing of those that the boundary hides.
LEAST_DRAWS = 5


def bootstrap_intervals(fit: Fitted, found: Bootstrap, ddf: str, alpha: float) -> pd.DataFrame:
    """Correlations, and the rates of series, keep their percentile intervals."""
    table = found.conf_int(alpha)
    stretch = _stretch(fit, ddf, alpha)
    for end in table:
        table.loc[stretch.index, end] = found.estimate + stretch * (table[end] - found.estimate)
    for parameter in fit.parameters:
        is_rate = parameter.part == "random" and parameter.place[1] != parameter.place[2]
        if parameter.kind == "sd" and not is_rate and len(found.draws):
            table.loc[parameter.name] = _sd_interval(parameter, found.draws[parameter.name].to_numpy(), alpha)
    return table


def _stretch(fit: Fitted, ddf: str, alpha: float) -> pd.Series:
    """How many times wider each coefficient's small-sample t interval is than its z interval (Hesterberg 2015)."""
    method = "kenward-roger" if ddf == "kenward-roger" else "satterthwaite"
    allows_for_fixed = fit.estimates.reml or fit.method_for_errors(method) == method
    small = coefficient_table(fit if allows_for_fixed else fit.refit(fit.design, reml=True), method, alpha)
    large = coefficient_table(fit, "asymptotic", alpha)
    return ((small.upper - small.lower) / (large.upper - large.lower)).fillna(1)


def _sd_interval(parameter: Parameter, draws: Floats, alpha: float) -> Floats:
    """The variance of a level's mean is SD² + noise². Its estimate over its true value has a distribution that does
    not depend on that value in a balanced design, and the draws give that distribution."""
    noise = parameter.noise
    variance = parameter.estimate**2 + noise**2
    # A χ² is nearly normal in its cube root (Wilson and Hilferty 1931).
    roots = np.cbrt((np.sort(draws) ** 2 + noise**2) / variance)
    high, low = np.quantile(roots, [1 - alpha / 2, alpha / 2])
    hidden = np.count_nonzero(draws < VANISHED * noise)
    if alpha / 2 * len(draws) < hidden <= len(draws) - LEAST_DRAWS:
        # The lower tail is piled up on the boundary. The other draws' normal plot shows where it would lie.
        scores = special.ndtri((np.arange(len(draws)) + 0.5) / len(draws))
        low = min(low, np.polyval(np.polyfit(scores[hidden:], roots[hidden:], 1), special.ndtri(alpha / 2)))
    with np.errstate(divide="ignore"):
        return np.sqrt((variance / np.array([high, max(low, 0)]) ** 3 - noise**2).clip(0))
