"""Deletion and insertion curves, which test whether a heatmap marks what the model uses."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from deepshap.core.axes import check_axes, restore_channel_axis
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation import Explanation
from deepshap.core.outputs import OutputSpec, Returns, resolve_outputs
from deepshap.core.targets import Targets, TargetSpec, resolve_targets
from deepshap.heatmaps.smoothing import SMOOTHING_WIDTH, smooth_heatmaps
from deepshap.metrics.fills import Fill, create_fill
from deepshap.metrics.input_maps import resolve_input_axes, to_input_maps, to_single_tensor
from deepshap.metrics.model_runner import create_runner
from deepshap.models.loader import resolve_classifier
from deepshap.runtime.batch_dependence import isolate_dependent_rows
from deepshap.runtime.device import use_cpu_by_default
from deepshap.runtime.runner import ModelRunner, Output

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_STEPS = 10_000


@dataclass(frozen=True, eq=False)
class Curves:
    """The target's probability as the highest-ranked pixels are removed, or alone are kept.

    For a model that returns values, the curves hold those values.

    Attributes:
        fractions: (steps + 1,) the fraction of the pixels, from 0 to 1.
        deletion: (N, T, steps + 1), which falls quickly for a faithful heatmap.
        insertion: (N, T, steps + 1), which rises quickly for a faithful heatmap.
        output_spec: The meaning of the model's outputs.
    """

    fractions: Tensor
    deletion: Tensor
    insertion: Tensor
    output_spec: OutputSpec = field(default_factory=OutputSpec)

    @property
    def area(self) -> Tensor:
        """(N, T) the area between the curves: −1 to 1 for probabilities, and 0 for a random map."""
        return torch.trapezoid(self.insertion - self.deletion, self.fractions)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Draw both curves, averaged over inputs and targets, on `ax` or in a new figure."""
        from deepshap.plot.charts.curves import plot_curves  # Matplotlib is slow to import

        curves = self.deletion.mean((0, 1)), self.insertion.mean((0, 1))
        return plot_curves(self.fractions, *curves, float(self.area.mean()), self.output_spec, ax)


@use_cpu_by_default()
def faithfulness(
    model: Any,
    heatmaps: Explanation | Tensor,
    inputs: Tensor | None = None,
    *,
    targets: Targets = None,
    fill: Fill = "blur",
    steps: int = 16,
    smoothing: float = SMOOTHING_WIDTH,
    returns: Returns | None = None,
    output: Output = None,
    axes: str | None = None,
    batch_size: int | None = None,
) -> Curves:
    """Compute deletion and insertion curves, with about 2·steps model evaluations per heatmap.

    For a contrast, the curves hold the target's probability among the two classes.

    Args:
        model: A module, a function, a model name or the result of `load_model`.
        heatmaps: An Explanation, or one plain heatmap per input: (N, H, W) at any resolution, or
            shaped like `inputs`.
        inputs: The preprocessed batch. Only for plain heatmaps.
        targets: The class of each plain heatmap. By default it is the top class.
        fill: The replacement for removed pixels: "blur", "grey" (the image's mean), a number, or a
            tensor on the inputs' scale.
        steps: The number of intervals in each curve, from 2 to 10,000.
        smoothing: σ as a fraction of the side. Pixels are ranked after smoothing.
        returns: What the model's outputs are, as in `explain`. Only for plain heatmaps.
        output: Selects the scores from the model's result, as in `explain`.
        axes: The axes of one input, such as "TCHW", if its shape is ambiguous.
        batch_size: The maximum number of rows per model call.

    Returns:
        `Curves`, whose `area` is the score.

    Raises:
        DeepShapError: If the heatmaps do not match the inputs, or an option is invalid.
    """
    if not isinstance(steps, Integral) or not 2 <= steps <= _MAX_STEPS:
        raise DeepShapError(f"steps is {steps!r}. Use an integer from 2 to {_MAX_STEPS:,}.")
    against, output_spec = None, None
    if isinstance(heatmaps, Explanation):
        if not (inputs is None and targets is None and returns is None):
            raise DeepShapError("an Explanation holds inputs=, targets= and returns=. Omit them.")
        heatmaps = heatmaps.with_axes(axes)
        inputs, targets = to_single_tensor(heatmaps.inputs), heatmaps.targets
        against, axes, output_spec = heatmaps.against, heatmaps.named_axes, heatmaps.output_spec
    elif inputs is None:
        raise DeepShapError("plain heatmaps need the inputs that they explain. Pass inputs=.")
    batch = to_single_tensor(inputs)
    axes = resolve_input_axes(batch, (check_axes(axes, [batch]) or [None])[0])
    maps, patch_size = to_input_maps(heatmaps, batch, axes)
    # A named fill is only validated here, and computed per chunk on the model's device.
    host_fills = create_fill(batch[:1] if isinstance(fill, str) else batch, fill, axes)
    classifier = resolve_classifier(model, returns=returns, output=output)
    runner = create_runner(classifier, batch_size, like=inputs)
    with runner.preserve_state():
        isolate_dependent_rows(runner, (batch,), (host_fills,))
        outputs = runner((batch,))
        output_spec = output_spec or resolve_outputs(
            classifier.returns,
            outputs,
            lambda: runner((create_fill(batch, fill, axes),)),
            labels=len(classifier.labels or ()),
        )
        spec = resolve_targets(outputs, targets, 1, against, "logit", output_spec)
        if spec.targets.shape != maps.shape[:2]:
            raise DeepShapError(
                "a plain heatmap explains one class. Pass targets= one index, or a tensor (N, 1)."
            )
        chunk_size, chunks = runner.get_rows_per_call((batch,)), []
        for start in range(0, len(batch), chunk_size):
            rows = slice(start, start + chunk_size)
            (images,) = runner.copy_to_model((batch[rows],))
            if isinstance(fill, str):
                fills = create_fill(images, fill, axes)
            else:
                fills = host_fills[rows].to(images)
            chunk_maps = maps[rows].to(images.device, torch.float32)
            ranks = _rank_positions(smooth_heatmaps(chunk_maps, axes, smoothing, patch_size))
            ranks = restore_channel_axis(ranks[:, :, None], axes) if "H" in axes else ranks
            chunks += _compute_curves(
                runner, images, fills, ranks, outputs[rows], spec[rows], steps
            )
    curves = runner.fetch_scores(torch.cat(chunks)).float()
    deletion, insertion = curves.unflatten(0, maps.shape[:2]).unbind(2)
    return Curves(torch.linspace(0, 1, steps + 1), deletion, insertion, output_spec)


