"""What mypy and pyright make of the public interface. It is checked, not run. Each ignored error must be there."""
# pyright: reportUnnecessaryTypeIgnoreComment=error

from typing import assert_type

import pandas as pd
import statsmodels.api as sm

import sm_crossed as smc

data = smc.datasets.reading_times()
model = smc.mixedlm("logrt ~ so + (1 | subject)", data, weights="w", contrasts="sum")
fit = model.fit(ddf="kenward-roger", maxiter=50)
binary = smc.mixedglm("slow ~ so + (1 | subject)", data, sm.families.Binomial()).fit(nagq=1)

assert_type(fit, smc.CrossedLMResults)
assert_type(fit.update(residual="ar1(item | subject)"), smc.CrossedLMResults)
assert_type(smc.load("fit.pickle"), smc.CrossedLMResults | smc.CrossedGLMResults)
assert_type(fit.aic, float)
assert_type(fit.params, pd.Series)
assert_type(fit.fe_params, pd.Series)
assert_type(binary.pvalues, pd.Series)
assert_type(fit.conf_int(), pd.DataFrame)
assert_type(fit.predict(data, random=True), pd.Series)
assert_type(binary.predict(which="prob"), pd.DataFrame)
assert_type(fit.emmeans("so").pairs("holm"), pd.DataFrame)

smc.mixedlm("y ~ x", data, wieghts="w")  # type: ignore[call-arg]
smc.mixedglm("y ~ x", data, "binomail")  # type: ignore[arg-type]
smc.mixedglm("y ~ x", data, "binomial", link="logti")  # type: ignore[arg-type]
model.fit(ddf="kr")  # type: ignore[arg-type]
model.fit(REML=False)  # type: ignore[call-arg]
fit.update(hurdel="~ 1")  # type: ignore[call-arg]
fit.confint("profil")  # type: ignore[arg-type]
fit.predict(data, new_level="zero")  # type: ignore[call-overload]
fit.emmeans("so").pairs("tuckey")  # type: ignore[arg-type]
