"""Densities against SciPy's, derivatives against finite differences, and distributions against their densities."""

from dataclasses import replace
from decimal import Decimal, localcontext

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

from sm_crossed.families import Outcomes, choose_family
from sm_crossed.families.special import stirling_error
from tests.families.laws import OrderedBeta, Tweedie

from .cases import EVERY, PLAIN, WITH_ZEROS, example

NONE = np.empty(0)
INVERSES = {
    "logit": special.expit,
    "probit": stats.norm.cdf,
    "cloglog": stats.gumbel_l.cdf,
    "log": np.exp,
    "identity": lambda eta: eta,
    "sqrt": np.square,
    "inverse": lambda eta: 1 / eta,
    "inverse_squared": lambda eta: eta**-0.5,
}


def scipy_distribution(name, mean, dispersion, trials, shapes):
    return {
        "binomial": lambda: stats.binom(trials, mean),
        "betabinomial": lambda: stats.betabinom(trials, mean * dispersion, (1 - mean) * dispersion),
        "poisson": lambda: stats.poisson(mean),
        "negativebinomial": lambda: stats.nbinom(dispersion, dispersion / (dispersion + mean)),
        "nbinom1": lambda: stats.nbinom(mean / dispersion, 1 / (1 + dispersion)),
        "gamma": lambda: stats.gamma(dispersion, scale=mean / dispersion),
        "inversegaussian": lambda: stats.invgauss(mean * dispersion, scale=1 / dispersion),
        "gaussian": lambda: stats.norm(mean, dispersion),
        "lognormal": lambda: stats.lognorm(dispersion, scale=mean),
        "weibull": lambda: stats.weibull_min(1 / dispersion, scale=mean),
        "t": lambda: stats.t(np.exp(shapes[0]), mean, dispersion),
        "tweedie": lambda: Tweedie(mean, dispersion, *shapes),
        "orderedbeta": lambda: OrderedBeta(mean, dispersion, *shapes),
        "beta": lambda: stats.beta(mean * dispersion, (1 - mean) * dispersion),
    }[name]()


@pytest.mark.parametrize("varying", [True, False])
@pytest.mark.parametrize(("name", "link", "part"), EVERY)
def test_density_is_scipys(name, link, part, varying):
    family, rows, eta, own = example(name, link, part, varying=varying)
    y = rows.values
    if name == "ordinal":
        thresholds = np.r_[-np.inf, own, np.inf]
        expected = INVERSES[link](thresholds[rows.categories + 1] - eta)
        expected -= INVERSES[link](thresholds[rows.categories] - eta)
    else:
        columns = rows.submodel("dispersion").columns
        width = columns.shape[1]
        dispersion = np.exp(columns @ own[:width]) if len(own) else None
        law = scipy_distribution(name, INVERSES[link](eta), dispersion, rows.trials, own[width:])
        expected = law.pmf(y) if family.is_discrete else law.pdf(np.where(y == 0, 0.5, y) if part else y)
    if part:
        extra = special.expit(columns @ own[-width:])
        own_zeros = law.pmf(0) if family.is_discrete else 0
        if part == "hurdle":
            expected = np.where(y == 0, extra, (1 - extra) * expected / (1 - own_zeros))
        else:
            expected = np.where(y == 0, extra + (1 - extra) * own_zeros, (1 - extra) * expected)
    weights = np.linspace(0.5, 2, len(y))
    found = family.log_density(replace(rows, weights=weights), eta, own)
    assert_allclose(found, weights * np.log(expected), rtol=1e-10, atol=1e-11)


def central_difference(function, step):
    return (8 * (function(step) - function(-step)) - function(2 * step) + function(-2 * step)) / (12 * step)


