"""A fit of each kind, with each option that a saved record must hold."""

from functools import cache

import numpy as np
import pandas as pd
import patsy
from statsmodels.regression.mixed_linear_model import MixedLMParams

import sm_crossed as smc
from tests.kinds import model_of, study

RICH = "log(y) ~ arm + C(phase, Sum) * scale(x) + bs(w, df=4) + I(when - mean(when)) + poly(trials, 2)[:, 1]"
RICH += " + offset(x / 99) + (x | id) + (1 | item:phase)"
PHASES = smc.hypotheses({"b - a": {"b": 1, "a": -1}, "c - b": {"c": 1, "b": -1}})
DIAGONAL = MixedLMParams.from_components(np.ones(3), np.eye(2))
IDS = [f"s{number:02}" for number in range(26)]
KINSHIP = pd.DataFrame(0.5 ** abs(np.arange(26) - np.arange(26)[:, None]), IDS, IDS)


@cache
def awkward_study():
    data = study()
    data["phase"] = np.array(["a", "b", "c"])[data.visit % 3]
    data["when"] = data.visit + data.time % 0.5
    data["site"] = data.id.str[-1]
    index = pd.MultiIndex.from_arrays([pd.date_range("2020", periods=270, tz="Asia/Tokyo"), pd.Categorical(data.arm)])
    return data.astype({"item": "category"}).set_axis(index.rename(["day", "label"]))


def _arrays(data):
    data = data.dropna()
    return smc.CrossedLM(data.y.to_numpy(), np.column_stack([np.ones(len(data)), data.x]), data.id.to_numpy()).fit()


MODELS = {
    "rich": lambda data: smc.mixedlm(RICH, data, weights=data.w, subset=data.w > 0.55).fit(),
    "coded": lambda data: smc.mixedlm(
        "y ~ arm * phase + (factor(trials > 4) || id) + ar1(0 + factor(visit %% 4) | item)",
        data,
        contrasts={"phase": PHASES, "arm": patsy.Sum},
    ).fit(reml=False),
    "stock": lambda data: smc.mixedlm(
        "y ~ arm + x", data, "1", {"phase": "0 + C(phase)", "many": "C(trials > 4)"}, groups=data.id
    ).fit(),
    "free": lambda data: smc.mixedlm("y ~ arm + x", data, "x", groups="id").fit(free=DIAGONAL, ddf="kenward-roger"),
    "arrays": _arrays,
    "iterative": lambda data: model_of("linear", data).fit(solver="iterative", ddf="asymptotic"),
    "robust": lambda data: smc.mixedlm("y ~ arm + x + (1 | id)", data).fit(cov_type="CR2", cluster="site"),
    "dispersion": lambda data: model_of("dispersion", data).fit(),
    "residual_by": lambda data: smc.mixedlm("y ~ arm + x", data, residual="cs(visit | id, by = arm)").fit(),
    "residual_in_time": lambda data: smc.mixedlm("y ~ arm + x + (1 | id)", data, residual="ou(when | id)").fit(),
    "related": lambda data: smc.mixedlm("y ~ arm + x + (1 | id)", data, covariances={"id": KINSHIP}).fit(),
    "members": lambda data: smc.mixedlm("y ~ arm + (1 | mm(visit, trials, weights = c(w, time)))", data).fit(),
    "binomial": lambda data: model_of("binomial", data).fit(),
    "inflated": lambda data: model_of("inflated", data).fit(nagq=3),
    "ordinal": lambda data: model_of("ordinal", data).fit(),
}
