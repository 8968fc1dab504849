"""Two models' explanations of the same images, with their difference and their correlation."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError, format_option
from deepshap.core.explanation import Explanation, Index
from deepshap.core.explanation.thumbnail import Thumbnail
from deepshap.heatmaps.alignment import align_thumbnails, crop_to_overlap
from deepshap.heatmaps.background import get_thumbnail
from deepshap.heatmaps.heatmap import compute_correlation
from deepshap.heatmaps.spatial_attribution import get_spatial_attribution

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.colors import Colormap
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The explanations of the same N images under two models. It is indexed like an Explanation.

    Attributes:
        first: The first model's explanation.
        second: The second model's, with the same number of inputs and targets.

    Raises:
        DeepShapError: If the explanations differ in size or in the unit of their scores.
    """

    first: Explanation
    second: Explanation

    def __post_init__(self) -> None:
        first, second = self.first, self.second
        if first.targets.shape != second.targets.shape:
            raise DeepShapError(
                f"the explanations have {tuple(first.targets.shape)} and "
                f"{tuple(second.targets.shape)} inputs and targets. Explain the same ones in both."
            )
        # Centring shifts a logit but keeps its unit, so it can be compared with a sigmoid's logit.
        if first.score.removeprefix("centred_") != second.score.removeprefix("centred_"):
            raise DeepShapError(
                f"one model is explained in {first.score}, the other in {second.score}, which "
                "share no scale. Make both return the same kind of output, and state it with "
                f"{format_option('returns')}."
            )

    @cached_property
    def difference(self) -> Tensor:
        """(N, T, H, W) the first smoothed heatmap minus the second, where the crops overlap."""
        return torch.sub(*self._aligned_maps)

    @cached_property
    def agreement(self) -> Tensor:
        """(N, T) the correlation of the smoothed heatmaps where the crops overlap, from −1 to 1."""
        return compute_correlation(*self._aligned_maps)

    @cached_property
    def smoothed_maps(self) -> list[Tensor]:
        """Each model's smoothed heatmaps (N, T, H, W), at the size of its own input."""
        maps = [get_spatial_attribution(model).smoothed for model in (self.first, self.second)]
        if any(model_maps.ndim != 4 for model_maps in maps):
            raise DeepShapError("only 2D images are compared. For volumes, use metrics.agreement.")
        return maps

    @cached_property
    def _aligned_maps(self) -> list[Tensor]:
        pairs = [
            crop_to_overlap(
                [maps[index] for maps in self.smoothed_maps], self.get_thumbnails(index)
            )
            for index in range(len(self))
        ]
        return [torch.stack(maps) for maps in zip(*pairs, strict=True)]

    def get_thumbnails(self, index: int) -> list[Thumbnail]:
        """Return input `index` with the first model's crop, the second's and their overlap."""
        arguments = (
            model.argument(model.image_arguments[0]) for model in (self.first, self.second)
        )
        return align_thumbnails(*(get_thumbnail(argument[index]) for argument in arguments))

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, index: Index | tuple[Index, Index]) -> "Comparison":
        pair = self.first[index], self.second[index]
        return self if pair == (self.first, self.second) else Comparison(*pair)

    def __iter__(self) -> Iterator["Comparison"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        first, second = (
            model.settings.get("model", "model") for model in (self.first, self.second)
        )
        inputs, targets = self.first.targets.shape
        return f"<Comparison of {first} and {second} on {inputs} inputs and {targets} targets>"

    def _repr_png_(self) -> bytes:
        from deepshap.plot import sheet

        return sheet(self).to_png()

    def plot(
        self,
        view: str | None = None,
        *,
        ax: "Axes | None" = None,
        vmax: float | None = None,
        cmap: "str | Colormap | None" = None,
        alpha: float | None = None,
    ) -> "Figure":
        """Draw both heatmaps and their difference on one colour scale.

        Args:
            view: "smooth" (the default), "raw" or "regions".
            ax: The Matplotlib Axes to draw on. By default a new figure is created.
            vmax: The value at the ends of the colour scale, in the legend's unit.
            cmap: A Matplotlib colormap or its name.
            alpha: The heatmaps' opacity, from 0 to 1.

        Returns:
            The Matplotlib figure.
        """
        from deepshap.plot import HeatmapStyle
        from deepshap.plot.render.matplotlib import draw_comparison

        return draw_comparison(self, view, HeatmapStyle(vmax, cmap, alpha), ax)
