"""The per-image record: everything that the cache, the measures and the report need."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

HEATMAP_SIZE = 56
MAX_LEVEL = 127


@dataclass(frozen=True)
class CompactHeatmap:
    """A heatmap that covers a thumbnail, as `HEATMAP_SIZE` squared int8 levels in row order."""

    levels: bytes
    peak: float  # the value of MAX_LEVEL, in the record's unit

    def to_array(self) -> np.ndarray:
        """Return the values as a float32 array of shape (HEATMAP_SIZE, HEATMAP_SIZE)."""
        levels = np.frombuffer(self.levels, np.int8).reshape(HEATMAP_SIZE, HEATMAP_SIZE)
        return levels * np.float32(self.peak / MAX_LEVEL)


@dataclass(frozen=True)
class Prediction:
    """One model's prediction for one image, and whether it is correct."""

    classes: list[int]  # any number for a multi-label model; empty for a regression
    prediction: str
    probability: float | None  # the highest, if the model has probabilities
    value: float | None  # the highest, if the model returns values
    reading: str  # `probability` or `value`, formatted
    true_classes: list[int] | None = None
    true_class: str | None = None
    correct: bool | None = None


@dataclass(frozen=True)
class AttributionSummary:
    """One model's attributions for one image. The scalars describe the first target."""

    method: str
    fallback: str | None
    residual: float  # the largest over all targets
    output: float
    base: float
    net: float  # the sum of the values
    net_negative: bool
    border: float
    heatmaps: list[CompactHeatmap]  # one per entry of ImageRecord.targets
    faithfulness: list[float] = field(default_factory=list)  # one per target, with evaluate=True
    inside: float | None = None
    area: float | None = None
    pointing: bool | None = None
    descriptor: bytes = b""  # read only by the shortcut search


@dataclass(frozen=True)
class ImageRecord:
    """The results for one image, or the error that prevented them."""

    name: str
    predictions: list[Prediction] = field(default_factory=list)  # per model
    attributions: list[AttributionSummary] = field(default_factory=list)  # per model, if explained
    thumbnails: list[str] = field(default_factory=list)  # per model, relative to `out`
    targets: list[list[str]] = field(default_factory=list)  # [class] or [class, against]
    limit: float = 0  # of this image's own colour scale
    unit: str = ""
    agreement: float | None = None  # between two models
    differences: list[CompactHeatmap] = field(default_factory=list)  # A − B, per target
    difference_box: tuple[float, ...] | None = None  # in fractions of thumbnails[0]
    files: dict[str, int] = field(default_factory=dict)  # saved value files and their sizes
    groups: dict[str, str] = field(default_factory=dict)  # the values of the group_by columns
    metadata: dict[str, Any] = field(default_factory=dict)  # the other columns of a table
    error: str | None = None
    mask_error: str | None = None
    # The remaining fields decide what a later run may reuse, replace or delete.
    source: str = ""  # a digest of the directory to which `name` is relative
    cache_key: str = ""  # a digest of the inputs, the masks, the weights and the options
    output_signatures: list[list[float]] = field(default_factory=list)  # per model
    file_digest: str = ""  # of the image file from which `files` were made
    has_current_files: bool = False  # `files` were saved together with `attributions`
    figure_style: str = ""  # a digest of the style in which the saved figure is drawn
    figure_limit: float | None = None  # the saved figure's own colour limit, if it is known

    @property
    def explained(self) -> str | None:
        """The full name of the first target."""
        return " rather than ".join(self.targets[0]) if self.targets else None

    @property
    def is_mistake(self) -> bool:
        """Whether any model misclassified the image."""
        return any(prediction.correct is False for prediction in self.predictions)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "ImageRecord":
        """Rebuild a record from its fields, in which nested dataclasses are dicts."""

        def create_heatmaps(entries: list[dict[str, Any]]) -> list[CompactHeatmap]:
            return [CompactHeatmap(**entry) for entry in entries]

        nested_fields: dict[str, Any] = {
            "predictions": [Prediction(**entry) for entry in fields["predictions"]],
            "attributions": [
                AttributionSummary(**entry | {"heatmaps": create_heatmaps(entry["heatmaps"])})
                for entry in fields["attributions"]
            ],
            "differences": create_heatmaps(fields["differences"]),
        }
        return cls(**fields | nested_fields)
