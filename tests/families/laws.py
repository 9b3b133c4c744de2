"""Distributions that SciPy lacks, straight from their definitions. A point mass counts as a density."""

import numpy as np
from scipy import special, stats


class Tweedie:
    def __init__(self, mean, phi, logit, terms=120):
        power = 1 + special.expit(logit)
        self.moments = mean, phi * mean**power
        self.rate = mean ** (2 - power) / (phi * (2 - power))
        self.shape = (2 - power) / (power - 1)
        self.scale = phi * (power - 1) * mean ** (power - 1)
        self.counts = np.arange(1, terms).reshape(-1, *[1] * np.ndim(self.rate))

    def pdf(self, y):
        shapes = self.counts * self.shape
        poisson = self.counts * np.log(self.rate) - self.rate - special.gammaln(self.counts + 1)
        scaled = np.where(y == 0, 1, y) / self.scale
        gamma = (shapes - 1) * np.log(scaled) - scaled - special.gammaln(shapes) - np.log(self.scale)
        return np.where(y == 0, np.exp(-self.rate), np.exp(poisson + gamma).sum(axis=0)) + 1e-300

    def cdf(self, y):
        sums = stats.gamma.cdf(y, self.counts * self.shape, scale=self.scale)
        return np.exp(-self.rate) + (stats.poisson.pmf(self.counts, self.rate) * sums).sum(axis=0)

    def rvs(self, rng):
        return rng.gamma(rng.poisson(self.rate) * self.shape, self.scale)


class OrderedBeta:
    def __init__(self, mean, phi, lower, upper):
        self.beta = stats.beta(mean * phi, (1 - mean) * phi)
        self.zero = special.expit(lower - special.logit(mean))
        self.one = special.expit(special.logit(mean) - upper)
        self.between = 1 - self.zero - self.one
        first = self.one + self.between * mean
        self.moments = first, self.one + self.between * (self.beta.var() + mean**2) - first**2

    def pdf(self, y):
        return np.select([y == 0, y == 1], [self.zero, self.one], self.between * self.beta.pdf(np.where(y % 1, y, 0.5)))

    def rvs(self, rng):
        uniform = rng.random(self.zero.shape)
        return np.select([uniform < self.zero, uniform > 1 - self.one], [0, 1], self.beta.rvs(random_state=rng))


class Unfrozen:
    """One of those, with the calls of a SciPy distribution that takes its arguments each time."""

    def __init__(self, law):
        self.law = law

    def logpdf(self, y, *arguments):
        return np.log(self.law(*arguments).pdf(y))

    def stats(self, *arguments):
        return self.law(*arguments).moments

    def rvs(self, *arguments, random_state):
        return self.law(*arguments).rvs(random_state)
