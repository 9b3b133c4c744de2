"""Run the code in the README and the docs. As a script, rewrite the output and figures of all or some pages."""

import contextlib
import inspect
import io
import re
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
from matplotlib import pyplot
from statsmodels.regression.mixed_linear_model import MixedLMResults

import sm_crossed as smc

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
BLOCK = re.compile(
    r"```python\n(?P<code>.*?)```\n(\n```text\n(?P<output>.*?)```\n)?(\n!\[[^\n]*\]\((?P<figure>\S+)\))?", re.S
)
NUMBER = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")


def marks_of(page):
    return [pytest.mark.slow] if page.name.startswith("tutorial") else []


def run(page):
    """Each block of a page, with what it printed."""
    namespace = {}
    for block in BLOCK.finditer(page.read_text("utf-8")):
        with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
            warnings.simplefilter("ignore", smc.SingularFitWarning)
            warnings.filterwarnings("ignore", ".* from the rows at hand", smc.DataWarning)  # For a new school.
            exec(block["code"], namespace)
        yield block, re.sub(r" +\n", "\n", printed.getvalue()).rstrip() + "\n"
        pyplot.close("all")


@pytest.mark.parametrize("page", [pytest.param(page, id=page.name, marks=marks_of(page)) for page in PAGES])
def test_the_code_prints_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block, printed in run(page):
        assert bool(block["figure"]) == bool(pyplot.get_fignums())
        if shown := block["output"]:
            assert NUMBER.sub("", printed).split() == NUMBER.sub("", shown).split()
            for ours, theirs in zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True):
                assert float(ours) == pytest.approx(
                    float(theirs), rel=1e-3, abs=1.5 * 10.0 ** -len(theirs.partition(".")[2])
                )


def test_the_worked_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "reading_times.py"))
    assert re.search(r"REML criterion: +696.8.*level2", capsys.readouterr().out, re.S)


@pytest.fixture(scope="module")
def entries():
    """The text under each heading that the docstrings add to the reference."""
    text = runpy.run_path(str(ROOT / "docs" / "docstrings.py"))["reference"]()
    return dict(re.findall(r"^### `(\S+)`(.*?)(?=^##|\Z)", text, re.M | re.S))


def added_methods():
    """The results' methods that this package adds to statsmodels', or documents anew."""
    return {
        name
        for results in (smc.CrossedLMResults, smc.CrossedGLMResults)
        for name, method in inspect.getmembers(results, inspect.isfunction)
        if method.__module__.startswith("sm_crossed") and not name.startswith("_")
        if method.__doc__ or not hasattr(MixedLMResults, name)
    }


def test_the_reference_lists_every_public_name():
    page = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in [*smc.__all__, *added_methods()] if f"`{name}`" not in page] == []


def test_the_built_reference_describes_every_public_name(entries):
    names = [f"smc.{name}" for name in smc.__all__ if name != "datasets"] + [f"fit.{name}" for name in added_methods()]
    names += ["smc.datasets.reading_times", "model.fit", "model.assume", "fit.f_test", "means.pairs", "table.as_latex"]
    prose = {name: re.sub(r"```.*?```", "", text, flags=re.S) for name, text in entries.items()}
    assert [name for name in names if "." not in prose.get(name, "")] == []
    assert "- `new_levels` (" in entries["fit.predict"]


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:]) if sys.argv[1:] else ROOT.glob("docs/*.md"):
        page = page.resolve()
        text, changes = page.read_text("utf-8"), []
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # Some pages write files.
            for block, printed in run(page):
                if block["figure"]:
                    pyplot.gcf().savefig(page.parent / block["figure"], dpi=90)
                if block["output"] is not None:
                    changes.append((*block.span("output"), printed))
        for start, stop, printed in reversed(changes):
            text = text[:start] + printed + text[stop:]
        page.write_text(text, "utf-8")
