"""The rule, trait, explainer, metric and pipeline tests, on another device than the CPU.

python -m tests.devices                  # on a simulated one
python -m tests.devices --device cuda    # and any option of pytest, such as -m slow
"""

import sys

import pytest

SUITES = [
    "tests/devices/moved_models.py",
    "tests/deep/test_engine.py",
    "tests/deep/test_mixed_precision.py",
    "tests/explainers",
    "tests/metrics",
    "tests/pipeline/test_pipeline.py",
]

sys.exit(pytest.main(["-p", "tests.devices.plugin", "--dist", "load", *SUITES, *sys.argv[1:]]))
