"""The families of generalised models and their links, with what a family of one's own is built from."""

from .choice import choose_family as choose_family
from .choice import describe_family as describe_family
from .family import Derivatives as Derivatives
from .family import Dispersed, Law
from .family import Family as Family
from .family import OwnParameter as OwnParameter
from .links import CLOGLOG, IDENTITY, INVERSE, LOGIT, PROBIT, SQRT, Log
from .links import Link as Link
from .outcomes import Outcomes as Outcomes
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
