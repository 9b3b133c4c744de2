"""MkDocs hooks, which complete the reference from the docstrings. They reach every object by a public name."""

import inspect
import re
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import sm_crossed as smc

MARKER = "<!-- docstrings -->"
HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.M)


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace(MARKER, reference()) if MARKER in markdown else markdown


def on_page_content(html: str, **_: Any) -> str:
    """GitHub needs a bar in a table's code to be escaped, and MkDocs would show the backslash."""
    return re.sub(r"<t[dh][ >].*", lambda cell: cell[0].replace("\\|", "|"), html)


def reference() -> str:
    blocks = []
    for title, objects in sections().items():
        blocks.append(f"## {title}")
        blocks.extend(entry(name, value) for name, value in objects.items())
    return "\n\n".join(blocks)


def sections() -> dict[str, dict[str, Any]]:
    """Under each title, the objects to describe, by the names that a user would call them."""
    public = {f"smc.{name}": getattr(smc, name) for name in smc.__all__}
    errors = {name: value for name, value in public.items() if inspect.isclass(value) and issubclass(value, Exception)}
    classes = {name: value for name, value in public.items() if inspect.isclass(value) and name not in errors}
    datasets = {
        f"smc.datasets.{name}": value
        for name, value in inspect.getmembers(smc.datasets, inspect.isfunction)
        if value.__module__.startswith(smc.datasets.__name__) and not name.startswith("_")
    }
    returned = {name: members(name, type(value), with_class=True) for name, value in returned_objects().items()}
    return {
        "Functions": {name: value for name, value in public.items() if inspect.isroutine(value)},
        "Data sets": datasets,
        "Classes": classes,
        "Models": of_both("model", smc.CrossedLM, smc.CrossedGLM),
        "Fits": of_both("fit", smc.CrossedLMResults, smc.CrossedGLMResults),
        "Fits' methods from statsmodels": from_statsmodels(smc.CrossedLMResults),
        "Marginal means": returned.pop("means"),
        "Other results": {name: value for found in returned.values() for name, value in found.items()},
        "Families": {"smc.families": smc.families, **members("family", smc.Family)},
        "Errors and warnings": errors,
    }


def returned_objects() -> dict[str, Any]:
    """One of each object that a method returns, since their classes have no public names."""
    data = smc.datasets.reading_times()
    model = smc.mixedlm("logrt ~ so + (1 | subject)", data)
    with warnings.catch_warnings(action="ignore"):
        fit = model.fit()
        return {
            "means": fit.emmeans("so"),
            "contrasts": fit.emmeans("so").pairs(),
            "summary": fit.summary(),
            "table": smc.table(fit),
            "pooled": smc.pool([fit, fit]),
            "prediction": fit.get_prediction(data),
            "singularity": fit.singularity(),
            "simplified": fit.simplify(),
            "bootstrap": fit.parametric_bootstrap(2, seed=0),
            "curve": fit.power("so", 1, levels={"subject": [20, 40]}, seed=0),
            "assumed": model.assume({}, {"subject": 1}, sigma=1),
            "regressions": smc.lmlist("logrt ~ so | subject", data),
            "relationships": smc.pedigree({"id": [1, 2, 3], "sire": [0, 0, 1], "dam": [0, 0, 2]}),
        }


def members(prefix: str, cls: type, with_class: bool = False) -> dict[str, Any]:
    """The public methods and properties that this package documents, with those that the class inherits."""
    found: dict[str, Any] = {prefix: inspect.getdoc(cls)} if with_class else {}
    for name in dir(cls):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        is_ours = owner.__module__.startswith(smc.__name__) and not name.startswith("_")
        member = vars(owner)[name]
        # Class methods are listed as functions, and a constant has only its type's docstring.
        if is_ours and hasattr(member, "__get__") and not isinstance(member, classmethod) and member.__doc__:
            found[f"{prefix}.{name}"] = member
    return found


def of_both(prefix: str, linear: type, generalised: type) -> dict[str, Any]:
    """A member that the two classes share appears once."""
    kinds = {"linear": members(prefix, linear), "generalised": members(prefix, generalised)}
    found = {}
    for name in sorted(kinds["linear"] | kinds["generalised"]):
        if kinds["linear"].get(name) is kinds["generalised"].get(name):
            found[name] = kinds["linear"][name]
        else:
            found |= {f"{name} ({kind})": own[name] for kind, own in kinds.items() if name in own}
    return found


def from_statsmodels(cls: type) -> dict[str, str]:
    """The signature and first paragraph of each method that comes unchanged from statsmodels, whose docs have more."""
    found = {}
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if method.__module__.startswith("statsmodels") and not name.startswith("_"):
            opening, _, _ = (inspect.getdoc(method) or "").partition("\n\n")
            found[f"fit.{name}"] = f"```python\n{call(f'fit.{name}', method)}\n```\n\n{opening.rstrip('.')}."
    return found


def entry(title: str, value: Any) -> str:
    name, _, kind = title.partition(" ")
    blocks = [f"### `{name}` {kind}"]
    if inspect.isclass(value) and issubclass(value, Exception):
        blocks.append(f"A subclass of `{value.__base__.__name__}`.")
    elif inspect.isfunction(value) or inspect.ismethod(value) or value is smc.CrossedLM:
        blocks.append(f"```python\n{call(name, value)}\n```")
    blocks.extend(as_markdown(value if isinstance(value, str) else inspect.getdoc(value) or ""))
    return "\n\n".join(blocks)


def call(name: str, function: Any) -> str:
    """The signature without its annotations, which name internal types."""
    parameters = inspect.signature(function).parameters.values()
    plain = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return textwrap.fill(f"{name}{inspect.Signature(plain)}", 80, subsequent_indent="    ", break_on_hyphens=False)


def as_markdown(docstring: str) -> Iterator[str]:
    """The blocks of a docstring in NumPy's style."""
    opening, *rest = HEADING.split(docstring)
    yield opening
    for heading, body in zip(rest[::2], rest[1::2], strict=True):
        yield f"**{heading}**"
        if heading == "Examples":
            yield f"```python\n{body.strip()}\n```"
        elif heading in ("Parameters", "Attributes", "Raises"):
            yield "\n".join(map(list_item, re.split(r"\n(?=\S)", body.strip())))
        else:
            yield " ".join(body.strip().replace("\n", ": ", 1).split())


def list_item(text: str) -> str:
    first, _, description = text.partition("\n")
    name, _, kind = first.partition(" : ")
    label = f"`{name}` ({kind})" if kind else f"`{name}`"
    return f"- {label}: {' '.join(description.split())}" if description else f"- {label}"
