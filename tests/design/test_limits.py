import gc
import subprocess
import sys
import weakref

import numpy as np
import pandas as pd
import pytest

import sm_crossed as smc


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (" + ".join(["x"] * 20_000), "characters"),
        ("(" * 100 + "x" + ")" * 100, "levels of brackets"),
        ("*".join(f"I(x + {k})" for k in range(30)), "the limit is"),
        ("(" + "+".join(f"I(x + {k})" for k in range(300)) + ")^5", "the limit is"),
        ("C(x):C(base)", r"C\(x\):C\(base\) alone has"),
        ("(C(x) | subject)", "random term has"),
    ],
    ids=range(6),
)
def test_formulas_past_a_limit(data, terms, message):
    with pytest.raises(smc.LimitError, match=message):
        smc.mixedlm(f"y ~ {terms} + (1 | item)", data)


def test_a_model_too_large_for_memory_names_its_size_and_cause():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"y": rng.normal(size=10**6), "g": rng.integers(4e5, size=10**6), "h": rng.integers(3e5, size=10**6)}
    )
    with pytest.raises(smc.LimitError, match=r"needs about [\d,.]+ GB.*\(1 \| h\)"):
        smc.mixedlm("y ~ (1 | g) + (1 | h)", data).fit()


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced on Linux only")
def test_a_limit_on_the_process_counts_too():
    script = """
import resource, numpy as np, psutil, sm_crossed as smc
rng = np.random.default_rng(0)
data = {"y": rng.normal(size=60_000), "g": rng.integers(8000, size=60_000), "h": rng.integers(7000, size=60_000)}
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9,) * 2)
smc.mixedlm("y ~ (1 | g) + (1 | h)", data).fit()
"""
    assert (
        "LimitError: This model needs"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


def test_a_dropped_fit_frees_its_rows_at_once(data):
    gc.disable()
    try:
        found = smc.mixedlm("y ~ x + (1 | subject) + (1 | item)", data).fit()
        found.summary(), found.ranef()
        rows = weakref.ref(found.model.endog)
        del found
        assert rows() is None
    finally:
        gc.enable()
