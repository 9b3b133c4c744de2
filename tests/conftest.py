import os

import pytest
from hypothesis import HealthCheck, settings

from tests.data import load

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["MPLBACKEND"] = "agg"


@pytest.fixture
def data():
    """Synthetic, unbalanced and crossed: 260 rows of 20 subjects and 12 items."""
    return load("unbalanced")
