"""Small random generalised models against glmmTMB: python -m benchmarks.generalised_optima RSCRIPT [COUNT] [FOLDER]

The designs are synthetic, with rare events and zero variances among them. R's answers are kept in FOLDER, if it is
given, and used again.
"""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

import sm_crossed as smc

TOLERANCE = 1e-3
RANDOM_TERMS = ["(1 | g)", "(1 | g)", "(x | g)", "(x || g)", "(1 | g) + (1 | h)", "(1 | g/h)", "(x | g) + (1 | h)"]
# Our family and link, glmmTMB's, whether there are extra zeros, and how often each is drawn.
KINDS = [
    ("binomial", "logit", "binomial()", False, 6),
    ("binomial", "probit", "binomial('probit')", False, 1),
    ("binomial", "cloglog", "binomial('cloglog')", False, 1),
    ("betabinomial", "logit", "betabinomial()", False, 1),
    ("poisson", "log", "poisson()", False, 3),
    ("poisson", "log", "poisson()", True, 1),
    ("negativebinomial", "log", "nbinom2()", False, 2),
    ("negativebinomial", "log", "nbinom2()", True, 1),
    ("nbinom1", "log", "nbinom1()", False, 1),
    ("gamma", "log", "Gamma('log')", False, 1),
    ("beta", "logit", "beta_family()", False, 1),
]


class Case(NamedTuple):
    seed: int
    formula: str
    family: str
    link: str
    r_family: str
    has_extra_zeros: bool
    data: pd.DataFrame

    def model(self):
        zeros = "~ 1" if self.has_extra_zeros else None
        return smc.mixedglm(self.formula, self.data, self.family, link=self.link, zero_inflation=zeros)


def random_case(seed):
    generator = np.random.default_rng(seed)
    shares = np.array([kind[-1] for kind in KINDS])
    family, link, r_family, has_extra_zeros, _ = KINDS[generator.choice(len(KINDS), p=shares / shares.sum())]
    terms = generator.choice(RANDOM_TERMS)
    while True:
        data, eta = random_predictors(generator, terms)
        response = random_response(generator, data, eta, family, link, has_extra_zeros)
        proportions = data.y / data.n if "cbind" in response else data.y
        if proportions.nunique() > 1:
            return Case(seed, f"{response} ~ x + f + {terms}", family, link, r_family, has_extra_zeros, data)


def random_predictors(generator, terms):
    """Unequal groups, and a linear predictor in which each SD is zero three times in ten."""
    levels = generator.integers(5, 31)
    g = np.arange(levels).repeat(generator.integers(3, generator.choice([6, 12, 25]), levels))
    h = generator.integers(0, 2 if "/" in terms else generator.integers(4, 13), len(g))
    x = generator.normal(size=len(g))
    f = generator.permutation(np.arange(len(g)) % generator.integers(2, 4))
    sds = generator.choice([0, 0.3, 0.8, 1.5], 3, p=[0.3, 0.3, 0.3, 0.1])
    eta = 0.5 * x + generator.normal(0, 0.5, 3)[f] + generator.normal(0, sds[0], levels)[g]
    if "x |" in terms:
        eta += generator.normal(0, sds[1] / 2, levels)[g] * x
    if "h" in terms:
        second = 2 * g + h if "/" in terms else h
        eta += generator.normal(0, sds[2], second.max() + 1)[second]
    return pd.DataFrame({"g": g, "h": h, "x": x, "f": np.array(["a", "b", "c"])[f]}), eta


