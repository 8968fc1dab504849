import os

import pytest
import torch
from hypothesis import settings

from tests.user_project import project

__all__ = ["project"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # one core per worker, and per command that it runs
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
