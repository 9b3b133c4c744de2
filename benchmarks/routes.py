"""Time the default route beside every other, on random synthetic designs: python -m benchmarks.routes SEED DESIGNS ROWS

A route is abandoned once it has taken longer than the best one so far. Run it on a system that has POSIX timers.
"""

import argparse
import signal
import time
import warnings
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd

import sm_crossed as smc
from sm_crossed.algebra import routes
from sm_crossed.support import costs

from .data import herd
from .features import drawn

# Rows times the squared entries of a row of Z, times the kind's factor. This keeps a fit to a few seconds.
MOST_WORK = 1e7
# No route is tried whose dense blocks take longer than this, since a call into LAPACK cannot be abandoned.
MOST_DENSE_EFFECTS = 5000
# Fits that are quicker than this need no tuning, so they count as this long.
FLOOR = 0.01
VISITS = 4
# For each kind: how much more work a row is, and the model's arguments.
KINDS = {
    "linear": (1, {}),
    "weighted": (1, {"weights": "w"}),
    "pedigree": (10, {}),
    "smooth": (4, {}),
    "ar1": (5, {"residual": "ar1(t | series)"}),
    "us": (8, {"residual": "us(visit | series)"}),
    "dispersion": (5, {"dispersion": "~ x1"}),
    "variances": (4, {"variances": "w"}),
    "binomial": (15, {"family": "binomial"}),
    "poisson": (15, {"family": "poisson"}),
    "nbinom2": (30, {"family": "nbinom2"}),
    "gamma": (30, {"family": "gamma"}),
    "ordinal": (40, {"family": "ordinal"}),
    "zero-inflated": (60, {"family": "poisson", "zero_inflation": "~ 1"}),
}
RESIDUAL_KINDS = ("ar1", "us", "dispersion", "variances")


class Design(NamedTuple):
    kind: str
    formula: str
    data: pd.DataFrame
    arguments: dict
    options: dict
    layout: str

    def fit(self, **options):
        model = smc.mixedglm if "family" in self.arguments else smc.mixedlm
        fit = model(self.formula, self.data, **self.arguments).fit(**self.options, **options)
        fit.bse_fe  # noqa: B018
        return fit


def log_uniform(rng, low, high):
    return int(np.exp(rng.uniform(np.log(low), np.log(max(high, low) + 1))))


def factor_codes(rng, layout, rows, levels, earlier):
    """A factor that is nested in, crossed with or partly crossed with an `earlier` one, which has more levels."""
    shares = rng.lognormal(0, rng.choice([0, 0.5, 1]), levels)
    codes = rng.choice(levels, rows, p=shares / shares.sum())
    if layout == "crossed":
        return np.sort(codes) if earlier is None else codes
    home = earlier * levels // (earlier.max() + 1)
    moves = (rng.random(rows) < 0.15) * rng.integers(-5, 6, rows) if layout == "partly" else 0
    return (home + moves) % levels


def response(rng, kind, mean):
    if kind in ("poisson", "nbinom2", "zero-inflated"):
        counts = rng.poisson(np.exp(mean) * (rng.gamma(3, 1 / 3, len(mean)) if kind == "nbinom2" else 1))
        return counts * (rng.random(len(mean)) > 0.2) if kind == "zero-inflated" else counts
    if kind == "gamma":
        return np.exp(mean) * rng.gamma(3, 1 / 3, len(mean))
    if kind == "binomial":
        return 1 * (mean + rng.logistic(size=len(mean)) > 0)
    if kind == "ordinal":
        return pd.Categorical(np.digitize(mean + rng.logistic(size=len(mean)), [-1, 0, 1]), ordered=True)
    noise = rng.normal(size=len(mean))
    return mean + noise + (kind in ("ar1", "us")) * np.roll(noise, 1) / 2


