"""The families of generalised models and their links, with what a family of one's own is built from."""

from .choice import choose_family as choose_family
from .choice import describe_family as describe_family
from .family import Derivatives as Derivatives
from .family import Dispersed, Family, Law
from .family import OwnParameter as OwnParameter
from .jets import Jet, where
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
    "Family",
    "Jet",
    "Law",
    "Link",
    "Log",
    "Outcomes",
    "exp",
    "log",
    "log1p",
    "log_normal_cdf",
    "softplus",
    "stirling_error",
    "where",
]
