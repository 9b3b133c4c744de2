"""Patterns and covariance matrices that the engine's tests build by hand."""

from sm_crossed.algebra.pattern import build_pattern, factors_of
from sm_crossed.algebra.routes import choose_plan
from sm_crossed.optimise.space import Space


def pattern_of(terms, solver="auto", root_weights=None):
    return build_pattern(choose_plan(factors_of(terms)[0], solver), terms, root_weights)


def by_term(pattern, covariance, change):
    space = Space.of(pattern.terms)
    return space.covariance(space.by_block(space.states(covariance), change))
