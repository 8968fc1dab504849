"""The text of a figure. Functions about one heatmap describe the first input and target."""

from pathlib import PurePath

from deepshap.core.explanation import Explanation
from deepshap.core.explanation.fields import as_tuple
from deepshap.core.formatting import format_number
from deepshap.core.methods import METHOD_TITLES
from deepshap.plot.page.panels import Heading

MAX_INPUTS, MAX_TARGETS = 8, 10  # per figure
_MAX_LABEL_LENGTH = 24
_MIN_SHOWN_RESIDUAL = 0.01  # as a fraction of the change in the score
_SCORE_NAMES = {"centred_logit": "centred logit", "log_odds": "log-odds"}


def create_heading(explanation: Explanation) -> Heading:
    """Return the heading of an explanation of one input and one target."""
    base, output = float(explanation.base_values), float(explanation.outputs)
    has_class_names = explanation.labels and explanation.classes > 1
    parts = [f"class {int(explanation.targets)}"] if has_class_names else []
    parts.append(
        f"{format_score_name(explanation)} {format_number(base)} → {format_number(output)}"
    )
    residual = float(explanation.residual)
    if abs(residual) > _MIN_SHOWN_RESIDUAL * abs(output - base) + 1e-4 * abs(output):
        parts.append(f"residual {format_number(residual, digits=2)}")
    flag = "net negative" if explanation.net_negative else ""
    return Heading(format_target(explanation), format_reading(explanation), " · ".join(parts), flag)


def format_target(explanation: Explanation) -> str:
    """Return the name of the first target, with the class that it is contrasted with."""
    if explanation.classes == 1 and not explanation.labels:
        return "output"
    target = explanation.get_label(explanation.targets[0, 0])
    if explanation.against is None:
        return _shorten_label(target)
    contrast = explanation.get_label(explanation.against[0, 0])
    short_target, short_contrast = (label.split(", ")[0] for label in (target, contrast))
    if short_target == short_contrast:
        return f"{target}, not {contrast}"
    return f"{short_target}, not {short_contrast}"


def format_reading(explanation: Explanation) -> str:
    """Return the first target's probability, or its value if the model has no probabilities."""
    return explanation.output_spec.format_display_value(
        float(explanation.display_values[0, explanation.targets[0, 0]])
    )


def format_prediction(explanation: Explanation) -> str:
    """Return the first input's top class, as "predicted" only if classes exclude each other."""
    if explanation.classes == 1:
        return ""
    spec = explanation.output_spec
    name = _shorten_label(explanation.get_label(explanation.predictions[0]))
    sums_to_one = abs(float(explanation.display_values[0].sum()) - 1) < 0.01
    is_exclusive = spec.binary or (spec.returns in ("logits", "probabilities") and sums_to_one)
    highest = spec.format_display_value(float(explanation.display_values[0].max()))
    return f"{'predicted' if is_exclusive else 'highest'}: {name} ({highest})"


def format_input_name(explanation: Explanation, index: int) -> str:
    """Return the first input's file name, or else "input" and `index`."""
    return (explanation.photos and explanation.photos[0].name) or f"input {index}"


def format_score_name(explanation: Explanation) -> str:
    """Return the name of the explained score, such as "centred logit"."""
    name = _SCORE_NAMES.get(explanation.score, explanation.score)
    name = name if explanation.output_spec.has_probabilities else "output"
    # The mean logit cancels in the difference of two centred logits.
    return name if explanation.against is None else f"{name.removeprefix('centred ')} gap"


def format_legend_unit(explanation: Explanation, view: str = "smooth") -> str:
    """Return the unit of the colour scale, such as "centred logit per 1% of the image"."""
    axes = explanation.argument(explanation.image_arguments[0]).input_axes
    domain = "volume" if "D" in axes else "frames" if "T" in axes else "image"
    area = "region" if view == "regions" else f"1% of the {domain}"
    return f"{format_score_name(explanation)} per {area}"


def format_share(value: float, total: float) -> str:
    """Return `value` as a signed percentage of `total`."""
    return f"{round(100 * value / (total or 1)):+}%".replace("+0%", "0%").replace("-", "−")


def format_method(explanation: Explanation) -> str:
    """Return the display name of the attribution method."""
    return METHOD_TITLES.get(explanation.method, explanation.method)


def format_provenance(explanation: Explanation) -> str:
    """Return the method, the model, the input size, the layer and the references in one line."""
    settings = explanation.settings
    parts = [format_method(explanation), settings.get("model")]
    if explanation.photos:  # a size other than the training size is easily overlooked
        shape = as_tuple(explanation.inputs)[0].shape[1:]
        sides = [
            side for axis, side in zip(explanation.input_axes, shape, strict=True) if axis != "C"
        ]
        parts.append("×".join(map(str, sides)) + " px")
    if explanation.at_layer:
        parts.append(f"at {', '.join(settings['layer'])}")
    if "reference_source" in settings:
        parts.append(f"references: {PurePath(settings['reference_source']).name or '.'}")
    return " · ".join(map(str, filter(None, parts)))


def list_warnings(explanation: Explanation) -> list[str]:
    """Return the warnings about a fallback method and about net negative heatmaps."""
    warnings = []
    if explanation.fallback:
        warnings.append(f"Fell back to {format_method(explanation)}: {explanation.fallback}")
    if explanation.net_negative.any():
        warnings.append(
            "Net negative: the references score higher than this input, so the heatmap shows "
            "mostly what lowers the score."
        )
    return warnings


def list_omissions(explanation: Explanation) -> list[str]:
    """Return a warning if there are more inputs or targets than a figure shows."""
    counts = zip(
        explanation.targets.shape, (MAX_INPUTS, MAX_TARGETS), ("inputs", "targets"), strict=True
    )
    parts = [f"{limit} of {count} {noun}" for count, limit, noun in counts if count > limit]
    return [f"Showing the first {' and '.join(parts)}. Index to see others."] if parts else []


def _shorten_label(label: str) -> str:
    """Keep only the first synonym of a long label, as ImageNet has them."""
    return label if len(label) <= _MAX_LABEL_LENGTH else label.split(", ")[0]
