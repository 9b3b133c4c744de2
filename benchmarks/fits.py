"""Time each tool from data frame to standard errors: python -m benchmarks.fits --rscript R --peers PYTHON [CASE ...]"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import sm_crossed as smc

from .data import crossed, local, nested, published, three_way, wide

HERE = Path(__file__).parent
PEERS = ("glmm", "mixedlm", "lme-python")
KB07 = "S + P + C + SP + SC + PC + SPC"
BOOK = "logrt ~ so + (so {0} subject) + (so {0} item)"
CASES = {
    "book-m0": (smc.datasets.reading_times, "logrt ~ so + (1 | subject)", True),
    "book-m2": (smc.datasets.reading_times, BOOK.format("||"), True),
    "book-m3": (smc.datasets.reading_times, BOOK.format("|"), True),
    "sleepstudy": (lambda: published("lme4", "sleepstudy"), "Reaction ~ Days + (Days | Subject)", True),
    "scotssec": (lambda: published("mlmRev", "ScotsSec"), "attain ~ verbal * sex + (1 | primary) + (1 | second)", True),
    "chem97": (lambda: published("mlmRev", "Chem97"), "score ~ gcsecnt + (1 | school) + (1 | lea)", True),
    "kb07-20": (lambda: local("kb07"), f"RTtrunc ~ {KB07} + (S + P + C | subj) + (S + P + C | item)", False),
    "kb07-72": (lambda: local("kb07"), f"RTtrunc ~ {KB07} + ({KB07} | subj) + ({KB07} | item)", False),
    "kkl": (lambda: local("kkl"), "rt ~ sze * (spt + obj + grv) * orn + (spt + obj + grv | subj)", False),
    "kwdyz": (lambda: local("kwdyz"), "rt ~ c1 + c2 + c3 + (c1 + c2 + c3 | subj) + (c1 + c2 + c3 | item)", False),
    "mrk17": (
        lambda: local("mrk17"),
        "speed ~ F * P * Q * lQ * lT + (F + P + Q + lQ + lT | Subj) + (P + Q + lQ + lT | Item)",
        False,
    ),
    "star": (
        lambda: published("mlmRev", "star"),
        "math ~ gr + sx * eth + cltype + (yrs | id) + (1 | tch) + (yrs | sch)",
        True,
    ),
    "insteval": (lambda: published("lme4", "InstEval"), "y ~ service + (1 | s) + (1 | d) + (1 | dept)", False),
    "poems": (lambda: local("poems"), "ReadingTime ~ WordLength + Age + (1 | Word) + (1 | Subject) + (1 | Poem)", True),
    "fggk21": (lambda: local("fggk21"), "z ~ Test + a + Sex + (1 | Child) + (a | School) + (1 | Cohort)", True),
    "three-way": (
        lambda: three_way(200, 12, 10),
        "y ~ x + (1 | g) + (1 | h) + (1 | k) + (1 | gh) + (1 | gk) + (1 | hk)",
        True,
    ),
    "nested": (lambda: nested(400_000), "y ~ x + (x | pupil) + (x | room) + (x | school)", True),
    "small-groups": (lambda: crossed(300_000, 100_000, skew=0), "y ~ x + (1 | g)", True),
    "wide": (lambda: wide(30_000, 200), "y ~ x + f + (1 | g) + (1 | h)", True),
    "three-large": (lambda: crossed(100_000, 3000, 800, 600), "y ~ x + (1 | g) + (1 | h) + (1 | k)", True),
    "slopes": (lambda: crossed(200_000, 10_000, 500, slopes="gh"), "y ~ x + (x | g) + (x | h)", True),
    "ratings": (lambda: crossed(1_000_000, 6000, 3700), "y ~ x + (1 | g) + (1 | h)", False),
}


def measure(command, patience):
    """The worker's report; just the seconds waited if its first fit takes longer; nothing if it fails."""
    with subprocess.Popen(command, cwd=HERE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        process.stdout.readline()
        try:
            process.wait(patience + 2)
        except subprocess.TimeoutExpired:
            process.kill()
            return {"waited": patience}
        return {} if process.returncode else json.loads(process.stdout.read().splitlines()[-1])


def cell(report, best):
    if "seconds" in report:
        return (
            f"{report['seconds']:.3g} ({report['deviance'] - best:.1g})"
            if report["deviance"] > best + 1e-4
            else f"{report['seconds']:.3g}"
        )
    return f"> {report['waited']:.0f}" if report else "fails"


def ratio(reports, ours):
    times = sorted((report.get("seconds", report.get("waited")), "waited" in report) for report in reports if report)
    return f"{'> ' * times[0][1]}{times[0][0] / ours:.{0 if times[0][0] > 10 * ours else 1}f}×" if times else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rscript", help="an Rscript that has lme4")
    parser.add_argument("--peers", help="a Python that has glmm, mixedlm, lme-python, pandas, polars and pyarrow")
    parser.add_argument("--patience", type=float, default=40, help="seconds to wait for lme4; peers get a quarter")
    options = parser.parse_args()
    tools = ["sm_crossed", *["lme4"] * bool(options.rscript), *PEERS * bool(options.peers)]
    print(f"| Case | Rows | {' | '.join(tools)} | Against lme4 | Against the best peer | Our peak, MB |")
    print("|---" + "|--:" * (len(tools) + 4) + "|")
    for name in options.cases:
        load, formula, reml = CASES[name]
        if (data := load()) is None:
            continue
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            data[data.columns.intersection(re.findall(r"[\w.]+", formula))].to_csv(file.name, index=False)
            task = [file.name, formula, str(reml)]
            ours = measure([sys.executable, "worker.py", "sm_crossed", *task], 3600)
            # Waiting for three times our own time is enough to settle which is faster.
            least = 3 * ours["seconds"]
            lme4 = (
                [measure([options.rscript, "worker.R", *task], max(options.patience, least))] if options.rscript else []
            )
            peers = [
                measure([options.peers, "worker.py", peer, *task], max(options.patience / 4, least))
                for peer in tools[1 + len(lme4) :]
            ]
        reports = [ours, *lme4, *peers]
        best = min(report["deviance"] for report in reports if "deviance" in report)
        cells = [name, f"{len(data):,}", *(cell(report, best) for report in reports)]
        cells += [ratio(lme4, ours["seconds"]), ratio(peers, ours["seconds"]), f"{ours['megabytes']:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
