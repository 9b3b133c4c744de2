"""Draw a kind of model with a mix of options, on a small, untidy, synthetic study.

A new kind of model is a line of `KINDS`, and a new option a line of `OPTIONS`. Every check then runs on it.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd

import sm_crossed as smc
from tests.options.definitions import draw_response

ONE, SLOPE, CROSSED = "(1 | id)", "(x | id)", "(1 | id) + (1 | item)"
MEMBERS = "(1 | id) + (1 | mm(item, other, weights = c(share, 1)))"
UNSCALED = "(1 | id) + (1 | mm(item, other, weights = c(share, 1), scale = FALSE))"
SMOOTH = "s(u, k = 5)"
ITEMS = 8
KINSHIP = pd.DataFrame(1.5 * 0.4 ** abs(np.arange(ITEMS + 1) - np.arange(ITEMS + 1)[:, None]))  # One has no rows.

# Each kind's random terms, and the arguments of its model. `nagq` is for its fit.
KINDS = {
    "linear": (ONE, {}),
    "slopes": (SLOPE, {}),
    "crossed": (CROSSED, {}),
    "related": (CROSSED, {"covariances": {"item": KINSHIP}}),
    "reduced": ("rr(x + side | id, d = 1)", {}),
    "ordination": ("rr(x + side | id, d = 2)", {"family": "poisson"}),
    "latent": ("ou(wave | id)", {}),
    "drifting": ("ou(wave | id) + (1 | item)", {"family": "poisson"}),
    "members": (MEMBERS, {}),
    "smooth": (f"{SMOOTH} + {ONE}", {}),
    "course": (f"{SMOOTH} + (1 | item)", {"residual": "ar1(visit | id)"}),
    "additive": (f"{SMOOTH} + {ONE}", {"family": "poisson"}),
    "dispersion": (CROSSED, {"dispersion": "~ arm"}),
    "us": ("", {"residual": "us(visit | id)"}),
    "cs": ("", {"residual": "cs(visit | id, by = arm)"}),
    "toep": ("", {"residual": "toep(visit | id)", "dispersion": "~ arm"}),
    "ar1": ("(1 | item)", {"residual": "ar1(visit | id)"}),
    "ou": ("", {"residual": "ou(visit | id)"}),
    "binary": (ONE, {"family": "binomial", "nagq": 15}),
    "binomial": (UNSCALED, {"family": "binomial", "link": "probit", "trials": True}),
    "betabinomial": (ONE, {"family": "betabinomial", "trials": True}),
    "poisson": (CROSSED, {"family": "poisson"}),
    "propagated": (CROSSED, {"family": "binomial", "trials": True, "nagq": "ep"}),
    "animal": ("(1 | item)", {"family": "poisson", "covariances": {"item": KINSHIP}}),
    "inflated": (ONE, {"family": "poisson", "zero_inflation": "~ x", "nagq": 15}),
    "hurdle": (ONE, {"family": "negativebinomial", "hurdle": "~ arm"}),
    "zeros_by_level": (ONE, {"family": "poisson", "zero_inflation": f"~ x + {ONE}"}),
    "hurdle_by_level": (ONE, {"family": "poisson", "hurdle": "~ arm + (1 | item)"}),
    "location_scale": (CROSSED, {"family": "gaussian", "link": "identity", "dispersion": f"~ arm + {ONE}"}),
    "smooth_scale": (ONE, {"family": "gamma", "dispersion": f"~ {SMOOTH}", "reml": False}),
    "nbinom1": (ONE, {"family": "nbinom1"}),
    "gamma": (SLOPE, {"family": "gamma", "dispersion": "~ arm"}),
    "inversegaussian": (ONE, {"family": "inversegaussian"}),
    "gaussian": (CROSSED, {"family": "gaussian", "link": "log"}),
    "beta": (ONE, {"family": "beta", "dispersion": "~ x"}),
    "tweedie": (ONE, {"family": "tweedie", "dispersion": "~ arm"}),
    "t": (ONE, {"family": "t"}),
    "orderedbeta": (CROSSED, {"family": "orderedbeta"}),
    "lognormal": (ONE, {"family": "lognormal", "hurdle": "~ arm"}),
    "censored": (ONE, {"family": "weibull", "censored": True}),
    "tobit": (CROSSED, {"family": "gaussian", "link": "identity", "dispersion": "~ arm", "censored": True}),
    "nominal": (ONE, {"family": "ordinal", "nominal": "~ side", "dispersion": "~ arm"}),
    "ordinal": (CROSSED, {"family": "ordinal"}),
    "lm": ("", {}),
    "glm": ("", {"family": "poisson"}),
    "inflated_glm": ("", {"family": "negativebinomial", "zero_inflation": "~ 1"}),
    "clm": ("", {"family": "ordinal"}),
    "meta": (CROSSED, {"variances": "v"}),
    "common": ("", {"variances": "v"}),
}


@dataclass(eq=False)
class Case:
    """A model and its data. The `vectors` are those of its `arguments` that are passed as a column's values."""

    kind: str
    seed: int
    random: str
    arguments: dict
    has_trials: bool
    fitting: dict
    data: pd.DataFrame = None
    fixed: str = "arm + dose + x"
    vectors: set = field(default_factory=set)
    options: set = field(default_factory=set)
    is_censored: bool = False

    def __str__(self):
        return "-".join([self.kind, str(self.seed), *sorted(self.options)])

    @property
    def family(self):
        return self.arguments.get("family")

    @property
    def formula(self):
        response = "cbind(y, trials - y)" if self.has_trials else "y"
        if self.is_censored:
            response = "interval(y - below * abs(y), y + above * abs(y))"
        return f"{response} ~ {self.fixed}" + (f" + {self.random}" if self.random else "")

    @property
    def rows(self):
        """Those that are fitted."""
        rows = self.data.dropna()
        return rows[rows["count"] > 0] if self.has("weights") else rows

    @property
    def new_rows(self):
        """Of known subjects, with x far from zero."""
        rows = self.rows.groupby("id", observed=True).head(1)[:5]
        return rows.assign(x=rows.x + 1.5)

    def has(self, *names):
        """Whether it has any of these options or arguments."""
        return any(name in self.options or name in self.arguments for name in names)

    @property
    def random_parts(self):
        """The other predictors that have random effects or a smooth."""
        texts = {part: self.arguments.get(part, "") for part in ("dispersion", "zero_inflation", "hurdle")}
        return [part for part, text in texts.items() if "|" in text or SMOOTH in text]

    def values_for(self, rows, names=("offset", "weights")):
        """The arguments that go with some rows, since no column holds them."""
        return {name: rows[self.arguments[name]].to_numpy() for name in names if name in self.vectors}

    def changed(self, **arguments):
        """With other arguments of the model. None takes one away."""
        kept = {name: value for name, value in (self.arguments | arguments).items() if value is not None}
        return replace(self, arguments=kept, vectors=self.vectors & kept.keys())

    def fit(self, data=None, formula=None, **fitting):
        data = self.data if data is None else data
        function = smc.mixedglm if self.family else smc.mixedlm
        model = function(formula or self.formula, data, **self.arguments | self.values_for(data))
        return model.fit(**self.fitting | fitting)

    def fit_by_ml(self, data=None, formula=None):
        return self.fit(data, formula, reml=False, prior=None, ddf="satterthwaite")


