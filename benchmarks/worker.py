"""Time one Python tool on one model, in a process of its own: python worker.py TOOL CSV FORMULA REML

Prints "ready" before the first fit, then a line of JSON. A peer needs only itself, pandas, polars and pyarrow.
"""

import json
import re
import sys
import time
import warnings
from pathlib import Path

import pandas as pd


def best_time(action):
    """The shortest of up to seven runs within about two seconds, and the last result."""
    times = []
    while len(times) < 7 and sum(times) < 2:
        result = None  # One result at a time, so that the peak memory is that of one fit.
        start = time.perf_counter()
        result = action()
        times.append(time.perf_counter() - start)
    return min(times), result


def peak_megabytes():
    """getrusage would give the parent's peak, if that was higher."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def fitter(tool, formula, data, reml):
    """A function from the frame to the deviance and the standard errors."""
    if tool == "sm_crossed":
        import sm_crossed as smc

        return lambda: (-2 * (fit := smc.mixedlm(formula, data).fit(reml=reml)).llf, fit.bse_fe)
    # The peers want their groups as text and their numbers as floats, which is done before the clock starts.
    groups = {name for bar in re.findall(r"\|+([^)]*)\)", formula) for name in re.findall(r"[\w.]+", bar)}
    data = data.dropna().reset_index(drop=True)
    data = data.astype(dict.fromkeys(data.select_dtypes("integer"), float)).astype(dict.fromkeys(groups, str))
    if tool == "glmm":
        import glmm

        return lambda: (-2 * (fit := glmm.fit(data, formula, reml=reml, satterthwaite=False)).loglik, fit.se)
    if tool == "mixedlm":
        import mixedlm

        return lambda: ((fit := mixedlm.lmer(formula, data, REML=reml)).deviance, fit.vcov())
    import lme_python
    import polars

    frame = polars.from_pandas(data)
    return lambda: (-2 * (fit := lme_python.lmer(formula, frame, reml=reml)).log_likelihood, fit.std_errors)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tool, path, formula, reml = sys.argv[1:]
    action = fitter(tool, formula, pd.read_csv(path), reml == "True")
    print("ready", flush=True)
    seconds, (deviance, _) = best_time(action)
    print(json.dumps({"seconds": seconds, "deviance": float(deviance), "megabytes": peak_megabytes()}))
