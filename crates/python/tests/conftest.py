import pytest
import torch
from hypothesis import HealthCheck, settings
from references import slabs_of

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


@pytest.fixture
def small_slabs():
    with slabs_of(300):
        yield
