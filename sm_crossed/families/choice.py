"""From the caller's `family` and `link`, as names, statsmodels' objects or their own, to a family."""

from typing import Any

import numpy as np
from statsmodels.genmod import families as stock

from ..support import CrossedError
from .binomial import BetaBinomial, Binomial
from .censored import Censored, CensoredGaussian, LogNormal, Weibull
from .continuous import Beta, Gamma, Gaussian, InverseGaussian, OrderedBeta, Student
from .counts import KnownNegativeBinomial, LinearNegativeBinomial, NegativeBinomial, Poisson
from .family import Family
from .links import Link
from .ordinal import Ordinal
from .tweedie import Tweedie
from .zeros import Hurdle, ZeroInflated

_COUNTS = (Binomial, BetaBinomial, Poisson, NegativeBinomial, LinearNegativeBinomial)
_MEASUREMENTS = (Gamma, InverseGaussian, Gaussian, LogNormal, Weibull, Student, Tweedie, Beta, OrderedBeta)
FAMILIES: dict[str, type[Family]] = {family.name: family for family in (*_COUNTS, *_MEASUREMENTS, Ordinal)}
# R's names, once they are in lower case and have no punctuation.
OTHER_NAMES = {
    "nbinom2": "negativebinomial",
    "betafamily": "beta",
    "tfamily": "t",
    "ordbeta": "orderedbeta",
    "1mu2": "inversesquared",
}
POWER_LINKS = {1.0: "identity", 0.5: "sqrt", -1.0: "inverse", -2.0: "inverse_squared"}


def choose_family(
    family: Any,
    link: Any = None,
    zero_inflation: bool = False,
    hurdle: bool = False,
    dispersion: bool = False,
    alpha: float | None = None,
    is_censored: bool = False,
) -> Family:
    """The flags say which formulas the model has. `alpha` fixes the negative binomial's, as its object does."""
    name, link_name, fixed_alpha = describe_family(family, link)
    alpha = fixed_alpha if alpha is None else alpha
    base = family
    if not isinstance(family, Family):
        chosen_link = _choose_link(FAMILIES[name], link_name)
        base = FAMILIES[name](chosen_link) if alpha is None else KnownNegativeBinomial(chosen_link, alpha)
    if is_censored:
        base = CensoredGaussian(base.link) if name == "gaussian" else base
        if not isinstance(base, Censored):
            raise CrossedError(f"interval() is for the families 'gaussian', 'lognormal' and 'weibull', not {name!r}.")
        if zero_inflation or hurdle:
            raise CrossedError("A censored response takes no zero_inflation or hurdle: a zero may lie in an interval.")
    if dispersion and not base.takes_dispersion:
        raise CrossedError(
            f"The {name} family has no dispersion to model{'' if alpha is None else ' when alpha is given'}. "
            "For overdispersion, use family='betabinomial' for trials, or 'negativebinomial' for counts."
        )
    if not (zero_inflation or hurdle):
        return base
    if zero_inflation and hurdle:
        raise CrossedError("Give zero_inflation or hurdle, not both: a hurdle already accounts for every zero.")
    if not base.has_intercept:
        raise CrossedError("The ordinal family takes no zero_inflation or hurdle: each category has its threshold.")
    if not base.takes_zero_part:
        raise CrossedError(
            f"The {name} family takes no zero_inflation or hurdle. "
            "To model the zeros apart, use family='gamma' or 'beta' with hurdle=."
        )
    part = "hurdle" if hurdle else "zero_inflation"
    # A continuous family has no zeros of its own, so that the two are one model.
    return ZeroInflated(base, part) if zero_inflation and base.is_discrete else Hurdle(base, part)


def describe_family(family: Any, link: Any = None) -> tuple[str, str, float | None]:
    """The names of the family and its link, and any fixed alpha: plain values that give the same family again."""
    if isinstance(family, type) and issubclass(family, stock.Family | Family):
        raise CrossedError(f"family is the class {family.__name__}. Call it, as in {family.__name__}().")
    if isinstance(family, Family):
        _check_own(family, link)
        return family.name, family.link.name, None
    if isinstance(family, stock.Tweedie):
        raise CrossedError("statsmodels' Tweedie has a fixed power. Pass family='tweedie', which estimates it.")
    is_stock = isinstance(family, stock.Family)
    text = type(family).__name__ if is_stock else family
    if not isinstance(text, str) or _plain(text) not in FAMILIES:
        raise CrossedError(f"family must be one of {', '.join(map(repr, FAMILIES))}, not {text!r}.")
    name = _plain(text)
    if not is_stock:
        return name, _choose_link(FAMILIES[name], link).name, None

    link_name = _choose_link(FAMILIES[name], family.link).name
    if link is not None and _choose_link(FAMILIES[name], link).name != link_name:
        raise CrossedError(f"The family object has the {link_name} link, and link= gives another. Give only one.")
    alpha = getattr(family, "alpha", None)
    if alpha is not None and not 0 < alpha < np.inf:
        raise CrossedError(f"alpha must be positive, not {alpha!r}. To estimate it, use family='negativebinomial'.")
    return name, link_name, None if alpha is None else float(alpha)


def _check_own(family: Family, link: Any) -> None:
    kind = type(family).__name__
    for attribute in ("name", "links", "link", "is_discrete"):
        if not hasattr(family, attribute):
            raise CrossedError(f"The family {kind} must state its {attribute}. See help(smc.Family).")
    if _plain(family.name) in FAMILIES:
        raise CrossedError(f"The family {kind} needs a name of its own: {family.name!r} is one of the package's.")
    if not isinstance(family.link, Link):
        raise CrossedError(f"The link of {kind} must be one from smc.families, such as LOGIT, not {family.link!r}.")
    if link is not None and getattr(link, "name", link) != family.link.name:
        raise CrossedError(f"The family object has the {family.link.name} link, and link= gives another.")


def _choose_link(family: type[Family], link: Any) -> Link:
    if link is None:
        return family.links[0]
    if isinstance(link, stock.links.Power):
        link = POWER_LINKS.get(link.power, f"power {link.power:g}")
    elif isinstance(link, stock.links.Link):
        link = type(link).__name__
    for candidate in family.links:
        if isinstance(link, str) and _plain(link) == _plain(candidate.name):
            return candidate
    names = ", ".join(repr(candidate.name) for candidate in family.links)
    raise CrossedError(f"The {family.name} family's link must be one of {names}, not {link!r}.")


def _plain(name: str) -> str:
    plain = "".join(filter(str.isalnum, name.lower()))
    return OTHER_NAMES.get(plain, plain)
