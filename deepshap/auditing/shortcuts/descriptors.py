"""What the search needs of each image, computed for whole batches and packed into 6 KB."""

from collections.abc import Sequence
from math import ceil

import imagecodecs
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from deepshap.auditing.shortcuts.image_statistics import STATISTICS, TILE_SIDE, ImageBatch
from deepshap.auditing.shortcuts.image_tensors import (
    dilate_mask,
    match_channels,
    quantise_image,
    resize_batch,
)
from deepshap.core.axes import move_channels_first
from deepshap.core.explanation.thumbnail import FULL_IMAGE_BOX, Box
from deepshap.core.normalisation import Normalisation
from deepshap.core.outputs import OutputSpec
from deepshap.runtime.device import use_cpu_by_default

DESCRIPTOR_VERSION = 3  # increment it when the layout or a statistic changes
MAX_DESCRIPTOR_SIZE = 6000  # bytes
PREVIEW_SIDE = 128

_MASK_SIDE = 48
_EVIDENCE_AREA = 0.04  # the fraction of the heatmap that the evidence mask covers before dilation
_PEAK_WIDTH = 7  # of the window whose mean locates the evidence, in mask pixels
_JPEG_QUALITIES = (70, 45, 20, 5, 1)

# A descriptor is this header, followed by the preview as a JPEG file.
_HEADER = np.dtype(
    [
        ("target", "<i4"),  # the class that was explained
        ("prediction", "<i4"),
        ("output", "<f4"),  # for the predicted class
        ("crop", "<f4", (4,)),  # the model's input, in fractions of the source image
        ("peak", "<f2", (2,)),  # x and y of the strongest evidence, in fractions of the input
        ("concentration", "<f2"),  # the fraction of positive evidence within the evidence mask
        ("evidence_mask", "u1", (_MASK_SIDE**2 // 8,)),
        ("background_mask", "u1", (_MASK_SIDE**2 // 8,)),  # empty without an object mask
        ("evidence", "<f2", (7,)),  # the appearance within those two masks
        ("background", "<f2", (7,)),
        *((name, "<f2", (statistic.column_count,)) for name, statistic in STATISTICS.items()),
    ]
)


class Descriptors:
    """The descriptors of N images. `descriptors[field]` is one header field of all of them."""

    def __init__(self, packed: Sequence[bytes]) -> None:
        self._packed = packed
        self._headers = np.frombuffer(b"".join(row[: _HEADER.itemsize] for row in packed), _HEADER)

    def __len__(self) -> int:
        return len(self._headers)

    def __getitem__(self, field: str) -> np.ndarray:
        return self._headers[field]

    def decode_previews(self, indices: Sequence[int]) -> Tensor:
        """Return (len(indices), 3, 128, 128) the model's inputs as pixels."""
        files = (self._packed[index][_HEADER.itemsize :] for index in indices)
        levels = np.stack(list(map(imagecodecs.jpeg8_decode, files)))
        return torch.from_numpy(levels.transpose(0, 3, 1, 2).astype(np.float32, "C")).div_(255)

    def decode_mask(self, field: str, index: int) -> Tensor:
        """Return (48, 48) the "evidence_mask" or "background_mask" of one image."""
        bits = np.unpackbits(self._headers[field][index])
        return torch.from_numpy(bits).view(_MASK_SIDE, _MASK_SIDE).float()


def crop_source_tile(image: Image.Image) -> Tensor:
    """Crop the centre of an image that has not been resized, aligned with JPEG's blocks.

    Args:
        image: The decoded image, before the model's transform.

    Returns:
        A uint8 tensor (3, 64, 64). A smaller image is repeated to fill it.
    """
    left, top = map(_get_tile_start, image.size)
    box = (left, top, min(left + TILE_SIDE, image.width), min(top + TILE_SIDE, image.height))
    levels = torch.from_numpy(np.array(image.crop(box).convert("RGB")))
    return crop_tiles(levels.permute(2, 0, 1))


def crop_tiles(images: Tensor) -> Tensor:
    """Crop the same tile as `crop_source_tile` from tensors (..., H, W)."""
    top, left = map(_get_tile_start, images.shape[-2:])
    tiles = images[..., top : top + TILE_SIDE, left : left + TILE_SIDE]
    repeat_counts = [ceil(TILE_SIDE / length) for length in tiles.shape[-2:]]
    return tiles.tile(repeat_counts)[..., :TILE_SIDE, :TILE_SIDE].contiguous()


def estimate_normalisation(inputs: Tensor, input_axes: str = "CHW") -> Normalisation:
    """Estimate an unknown normalisation from the range of some inputs.

    Args:
        inputs: (N, ...) inputs of the model.
        input_axes: The axes of one input.

    Returns:
        The identity if all values lie from 0 to 1, and else the normalisation under which each
        channel runs from black to white.
    """
    channels = move_channels_first(inputs.cpu().float(), input_axes).transpose(0, 1).flatten(1)
    low, high = channels.aminmax(dim=1)
    if low.min() >= 0 and high.max() <= 1:
        return Normalisation((0.0,), (1.0,))
    span = torch.where(high > low, high - low, 1)
    return Normalisation(tuple((-low / span).tolist()), tuple((1 / span).tolist()))


@torch.no_grad()
@use_cpu_by_default()
def describe_batch(
    inputs: Tensor,
    heatmaps: Tensor,
    outputs: Tensor,
    output_spec: OutputSpec,
    normalisation: Normalisation,
    *,
    input_axes: str = "CHW",
    targets: Tensor | None = None,
    source_tiles: Tensor | None = None,
    object_masks: Sequence[Tensor | None] | None = None,
    crop_boxes: Sequence[Box | None] | None = None,
) -> list[bytes]:
    """Compute each image's descriptor on the device of `inputs`, without calling the model.

    Args:
        inputs: (N, ...) the model's inputs.
        heatmaps: (N, h, w) their smoothed heatmaps, at any resolution.
        outputs: (N, outputs) as the model returns them.
        output_spec: The meaning of `outputs`.
        normalisation: The map from pixels to `inputs`.
        input_axes: The axes of one input.
        targets: (N,) the classes that `heatmaps` explain, if not the predicted ones.
        source_tiles: (N, 3, 64, 64) from `crop_source_tile`. By default, crops of `inputs`.
        object_masks: For each image, None or a mask (H, W) of the object in the model's input.
        crop_boxes: For each image, None or the box of the model's input in the source image.

    Returns:
        At most 6,000 bytes per image, or empty bytes if an input is not a two-dimensional image.
    """
    if input_axes.replace("C", "") != "HW" or inputs.ndim != len(input_axes) + 1:
        return [b""] * len(inputs)
    output, prediction = output_spec.expand_binary(outputs.float()).max(1)
    fields = {
        "target": prediction if targets is None else targets,
        "prediction": prediction,
        "output": output,
        "crop": torch.tensor([box or FULL_IMAGE_BOX for box in crop_boxes or [None] * len(inputs)]),
    }
    batch = create_image_batch(move_channels_first(inputs, input_axes), normalisation, source_tiles)
    fields |= _describe_evidence(batch, heatmaps.to(batch.previews))
    if object_masks is not None:
        fields |= _describe_background(batch, object_masks)
    return pack_descriptors(batch, fields)


def create_image_batch(
    inputs: Tensor, normalisation: Normalisation, source_tiles: Tensor | None
) -> ImageBatch:
    """Create the previews and tiles of the model's inputs (N, C, H, W)."""

    def convert_to_rgb(values: Tensor) -> Tensor:
        return match_channels(normalisation.restore_pixels(values).nan_to_num_(0).clamp_(0, 1), 3)

    inputs = inputs.float()
    previews = convert_to_rgb(resize_batch(inputs, PREVIEW_SIDE))
    if source_tiles is None:
        return ImageBatch(previews, convert_to_rgb(crop_tiles(inputs)))
    return ImageBatch(previews, source_tiles.to(inputs.device) / 255)


def pack_descriptors(batch: ImageBatch, fields: dict[str, Tensor]) -> list[bytes]:
    """Pack the statistics and previews of `batch` with the header `fields`. Others are 0."""
    fields = fields | {name: statistic.measure(batch) for name, statistic in STATISTICS.items()}
    headers = np.zeros(len(batch.previews), _HEADER)
    for name, tensor in fields.items():
        values = tensor.cpu().numpy()
        is_mask = tensor.dtype == torch.bool
        headers[name] = np.packbits(values.reshape(len(values), -1), axis=1) if is_mask else values
    previews = quantise_image(batch.previews).numpy().transpose(0, 2, 3, 1).copy()
    return [
        header.tobytes() + _encode_preview(preview)
        for header, preview in zip(headers, previews, strict=True)
    ]


def _get_tile_start(length: int) -> int:
    return max(length - TILE_SIDE, 0) // 32 * 16


def _describe_evidence(batch: ImageBatch, heatmaps: Tensor) -> dict[str, Tensor]:
    maps = resize_batch(heatmaps[:, None].nan_to_num(0), _MASK_SIDE)
    values = maps.flatten(1)
    thresholds = values.topk(round(_EVIDENCE_AREA * _MASK_SIDE**2)).values[:, -1:]
    # Strictly above, so that a flat heatmap has an empty mask.
    masks = dilate_mask((values > thresholds.clamp(min=0)).view_as(maps[:, 0]), 1)
    positive = values.clamp(min=0)
    peaks = F.avg_pool2d(maps, _PEAK_WIDTH, 1, _PEAK_WIDTH // 2).flatten(1).argmax(1)
    return {
        "peak": (torch.stack([peaks % _MASK_SIDE, peaks // _MASK_SIDE], 1) + 0.5) / _MASK_SIDE,
        "concentration": (positive * masks.flatten(1)).sum(1) / positive.sum(1).clamp(min=1e-30),
        "evidence_mask": masks > 0,
        "evidence": batch.measure_region(masks),
    }


def _describe_background(batch: ImageBatch, masks: Sequence[Tensor | None]) -> dict[str, Tensor]:
    objects = torch.ones(len(masks), _MASK_SIDE, _MASK_SIDE)
    for index, mask in enumerate(masks):  # they may differ in size
        if mask is not None and mask.any():
            objects[index] = F.adaptive_avg_pool2d(mask[None].cpu().float(), _MASK_SIDE)[0]
    backgrounds = objects < 0.5
    return {"background_mask": backgrounds, "background": batch.measure_region(backgrounds)}


def _encode_preview(levels: np.ndarray) -> bytes:
    for quality in _JPEG_QUALITIES:
        file = imagecodecs.jpeg8_encode(levels, quality, subsampling="420")
        if len(file) <= MAX_DESCRIPTOR_SIZE - _HEADER.itemsize:
            break
    return bytes(file)