@pytest.mark.parametrize("varying", [True, False])
@pytest.mark.parametrize(("name", "link", "part"), EVERY)
def test_each_derivative_is_the_slope_of_the_one_before(name, link, part, varying):
    family, rows, eta, own = example(name, link, part, varying=varying)
    columns = family.columns(rows)
    found = family.derivatives(rows, eta, own, 4, 2)
    direction = np.cos(np.arange(len(own)))
    moves = [each @ direction for each in columns]
    step = 2e-4 * (np.abs(eta) if link.startswith("inverse") else 1)

    def below(eta, own, keys):
        lower = family.derivatives(rows, eta, own, 3, 1)
        return np.array([lower[key] for key in keys])

    keys = [(k,) for k in range(4)] + [(k, i) for k in range(3) for i in range(len(columns))]
    along_eta = central_difference(lambda h: below(eta + h, own, keys), step)
    along_own = central_difference(lambda h: below(eta, own + h * direction, keys), 2e-4)
    for (k, *others), by_eta, by_own in zip(keys, along_eta, along_own, strict=True):
        size = 1e-7 * (1 + np.abs(by_eta).max())
        assert_allclose(found[k + 1, *others], by_eta, rtol=1e-6, atol=size)
        chained = sum(found[k, *others, i] * move for i, move in enumerate(moves))
        assert_allclose(by_own, chained, rtol=1e-6, atol=size)


@pytest.mark.parametrize(("name", "link", "part"), [*WITH_ZEROS, ("ordinal", "logit", "")])
def test_a_batch_is_its_members(name, link, part):
    family, rows, eta, own = example(name, link, part, varying=False)
    values = np.stack([rows.values, family.draw(rows, eta, own, np.random.default_rng(3))])
    etas = np.stack([eta, eta * 1.01])
    owns = np.stack([own, own + 0.1])
    together = family.derivatives(rows.with_values(values), etas, owns, 4, 2)
    for member in range(2):
        alone = family.derivatives(rows.with_values(values[member]), etas[member], owns[member], 4, 2)
        for key in [0, 4] + [(2, i, 0) for i in range(len(family.columns(rows)))]:
            assert_allclose(together[key][member], alone[key], rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize(("name", "link", "part"), [case for case in PLAIN if case[1] in ("log", "logit")] + WITH_ZEROS)
def test_draws_have_the_stated_mean_variance_zeros_and_distribution(name, link, part):
    family, rows, eta, own = example(name, link, part, count=2)
    generator = np.random.default_rng(5)
    count = 400 if (name, part) == ("betabinomial", "hurdle") else 4000
    repeated = np.tile([0, 1], count)
    many = rows.take(repeated)
    many = many.with_values(family.draw(many, eta[repeated], own, generator))
    errors = family.pearson_residuals(many, eta[repeated], own)
    for statistic in (errors, errors**2 - 1):
        assert abs(statistic.mean()) < 4 * stats.sem(statistic)
    if name != "ordinal":
        zeros = family.zero_probability(rows, eta, own).mean()
        assert stats.binomtest(int((many.values == 0).sum()), len(many), zeros).pvalue > 1e-4
    some = np.arange(800)
    quantiles = family.quantile_residuals(many.take(some), eta[repeated[some]], own, generator)
    assert stats.kstest(quantiles, "norm").pvalue > 1e-4


@pytest.mark.parametrize(
    ("name", "stock"),
    [
        ("poisson", sm.families.Poisson()),
        ("gamma", sm.families.Gamma()),
        ("inversegaussian", sm.families.InverseGaussian()),
        ("gaussian", sm.families.Gaussian()),
        ("binomial", sm.families.Binomial(sm.families.links.CLogLog())),
        ("negativebinomial", sm.families.NegativeBinomial(alpha=0.7)),
    ],
)
def test_statsmodels_objects_keep_their_link_alpha_and_deviance(name, stock):
    family = choose_family(stock)
    _, rows, eta, own = example(name, family.link.name, varying=False)
    own = own[: len(family.parameters(rows))]
    mean = stock.link.inverse(eta)
    expected = stock.resid_dev(family.observed(rows), mean, var_weights=rows.trials_or_one)
    assert_allclose(family.deviance_residuals(rows, eta, own), expected, rtol=1e-9)
    assert_allclose(family.link.slope(eta), stock.link.inverse_deriv(eta), rtol=1e-9)
    if name == "negativebinomial":
        assert_allclose(family.log_density(rows, eta, own), stock.loglike_obs(rows.values, mean))


@pytest.mark.parametrize("name", ["binomial", "ordinal", "poisson", "negativebinomial", "betabinomial"])
def test_far_tails_stay_finite(name):
    links = ["log"] if name in ("poisson", "negativebinomial") else ["logit", "probit", "cloglog"]
    for link in links:
        family, rows, eta, own = example(name, link)
        far = 4 if name == "betabinomial" and link != "logit" else 35
        for sign in (-1, 1):
            found = family.derivatives(rows, np.full_like(eta, sign * far), own, 4, 2)
            assert all(np.isfinite(found[k]).all() for k in range(5))
            assert found[0].max() <= 1e-12


def test_an_ordinal_probability_keeps_its_digits_in_the_tail():
    family, _, _, own = example("ordinal", "probit")
    found = family.log_density(Outcomes(np.array([1.0, 1.0])), np.array([30.0, -30.0]), own)
    left = stats.norm.cdf(own[1] - 30) - stats.norm.cdf(own[0] - 30)
    right = stats.norm.sf(own[0] + 30) - stats.norm.sf(own[1] + 30)
    assert_allclose(found, np.log([left, right]), rtol=1e-12)


@pytest.mark.parametrize("varying", [True, False])
@pytest.mark.parametrize(
    ("name", "link", "part", "simpler"),
    [
        ("negativebinomial", "log", "", "poisson"),
        ("nbinom1", "log", "", "poisson"),
        ("betabinomial", "logit", "", "binomial"),
        ("poisson", "log", "zero_inflation", "poisson"),
    ],
)
def test_a_limit_is_the_simpler_family(name, link, part, simpler, varying):
    family, rows, eta, own = example(name, link, part, varying=varying)
    (limit,) = family.limits(rows)
    own[limit.indices] = limit.values
    found = family.derivatives(rows, eta, own, 4, 2)
    expected = choose_family(simpler).derivatives(rows, eta, NONE, 4)
    for k in range(5):
        assert_allclose(found[k], expected[k], atol=1e-8)
    assert_allclose(found[0, 0], 0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "link", "eta"),
    [("binomial", "log", 0.1), ("gamma", "identity", -1), ("gamma", "inverse", -1), ("poisson", "sqrt", -1)],
)
def test_an_invalid_mean_has_no_density(name, link, eta):
    family, rows, _, own = example(name, link)
    etas = np.full(len(rows), float(eta))
    assert (family.log_density(rows, etas, own) == -np.inf).all()


