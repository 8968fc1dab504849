"""Features of a vector, alone or in groups, against a background set."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.maskers.base import Masker, broadcast_background, to_validated_tensor

Group = Iterable[int | str]


class FeatureMasker(Masker):
    """Replaces absent features by those of each background row in turn.

    Args:
        background: A batch of rows, one row, or one number. 0 removes words from a bag of words.
        groups: Lists of features, by index or name, that each form one region. A mapping also names
            the groups. They are the first regions, and every other feature follows as its own.
        names: The features' names. The default is a data frame's columns.

    Raises:
        DeepShapError: If `background` is not numeric, or a group has an unknown or repeated member.
    """

    def __init__(
        self,
        background: Any,
        *,
        groups: Mapping[str, Group] | Sequence[Group] | None = None,
        names: Iterable[str] | None = None,
    ) -> None:
        self._background = to_validated_tensor(background, "the background's values")
        names = _get_feature_names(background) if names is None else names
        self.feature_names = None if names is None else tuple(map(str, names))
        self._group_names = list(map(str, groups)) if isinstance(groups, Mapping) else []
        members = groups.values() if isinstance(groups, Mapping) else groups
        self._groups = [] if members is None else [self._resolve_group(group) for group in members]
        self._grouped_features = [feature for group in self._groups for feature in group]
        if len(set(self._grouped_features)) < len(self._grouped_features):
            raise DeepShapError("a feature is listed twice in groups. List each at most once.")

    def regions(self, sample: Tensor) -> Tensor:
        feature_count = sample.numel()
        if self.feature_names is not None and len(self.feature_names) != feature_count:
            raise DeepShapError(
                f"there are {len(self.feature_names)} feature names, but an input has "
                f"{feature_count} features. Pass inputs as (rows, features), with a name for each."
            )
        if max(self._grouped_features, default=0) >= feature_count:
            raise DeepShapError(
                f"feature {max(self._grouped_features)} in groups is out of range. "
                f"Use 0 to {feature_count - 1}."
            )
        labels = torch.arange(feature_count) + len(self._groups)
        for label, group in enumerate(self._groups):
            labels[group] = label
        return labels.unique(return_inverse=True)[1].view(sample.shape)

    def fills(self, sample: Tensor) -> Tensor:
        return broadcast_background(self._background, sample)

    def get_settings(self) -> dict[str, Any]:
        return {"group_names": self._group_names} if self._group_names else {}

    def _resolve_group(self, group: Group) -> list[int]:
        members = list(group) if isinstance(group, Iterable) and not isinstance(group, str) else []
        if not members:
            raise DeepShapError(
                f"a group is {group!r}. Give each as a list of features, such as [[0, 1], [2, 3]]."
            )
        return [self._resolve_feature(feature) for feature in members]

    def _resolve_feature(self, feature: Any) -> int:
        if self.feature_names and feature in self.feature_names:
            return self.feature_names.index(feature)
        feature = feature.tolist() if isinstance(feature, Tensor) else feature
        if isinstance(feature, Integral) and int(feature) >= 0:
            return int(feature)
        raise DeepShapError(
            f"there is no feature {feature!r}. Use an index from 0, or one of the given names."
        )


def _get_feature_names(background: Any) -> Iterable[str] | None:
    """Return a data frame's columns, or the string labels of a series such as its mean."""
    if hasattr(background, "columns"):
        return background.columns
    labels = list(background.keys()) if hasattr(background, "keys") else []
    return labels if labels and all(isinstance(label, str) for label in labels) else None
