"""Bar and waterfall charts of features, groups of features or an image's regions."""

from collections.abc import Callable
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from deepshap.core.explanation import Explanation
from deepshap.core.formatting import format_number
from deepshap.plot.charts.ranking import Ranking, has_regions, rank_features
from deepshap.plot.colormap import BLUE, MUTED_COLOUR, RED, TEXT_COLOUR
from deepshap.plot.page.captions import format_method, format_reading, format_score_name
from deepshap.plot.render.canvas import NotebookFigure, get_literal_style, get_root_figure

_MAX_TARGETS = 6


def plot_bars(explanation: Explanation, ax: Axes | None = None) -> Figure:
    """Draw the largest values with 95% intervals, or mean absolute values for several inputs.

    Each of the first six targets gets a subplot. With `ax`, only the first target is drawn.
    """
    segments = explanation.segments
    # Regions that differ between inputs cannot be averaged.
    is_per_input = has_regions(explanation) or (segments is not None and segments.diff(dim=0).any())
    return _draw_targets(_draw_bar_chart, explanation[0] if is_per_input else explanation, ax)


def plot_waterfall(explanation: Explanation, ax: Axes | None = None) -> Figure:
    """Draw how the first input's values lead from the base value to the output, per target."""
    return _draw_targets(_draw_waterfall, explanation[0], ax)


def _draw_targets(
    draw_chart: Callable[[Explanation, Axes], None], explanation: Explanation, ax: Axes | None
) -> Figure:
    if ax is not None:
        figure = get_root_figure(ax)
        draw_chart(explanation[:, 0], ax)
        return figure
    target_count = explanation.targets.shape[1]
    shown_count = min(target_count, _MAX_TARGETS)
    height = 1.4 + 0.28 * len(rank_features(explanation[0, 0]).names)
    figure = NotebookFigure((7, height * shown_count), layout="constrained")
    for index in range(shown_count):
        draw_chart(explanation[:, index], figure.add_subplot(shown_count, 1, index + 1))
    if target_count > shown_count:
        note = f"The first {shown_count} of {target_count} targets. Index to see others."
        figure.suptitle(note, size="small")
    return figure


def _draw_bar_chart(explanation: Explanation, ax: Axes) -> None:
    ranking = rank_features(explanation)
    _draw_bars(ax, ranking, np.zeros_like(ranking.values), signed=len(explanation) == 1)
    ax.axvline(0, color=TEXT_COLOUR, linewidth=0.8)
    score = format_score_name(explanation)
    if len(explanation) > 1:
        ax.set_xlabel(f"Mean absolute effect on the {score}, over {len(explanation)} inputs")
        ax.set_xlim(left=0)
    else:
        suffix = ", with 95% intervals" if (ranking.std_errors > 0).any() else ""
        ax.set_xlabel(f"Effect on the {score}{suffix}")
    _set_title(explanation, ax)


def _draw_waterfall(explanation: Explanation, ax: Axes) -> None:
    ranking = rank_features(explanation)
    base, output = float(explanation.base_values), float(explanation.outputs)
    names, values, residual = ranking.names, ranking.values, float(explanation.residual)
    # An image's regions exclude the model's other inputs, and LIME and LRP are not additive.
    remainders = {"other inputs": output - base - residual - values.sum(), "unexplained": residual}
    tolerance = 1e-3 * np.abs(values).sum() + 1e-6 * max(abs(base), abs(output))
    for name, value in remainders.items():
        if abs(value) > tolerance:
            names, values = [*names, name], np.append(values, value)
    ends = base + values[::-1].cumsum()[::-1]
    _draw_bars(ax, Ranking(names, values, values * np.nan), ends - values, signed=True)
    ax.vlines(ends[1:], np.arange(len(ends) - 1), np.arange(1, len(ends)), MUTED_COLOUR, lw=0.8)
    for x, line_style, name in ((base, ":", "base value"), (output, "--", "output")):
        label = f"{name} {format_number(x, digits=4)}"
        ax.axvline(x, color=MUTED_COLOUR, linestyle=line_style, linewidth=1, zorder=0, label=label)
    ax.legend(frameon=False, fontsize="small")
    ax.set_xlabel(format_score_name(explanation).capitalize())
    _set_title(explanation, ax)


def _draw_bars(ax: Axes, ranking: Ranking, starts: np.ndarray, signed: bool) -> None:
    rows, values = np.arange(len(ranking.names)), ranking.values
    colours = [RED if value > 0 else BLUE for value in values] if signed else MUTED_COLOUR
    intervals = 1.96 * np.nan_to_num(ranking.std_errors)
    bars = ax.barh(rows, values, 0.7, starts, color=colours, xerr=intervals, ecolor=TEXT_COLOUR)
    labels = [format_number(value, signed) for value in values]
    ax.bar_label(bars, labels, padding=3, fontsize="small")
    ax.set_yticks(rows, ranking.names, **get_literal_style("".join(ranking.names)))
    ax.set_ylim(len(rows) - 0.4, -0.6)
    ax.use_sticky_edges = False
    ax.margins(x=0.18)  # space for the labels
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)


def _set_title(explanation: Explanation, ax: Axes) -> None:
    targets = explanation.targets.unique()
    title = explanation.get_label(targets[0]) if len(targets) == 1 else "Each input's own class"
    if explanation.classes == 1 and not explanation.labels:
        title = "The model's output"
    if explanation.against is not None and len(contrasts := explanation.against.unique()) == 1:
        title += f" rather than {explanation.get_label(contrasts[0])}"
    if len(explanation) == 1:
        title += f": {format_reading(explanation)}"
    if explanation.fallback:
        title += f" ({format_method(explanation)}, as Deep SHAP could not run)"
    ax.set_title(fill(title, 60), loc="left", **get_literal_style(title))