def test_crossed_thresholds_have_no_density():
    family, rows, eta, own = example("ordinal", "logit")
    assert family.log_density(rows, eta, own[::-1]).sum() == -np.inf


@pytest.mark.parametrize("count", [50, 500])
def test_stirlings_error_on_both_sides_of_its_series(count):
    x = np.geomspace(0.01, 40, count)
    found = stirling_error(x, 4)
    assert_allclose(found[0] + (x - 0.5) * np.log(x) - x + np.log(2 * np.pi) / 2, special.gammaln(x), atol=1e-13)
    assert_allclose(found[2] + 1 / x + 0.5 / x**2, special.polygamma(1, x), rtol=1e-13)
    assert_allclose(found[4] + 2 / x**3 + 3 / x**4, special.polygamma(3, x), rtol=1e-12)


def test_a_large_count_and_size_lose_no_digits():
    family = choose_family("negativebinomial")
    found = family.log_density(Outcomes(np.array([3000.0])), np.log([2900.0]), np.log([1e9]))
    with localcontext(prec=40):
        size = Decimal(10**9)
        expected = sum(((size + j) / (j + 1)).ln() for j in range(3000))
        expected += size * (size / (size + 2900)).ln() + 3000 * (2900 / (size + 2900)).ln()
    assert_allclose(found, float(expected), atol=1e-10)


@pytest.mark.parametrize("name", ["binomial", "negativebinomial", "ordinal"])
def test_pooled_rows_have_the_same_likelihood(name):
    family, rows, eta, own = example(name, choose_family(name).link.name, count=200, varying=False)
    rows = replace(rows, weights=np.linspace(0.5, 2, 200))
    codes = np.arange(200) % 5
    pooled = family.pool(rows, codes)
    assert len(pooled.rows) < 100
    found = family.log_density(pooled.rows, eta[codes][pooled.first], own).sum() + pooled.constant
    assert_allclose(found, family.log_density(rows, eta[codes], own).sum())
