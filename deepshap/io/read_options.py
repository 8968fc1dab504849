"""The user's options for files that do not state their value range, bands or slice."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np

from deepshap.core.errors import DeepShapError, format_option

_MIN_16_BIT_PEAK = 2**14  # data that stays below this may have 10, 12 or 14 bits


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading files. An 8-bit image needs none of them.

    Args:
        white: The stored value that is white, in files of more than 8 bits.
        window: The centre and width of the grey range, or "minmax" for each image's own range.
        bands: The indices of a multispectral file's red, green and blue bands, or of one band.
        slice: The index of the slice of a volume that a 2-d model receives, or "middle".

    Raises:
        DeepShapError: If a value is invalid, or both `white` and `window` are set.
    """

    white: float | None = None
    window: Sequence[float] | Literal["minmax"] | None = None
    bands: Sequence[int] | None = None
    slice: int | Literal["middle"] | None = None

    def __post_init__(self) -> None:
        if self.white is not None:
            white = _parse_numbers(self.white, "iuf")
            if len(white) != 1 or white[0] <= 0:
                raise self._create_error("white", "one number above 0", 4095)
            object.__setattr__(self, "white", white[0])
        if self.window is not None and str(self.window) != "minmax":
            window = _parse_numbers(self.window, "iuf")
            if len(window) != 2 or window[1] <= 0:
                expected = '"minmax", or a centre and a width above 0'
                raise self._create_error("window", expected, (40, 400))
            object.__setattr__(self, "window", window)
        if self.bands is not None:
            bands = _parse_numbers(self.bands, "iu")
            if len(bands) not in (1, 3) or min(bands) < 0:
                raise self._create_error("bands", "one or three indices from 0", (3, 2, 1))
            object.__setattr__(self, "bands", bands)
        if not (isinstance(self.slice, Integral | None) or str(self.slice) == "middle"):
            raise self._create_error("slice", '"middle" or an integer', 40)
        if self.white and self.window:
            raise DeepShapError(
                f"both {format_option('white')} and {format_option('window')} set the value that "
                "is white. Pass only one."
            )

    def format_phrases(self) -> list[str]:
        """Return one phrase, such as "window 40 400", for each option that is set."""
        return [
            " ".join([name, *(str(number).removesuffix(".0") for number in np.ravel(value))])
            for name, value in vars(self).items()
            if value is not None
        ]

    @property
    def has_range(self) -> bool:
        """Whether the user has set which values are black and white."""
        return bool(self.white or self.window)

    def scale_values(self, values: np.ndarray, file_white: float | None = None) -> np.ndarray:
        """Scale stored values to float32 pixels, with black at 0 and white at 1.

        Args:
            values: The stored values, in any shape.
            file_white: The white value that the file states, if any. The options override it.

        Raises:
            DeepShapError: If a value is not finite, or the white value is unknown.
        """
        low, high = float(values.min()), float(values.max())
        if not np.isfinite([low, high]).all():
            raise DeepShapError("it holds NaN or infinity. Replace those values first.")
        if self.window is None:
            user_white = self.white if values.itemsize > 1 else None
            white = user_white or _get_default_white(values.dtype, file_white, low, high)
            return np.divide(values, white, dtype=np.float32)
        if not isinstance(self.window, str):
            centre, width = self.window
            low, high = centre - width / 2, centre + width / 2
        pixels = np.subtract(values, low, dtype=np.float32)
        pixels /= high - low or 1
        return pixels.clip(0, 1, out=pixels)

    def invert_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Invert the result of `scale_values`, for a file whose lowest value is white."""
        return 1 - pixels

    def get_slice_index(self, slice_count: int) -> int:
        """Return the index of the slice that a 2-d model receives.

        Raises:
            DeepShapError: If there are several slices and `slice` is unset or out of range.
        """
        if slice_count == 1 or self.slice == "middle":
            return slice_count // 2
        if self.slice is None or not -slice_count <= int(self.slice) < slice_count:
            raise DeepShapError(
                f"it has {slice_count} slices, and the model takes one. Choose it with "
                f"{format_option('slice', slice_count // 2)} (from 0 to {slice_count - 1}) or "
                f"{format_option('slice', 'middle')}."
            )
        return int(self.slice) % slice_count

    def get_display_bands(self, band_count: int) -> list[int]:
        """Return the indices of the red, green and blue bands, or of the grey band.

        Raises:
            DeepShapError: If `bands` is unset or out of range.
        """
        if self.bands is None or max(self.bands) >= band_count:
            example = tuple(min(band, band_count - 1) for band in (3, 2, 1))
            raise DeepShapError(
                f"it has {band_count} bands or time points. Say which are red, green and blue, "
                f"counting from 0 to {band_count - 1}, as in {format_option('bands', example)}."
            )
        return list(self.bands)

    def _create_error(self, name: str, expected: str, example: object) -> DeepShapError:
        return DeepShapError(
            f"{format_option(name, getattr(self, name))} is invalid. Give {expected}, as in "
            f"{format_option(name, example)}."
        )


def describe_window_remedy() -> str:
    """Return the remedy for a file whose value range is unknown, without a final full stop."""
    return (
        f"Give the centre and width used in training, as in {format_option('window', (40, 400))}, "
        f"or {format_option('window', 'minmax')}"
    )


def _get_default_white(dtype: np.dtype, file_white: float | None, low: float, high: float) -> float:
    """Return `file_white` or the maximum of `dtype`, unless `low` and `high` put that in doubt."""
    # 32-bit integers hardly ever use their range, and Pillow stores 16-bit images in them.
    dtype_white = 1 if dtype.kind in "fb" else min(np.iinfo(dtype).max, 2**16 - 1)
    if not 0 <= low <= high <= (file_white or dtype_white):
        example = format_option("white", int(np.ceil(high)))
        raise DeepShapError(
            f"its values run from {low:g} to {high:g}, so black and white are unknown. "
            + describe_window_remedy()
            + (f", or the value that is white, as in {example}." if low >= 0 else ".")
        )
    if file_white is None and dtype_white > _MIN_16_BIT_PEAK > high > 0:
        bits = next(bits for bits in (8, 10, 12, 14) if high < 2**bits)
        raise DeepShapError(
            f"its {8 * dtype.itemsize}-bit values only reach {high:g}, and it does not say which "
            f"is white. Pass {format_option('white', 2**bits - 1)} if it holds {bits}-bit data, or "
            f"{format_option('white', dtype_white)} if it is dark."
        )
    return file_white or dtype_white


def _parse_numbers(value: Any, dtype_kinds: str) -> tuple[Any, ...]:
    """Return `value` as a tuple of finite numbers, or () if it holds anything else."""
    try:
        numbers = np.ravel(value)
    except ValueError:
        return ()
    if numbers.dtype.kind not in dtype_kinds or not np.isfinite(numbers).all():
        return ()
    return tuple(numbers.astype(float if "f" in dtype_kinds else int).tolist())
