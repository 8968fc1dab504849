"""Measuring the normalisation and the crop of a transform by running it on synthetic images."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from PIL import Image
from torch import Tensor

from deepshap.core.errors import DeepShapError
from deepshap.core.explanation.thumbnail import Box
from deepshap.core.normalisation import Normalisation
from deepshap.io.decoded_image import DecodedImage
from deepshap.preprocessing.resize_crop import ResizeCropNormalize

ImageFunction = Callable[[DecodedImage], Tensor]  # returns (C, H, W)

PROBE_SIZE = (512, 512)
PIXEL_TOLERANCE = 0.02  # as a fraction of the range from black to white
GREY_LEVEL = 1 / 255
# Small, large, wide and tall images. Their odd sides expose differences in rounding.
_VALIDATION_SIZES = ((499, 334), (335, 497), (97, 64), (803, 200), (200, 803), (901, 1203))
_MIN_VALIDATED_SIDE, _MAX_VALIDATED_SIDE, _MAX_VALIDATED_ASPECT_RATIO = 64, 1203, 4
_CROP_TOLERANCE = 0.004  # as a fraction of the image, or of the padded image


def is_bgr(transform: ImageFunction) -> bool:
    """Return whether the first output channel of an RGB `transform` is blue.

    The probe is a red spot on blue, because per-image standardisation erases a uniform colour.
    """
    image, middle = Image.new("RGB", PROBE_SIZE, "blue"), PROBE_SIZE[0] // 2
    image.paste("red", (middle - 16, middle - 16, middle + 16, middle + 16))
    output = transform(DecodedImage((image,))).double()
    first, _, last = _get_centre_pixel(output) - output.mean((1, 2))
    return bool(first < 0 < last)


def measure_normalisation(transform: ImageFunction, bgr: bool) -> Normalisation | None:
    """Return the normalisation of `transform`, or None if it is not linear on uniform greys."""
    black, grey, white = (
        _get_centre_pixel(transform(DecodedImage((Image.new("L", PROBE_SIZE, level),)))).double()
        for level in (0, 51, 255)
    )
    std = 1 / (white - black)
    if not ((((grey - black) * std - 51 / 255).abs() < 1e-3) & (std > 0)).all():
        return None
    # Six digits are the precision of float32, and restore the numbers that the user typed.
    rows = (tuple(float(f"{value:.6g}") + 0 for value in row) for row in (-black * std, std))
    return Normalisation(next(rows), next(rows), bgr)


def measure_crop(
    transform: ImageFunction, normalisation: Normalisation, size: tuple[int, int]
) -> Box | None:
    """Return where the output of `transform` lies in an image of `size` (width, height).

    On a ramp from black to white, the brightness of an output pixel is its position in the image.

    Returns:
        A box in fractions of the image, which extends beyond 0 and 1 where `transform` pads; or
        None if `transform` does more than crop, pad and scale.
    """
    spans = []
    for is_horizontal in (True, False):
        output = transform(_create_ramp(size, is_horizontal))
        pixels = normalisation.restore_pixels(output[None])[0, 0].float().numpy()
        lines = pixels if is_horizontal else pixels.T
        contrasts = np.ptp(lines, axis=1)  # zero for a line that lies in constant padding
        candidates = np.flatnonzero(contrasts >= contrasts.max() / 2)
        if not len(candidates) or not (span := _fit_ramp(lines[candidates[len(candidates) // 2]])):
            return None
        spans.append(span)
    (left, right), (top, bottom) = spans
    return left, top, right, bottom


def find_equivalent_steps(
    transform: ImageFunction, normalisation: Normalisation, output_shape: tuple[int, ...]
) -> ResizeCropNormalize | None:
    """Return built-in steps with the crop of `transform` on images of several sizes, if any.

    They give the crop of every size that `is_validated_size` accepts, without a measurement.
    `output_shape` is the shape (C, H, W) that `transform` returns for `PROBE_SIZE`.
    """
    if (crop := measure_crop(transform, normalisation, PROBE_SIZE)) is None:
        return None
    left, top, right, bottom = crop
    resize = round(output_shape[1] / (bottom - top)), round(output_shape[2] / (right - left))
    candidates = [
        ResizeCropNormalize(output_shape, normalisation, resize, mode, "bilinear")
        for mode in ("squash", "center", "border")
    ]
    with suppress(DeepShapError):  # a transform need not accept every size
        for size in _VALIDATION_SIZES:
            crop = measure_crop(transform, normalisation, size)
            candidates = [
                steps for steps in candidates if crop and _is_close(steps.locate_crop(size), crop)
            ]
            if not candidates:
                return None
        return candidates[0]
    return None


def is_validated_size(size: tuple[int, int]) -> bool:
    """Return whether `size` lies between the sizes that `find_equivalent_steps` tests."""
    max_side = min(_MAX_VALIDATED_SIDE, _MAX_VALIDATED_ASPECT_RATIO * min(size))
    return min(size) >= _MIN_VALIDATED_SIDE and max(size) <= max_side


def _is_close(first: Box, second: Box) -> bool:
    extent = max(1, first[2] - first[0], first[3] - first[1])
    return np.allclose(first, second, rtol=0, atol=_CROP_TOLERANCE * extent)


def _fit_ramp(line: np.ndarray) -> tuple[float, float] | None:
    """Return the values that the linear part of `line` reaches at the two ends of `line`."""
    positions = (np.arange(len(line)) + 0.5) / len(line)
    # Medians over the rising part give a first estimate that padding cannot disturb.
    lag = max(1, len(line) // 16)
    rises = line[lag:] - line[:-lag]
    if not len(rising := np.flatnonzero(rises > GREY_LEVEL / 100)):
        return None
    slope = np.median(rises[rising]) * len(line) / lag
    start = np.median(line[rising] - slope * positions[rising])
    is_used = abs(start + slope * positions - line) < PIXEL_TOLERANCE
    for _ in range(2):
        # Resampling filters bend the ramp at the ends of the line and of the image.
        estimate, margin = start + slope * positions, max(0.02, 2 * slope / len(line))
        is_interior = (abs(positions - 0.5) < 0.4) & (abs(estimate - 0.5) < 0.5 - margin)
        if (is_used := is_used & is_interior).sum() < 2:
            return None
        slope, start = np.polyfit(positions[is_used], line[is_used], 1).tolist()
        errors = abs(start + slope * positions - line)[is_interior]
        is_used = np.ones_like(is_used)
    if not slope > 0 or errors.max() > PIXEL_TOLERANCE:
        return None
    # An edge within the rounding of the ramp, or half a pixel outside, is the image's own edge.
    end, overshoot = start + slope, GREY_LEVEL + slope / len(line) / 2
    start = 0.0 if -overshoot < start < GREY_LEVEL else start
    end = 1.0 if -overshoot < 1 - end < GREY_LEVEL else end
    return (start, end) if start < end else None


def _create_ramp(size: tuple[int, int], is_horizontal: bool) -> DecodedImage:
    length = size[0 if is_horizontal else 1]
    line = (255 * (np.arange(length) + 0.5) / length).round().astype(np.uint8)
    image = Image.fromarray(line[None] if is_horizontal else line[:, None])
    return DecodedImage((image.resize(size, Image.Resampling.NEAREST),))


def _get_centre_pixel(output: Tensor) -> Tensor:
    return output[:, output.shape[1] // 2, output.shape[2] // 2]
