"""The families of generalised models and their links, with what a family of one's own is built from."""

from .choice import choose_family, describe_family
from .family import Derivatives, Dispersed, Family, Law, OwnParameter
from .links import CLOGLOG, IDENTITY, INVERSE, LOGIT, PROBIT, SQRT, Link, Log
from .outcomes import Outcomes
from .special import exp, log, log1p, log_normal_cdf, softplus, stirling_error

__all__ = [
    "CLOGLOG",
    "IDENTITY",
    "INVERSE",
    "LOGIT",
    "PROBIT",
    "SQRT",
    "Dispersed",
    "Law",
    "Log",
    "exp",
    "log",
    "log1p",
    "log_normal_cdf",
    "softplus",
    "stirling_error",
]
