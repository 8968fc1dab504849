"""Whether an input is an image, and which of its axes is what.

Axes are named by one letter each, without the batch axis: C for channels, T for the frames of a
video or the tiles of a bag, D for depth, H and W. Other inputs have F for each axis.
"""

import re
from collections.abc import Sequence

from torch import Tensor

from deepshap.core.errors import DeepShapError, format_option

Axes = str | Sequence[str | None] | None  # for several model arguments, one name each

_MAX_INFERRED_CHANNELS = 4  # a longer axis holds channels only if it is named so
_COLOUR_CHANNEL_COUNTS = (1, 3)
_MIN_IMAGE_SIDE = 8  # of an image without a channel axis; a thinner input is a signal
_SPATIAL_AXES = re.compile("[TD]?HW|HWD")


def check_axes(axes: Axes, batch: Sequence[Tensor]) -> tuple[str | None, ...] | None:
    """Validate the `axes` option, and return a name or None for each argument in `batch`."""
    if axes is None:
        return None
    names = list(axes) if isinstance(axes, list | tuple) else [axes]
    if isinstance(axes, str):  # one name applies to every argument with that number of axes
        matches = [_strip_batch_axis(axes, part.ndim - 1) is not None for part in batch]
        names = [axes if match or not any(matches) else None for match in matches]
    if len(names) != len(batch):
        raise DeepShapError(
            f"axes has {len(names)} names for {len(batch)} model arguments. Give each a name such "
            'as "CHW", or None.'
        )
    return tuple(
        None if name is None else _parse_axes(name, tuple(part.shape[1:]))
        for name, part in zip(names, batch, strict=True)
    )


def is_image(shape: Sequence[int], named_axes: str | None = None) -> bool:
    """Return whether one input of this `shape` is an image, a volume or a series of frames."""
    if named_axes is not None:
        return "H" in named_axes
    return len(shape) in (3, 4) or (len(shape) == 2 and min(shape) >= _MIN_IMAGE_SIDE)


def infer_axes(shape: Sequence[int], named_axes: str | None = None) -> str:
    """Return `named_axes`, or infer one input's axes; an ambiguous `shape` is a DeepShapError."""
    if named_axes is not None:
        return named_axes
    if not is_image(shape):
        return "F" * len(shape)
    if len(shape) < 4:
        return "HW" if len(shape) == 2 else "HWC" if has_channels_last(shape) else "CHW"
    first, second, _, last = shape
    if has_channels_last(shape[1:]) and (
        first > _MAX_INFERRED_CHANNELS or (first > 1 and last == 3)
    ):
        return "THWC" if last == 3 else "DHWC"
    if second in _COLOUR_CHANNEL_COUNTS and first not in _COLOUR_CHANNEL_COUNTS:
        return "TCHW"
    if first <= _MAX_INFERRED_CHANNELS < second or (
        first in _COLOUR_CHANNEL_COUNTS and second not in _COLOUR_CHANNEL_COUNTS
    ):
        return "CDHW"
    raise DeepShapError(
        f"an input of shape {tuple(shape)} may be frames or a volume. Name its axes: "
        f"{format_option('axes', 'TCHW')} or {format_option('axes', 'CTHW')} for frames or tiles, "
        f"and {format_option('axes', 'CDHW')} for a volume."
    )


def has_channels_last(shape: Sequence[int]) -> bool:
    """Return whether the last axis of one image's or volume's `shape` holds its channels."""
    return len(shape) > 2 and shape[-1] in (1, 3, 4) and min(shape[:-1]) > _MAX_INFERRED_CHANNELS


def move_channels_first(images: Tensor, axes: str) -> Tensor:
    """Return a view (..., C, *spatial) of `images` that end in `axes`. Frames count as spatial."""
    if "C" not in axes:
        return images.unsqueeze(-len(axes) - 1)
    return images.movedim(axes.index("C") - len(axes), -len(axes))


def restore_channel_axis(images: Tensor, axes: str) -> Tensor:
    """Invert `move_channels_first`."""
    if "C" not in axes:
        return images.squeeze(-len(axes) - 1)
    return images.movedim(-len(axes), axes.index("C") - len(axes))


def _parse_axes(value: object, shape: tuple[int, ...]) -> str:
    name = _strip_batch_axis(value, len(shape)) if isinstance(value, str) else None
    if name is None or (name.strip("F") and not _SPATIAL_AXES.fullmatch(name.replace("C", "", 1))):
        raise DeepShapError(
            f"{format_option('axes', value)} does not describe an input of shape {shape}. Name "
            'each axis, as in "TCHW": C for channels, T for frames or D for depth, then H and W; '
            "or F for all."
        )
    return name


def _strip_batch_axis(name: str, count: int) -> str | None:
    """Remove a leading N or B from `name`, and return it if it names `count` axes."""
    name = re.sub("^[NB]", "", name.upper())
    return name if len(name) == count else None
