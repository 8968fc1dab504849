"""The one result that every explainer returns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from deepshap.core.axes import Axes, check_axes, infer_axes, is_image, move_channels_first
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation.archive import FilePath, atomic_write
from deepshap.core.explanation.fields import PER_INPUT, PER_REGION, PER_TARGET, as_tuple
from deepshap.core.explanation.serialisation import encode_fields, read_fields
from deepshap.core.explanation.shap_export import create_shap_explanation
from deepshap.core.explanation.thumbnail import Thumbnail
from deepshap.core.normalisation import Normalisation, to_pixels
from deepshap.core.outputs import OutputSpec, Returns

if TYPE_CHECKING:
    import matplotlib.axes
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure

Index = int | slice | Sequence[int] | Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Attributions for N inputs and T targets, as CPU tensors.

    `values` (N, T, *input shape) sum to `outputs − base_values`, in the unit that `score` names.
    `explanation[i]` and `explanation[i, t]` select inputs and targets, and keep both axes.
    """

    values: Tensor | tuple[Tensor, ...]  # (N, T, *input shape); a tuple for several inputs
    targets: Tensor  # (N, T) class indices
    outputs: Tensor  # (N, T) the explained score, from the user's own model
    base_values: Tensor  # (N, T) its mean over the references
    method: str  # a key of METHOD_TITLES
    inputs: Tensor | tuple[Tensor, ...]  # (N, *input shape) as the model saw them
    probabilities: Tensor  # (N, T) of each target; NaN for a model that returns values
    class_probabilities: Tensor  # (N, classes)
    score: str = "logit"  # the unit of values and outputs: a `Score`, or "value"
    against: Tensor | None = None  # (N, T) the class whose score was subtracted
    segments: Tensor | None = None  # (N, *spatial shape) region of each element, from 0
    segment_values: tuple[Tensor, ...] | None = None  # per input, (T, regions)
    std_errors: tuple[Tensor, ...] | None = None  # per input, (T, regions)
    settings: Mapping[str, Any] = field(default_factory=dict)  # JSON that reproduces the result
    labels: Mapping[int, str] = field(default_factory=dict)  # names of the classes that occur
    feature_names: tuple[str, ...] | None = None
    photos: tuple[Thumbnail, ...] | None = None  # per input, of the model's first argument
    normalisation: Normalisation | None = None  # of the images, where it is known
    patch_size: int | None = None  # a vision transformer's, in pixels
    output_spec: OutputSpec = field(default_factory=OutputSpec)
    class_outputs: Tensor | None = None  # (N, classes) what the model returned
    axes: tuple[str | None, ...] | None = None  # per model argument, where named: "TCHW"
    other_photos: Mapping[int, tuple[Thumbnail, ...]] = field(default_factory=dict)  # by argument

    @property
    def totals(self) -> Tensor:
        """(N, T) the sum of each map's values, in float64."""
        flat = (part.reshape(*self.targets.shape, -1) for part in as_tuple(self.values))
        return torch.stack([part.sum(-1, dtype=torch.float64) for part in flat]).sum(0)

    @property
    def net_negative(self) -> Tensor:
        """(N, T) whether a map holds more evidence against its class than for it."""
        rounding = 1e-5 * torch.maximum(self.outputs.abs(), self.base_values.abs())
        return self.totals < -rounding

    @property
    def residual(self) -> Tensor:
        """(N, T) the part of outputs − base_values that the values leave unexplained."""
        return (self.outputs.double() - self.base_values - self.totals).to(self.outputs.dtype)

    @property
    def classes(self) -> int:
        """The number of classes."""
        return self.class_probabilities.shape[1]

    @property
    def returns(self) -> Returns:
        """What the model's outputs are."""
        return self.output_spec.returns

    @property
    def display_values(self) -> Tensor:
        """(N, classes) the probabilities or, where the model has none, its values."""
        if self.output_spec.has_probabilities or self.class_outputs is None:
            return self.class_probabilities
        return self.class_outputs

    @property
    def predictions(self) -> Tensor:
        """(N,) each input's most probable class, whichever targets were explained."""
        return self.display_values.argmax(1)

    @property
    def fallback(self) -> str | None:
        """Why method="auto" could not use Deep SHAP, if it could not."""
        return self.settings.get("fallback")

    @property
    def at_layer(self) -> bool:
        """Whether the values are an inner layer's, and not the inputs'."""
        return "layer" in self.settings

    @property
    def image_arguments(self) -> list[int]:
        """The indices of the model's arguments that are images, volumes or frames."""
        inputs = as_tuple(self.inputs)
        named_axes = self.axes or [None] * len(inputs)
        return [i for i, part in enumerate(inputs) if is_image(part.shape[1:], named_axes[i])]

    @property
    def named_axes(self) -> str | None:
        """The axes of the first argument, if the user named them."""
        return self.axes[0] if self.axes else None

    @property
    def input_axes(self) -> str:
        """The axes of the first argument, such as "CHW": as named, or else inferred."""
        try:
            return infer_axes(as_tuple(self.inputs)[0].shape[1:], self.named_axes)
        except DeepShapError as error:
            raise DeepShapError(f'{error} For a result, call .with_axes("TCHW").') from None

    def get_label(self, index: int | Tensor) -> str:
        """Return the name of the class at `index`, or "class 3" if it has none."""
        return self.labels.get(int(index), f"class {int(index)}")

    def __len__(self) -> int:
        return len(self.targets)

    def __iter__(self) -> Iterator["Explanation"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Index | tuple[Index, Index]) -> "Explanation":
        """Select inputs, as in `e[0]`, or inputs and targets, as in `e[:, 1]`."""
        try:
            rows, columns = (
                torch.arange(size, device="cpu")[selector,].reshape(-1)
                for selector, size in zip(
                    index if isinstance(index, tuple) else (index, slice(None)),
                    self.targets.shape,
                    strict=True,
                )
            )
        except (IndexError, TypeError, ValueError, RuntimeError):
            rows = columns = torch.empty(0)
        if not (len(rows) and len(columns)):
            raise DeepShapError(
                f"{index!r:.60} selects nothing from {len(self)} inputs and "
                f"{self.targets.shape[1]} targets. Index by position: e[input] or e[input, target]."
            )
        if [rows.tolist(), columns.tolist()] == [list(range(n)) for n in self.targets.shape]:
            return self
        changes: dict[str, Any] = {}
        for name, value in self._get_present_fields(PER_TARGET + PER_INPUT):
            field_index = (rows[:, None], columns) if name in PER_TARGET else rows
            selected = tuple(part[field_index] for part in as_tuple(value))
            changes[name] = selected if isinstance(value, tuple) else selected[0]
        for name, value in self._get_present_fields(PER_REGION):
            changes[name] = tuple(value[row][columns] for row in rows)
        if self.photos:
            changes["photos"] = tuple(self.photos[row] for row in rows)
        changes["other_photos"] = {
            argument_index: tuple(thumbnails[row] for row in rows)
            for argument_index, thumbnails in self.other_photos.items()
        }
        return replace(self, **changes)

    def argument(self, index: int) -> "Explanation":
        """Select the model argument at `index`. The other arguments' values become residual."""
        inputs, values = as_tuple(self.inputs), as_tuple(self.values)
        if index not in range(len(inputs)):
            raise DeepShapError(f"the argument is {index!r}. Use 0 to {len(inputs) - 1}.")
        if len(inputs) == 1:
            return self
        has_regions = [index] == self.image_arguments[:1]
        cleared_fields: dict[str, Any] = dict.fromkeys(
            () if has_regions else ("segments", *PER_REGION)
        )
        return replace(
            self,
            **cleared_fields,
            inputs=inputs[index],
            values=self.values if self.at_layer else values[index],
            axes=self.axes and (self.axes[index],),
            photos=self.other_photos.get(index) if index else self.photos,
            other_photos={},
        )

    def with_axes(self, axes: Axes) -> "Explanation":
        """Return this explanation with its inputs' `axes` named, such as "TCHW"."""
        return self if axes is None else replace(self, axes=check_axes(axes, as_tuple(self.inputs)))

    def __repr__(self) -> str:
        shapes = ", ".join(str(tuple(part.shape)) for part in as_tuple(self.values))
        names = [self.get_label(target).split(",")[0][:24] for target in self.targets.flatten()[:3]]
        ellipsis = " | ..." if self.targets.numel() > 3 else ""
        return (
            f"<Explanation {self.method}, values {shapes}, of {' | '.join(names)}{ellipsis}; "
            f"residual {self.residual.abs().max():.1e}>"
        )

    def plot(
        self,
        view: str | None = None,
        *,
        ax: "matplotlib.axes.Axes | None" = None,
        at: Sequence[int] | None = None,
        axes: Axes = None,
        bands: Sequence[int] | None = None,
        vmax: float | None = None,
        cmap: "str | Colormap | None" = None,
        alpha: float | None = None,
    ) -> "Figure":
        """Draw the values and return the matplotlib figure.

        Args:
            view: "smooth", "raw" or "regions" for images; "bar" or "waterfall" for their regions
                and for vectors.
            ax: Matplotlib axes to draw the heatmaps in.
            at: The voxel through which a volume is sliced. The default is the strongest one.
            axes: The inputs' axes, such as "TCHW", if their shape is ambiguous.
            bands: The channels to show as red, green and blue, or the one to show as grey.
            vmax: The value at the ends of the colour scale, in the legend's unit. By default each
                figure has its own.
            cmap: A Matplotlib colormap or its name.
            alpha: The heatmap's opacity, from 0 to 1.

        Raises:
            DeepShapError: If an argument is invalid, or does not apply to these values.
        """
        from deepshap.plot import HeatmapStyle
        from deepshap.plot.render.matplotlib import draw_explanation

        style = HeatmapStyle(vmax, cmap, alpha)
        return draw_explanation(self.with_axes(axes), view, style, ax=ax, at=at, bands=bands)

    def _repr_png_(self) -> bytes | None:
        with suppress(DeepShapError):  # such as for ambiguous axes; the notebook shows the repr
            return self.plot()._repr_png_()  # type: ignore[attr-defined]
        return None

    def compute_pixels(self) -> Tensor:
        """Return the inputs (N, C, ...) in [0, 1]: unnormalised, or else scaled to their range."""
        images, normalisation = as_tuple(self.inputs)[0], self.normalisation
        if "H" in (axes := self.input_axes):
            images = move_channels_first(images, axes)
        is_applicable = normalisation and len(normalisation.mean) in (1, images.shape[1])
        return to_pixels(images, normalisation if is_applicable else None)

    def to_shap(self) -> Any:
        """Convert to a `shap.Explanation`, or to a list of them for several model arguments.

        Targets come last, and a single target has no axis. Images are (N, H, W, C), in [0, 1].

        Raises:
            DeepShapError: If shap is not installed, or the values are an inner layer's.
        """
        if self.at_layer:
            raise DeepShapError("shap's plots need values at the inputs. Leave layer= out.")
        if isinstance(self.values, tuple):
            return [self.argument(index).to_shap() for index in range(len(self.values))]
        values, (data,) = self.values, as_tuple(self.inputs)
        if data.ndim == 4 and data.shape[1] in (1, 3):
            values, data = values.movedim(2, -1), self.compute_pixels().movedim(1, -1)
        names = [[self.get_label(target) for target in row] for row in self.targets]
        return create_shap_explanation(values, self.base_values, data, names, self.feature_names)

    def save(self, path: FilePath) -> None:
        """Write a .npz file, atomically, that `deepshap.load` reads in every later release.

        Raises:
            DeepShapError: If `path` cannot be written. An existing file is then unchanged.
        """
        data = self.to_bytes()
        with atomic_write(path) as file:
            file.write(data)

    def to_bytes(self) -> bytes:
        """Return the contents of the file that `save` writes."""
        return encode_fields(vars(self))

    def _get_present_fields(self, names: Sequence[str]) -> list[tuple[str, Any]]:
        return [(name, getattr(self, name)) for name in names if getattr(self, name) is not None]


def load(path: FilePath) -> Explanation:
    """Read the .npz file at `path` that `Explanation.save` wrote. Nothing in it is executed.

    Raises:
        DeepShapError: If the file is missing, damaged, or in a newer format.
    """
    return Explanation(**read_fields(path))
