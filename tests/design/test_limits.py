import gc
import sys
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest

import sm_crossed as smc
from sm_crossed.support import limits
from sm_crossed.support.limits import is_numpys_own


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


def test_a_model_too_large_for_an_exact_fit_names_its_size_and_cause(monkeypatch):
    monkeypatch.setattr(limits, "room_in_containers", lambda: [10**8])
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=10**5), "g": rng.integers(4000, size=10**5), "h": rng.integers(3000, size=10**5)}
    with pytest.raises(smc.LimitError, match=r"needs about [\d,.]+ GB.*\(1 \| h\).*solver='auto'"):
        smc.mixedlm("y ~ (1 | g) + (1 | h)", data).fit(solver="exact")


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced on Linux only")
def test_a_term_too_wide_for_the_limit_on_the_process_is_refused():
    import resource

    rows = np.arange(12_400)
    data = {"y": np.random.default_rng(0).normal(size=len(rows)), "g": rows // 124, "f": rows % 62}
    model = smc.mixedlm("y ~ (0 + C(f) | g)", data)
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 6 * 10**9, before[1]))
    try:
        with pytest.raises(smc.LimitError, match="62 columns have 1,953 variances"):
            model.fit()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/jobs/7", "jobs", ("memory.max", "memory.current", "inactive_file")),
        ("0::/", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/docker/a1", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_the_room_in_a_container_is_its_limit_less_what_is_in_real_use(tmp_path, line, folder, names):
    files = {
        "proc/self/cgroup": f"5:cpu:/\n{line}\n",
        "sys/fs/cgroup/jobs/7/memory.max": "max\n",
        f"sys/fs/cgroup/{folder}/{names[0]}": "1000\n",
        f"sys/fs/cgroup/{folder}/{names[1]}": "700\n",
        f"sys/fs/cgroup/{folder}/memory.stat": f"anon 500\n{names[2]} 200\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(limits.room_in_containers(tmp_path)) == [500]
    assert not list(limits.room_in_containers(tmp_path / "not linux"))


def test_numpys_blas_is_not_told_by_the_name_of_the_environment():
    packages = Path(np.__file__).parents[1]
    assert is_numpys_own(str(packages / "numpy.libs" / "libopenblas.so"))
    assert is_numpys_own(str(packages / "numpy" / ".dylibs" / "libopenblas.dylib"))
    assert not is_numpys_own(str(packages / "scipy.libs" / "libopenblas.so"))
    assert not is_numpys_own("/envs/numpy2/lib/libopenblas.so")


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
