"""The iterative solver against dense algebra, and its fits against the exact ones."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import linalg, sparse

from sm_crossed.algebra.cholesky.fronts import _with_cliques, affordable_fronts, sparing_order
from sm_crossed.algebra.factorisation import cross_products, factorise, from_gram
from sm_crossed.algebra.pattern import Effort, RandomEffects, Relation
from sm_crossed.covariance import structure_named
from sm_crossed.kinds.linear.likelihood import Likelihood, build_problem
from sm_crossed.kinds.linear.optimum import Deviance
from sm_crossed.optimise.space import Charts, Space
from sm_crossed.support import costs
from sm_crossed.support.basis import orthonormalise
from tests import dense
from tests.engine.patterns import by_term, pattern_of

ROWS = 150
# Each term's factor, structure and columns.
LAYOUTS = {
    "crossed": [("user", "us", 1), ("film", "us", 1)],
    "slopes": [("film", "us", 2), ("user", "us", 2), ("day", "diag", 2)],
    "nested and twice": [("user", "us", 1), ("film", "us", 1), ("genre", "us", 1), ("film", "cs", 3)],
    "disconnected": [("user", "us", 1), ("tutor", "us", 2)],
    "members": [("user", "us", 1), ("pair", "us", 1)],
    "related": [("animal", "us", 2), ("film", "us", 1)],
    "related later": [("user", "us", 3), ("animal", "us", 1)],
}


def random_relation(rng, levels):
    root = sparse.tril(sparse.random_array((levels, levels), density=0.05, rng=rng), -1) * -0.5
    return Relation(sparse.csr_array(root + sparse.diags_array(rng.uniform(1, 2, levels))), rng.permutation(levels))


def simulate(layout):
    """A pattern, the covariance among each term's levels, and a Σ."""
    rng = np.random.default_rng(len(layout))
    user = rng.permutation(ROWS) % 40
    film = rng.permutation(ROWS) % 25
    codes = {"user": user, "film": film, "day": user * film % 3, "genre": film // 5, "animal": (user + film) % 45}
    codes |= {"tutor": user // 4 * 2 + film % 2, "pair": rng.integers(12, size=(ROWS, 2))}
    terms = []
    for name, structure, size in LAYOUTS[layout]:
        own = codes[name].reshape(ROWS, -1)
        values = np.column_stack([np.ones(ROWS), rng.normal(1, 1, (ROWS, size * own.shape[1] - 1))])
        levels = 50 if name == "animal" else own.max() + 1
        relation = random_relation(rng, levels) if name == "animal" else None
        terms.append(RandomEffects(name, own, levels, values, structure_named(structure, size, False), None, relation))
    pattern = pattern_of(terms, "iterative")
    assert pattern.plan.iterative
    half = rng.normal(0, 0.7, (1, pattern.width, pattern.width))
    return pattern, by_term(pattern, half @ half.mT, lambda term, block: term.structure.nearest(block, 0.1))


def effects_covariance(pattern, covariance):
    total = np.zeros((pattern.effects, pattern.effects))
    for term in pattern.terms:
        among = np.eye(len(term.places))
        if term.relation:
            root = term.relation.root.toarray()
            among[np.ix_(term.relation.order, term.relation.order)] = np.linalg.inv(root.T @ root)
        total[np.ix_(term.places.ravel(), term.places.ravel())] = np.kron(among, covariance[term.columns, term.columns])
    return total


def with_effort(pattern, route):
    """Both routes are exact: with a colour for each effect, probes leave no error."""
    products = cross_products(pattern).sparse
    if route == "cholesky":
        return replace(
            pattern, effort=Effort(fronts=affordable_fronts(products, pattern.later_prior, 10), exact_traces=True)
        )
    size = products.later.shape[0]
    return replace(
        pattern, effort=Effort(colours=np.arange(size), slow=np.random.default_rng(0).normal(size=(size, 2)))
    )


@pytest.fixture
def small_fronts(monkeypatch):
    for name, value in {"FRONT": 1e-8, "SPARSE_SHARE": 2, "LEAST_PIECE": 4, "LONGEST_CALL": 1e-9}.items():
        monkeypatch.setattr(costs, name, value)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("route", ["cholesky", "operator", "matrix"])
def test_every_operation_equals_the_dense_one(layout, route, request, monkeypatch):
    if route == "cholesky":
        request.getfixturevalue("small_fronts")
    monkeypatch.setattr(costs, "EXPLICIT_PAIRS_PER_ENTRY", -1 if route == "operator" else 1e9)
    monkeypatch.setattr(costs, "MOST_TABULATED_PLACES", len(layout) % 2 * 1e7)
    pattern, covariance = simulate(layout)
    pattern = with_effort(pattern, route)
    if route == "cholesky":
        assert len(pattern.effort.fronts.members) > 1
    if route == "cholesky" or not any(pattern.relations):
        last = pattern.terms[-1]
        covariance[:, last.columns, last.columns] = last.structure.snap(covariance[:, last.columns, last.columns], 0.7)
    rng = np.random.default_rng(0)
    weights = rng.uniform(-0.02, 2, ROWS)
    charts = Charts(Space.of(pattern.terms), covariance)
    random = pattern.random.toarray()
    gram = random.T * weights @ random
    products = (
        cross_products(pattern, weights) if route != "matrix" else from_gram(pattern.plan, sparse.csc_array(gram))
    )
    found = factorise(pattern, products, charts.axes, charts.sds)

    prior = effects_covariance(pattern, covariance[0])
    shrinkage = np.linalg.inv(np.eye(len(gram)) + gram @ prior)
    posterior = prior @ shrinkage
    precision = shrinkage @ gram
    sampled = route != "cholesky"
    assert found.log_determinant[0] == pytest.approx(-np.linalg.slogdet(shrinkage)[1], abs=2e-3 if sampled else 1e-9)
    vectors = rng.normal(size=(len(gram), 3))
    scores, explained = found.solve(pattern.by_stage(vectors[None]))
    np.testing.assert_allclose(pattern.joined(scores)[0], shrinkage @ vectors, atol=1e-5)
    np.testing.assert_allclose(explained[0], vectors.T @ posterior @ vectors, atol=1e-9)
    np.testing.assert_allclose(found.modes(vectors[None])[0], posterior @ vectors, atol=1e-5)
    quadratic = found.quadratic_form(pattern.by_stage(vectors[None]))[0]
    np.testing.assert_allclose(quadratic, vectors.T @ precision @ vectors, atol=1e-8)
    changes = np.array([precision @ effects_covariance(pattern, one) for one in charts.directions[0]])
    slopes = charts.slopes(pattern.level_sums(found.level_precisions()))[0]
    np.testing.assert_allclose(slopes, changes.trace(0, 1, 2), atol=0.02 if sampled else 1e-8)
    traces = found.trace_products(charts.directions)[0]
    np.testing.assert_allclose(traces, np.einsum("sij,tji->st", changes, changes), rtol=1e-5, atol=1e-3)
    np.testing.assert_allclose(
        found.solvers[0].leverages(), np.vecdot(random @ posterior, random), atol=0.02 if sampled else 1e-9
    )
    rows = sparse.random_array((120, len(gram)), density=0.02, format="csr", rng=rng)
    expected = rows @ posterior @ rows.T
    np.testing.assert_allclose(found.conditional_products(rows), expected.diagonal(), atol=1e-5)
    np.testing.assert_allclose(found.conditional_products(rows, rows[::-1]), expected[:, ::-1].diagonal(), atol=1e-5)
    blocks = linalg.block_diag(*found.conditional_blocks(rows[:5], [2, 3]))
    np.testing.assert_allclose(blocks, linalg.block_diag(expected[:2, :2], expected[2:5, 2:5]), atol=1e-5)


@pytest.mark.parametrize("layout", ["slopes", "related", "related later"])
def test_the_deviance_is_the_dense_one_and_its_derivatives_match_finite_differences(layout):
    pattern, covariance = simulate(layout)
    rng = np.random.default_rng(0)
    fixed = np.column_stack([np.ones(ROWS), rng.normal(size=ROWS)])
    y = rng.normal(size=ROWS)
    problem = build_problem(with_effort(pattern, "cholesky"), orthonormalise(fixed), None)
    responses = problem.responses(y[None])
    total = np.eye(ROWS) + pattern.random @ effects_covariance(pattern, covariance[0]) @ pattern.random.T
    assert Likelihood(problem, responses, True, covariance).deviance == pytest.approx(
        dense.deviance(y, fixed, total, True)
    )
    objective = Deviance(problem, responses, True)
    state = problem.space.states(covariance)
    only = np.arange(1)
    local = objective.local(state, only, exact=True)
    step = rng.normal(0, 2e-4, local.gradient.shape)
    up, down = (objective.likelihood(objective.move(state, s, only), only).deviance for s in (step, -step))
    assert (up - down) / 2 == pytest.approx(np.vecdot(local.gradient, step), rel=1e-4)
    assert up + down - 2 * local.value == pytest.approx(step[0] @ local.hessian[0] @ step[0], rel=1e-4)


def test_a_graph_whose_rounds_would_outlast_the_budget_is_not_ordered(monkeypatch):
    monkeypatch.setattr(costs, "MOST_FOR_SUPERLU", 10)
    monkeypatch.setattr(costs, "GRAPH_ENTRY", 1.0)
    chain = sparse.csr_array(np.eye(200) + np.eye(200, k=1) + np.eye(200, k=-1))
    assert sparing_order(chain, most_seconds=100) is None
    assert sorted(sparing_order(chain)) == list(range(200))


def test_cliques_joined_in_many_runs_give_the_whole_product(monkeypatch):
    monkeypatch.setattr(costs, "LONGEST_CALL", 20 * costs.GRAPH_ENTRY)
    cliques = np.random.default_rng(0).random((30, 50)) < 0.08
    alone = np.eye(50, dtype=bool)
    graph = _with_cliques(sparse.csr_array(alone), sparse.csr_array(cliques))
    assert np.array_equal(graph.toarray(), alone | (cliques.T @ cliques))