def random_response(generator, data, eta, family, link, has_extra_zeros):
    """Add the response to `data`, and give its side of the formula. Half of the overdispersed families' have none."""
    count = len(data)
    is_extra = generator.random() < 0.5
    if family == "gamma":
        data["y"] = generator.gamma(generator.choice([0.7, 3, 30]), np.exp(eta))
    elif family == "beta":
        mean = expit(eta)
        precision = generator.choice([4, 30])
        data["y"] = generator.beta(mean * precision, (1 - mean) * precision).clip(1e-6, 1 - 1e-6)
    elif "binomial" in family and family != "negativebinomial":
        eta = eta + generator.choice([-3.5, -2, 0, 1])
        mean = {"logit": expit(eta), "probit": ndtr(eta / 1.7), "cloglog": -np.expm1(-np.exp(eta))}[link]
        if family == "betabinomial" and is_extra:
            mean = generator.beta(5 * mean, 5 * (1 - mean))
        has_trials = family == "betabinomial" or generator.random() < 0.25
        data["n"] = generator.integers(2, 15, count) if has_trials else 1
        data["y"] = generator.binomial(data.n, mean)
        return "cbind(y, n - y)" if has_trials else "y"
    else:
        mean = np.exp(eta + generator.choice([-2.5, 0, 1, 3]))
        if family != "poisson" and is_extra:
            mean *= generator.gamma(2, 0.5, count)
        data["y"] = generator.poisson(mean)
        if has_extra_zeros:
            data["y"] *= generator.random(count) > generator.choice([0, 0.3])
    return "y"


def ours(case, nagq):
    """The deviance, and whether there was a convergence warning."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("error")
            warnings.simplefilter("always", smc.CrossedWarning)
            fit = case.model().fit(nagq=nagq)
    except Exception as error:
        print(f"Seed {case.seed}, nagq={nagq}: {error!r}")
        return np.nan, False
    return -2 * fit.llf, any(issubclass(each.category, smc.ConvergenceWarning) for each in caught)


def theirs(cases, rscript, folder):
    """glmmTMB's deviances, and whether each came with a convergence warning."""
    answers = [folder / f"{case.seed}.txt" for case in cases]
    wanted = [case for case, answer in zip(cases, answers, strict=True) if not answer.exists()]
    if wanted:
        for case in wanted:
            case.data.to_csv(folder / f"{case.seed}.csv", index=False, float_format="%.17g")
        pd.DataFrame([case[:-1] for case in wanted], columns=Case._fields[:-1]).to_csv(folder / "cases.csv")
        subprocess.run([rscript, "generalised_optima.R", folder], cwd=Path(__file__).parent, check=True)
    return np.array([np.loadtxt(answer) for answer in answers])


def main(rscript, count="1000", folder=None):
    cases = [random_case(seed) for seed in range(int(count))]
    with tempfile.TemporaryDirectory() as temporary:
        results = {"glmmTMB": theirs(cases, rscript, Path(folder or temporary).resolve())}
    results["sm_crossed"] = np.array([ours(case, 1) for case in cases])
    by_default = np.array([ours(case, "auto") for case in cases])
    best = np.fmin(results["glmmTMB"][:, 0], results["sm_crossed"][:, 0])
    print("| Tool | Over 10⁻³ above the best | Over 0.1 | Errors | Convergence warnings at the best optimum |")
    print("|---|--:|--:|--:|--:|")
    for name, found in results.items():
        gap = found[:, 0] - best
        counts = (gap > TOLERANCE, gap > 0.1, np.isnan(gap), (gap <= TOLERANCE) & (found[:, 1] > 0))
        print(f"| {name} | {' | '.join(str(each.sum()) for each in counts)} |")
    print(f"\nWith nagq='auto': {np.isnan(by_default[:, 0]).sum()} errors, {by_default[:, 1].sum():.0f} warnings.")
    gaps = results["sm_crossed"][:, 0] - best
    is_warned = results["sm_crossed"][:, 1] + by_default[:, 1] > 0
    for seed in np.flatnonzero((gaps > TOLERANCE) | is_warned):
        case = cases[seed]
        zeros = " with zeros" if case.has_extra_zeros else ""
        warning = ", with a warning" if is_warned[seed] else ""
        print(f"Seed {seed}, {case.r_family}{zeros}, {case.formula}: {gaps[seed]:.3g} above the best{warning}")


if __name__ == "__main__":
    main(*sys.argv[1:])
