"""The report's columns: their titles, number formats and glossary entries.

An entry of `IMAGE_COLUMNS` adds a row to the image view and, with `sort_title`, an order to the
gallery. Its key is a field of `Prediction` or `AttributionSummary`. An entry of `CLASS_COLUMNS`
adds a column to the class table. Its key is a measure of `AuditResult.measures_by_class`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from deepshap.core.formatting import format_number, format_percent
from deepshap.core.methods import METHOD_TITLES


class Column(NamedTuple):
    """How the report shows one quantity. A column in which every value is None is left out."""

    key: str
    title: str
    format_value: Callable[[Any], str]
    description: str = ""  # the glossary entry
    sort_title: str = ""
    sorts_descending: bool = False
    is_per_model: bool = True

    def format_cell(self, value: Any) -> str:
        """Return `value` as text, or a dash if it was not measured."""
        return "–" if value is None else self.format_value(value)


def format_percentage(fraction: float, decimals: int = 0) -> str:
    """Format a fraction as a percentage, with extra decimals rather than as a false 0% or 100%."""
    for digits in range(decimals, 4):
        percentage = round(100 * fraction, digits)
        if percentage not in (0, 100):
            break
    return f"{format_number(percentage, digits=6)}%"


def format_interval(low: float, high: float) -> str:
    """Format an interval of fractions, with a decimal if it is narrower than ten points."""
    decimals = int(high - low < 0.1)
    return f"({format_percentage(low, decimals)} to {format_percentage(high, decimals)})"


def format_estimate(mean: float, low: float, high: float) -> str:
    """Format a fraction and its interval, as in "75% (60% to 86%)"."""
    return f"{format_percentage(mean, int(high - low < 0.1))} {format_interval(low, high)}"


def _format_score(value: float) -> str:
    return f"{value:.2f}".replace("-", "−")


_INSIDE = Column(
    "inside",
    "Evidence inside the mask",
    format_percentage,
    "The share of the positive evidence that lies inside the mask. Compare it with the mask's "
    "area, which a uniform heatmap would equal.",
    sort_title="Least evidence in the mask",
)
_AREA = Column("area", "Mask area", format_percentage)
_BORDER = Column(
    "border",
    "Evidence at the border",
    format_percentage,
    "The share of the positive evidence within an eighth of the edge. A uniform heatmap has 44%.",
    sort_title="Most evidence at the border",
    sorts_descending=True,
)
_FAITHFULNESS = Column(
    "faithfulness",
    "Faithfulness",
    _format_score,
    "How much better the top pixels alone keep the prediction than the rest does without them. "
    "A random heatmap scores about 0.",
    sort_title="Least faithful",
)
_AGREEMENT = Column(
    "agreement",
    "Agreement",
    _format_score,
    "The correlation of the two heatmaps, from −1 to 1. It can be high although only one model "
    "uses a small mark.",
    sort_title="Least agreement",
    is_per_model=False,
)

IMAGE_COLUMNS = (
    Column("probability", "Confidence", format_percent),
    Column("value", "Value", format_number),
    Column("output", "Score", format_number, "The explained output for the first explained class."),
    Column("base", "Reference score", format_number),
    Column(
        "net_negative",
        "Net negative",
        {True: "yes", False: "no"}.__getitem__,
        "The image scores lower than the reference images, so its heatmap sums to less than zero "
        "and mostly shows what counts against the class.",
    ),
    _AGREEMENT,
    _INSIDE,
    _AREA,
    Column("pointing", "Peak inside the mask", {True: "yes", False: "no"}.__getitem__),
    _BORDER,
    _FAITHFULNESS,
    Column("method", "Method", METHOD_TITLES.__getitem__),
    Column(
        "residual",
        "Residual",
        lambda residual: format_number(residual, digits=2),
        "The part of the change in score that the heatmap leaves unexplained. It is near zero for "
        "additive methods, such as Deep SHAP.",
    ),
)

CLASS_COLUMNS = (
    Column("images", "Images", "{:,}".format),
    Column("accuracy", "Accuracy", format_percentage),
    _INSIDE,
    _AREA,
    Column("pointing", "Peak inside the mask", format_percentage),
    _BORDER,
    Column("net_negative", "Net negative maps", format_percentage),
    _FAITHFULNESS,
    _AGREEMENT,
)