class Option(NamedTuple):
    """A case takes at most one option of a `group`, and only one that `suits` what it has so far."""

    group: str
    apply: Callable
    suits: Callable = lambda case: True


def argument(name, value, as_vector=False):
    def apply(case):
        case.arguments[name] = value
        if as_vector:
            case.vectors.add(name)

    return apply


def fitted_with(**fitting):
    return lambda case: case.fitting.update(fitting)


def offset_in(*predictors):
    def apply(case):
        for name in case.arguments.keys() & predictors:
            case.arguments[name] += " + offset(shift)"

    return apply


def offset_term(case):
    case.fixed += " + offset(exposure)"


def gaps(case):
    for place, column in enumerate(["x", "y", "dose"] + ["id"] * ("id" in case.random or case.has("residual"))):
        case.data[column] = case.data[column].mask(np.arange(len(case.data)) == 7 * place)


def zero_weights(case):
    case.data.loc[case.data.index[1:30:9], ["w", "count"]] = 0


def categories(case):
    case.data["dose"] = pd.Categorical(case.data.dose, ["low", "unused", "mid", "high"])
    case.data["id"] = case.data.id.astype("category")


def interaction(case):
    case.fixed = case.fixed.replace("arm + dose", "arm * dose")


def empty_cell(case):
    interaction(case)
    case.data = case.data.query("arm != 'treated' or dose != 'mid'").copy()


