"""What the wrappers of a user's image transform and volume transform have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError

Transform = Callable[[Any], Any]

_REPEAT_FACTOR_IF_RANDOM = 16


def get_transform_name(transform: Transform) -> str:
    """Return the name of a function, or of the class of a callable object."""
    return getattr(transform, "__name__", type(transform).__name__)


def is_from_library(transform: object, *libraries: str) -> bool:
    """Return whether one of `libraries` defines the class of `transform` or a base of it."""
    return any(base.__module__.partition(".")[0] in libraries for base in type(transform).__mro__)


def check_deterministic(transform: Transform, run: Callable[[], Tensor], repeat_count: int) -> None:
    """Raise a `DeepShapError` unless `run`, which calls `transform`, always gives one result."""
    random_state = torch.get_rng_state()
    first = run()
    if not torch.get_rng_state().equal(random_state):  # its random step may apply only rarely
        repeat_count *= _REPEAT_FACTOR_IF_RANDOM
    if _has_random_step(transform) or not all(first.equal(run()) for _ in range(repeat_count)):
        raise DeepShapError(
            "preprocess gives different results for the same image. "
            "Pass the evaluation transform, without random augmentation."
        )


def _has_random_step(transform: object) -> bool:
    """Read the probabilities of albumentations and MONAI steps, which have private generators."""
    if not is_from_library(transform, "albumentations", "monai"):
        return False
    probability = getattr(transform, "p", getattr(transform, "prob", 1))
    return 0 < probability < 1 or any(map(_has_random_step, getattr(transform, "transforms", ())))
