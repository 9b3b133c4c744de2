"""The families of generalised models and their links, with what a family of one's own is built from."""

from .choice import choose_family, describe_family
from .family import Derivatives, Dispersed, Family, Law, Limit, OwnParameter, Reported
from .jets import Jet, where
from .links import CLOGLOG, IDENTITY, INVERSE, LOGIT, PROBIT, SQRT, Link, Log
from .outcomes import Outcomes, Pooled
from .special import exp, log, log1p, log_normal_cdf, softplus, stirling_error

__all__ = [
    "CLOGLOG",
    "IDENTITY",
    "INVERSE",
    "LOGIT",
    "PROBIT",
    "SQRT",
    "Derivatives",
    "Dispersed",
    "Family",
    "Jet",
    "Law",
    "Limit",
    "Link",
    "Log",
    "Outcomes",
    "OwnParameter",
    "Pooled",
    "Reported",
    "choose_family",
    "describe_family",
    "exp",
    "log",
    "log1p",
    "log_normal_cdf",
    "softplus",
    "stirling_error",
    "where",
]