def random_design(seed, number, most_rows):
    rng = np.random.default_rng([seed, number])
    kind = "linear" if rng.random() < 0.35 else str(rng.choice(list(KINDS)))
    effort, arguments = KINDS[kind]
    while True:
        rows = log_uniform(rng, 1000, most_rows)
        widths = [1 if rng.random() < 0.5 else log_uniform(rng, 1, 10) for _ in range(rng.integers(1, 5))]
        if rows * sum(widths) ** 2 * effort <= MOST_WORK:
            break
    columns = np.column_stack([np.ones(rows), rng.normal(size=(rows, 9))])
    data = pd.DataFrame(columns[:, 1:], columns=[f"x{column}" for column in range(1, 10)])
    mean = 0.3 * data.x1.to_numpy()
    terms = ["s(x1)" if kind == "smooth" else "x1", "f"]
    layouts = []
    codes = None
    levels = rows
    for name, width in zip("ghkm", widths, strict=False):
        layout = "crossed" if codes is None else str(rng.choice(["crossed", "crossed", "nested", "partly"]))
        most = min(rows // (3 * width + 1), levels // (2 if layout == "nested" else 1))
        levels = log_uniform(rng, max(most // 50, 4 + 2 * width), most)
        data[name] = codes = factor_codes(rng, layout, rows, levels, codes)
        sds = rng.uniform(0.2, 0.7, width) / np.append(1, np.full(width - 1, width**0.5))
        mean = mean + np.vecdot(columns[:, :width], rng.normal(0, sds, (levels, width))[codes])
        bar = "||" if width > 1 and rng.random() < 0.3 else "|"
        terms.append(f"({' + '.join(['1', *data.columns[: width - 1]])} {bar} {name})")
        layouts.append(f"{layout} {levels} × {width}{' diagonal' * (bar == '||')}")
    if kind == "pedigree":
        animals = max(10 * (data.g.max() // 10 + 1), 500)
        arguments = {"covariances": {"g": smc.pedigree(herd(animals)[["id", "sire", "dam"]])}}
    time_in_series = np.arange(rows) % VISITS
    data = data.assign(y=response(rng, kind, mean), f=rng.choice(list("abc"), rows), w=rng.uniform(0.5, 2, rows))
    data = data.assign(series=np.arange(rows) // VISITS, t=time_in_series, visit=time_in_series.astype(str))
    options = {} if "family" in arguments else {"reml": bool(rng.random() < 0.7)}
    return Design(kind, f"y ~ {' + '.join(terms)}", data, arguments, options, ", ".join(layouts))


class Abandoned(BaseException):
    """The route has lost, or does not apply."""


def abandon(*_):
    raise Abandoned


def by_stages(effects, solver, root_weights, linked, check):
    factors, _ = routes.factors_of(effects)
    plan = routes.choose_plan(factors, "exact") if linked is None else routes._linked_plan(factors, linked)
    if plan.iterative or plan.stages[-1].size > MOST_DENSE_EFFECTS:
        raise Abandoned
    return routes.build_pattern(plan, effects, root_weights)


def by_cholesky(effects, solver, root_weights, linked, check):
    plan = routes._iterative_plan(routes.factors_of(effects)[0], "exact")
    plan = plan if linked is None else routes.replace(plan, eliminated=0)
    if not plan.later_stages:
        raise Abandoned
    pattern = routes.build_pattern(plan, effects, root_weights)
    pattern = routes._with_cholesky(pattern, linked, costs.FLOP * MOST_DENSE_EFFECTS**3 / 3)
    if not pattern.effort.fronts:
        raise Abandoned
    return pattern


def other_routes(design):
    """Each is a router and the fit's options. With one factor of independent levels there is only one route."""
    if "," not in design.layout and design.kind not in ("pedigree", "smooth"):
        return {}
    found = {"stages": (by_stages, {}), "cholesky": (by_cholesky, {})}
    probes = routes.routed_pattern, {"solver": "iterative"}
    return found if design.kind in RESIDUAL_KINDS else {"probes": probes, **found}


def timed(action, patience, cpu):
    """The shorter of two runs, or one slow run. It is infinite if the action is abandoned or refused."""
    timer, alarm, clock = signal.ITIMER_REAL, signal.SIGALRM, time.perf_counter
    if cpu:
        timer, alarm, clock = signal.ITIMER_PROF, signal.SIGPROF, time.process_time
    signal.signal(alarm, abandon)
    best = np.inf
    for _ in range(2):
        start = clock()
        try:
            try:
                signal.setitimer(timer, patience, 0.1)  # Again, should a finaliser swallow the exception.
                action()
            finally:
                signal.setitimer(timer, 0)
            best = min(best, clock() - start)
        except (Abandoned, smc.CrossedError, NotImplementedError):
            pass
        if clock() - start > 0.15:
            break
    return best


def methods(design):
    """The public methods that do any work. A name ends in the number of refits that the call is asked for."""
    some = design.data.head(1000)
    return {
        "summary": lambda fit: str(fit.summary()),
        "Kenward-Roger": lambda fit: fit.coef_table("kenward-roger"),
        "bse": lambda fit: fit.bse,
        "ranef": lambda fit: fit.ranef(),
        "ranef_cov": lambda fit: fit.ranef_cov("g"),
        "random_effects": lambda fit: fit.random_effects,
        "coef": lambda fit: fit.coef("g"),
        "predict": lambda fit: fit.predict(design.data, random=True),
        "get_prediction": lambda fit: fit.get_prediction(some, random=True).summary_frame(),
        "resid_quantile": lambda fit: fit.resid_quantile(1),
        "r2_nakagawa": lambda fit: fit.r2_nakagawa(),
        "r2_snijders_bosker": lambda fit: fit.r2_snijders_bosker(),
        "icc": lambda fit: fit.icc(),
        "reliability": lambda fit: fit.reliability("g"),
        "singularity": lambda fit: fit.singularity(),
        "simplify": lambda fit: fit.simplify(),
        "anova": lambda fit: fit.anova(),
        "emmeans": lambda fit: fit.emmeans("f").pairs(),
        "emtrends": lambda fit: fit.emtrends("x1", "f").table,
        "average": lambda fit: fit.average("f").table,
        "average_slopes": lambda fit: fit.average_slopes("x1").table,
        "overdispersion": lambda fit: fit.overdispersion() if "family" in design.arguments else abandon(),
        "heterogeneity": lambda fit: fit.heterogeneity(),
        "smooth_table": lambda fit: fit.smooth_table(),
        "simulate": lambda fit: fit.simulate(10, seed=1),
        "influence of rows": lambda fit: fit.influence(False),
        "table": smc.table,
        "plot_ranef": lambda fit: drawn(fit.plot_ranef()),
        "plot_diagnostics": lambda fit: drawn(fit.plot_diagnostics()),
        "drop1": lambda fit: fit.drop1(),
        "ranova": lambda fit: fit.ranova(),
        "confint of one": lambda fit: fit.confint(parameters=[fit.confint("wald").index[0]]),
        "update 1": lambda fit: fit.update(data=design.data.iloc[VISITS:]),
        "bootstrap 2": lambda fit: fit.parametric_bootstrap(2, seed=1),
        "power 2": lambda fit: fit.power("f", 2, seed=1),
    }


def method_times(design, fit_seconds, cpu):
    """In fits. They share one fit, so what several need is charged to the first. A refusal is left out."""
    clock = time.process_time if cpu else time.perf_counter
    fit = design.fit()
    patience = max(20 * fit_seconds, 1)
    found = {}
    for name, method in methods(design).items():
        runs = []

        def run_once(method=method, runs=runs):
            if runs:
                raise Abandoned
            runs.append(clock())
            method(fit)

        seconds = timed(run_once, patience, cpu)
        if np.isfinite(seconds) or clock() - runs[0] > 0.9 * patience:
            found[name] = min(seconds, patience) / fit_seconds
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("designs", type=int, nargs="?", default=200)
    parser.add_argument("rows", type=float, nargs="?", default=1e6, help="the most that a design has")
    parser.add_argument("--methods", type=int, default=0, help="time every method on so many of the larger designs")
    parser.add_argument("--patience", type=float, default=15, help="seconds to wait for the default")
    parser.add_argument("--cpu", action="store_true", help="count the processor's time, for a busy machine")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ratios = []
    in_fits = {}
    print("| Design | Kind | Rows | Levels × width | Default, s | Best other | Ratio |\n|--:|---|--:|---|--:|---|--:|")
    for number in range(options.designs):
        design = random_design(options.seed, number, options.rows)
        default = timed(design.fit, options.patience, options.cpu)
        best, winner = default, ""
        for name, (router, forced) in other_routes(design).items() if default > FLOOR else ():
            # Outside the timer, whose exception could keep the patch from being undone.
            with patch("sm_crossed.fit.effects.routed_pattern", router):
                seconds = timed(partial(design.fit, **forced), min(best, options.patience), options.cpu)
            if seconds < best:
                best, winner = seconds, f"{name}, {seconds:.3f}"
        # A design that no route finishes is a failure too.
        ratios.append(max(default, FLOOR) / max(best, FLOOR) if np.isfinite(default) else np.inf)
        cells = [number, design.kind, f"{len(design.data):,}", design.layout, f"{default:.3f}", winner]
        print(f"| {' | '.join(map(str, cells))} | {ratios[-1]:.2f} |", flush=True)
        if len(in_fits) < options.methods and 0.05 < default < 1:
            in_fits[f"{number} {design.kind}"] = method_times(design, default, options.cpu)
    print(f"\nWithin 1.5× of the best route: {np.mean(np.array(ratios) <= 1.5):.1%}. The worst: {max(ratios):.2f}×.")
    if in_fits:
        print("\nEach method's time in fits. One is abandoned after 20 fits, or after a second if that is longer.")
        print(pd.DataFrame(in_fits).round(1).to_string(na_rep=""))


if __name__ == "__main__":
    main()
