"""Construction of the runner through which a metric calls the user's model."""

from typing import Any

from deepshap.models.classifier import Classifier
from deepshap.runtime.array_adapter import adapt_to_tensors
from deepshap.runtime.runner import ModelRunner


def create_runner(classifier: Classifier, batch_size: int | None, like: Any) -> ModelRunner:
    """Create a runner that passes a one-argument function data of the same type as `like`."""
    runner = ModelRunner(classifier.model, classifier.output, batch_size)
    if not isinstance(like, tuple):
        runner.model = adapt_to_tensors(runner.model, like=like)
    return runner
