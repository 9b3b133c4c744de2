import gc

import pytest
from hypothesis import HealthCheck, settings
from matplotlib import pyplot
from threadpoolctl import threadpool_limits

from tests.data import load

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pyplot.switch_backend("agg")


@pytest.fixture
def data():
    """Synthetic, unbalanced and crossed: 260 rows of 20 subjects and 12 items."""
    return load("unbalanced")


@pytest.fixture(autouse=True)
def closed_figures():
    """A figure that one test leaves open would count as the next one's."""
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def one_thread():
    """On matrices as small as the dense definitions', BLAS's threads only wait for each other."""
    with threadpool_limits(1):
        yield


def pytest_collection_finish():
    """Python would otherwise search all the modules and the collected tests for garbage, again and again."""
    gc.freeze()
