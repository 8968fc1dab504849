"""Which pixels a mask marks, however it was saved."""

import numpy as np
from PIL import Image, ImageOps

from deepshap.core.errors import DeepShapError

_JPEG_NOISE = 8  # grey levels
_VOID_VALUE = 255  # Pascal VOC's value for the unlabelled outline of an object
_VOID_COLOUR = (224, 224, 192)  # the same, in its palette
_MAX_CLASS_BESIDE_VOID = 40  # VOC has 20 classes, and Cityscapes' ids end at 33
_MAX_CLASS_INDEX = 182  # of COCO-Stuff
_MAX_LABEL_LEVEL_COUNT = 16  # a soft mask has more distinct values


def decode_mask(image: Image.Image, name: object) -> np.ndarray:
    """Return the pixels that a mask image marks, as a bool array (height, width).

    The background is what is transparent or, if nothing is, black. Grey levels follow
    `decode_mask_array`.

    Args:
        image: The mask. Its EXIF orientation is applied.
        name: What to call it in an error.

    Raises:
        DeepShapError: If the background cannot be told from the object.
    """
    is_lossy = image.format == "JPEG"
    image = ImageOps.exif_transpose(image)
    if image.mode == "P":
        return _decode_palette_mask(image, name)
    values = np.atleast_3d(np.asarray(image))
    if image.mode in ("RGBA", "LA"):
        values, alpha = values[..., :-1], values[..., -1]
        if alpha.min() == 0:
            return alpha > alpha.max() // 2
    if is_lossy:
        return values.max(-1) > max(values.max() // 2, _JPEG_NOISE)
    if (values == values[..., :1]).all():
        return decode_mask_array(values[..., 0], name)
    is_coloured = values.any(-1)
    if is_coloured.all() and (values != values[0, 0]).any():
        raise _create_background_error(name)
    return is_coloured & (values[..., :3] != _VOID_COLOUR).any(-1)


def _decode_palette_mask(image: Image.Image, name: object) -> np.ndarray:
    indices, colours = np.asarray(image), np.asarray(image.convert("RGBA"))
    is_transparent = colours[..., 3] == 0
    is_background = is_transparent if is_transparent.any() else ~colours[..., :3].any(-1)
    is_grey = (colours[..., :3] == colours[..., :1]).all() and not is_transparent.any()
    # The colours decide, since an optimiser may reorder the palette, unless they single out no
    # background. The indices are then class indices.
    if is_background.all() or not is_background.any():
        return decode_mask_array(indices, name)
    if is_grey:
        return decode_mask_array(colours[..., 0], name)
    levels = np.unique(indices)
    is_void = (colours[..., :3] == _VOID_COLOUR).all(-1) | (
        (indices == _VOID_VALUE) & _has_void(levels)
    )
    return ~(is_background | is_void)


def decode_mask_array(values: np.ndarray, name: object) -> np.ndarray:
    """Return the elements that a mask array marks, as a bool array of the same shape.

    Floats from 0 to 1 and 8-bit soft masks are inside from half of their range. In a binary mask
    or a map of class indices, every value but 0 is inside, except Pascal VOC's void value 255.

    Args:
        values: A bool, integer or floating-point array of any shape.
        name: What to call it in an error.

    Raises:
        DeepShapError: If the values have no background, as in a trimap, or are ambiguous.
    """
    if values.dtype == bool or values.size == 0:
        return values.astype(bool)
    is_float = values.dtype.kind == "f" and values.min() < 1
    if is_float and (values.max() <= 1 or (values % 1).any()):
        return values >= (0.5 if values.max() < 128 else 127.5)
    is_8_bit = values.dtype == np.uint8
    levels = np.flatnonzero(np.bincount(values.ravel())) if is_8_bit else np.unique(values)
    foreground = levels[levels > 0]
    if len(foreground) > 1 and not _has_void(levels) and foreground[-1] in range(128, 256):
        has_many_levels = len(levels) > _MAX_LABEL_LEVEL_COUNT
        if _is_soft(levels) and not (has_many_levels and _has_label_regions(values)):
            return values >= 128
        if foreground[0] < 128 or foreground[-1] == 255:
            listed = ", ".join(f"{level:g}" for level in levels)
            listed = f"{levels[0]:g} to {levels[-1]:g}" if has_many_levels else listed
            raise DeepShapError(
                f"{name} has the values {listed}, which may be classes or probabilities. "
                "Make the object 255 and the background 0."
            )
    if len(levels) > 1 and levels[0] > 0:
        raise _create_background_error(name)
    return (values > 0) & ((values != _VOID_VALUE) | (not _has_void(levels)))


def _is_soft(levels: np.ndarray) -> bool:
    """Whether the sorted distinct `levels` are many, too high for classes, or fractions of 255.

    Other levels beside 255 may be class indices beside the void value, as in COCO-Stuff.
    """
    if len(levels) > _MAX_LABEL_LEVEL_COUNT or (
        levels[-1] == 255 and levels[-2] > _MAX_CLASS_INDEX
    ):
        return True
    multiples = levels / 255 * np.arange(2, 6)[:, None]
    is_fraction = (abs(multiples - multiples.round()) < 0.02).all(1).any()
    return bool(levels[0] == 0 and levels[-1] == 255 and is_fraction)


def _has_label_regions(values: np.ndarray) -> bool:
    """Whether most changes of level along a row are steps between flat runs, as in a label map.

    A soft mask changes from pixel to pixel or, where it is flat, by one level at a time. Steps
    between 0 and 255 are not counted, since they occur in both kinds.
    """
    differences = np.abs(np.diff(np.atleast_1d(values).astype(np.float32)))
    before, current, after = differences[..., :-2], differences[..., 1:-1], differences[..., 2:]
    is_change = (current > 0) & (current < 255)
    is_step = is_change & (current > 1) & (before == 0) & (after == 0)
    return bool(2 * is_step.sum() > is_change.sum())


def _has_void(levels: np.ndarray) -> bool:
    """Whether the sorted distinct `levels` are small class indices and the void value."""
    return (
        len(levels) > 1 and levels[-1] == _VOID_VALUE and 0 < levels[-2] <= _MAX_CLASS_BESIDE_VOID
    )


def _create_background_error(name: object) -> DeepShapError:
    return DeepShapError(
        f"{name} has no pixel of value 0, so its background is unknown. Make the background 0; "
        "for an Oxford-IIIT Pet trimap, use `trimap != 2`."
    )
