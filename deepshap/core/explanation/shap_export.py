"""Values in the layout of the shap package, for its plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.core.explanation.serialisation import to_numpy


def create_shap_explanation(
    values: Tensor,
    base_values: Tensor,
    data: Tensor,
    targets: list[list[str]],
    feature_names: Sequence[str] | None,
) -> Any:
    """Convert `values` (N, T, ...) to shap's layout: targets last, and no axis for just one."""
    try:
        import shap
    except ImportError:
        raise DeepShapError("to_shap() needs shap. Run: pip install shap") from None
    return shap.Explanation(
        to_numpy(values.movedim(1, -1).squeeze(-1)),
        base_values=to_numpy(base_values.squeeze(-1)),
        data=to_numpy(data),
        feature_names=feature_names and list(feature_names),
        output_names=_get_output_names(targets, data.shape[-1]),
    )


def _get_output_names(names: list[list[str]], last_axis: int) -> list[str] | np.ndarray | None:
    """Return the targets' names, as one row for all inputs or as one row per input."""
    if len(names[0]) == 1:
        return None
    columns = [dict.fromkeys(column) for column in zip(*names, strict=True)]
    # shap mistakes a table for the values' last two axes when their lengths agree.
    if len(names) == last_axis or all(len(column) == 1 for column in columns):
        return [" / ".join(column) for column in columns]
    return np.array(names)