def ties(case):
    """A subject's rows at one dose then differ only in response, weight and offsets."""
    case.data["x"] = case.data.groupby(["id", "dose"]).x.transform("first")


def separation(case):
    case.data.loc[case.data.dose == "high", "y"] = case.data.y.min()


def is_linear(case):
    return not case.family


def can_adjust(case):
    return is_linear(case) and not case.has("ml") and not case.random.startswith(("rr(", "ou(", "ar1("))


def takes_weights(case):
    return not case.has("family", "variances")


def has_clusters(case):
    if SMOOTH in case.random or case.random_parts:
        return False
    return ("id" in case.random or case.has("residual")) and "item" not in case.random


def can_iterate(case):
    return "+ (" in case.random and not case.has("kr", "dispersion", "residual", "variances")


def can_separate(case):
    return case.family in ("binomial", "poisson", "ordinal") and not case.has("zero_inflation")


OPTIONS = {
    "weights": Option("weights", argument("weights", "w"), takes_weights),
    "weight_vector": Option("weights", argument("weights", "w", as_vector=True), takes_weights),
    "counts": Option("weights", argument("weights", "count"), lambda case: case.family),
    "count_vector": Option("weights", argument("weights", "count", as_vector=True), lambda case: case.family),
    "fractions": Option("weights", argument("weights", "w"), lambda case: case.family),
    "zero_weights": Option("zeros", zero_weights, lambda case: case.has("weights")),
    "offset_term": Option("offset", offset_term),
    "offset_column": Option("offset", argument("offset", "exposure")),
    "offset_vector": Option("offset", argument("offset", "exposure", as_vector=True)),
    "other_offsets": Option(
        "other offsets",
        offset_in("dispersion", "zero_inflation", "hurdle"),
        lambda case: case.has("dispersion", "zero_inflation", "hurdle"),
    ),
    "ties": Option("ties", ties),
    "separation": Option("separation", separation, can_separate),
    "interaction": Option("cells", interaction),
    "empty": Option("cells", empty_cell),
    "categories": Option("factors", categories),
    "gaps": Option("gaps", gaps),
    "sum": Option("contrasts", argument("contrasts", "sum")),
    "helmert": Option("contrasts", argument("contrasts", {"dose": "helmert"})),
    "ml": Option("criterion", fitted_with(reml=False), is_linear),
    "kr": Option("errors", fitted_with(ddf="kenward-roger"), can_adjust),
    "cr2": Option(
        "errors",
        fitted_with(cov_type="CR2"),
        has_clusters,
    ),
    "exact": Option("solver", fitted_with(solver="exact")),
    "iterative": Option("solver", fitted_with(solver="iterative"), lambda case: can_iterate(case) and is_linear(case)),
    "restricted": Option("estimates", fitted_with(reml=True, nagq=1), lambda case: case.family),
    "prior": Option("estimates", fitted_with(prior="weak")),
    "small_sample": Option("tests", fitted_with(ddf="auto"), lambda case: case.family),
}
CHANCE_OF_A_GROUP = 0.6


