"""The fixed maps from weights to Z′WZ, and from K to leverages, against dense algebra."""

import numpy as np
import pytest

from sm_crossed.algebra import reweighting
from sm_crossed.algebra.factorisation import factorise
from sm_crossed.algebra.pattern import RandomEffects
from sm_crossed.covariance import spectrum, structure_named
from sm_crossed.support import costs
from tests.engine.patterns import by_term, pattern_of

ROWS = 240
# For each form of the border, its crowded nodes.
FORMS = {
    "dense": lambda nodes: None,
    "sparse": lambda nodes: np.zeros(nodes, dtype=bool),
    "sparse with crowded nodes": lambda nodes: np.arange(nodes) % 3 == 1,
}


def term(name, codes, size, random):
    codes = codes.reshape(ROWS, -1)
    values = random.normal(size=(ROWS, size * codes.shape[1]))
    return RandomEffects(name, codes, codes.max() + 1, values, structure_named("us", size, False))


def terms_of(layout, random):
    pupil = np.arange(ROWS) // 4
    rater = random.permutation(ROWS) % 7
    return {
        "one": lambda: [term("pupil", pupil, 2, random), term("pupil", pupil, 1, random)],
        "crossed": lambda: [term("rater", rater, 2, random), term("pupil", pupil, 2, random)],
        "nested and crossed": lambda: [
            term("pupil", pupil, 2, random),
            term("class", pupil // 3, 2, random),
            term("school", pupil // 15, 1, random),
            term("rater", rater, 1, random),
        ],
        "members": lambda: [term("pupil", pupil, 1, random), term("pair", np.c_[rater, (rater + 1) % 7], 1, random)],
    }[layout]()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["one", "crossed", "nested and crossed", "members"])
def test_the_maps_agree_with_dense_algebra(layout, form, monkeypatch):
    monkeypatch.setattr(costs, "STAGE_OVERHEAD", 0)
    monkeypatch.setattr(reweighting, "crowded_nodes", lambda stages, _: FORMS[form](stages[0].nodes))
    random = np.random.default_rng(1)
    terms = terms_of(layout, random)
    pattern = pattern_of(terms)
    assert (len(pattern.plan.stages) > 2) == (layout == "nested and crossed")
    batch = 2 if form == "dense" else 1
    weights = random.uniform(-0.1, 1, (batch, ROWS))
    roots = random.normal(size=(batch, pattern.width, pattern.width)) / 4
    covariance = by_term(pattern, roots @ roots.mT, lambda _, block: block)
    axes, sds = np.zeros(covariance.shape), np.empty((batch, pattern.width))
    for own in pattern.terms:
        axes[:, own.columns, own.columns], sds[:, own.columns] = spectrum(covariance[:, own.columns, own.columns])

    maps = reweighting.Reweighting(pattern)
    found = factorise(pattern, maps.cross_products(weights), axes, sds)

    z = pattern.random.toarray()
    identity = np.broadcast_to(np.eye(pattern.effects), (batch, pattern.effects, pattern.effects))
    whole = pattern.joined(pattern.along(covariance, pattern.by_stage(identity)))
    gram = z.T * weights[:, None] @ z
    inverse = np.linalg.solve(identity + whole @ gram, whole)
    np.testing.assert_allclose(found.log_determinant, np.linalg.slogdet(identity + whole @ gram)[1])
    np.testing.assert_allclose(found.modes(identity), inverse, atol=1e-11)
    np.testing.assert_allclose(maps.leverages(found), np.vecdot(z @ inverse, z), atol=1e-11)
    places = pattern.by_level(pattern.by_stage(np.arange(pattern.effects).reshape(1, -1, 1)))
    for blocks, own in zip(maps.level_blocks(weights[..., None]), places, strict=True):
        np.testing.assert_allclose(blocks[..., 0], gram[:, own[0], own[0].mT], atol=1e-11)
