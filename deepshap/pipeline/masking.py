"""Building the masker that suits a batch."""

from collections.abc import Mapping
from typing import Any

import torch

from deepshap.core.axes import infer_axes, move_channels_first
from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.normalisation import Normalisation
from deepshap.core.references import References
from deepshap.heatmaps.masks import project_segments
from deepshap.maskers import FeatureMasker, Masker, SuperpixelMasker
from deepshap.models.inputs import ModelInputs


def create_masker(inputs: ModelInputs, options: Mapping[str, Any]) -> Masker:
    """Return a superpixel masker for images, and a masker of single features for other data.

    Raises:
        DeepShapError: If there are `options` (`segments`, `fill`) and the inputs are not images.
    """
    batch, named_axes = inputs.batch[0], inputs.axes[0] if inputs.axes else None
    if not inputs.is_image:
        if options:
            raise DeepShapError(
                f"{format_option(min(options))} applies to images (N, C, H, W), but the inputs "
                f"have shape {tuple(batch.shape)}. Omit it, or add a channel axis."
            )
        return FeatureMasker(0)  # the references replace this fill
    options = dict(options)
    if "segments" in options:
        thumbnails = [sample.thumbnail for sample in inputs.samples[0]] or None
        size = move_channels_first(batch, infer_axes(batch.shape[1:], named_axes)).shape[2:]
        options["segments"] = project_segments(options["segments"], thumbnails, len(batch), size)
    return SuperpixelMasker(**options, normalisation=inputs.normalisation, axes=named_axes)


def create_range_fills(inputs: ModelInputs, fill: Any) -> References:
    """Return each image's `fill` on the scale of its own range, for an unknown normalisation."""
    fills = []
    for image in inputs.batch[0]:
        scaled_inputs = inputs._replace(normalisation=Normalisation.from_range(image))
        fills.append(create_masker(scaled_inputs, {"fill": fill}).fills(image))
    return References(per_input=(torch.stack(fills),))
