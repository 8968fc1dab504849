"""The chart of deletion and insertion curves."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from deepshap.core.outputs import OutputSpec
from deepshap.plot.colormap import BLUE, RED
from deepshap.plot.render.canvas import NotebookFigure, get_root_figure


def plot_curves(
    fractions: Tensor,
    deletion: Tensor,
    insertion: Tensor,
    area: float,
    output_spec: OutputSpec,
    ax: Axes | None,
) -> Figure:
    """Draw one pair of curves and shade the area between them, in blue where it is negative."""
    if ax is None:
        ax = NotebookFigure((5.6, 4), layout="constrained").add_subplot()
    figure = get_root_figure(ax)
    x, deleted, inserted = fractions.numpy(), deletion.numpy(), insertion.numpy()
    ax.plot(x, inserted, color=RED, label="insertion: only these kept")
    ax.plot(x, deleted, color=BLUE, linestyle="--", label="deletion: these removed")
    for mask, colour in ((inserted >= deleted, RED), (inserted < deleted, BLUE)):
        ax.fill_between(x, deleted, inserted, mask, True, color=colour, alpha=0.1, linewidth=0)
    ax.set(xlim=(0, 1), xlabel="Highest-ranked pixels")
    if output_spec.has_probabilities:
        is_assumed_softmax = output_spec.assumed and output_spec.returns == "logits"
        quantity = "Softmax" if is_assumed_softmax else "Probability"
        ax.set(ylim=(-0.02, 1.02), ylabel=f"{quantity} of the target")
        ax.set_title(f"Area between the curves: {area:.2f}")
    else:
        ax.set(ylabel="The model's output", title=f"Area between the curves: {area:.3g}")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=2, frameon=False)
    return figure
