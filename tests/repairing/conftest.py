import pytest

import deepshap
from tests.repairing.marked_data import LABELS, OPTIONS, MarkModel, create_dataset


@pytest.fixture(scope="session")
def audit(tmp_path_factory):
    out = tmp_path_factory.mktemp("audit")
    return deepshap.audit(MarkModel(), create_dataset(), out=out, labels=LABELS, **OPTIONS)