def _rank_positions(maps: Tensor) -> Tensor:
    """Return each position's rank within its heatmap (N, T, ...), from 0 for the largest value."""
    flat = maps.flatten(2)
    # Ties are broken in a fixed random order. In index order, the top rows would be favoured.
    shuffle = torch.randperm(flat.shape[2], generator=torch.Generator().manual_seed(0))
    shuffle = shuffle.to(maps.device)
    order = shuffle[flat[..., shuffle].argsort(dim=2, descending=True, stable=True)]
    ranks = torch.arange(flat.shape[2], dtype=torch.int32, device=maps.device).expand_as(order)
    return torch.empty_like(ranks).scatter_(2, order, ranks).view(maps.shape)


def _compute_curves(
    runner: ModelRunner,
    images: Tensor,
    fills: Tensor,
    ranks: Tensor,
    outputs: Tensor,
    spec: TargetSpec,
    steps: int,
) -> Iterator[Tensor]:
    """Yield the deletion and insertion curves (G, 2, steps + 1) of consecutive groups of heatmaps.

    Each group is as large as fits into one model call. Nothing is copied back from the model's
    device, so the host can queue the next call while the device works.
    """
    image_count, target_count = ranks.shape[:2]
    thresholds = (torch.arange(1, steps) * ranks[0, 0].numel() / steps).round()
    thresholds = thresholds.to(ranks.device, ranks.dtype).view(-1, *[1] * (images.ndim - 1))
    # Axis 1 is (deletion, insertion). A curve starts at `starts`, and ends where the other starts.
    starts = torch.stack([images, fills], 1)[:, :, None]
    fill_scores = runner.launch_batches((fills,))
    start_scores = torch.stack([outputs.to(fill_scores), fill_scores], 1)[:, :, None]
    ranks = ranks.flatten(0, 1)[:, None, None]
    image_indices = torch.arange(image_count, device=images.device).repeat_interleave(target_count)
    targets, against = (
        None if classes is None else classes.reshape(-1, 1).to(fill_scores.device)
        for classes in (spec.targets, spec.against)
    )
    spec = replace(spec, targets=targets, against=against)  # type: ignore[arg-type]

    rows_per_call = runner.get_rows_per_call((images,))
    group_size = max(1, rows_per_call // (2 * len(thresholds)))
    for offset in range(0, len(ranks), group_size):
        group = slice(offset, offset + group_size)
        start = starts[image_indices[group]]
        end = start.flip(1)
        scores = [start_scores[image_indices[group].to(start_scores.device)]]
        for chunk in thresholds.split(max(1, rows_per_call // 2)):
            perturbed = _select_elements(ranks[group] < chunk, end, start)
            chunk_scores = runner.launch_batches((perturbed.flatten(0, 2),))
            scores.append(chunk_scores.unflatten(0, perturbed.shape[:3]))
        scores.append(scores[0].flip(1))
        readings = _to_readings(torch.cat(scores, 2).flatten(1, 2), spec[group])
        yield readings.view(-1, 2, steps + 1)


def _select_elements(mask: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Return `torch.where`'s result. For floats, `lerp` is exact and four times faster on a CPU."""
    if if_true.is_floating_point():
        return torch.lerp(if_false, if_true, mask.to(if_true.dtype))
    return torch.where(mask, if_true, if_false)


def _to_readings(scores: Tensor, spec: TargetSpec) -> Tensor:
    """Convert `scores` (N, B, outputs) to each target's probability or value (N, B, T)."""
    output_spec = spec.output_spec
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if spec.against is None or not output_spec.has_probabilities:
        return replace(spec, score="probability").compute_scores(scores)
    if output_spec.returns == "probabilities":
        scores = output_spec.expand_binary(scores).clamp_min(1e-30).log()
        spec = replace(spec, output_spec=OutputSpec())
    return spec.compute_scores(scores).sigmoid()
