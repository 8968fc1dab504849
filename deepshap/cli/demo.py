"""`deepshap demo`: explain one bundled image into the current directory."""

from importlib.resources import files
from pathlib import Path

from deepshap import plot
from deepshap.auditing.notices import format_fallback
from deepshap.auditing.results.ownership import check_replaceable
from deepshap.cli.console import print_targets
from deepshap.cli.terminal import print_line, print_warning
from deepshap.models.classifier import Classifier
from deepshap.pipeline.pipeline import explain

_FIGURE_PATH, _VALUES_PATH = Path("deepshap-demo.png"), Path("deepshap-demo.npz")


def run_demo(classifier: Classifier) -> None:
    """Explain the three most probable classes of scikit-image's cat."""
    check_replaceable(_FIGURE_PATH, [_VALUES_PATH])
    print_line(f"Explaining an image of a cat (Stefan van der Walt, CC0) with {classifier.name}.")
    explanation = explain(classifier, files("skimage") / "data" / "chelsea.png", top_k=3)
    plot.sheet(explanation).save(_FIGURE_PATH)
    explanation.save(_VALUES_PATH)
    if explanation.fallback:
        print_warning(format_fallback(classifier.name, explanation.method, explanation.fallback))
    print_targets(explanation)
    print_line(
        f"Wrote {_FIGURE_PATH} and {_VALUES_PATH}. "
        "Red pixels raise a class's score, and blue pixels lower it."
    )
    print_line(f"For your own images: deepshap explain DIRECTORY --model {classifier.name}")
