"""`deepshap similarity`: explain the similarity of two images, with a heatmap on each."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from deepshap.auditing.notices import format_fallback
from deepshap.auditing.results.ownership import check_replaceable
from deepshap.auditing.results.value_files import draw_figure
from deepshap.cli.model_options import ModelOptions
from deepshap.cli.terminal import print_line, print_warning
from deepshap.core.errors import DeepShapError
from deepshap.pipeline.similarity import explain_pair
from deepshap.plot import HeatmapStyle


def run_similarity(
    pair: tuple[Path, Path],
    model: ModelOptions,
    out: Path | None,
    style: HeatmapStyle,
    pipeline_options: Mapping[str, Any],
) -> None:
    """Write the figure to `out`, or to a name made from `pair`, and the values beside it."""
    figure_path = out or Path(f"{pair[0].stem}-like-{pair[1].stem}.png")
    if figure_path.suffix.lower() != ".png":
        raise DeepShapError(f"--out {figure_path} names the figure. End the name with .png.")
    values_path = figure_path.with_suffix(".npz")
    check_replaceable(figure_path, [values_path])
    classifier = replace(model, keywords={**model.keywords, "similar_to": pair}).load_classifier()
    explanation = explain_pair(classifier, *pair, **pipeline_options)
    draw_figure([explanation], "smooth", style).save(figure_path)
    explanation.save(values_path)
    if explanation.fallback:
        print_warning(format_fallback(classifier.name, explanation.method, explanation.fallback))
    cosine = explanation.outputs[0, 0]
    print_line(f"Under {classifier.name}, their cosine similarity is {cosine:.3f}.")
    print_line(
        f"Wrote {figure_path} and {values_path}. "
        "Red pixels raise the similarity, and blue pixels lower it."
    )