def study(case, rng):
    """Subjects in two arms, who miss some visits, in shuffled rows with a shuffled index."""
    subjects, visits = (40, 4) if case.has("residual") else (20, 6)
    count = subjects * visits - 9
    subject, visit = np.divmod(rng.permutation(subjects * visits)[:count], visits)
    item = (subject // 2 + 3 * (visit % 3)) % ITEMS
    columns = {
        "id": [f"s{number:02}" for number in subject],
        "visit": visit,
        "item": item,
        "other": (item + 1 + subject % 3) % ITEMS,
        "side": visit % 2,
        "wave": (visit // 2) ** 2 / 2,
        "share": 0.5 + subject % 4 / 2,
        "arm": np.where(subject % 2, "treated", "control"),
        "dose": np.array(["low", "mid", "high"])[(subject // 2 + visit) % 3],
        "x": rng.normal(1, 1, count),
        "w": rng.choice([0.5, 1.0, 2.5], count),
        "count": rng.integers(1, 4, count),
        "exposure": rng.choice([-0.2, 0, 0.3], count),
        "shift": rng.choice([-0.15, 0.2], count),
        "trials": rng.integers(4, 12, count),
    }
    columns["v"] = 0.5 / columns["w"]
    data = pd.DataFrame(columns, rng.permutation(1000)[:count])
    eta = 0.4 * (subject % 2) + 0.3 * (data.x.to_numpy() - 1) + rng.normal(0, 0.6, subjects)[subject]
    if "item" in case.random:
        eta += rng.normal(0, 0.6, ITEMS)[item]
    if case.random.startswith("ou("):
        eta += 0.5 * rng.normal(size=(subjects, 3)).cumsum(axis=1)[subject, visit // 2]
    if case.random == SLOPE:
        eta += rng.normal(0, 0.4, subjects)[subject] * (data.x.to_numpy() - 1)
    if SMOOTH in case.random:
        data["u"] = rng.integers(0, 9, count)
        eta += np.sin(data.u.to_numpy() / 1.5)
    other = 0
    if case.random_parts:
        data["u"] = rng.integers(0, 9, count)
        text = case.arguments[case.random_parts[0]]
        other = rng.normal(0, 0.8, ITEMS)[item] if "item" in text else rng.normal(0, 0.8, subjects)[subject]
        other = np.sin(data.u.to_numpy() / 1.5) if SMOOTH in text else other
    return data.assign(y=draw_response(case, data, eta, rng, other))


@cache
def case_of(kind, seed, options=None):
    """With the `options` that are named, or else with a draw of them."""
    rng = np.random.default_rng([seed, crc32(kind.encode())])
    random, arguments = deepcopy(KINDS[kind])
    fitting = {"nagq": arguments.pop("nagq", 1)} if "family" in arguments else {}
    if "reml" in arguments:
        fitting["reml"] = arguments.pop("reml")
    case = Case(kind, seed, random, arguments, arguments.pop("trials", False), fitting)
    case.is_censored = arguments.pop("censored", False)
    case.data = study(case, rng)
    if case.is_censored:  # Exact values, intervals, and limits on either side.
        case.data[["below", "above"]] = rng.choice(
            [[0, 0], [0, 0], [0.3, 0.2], [0, np.inf], [np.inf, 0]], len(case.data)
        )
    for group in dict.fromkeys(option.group for option in OPTIONS.values()):
        names = [name for name, option in OPTIONS.items() if option.group == group and option.suits(case)]
        if options is not None:
            names = [name for name in names if name in options]
        if names and (options is not None or rng.random() < CHANCE_OF_A_GROUP):
            name = names[rng.integers(len(names))]
            OPTIONS[name].apply(case)
            case.options.add(name)
    assert options is None or case.options == set(options)
    return case
