"""Every family and link, with synthetic rows at which to examine it."""

import numpy as np

from sm_crossed.families import Outcomes, choose_family
from sm_crossed.families.choice import FAMILIES
from sm_crossed.families.ordinal import Ordinal
from sm_crossed.families.outcomes import OtherPredictor

PLAIN = [(name, link.name, "") for name, family in FAMILIES.items() for link in family.links]
WITH_ZEROS = [
    (name, family.links[0].name, part)
    for name, family in FAMILIES.items()
    for part in ("zero_inflation", "hurdle")
    if name != "ordinal" and family.takes_zero_part
]
EVERY = PLAIN + WITH_ZEROS


def example(name, link, part="", count=40, varying=True, seed=1):
    """A family, rows drawn from it, and their η and own parameters. Submodels have a slope if `varying`."""
    generator = np.random.default_rng(seed)
    family = choose_family(name, link, **({part: True} if part else {}))
    is_proportion = name in ("binomial", "betabinomial", "beta", "orderedbeta", "ordinal")
    eta = family.link(generator.uniform(0.15, 0.8, count) if is_proportion else generator.uniform(0.8, 6, count))
    trials = generator.integers(2, 12, count).astype(float) if name in ("binomial", "betabinomial") else None
    submodels = {}
    if varying and name != "ordinal":
        columns = np.column_stack([np.ones(count), generator.normal(size=count)])
        submodels = dict.fromkeys(("dispersion", part), OtherPredictor.of(columns, None, ("Intercept", "x")))
    rows = Outcomes(np.zeros(count), trials, None, submodels)
    if name == "ordinal":
        family = Ordinal(family.link, [1, 2, 3, 4], [1, 2, 3, 4])
        own = np.array([-1.0, -0.2, 0.7])
    else:
        own = generator.uniform(-0.3, 0.9, len(family.parameters(rows)))
        shapes = {"t": [2.2], "orderedbeta": [-1.5, 1.2]}.get(name, [])
        own[len(own) - len(shapes) :] = shapes
        if name in ("lognormal", "weibull"):  # A larger σ leaves no moments that draws could check.
            own[: 1 + varying] = [-0.8, 0.1][: 1 + varying]
    return family, rows.with_values(family.draw(rows, eta, own, generator)), eta, own
