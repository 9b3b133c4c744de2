"""The values that the public arguments take, so that a type checker catches a misspelt one."""

from typing import Any, Literal, Protocol, TypedDict

Ddf = Literal["auto", "satterthwaite", "kenward-roger", "asymptotic"]
Solver = Literal["auto", "exact", "iterative"]
Nagq = int | Literal["auto", "ep"]
Prior = Literal["weak"]
CovType = Literal["nonrobust", "CR2"]
Missing = Literal["drop", "raise", "none"]
Scheme = Literal["treatment", "sum", "deviation", "helmert", "sdif", "poly"]
Which = Literal["mean", "linear", "prob", "zero"]
Criterion = Literal["aic", "aicc", "bic"]
PartName = Literal["mean", "dispersion", "zero_inflation", "hurdle", "nominal"]
NewLevels = Literal["raise", "zero"]
CellWeights = Literal["equal", "proportional", "outer", "cells"]
Adjustment = Literal["tukey", "mvt", "dunnett", "holm", "bonferroni", "sidak", "fdr", "none"]
LinkName = Literal["logit", "probit", "cloglog", "log", "sqrt", "identity", "inverse", "inverse_squared"]
CountFamily = Literal["binomial", "betabinomial", "poisson", "negativebinomial", "nbinom1", "nbinom2"]
PositiveFamily = Literal["gamma", "inversegaussian", "lognormal", "weibull", "tweedie"]
FamilyName = CountFamily | PositiveFamily | Literal["gaussian", "t", "beta", "orderedbeta", "ordinal"]


class LinkObject(Protocol):
    def inverse(self, linear: Any, /) -> Any: ...


class FamilyObject(Protocol):
    """One of statsmodels' families, or a subclass of `smc.Family`."""

    link: Any


class NoOthers(TypedDict):
    """Further keywords are taken only to answer them with advice."""


class OptimiserOptions(TypedDict, total=False):
    maxiter: int | None
    gtol: float
    tol: float
    disp: bool


class Changes(OptimiserOptions, total=False):
    """The arguments of a model, and of its `fit`, that `update` can change."""

    weights: Any
    offset: Any
    family: FamilyName | FamilyObject
    link: LinkName | LinkObject | None
    dispersion: str | None
    zero_inflation: str | None
    hurdle: str | None
    nominal: str | None
    residual: str | None
    contrasts: Scheme | dict[str, Any] | None
    covariances: dict[str, Any] | None
    variances: Any
    ddf: Ddf | None
    cov_type: CovType | None
    cluster: str | None
    prior: Prior | None
    nagq: Nagq
    solver: Solver
