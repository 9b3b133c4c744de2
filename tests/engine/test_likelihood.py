"""Every route through the elimination gives the dense likelihood, and derivatives that match finite differences."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from sm_crossed.algebra.pattern import RandomEffects
from sm_crossed.covariance import structure_named
from sm_crossed.kinds.linear.likelihood import Likelihood, build_problem
from sm_crossed.kinds.linear.optimum import Deviance
from sm_crossed.support import blocks, costs
from sm_crossed.support.basis import orthonormalise
from tests import dense
from tests.engine.patterns import by_term, pattern_of

pytestmark = pytest.mark.usefixtures("one_thread")

ROWS = 90
# Small designs take the routes of large ones when the thresholds are lowered.
SPLIT = {"STAGE_OVERHEAD": 0, "NODE_OVERHEAD": 0}
SPARSE = {"SPARSE_BORDER": -np.inf, "BORDER_PAIR": 0}
# A node is crowded if it meets more than about half of the later effects.
CROWDED = {**SPARSE, "BORDER_ELEMENT": 0, "BORDER_FLOP": 1, "BORDER_PAIR": 8}
# Each route's thresholds, and functions that one evaluation calls only if it takes that route.
ROUTES = {
    "plain": ({}, {"DenseBorder.downdates"}),
    "split": (SPLIT, {"DenseBorder.inverse_panel"}),
    "split, BLAS an ancestor": ({**SPLIT, "ANCESTOR_PRODUCT": 0}, {"Ancestry._down_by_ancestor"}),
    "tiny blocks": ({**SPLIT, "MANY_BLOCKS": 1}, {"_sweep", "_nodes_adjacent"}),
    "large blocks": ({"LARGE_BLOCK": 2}, {"_invert_each", "PerLevel._room_for"}),
    "heavy products": (
        {"HEAVY_PRODUCT": 1, "LARGE_BLOCK": 3},
        {"_transposed_for_blas", "symmetric_square", "times_half"},
    ),
    "sparse": (SPARSE, {"SparseBorder.downdates"}),
    "sparse and split": ({**SPLIT, **SPARSE}, {"SparseBorder.downdates", "DenseBorder.inverse_panel"}),
    "sparse with crowded nodes": ({**SPLIT, **CROWDED}, {"SparseBorder.downdates", "dense_border"}),
}
LAYOUTS = {
    "one": ["pupil"],
    "twice": ["pupil", "item", "pupil"],
    "crossed": ["item", "pupil", "day"],
    "nested": ["school", "pupil", "room"],
    "nested and crossed": ["pupil", "room", "school", "day"],
    "islands": ["pupil", "tutor", "town"],
    "one with islands": ["pupil", "tutor"],
    "interactions": ["room:day", "room:item", "room", "day"],
}
SHAPES = [("us", 1, False), ("us", 2, False), ("us", 3, False), ("diag", 2, False), ("diag", 2, True)]
SHAPES += [(name, 3, homogeneous) for name in ("cs", "ar1", "toep") for homogeneous in (False, True)]


def simulate(seed, layout, weighted):
    rng = np.random.default_rng(seed)
    pupil, item, day = rng.integers(30, size=ROWS), rng.integers(3, size=ROWS), rng.integers(4, size=ROWS)
    room = pupil // 3
    labels = {"pupil": pupil, "item": item, "day": day, "room": room, "school": room // 3}
    labels |= {"room:day": room * 4 + day, "room:item": room * 3 + item}
    island = np.maximum(pupil - 21, 0) // 3
    labels |= {"tutor": np.where(island, 7 + island, day + 4 * (pupil % 2))}
    labels |= {"town": np.where(island, 7 + island, day % 2)}
    codes = {name: np.unique(values, return_inverse=True)[1][:, None] for name, values in labels.items()}
    terms = []
    for name in LAYOUTS[layout]:
        structure = structure_named(*SHAPES[rng.integers(len(SHAPES)) * rng.integers(2)])
        values = np.column_stack([np.ones(ROWS), rng.normal(1, 2, (ROWS, structure.size - 1))])
        terms.append(RandomEffects(name, codes[name], codes[name].max() + 1, values, structure))
    fixed = np.column_stack([np.ones(ROWS), rng.normal(3, 2, (ROWS, 2))])
    weights = rng.uniform(0.5, 2, ROWS) if weighted else np.ones(ROWS)
    weights /= weights.mean()
    root = np.sqrt(weights) if weighted else None
    problem = build_problem(pattern_of(terms, root_weights=root), orthonormalise(fixed, root), root)
    half = rng.normal(0, 0.5, (2, problem.pattern.width, problem.pattern.width))
    covariance = by_term(problem.pattern, half @ half.mT, lambda term, block: term.structure.nearest(block, 0.05))
    return problem, terms, fixed, weights, rng.normal(size=(2, ROWS)) + pupil % 3, covariance


def dense_covariance(problem, terms, weights, covariance):
    total = np.diag(1 / weights)
    for given_term, term in zip(terms, problem.pattern.terms, strict=True):
        block = term.transform @ covariance[term.columns, term.columns] @ term.transform.T
        total = total + dense.term_covariance(given_term.codes[:, 0], given_term.values, block)
    return total


@pytest.fixture(params=ROUTES, scope="module", autouse=True)
def route(request):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ROUTES[request.param][0].items():
            patch.setattr(costs, name, value)
        patch.setattr(blocks, "STRIP", 3)
        yield request.param


def functions_called(seed, layout):
    called = set()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code.co_qualname))
    try:
        problem, _, _, _, y, covariance = simulate(seed, layout, True)
        Likelihood(problem, problem.responses(y[:1]), False, covariance[:1]).derivatives(exact=False)
    finally:
        sys.setprofile(None)
    return called


def test_the_thresholds_lead_to_their_route(route):
    marks = ROUTES[route][1]
    assert any(marks <= functions_called(seed, layout) for seed in range(3) for layout in LAYOUTS)


cases = given(st.integers(0, 10**6), st.sampled_from(list(LAYOUTS)), st.booleans(), st.booleans())


@cases
def test_deviance_and_fixed_effects_equal_the_dense_ones(seed, layout, weighted, reml):
    problem, terms, fixed, weights, y, covariance = simulate(seed, layout, weighted)
    covariance[1] = by_term(problem.pattern, covariance, lambda term, block: term.structure.snap(block, 0.5))[1]
    likelihood = Likelihood(problem, problem.responses(y), reml, covariance)
    for member in range(2):
        total = dense_covariance(problem, terms, weights, covariance[member])
        assert likelihood.deviance[member] == pytest.approx(dense.deviance(y[member], fixed, total, reml), rel=1e-11)
        estimates = problem.basis.transform @ likelihood.fixed_effects[member]
        assert estimates == pytest.approx(dense.gls(y[member], fixed, total)[0], abs=1e-9)


@given(st.integers(0, 10**6), st.booleans())
def test_the_cheaper_hessian_has_all_that_each_level_adds(seed, weighted):
    problem, _, _, _, y, covariance = simulate(seed, "one", weighted)
    at = Likelihood(problem, problem.responses(y), False, covariance)
    # Estimating β couples the levels, by a term that only the exact Hessian has twice.
    with_fixed = at.residual_products(at.charts.directions)[1][..., :-1]
    coupled = with_fixed @ at.fixed_covariance @ with_fixed.mT / at.scale[:, None, None]
    difference = (at.joint_hessian(exact=False) - at.joint_hessian(exact=True))[:, :-1, :-1]
    np.testing.assert_allclose(difference, coupled, atol=1e-8)


@cases
def test_derivatives_equal_finite_differences(seed, layout, weighted, reml):
    problem, _, _, _, y, covariance = simulate(seed, layout, weighted)
    objective = Deviance(problem, problem.responses(y), reml)
    members = np.arange(2)
    covariance = problem.space.states(covariance)
    local = objective.local(covariance, members, exact=True)
    step = np.random.default_rng(seed).normal(0, 2e-4, local.gradient.shape)
    up, down = (objective.likelihood(objective.move(covariance, s, members), members).deviance for s in (step, -step))
    assert (up - down) / 2 == pytest.approx(np.vecdot(local.gradient, step), rel=1e-4, abs=1e-8)
    bend = np.einsum("bs,bst,bt->b", step, local.hessian, step)
    assert up + down - 2 * local.value == pytest.approx(bend, rel=1e-4, abs=2e-11)


@cases
@pytest.mark.slow
def test_traces_and_conditional_covariance_equal_the_dense_ones_on_the_boundary(seed, layout, weighted, reml):
    problem, _, _, _, y, covariance = simulate(seed, layout, weighted)
    covariance = by_term(problem.pattern, covariance[:1], lambda term, block: term.structure.snap(block, 0.5))
    likelihood = Likelihood(problem, problem.responses(y[:1]), reml, covariance)
    random = problem.weighted(problem.pattern.random.toarray().T).T
    prior = np.zeros((random.shape[1],) * 2)
    for term in problem.pattern.terms:
        prior[term.places[:, :, None], term.places[:, None]] = covariance[0, term.columns, term.columns]
    precision = np.linalg.inv(np.eye(ROWS) + random @ prior @ random.T)
    posterior = prior - prior @ random.T @ precision @ random @ prior
    used = np.concatenate([term.places.ravel() for term in problem.pattern.terms])
    rows = sparse.eye_array(len(prior), format="csr")[used]
    (found,) = likelihood.factorisation.conditional_blocks(rows, [len(used)])
    np.testing.assert_allclose(found, posterior[np.ix_(used, used)], atol=1e-10)
    plain = problem.pattern.random.toarray()
    leverages = likelihood.factorisation.conditional_products(problem.pattern.random)
    np.testing.assert_allclose(leverages, np.vecdot(plain @ posterior, plain), atol=1e-9)
    np.testing.assert_allclose(likelihood.factorisation.modes(plain.T[None])[0], posterior @ plain.T, atol=1e-9)
    if reml:
        weighted_fixed = precision @ problem.fixed
        precision = precision - weighted_fixed @ np.linalg.solve(problem.fixed.T @ weighted_fixed, weighted_fixed.T)
    projected = random.T @ precision @ random
    for term in problem.pattern.terms:
        expected = projected[term.places[:, :, None], term.places[:, None]].sum(0)
        np.testing.assert_allclose(likelihood.determinant_gradient[0, term.columns, term.columns], expected, atol=1e-8)
