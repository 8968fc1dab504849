"""The commands. Each imports its implementation when it runs, so that --help is fast."""

from pathlib import Path
from typing import Annotated, Any

import typer

from deepshap.cli.model_options import disable_gc, parse_model_options
from deepshap.cli.options import (
    AUDIT_OPTIONS,
    DATA_OPTIONS,
    DEVICE,
    EXPLANATION_OPTIONS,
    MODEL,
    MODEL_OPTIONS,
    PIPELINE_OPTIONS,
    REPAIR_OPTIONS,
    RUN_OPTIONS,
    STYLE_OPTIONS,
    Option,
    Paths,
    add_options,
    select_values,
)

_CLASS_OPTION_NAMES = ("labels", "returns", "prompt", "similar_to")
_SHARED_OPTIONS = (
    *(*DATA_OPTIONS, *EXPLANATION_OPTIONS, *STYLE_OPTIONS),
    *(DEVICE, *MODEL_OPTIONS, *PIPELINE_OPTIONS),
)

app = typer.Typer(
    help="Explain and audit PyTorch image classifiers with Deep SHAP heatmaps.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("deepshap", version("deepshap"))
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Declare the options that precede a command."""


@app.command()
@add_options(MODEL._replace(default=["resnet18.a1_in1k"]), DEVICE)
def demo(**values: Any) -> None:
    """Explain a bundled image, and write the result to the current directory."""
    (model,) = parse_model_options(values)
    classifier = model.load_classifier()
    from deepshap.cli.demo import run_demo

    run_demo(classifier)


@app.command()
@add_options(MODEL, *RUN_OPTIONS, *_SHARED_OPTIONS)
def explain(paths: Paths, **values: Any) -> int:
    """Explain a model's predictions on image files, directories or a CSV file.

    Writes a figure (.png) and its values (.npz) per image, summary.csv and the report index.html.
    A rerun skips the images whose results are still valid.
    """
    return _process_images(paths, values, model_count=1, is_audit=False)


@app.command()
@add_options(MODEL, *RUN_OPTIONS, *AUDIT_OPTIONS, *_SHARED_OPTIONS)
def audit(paths: Paths, **values: Any) -> int:
    """Measure a model on a data set, and search for shortcuts that it uses.

    Each candidate shortcut is tested by changing the images and running the model again. Writes
    the report index.html, findings.json and summary.csv. The exit status is 3 if a --require
    condition fails.
    """
    return _process_images(paths, values, model_count=1, is_audit=True)


@app.command()
@add_options(MODEL, *RUN_OPTIONS, *AUDIT_OPTIONS, *_SHARED_OPTIONS)
def compare(paths: Paths, **values: Any) -> int:
    """Audit two models on the same images, side by side.

    Give each model option twice, model A's first, with - where a model keeps its own setting. To
    compare two checkpoints of one architecture, give only --weights twice.
    """
    return _process_images(paths, values, model_count=2, is_audit=True)


@app.command()
@add_options(
    MODEL,
    *REPAIR_OPTIONS,
    DEVICE,
    *(option for option in MODEL_OPTIONS if option.name not in ("prompt", "similar_to")),
    *PIPELINE_OPTIONS,
)
def repair(paths: Paths, **values: Any) -> int:
    """Refit a model's last layer so that it no longer relies on a shortcut.

    Writes a checkpoint with the original's keys, and the before-and-after report index.html. The
    exit status is 3 if the repair did not help.
    """
    (model,) = parse_model_options(values)
    with disable_gc():
        from deepshap.cli.repair import run_repair_command

    return run_repair_command(paths, model, values)


@app.command()
@add_options(
    MODEL,
    Option("out", Path, "The figure. Its values are written beside it.", "FILE.png"),
    *STYLE_OPTIONS,
    DEVICE,
    *(option for option in MODEL_OPTIONS if option.name not in _CLASS_OPTION_NAMES),
    *PIPELINE_OPTIONS,
)
def similarity(first: Path, second: Path, **values: Any) -> None:
    """Explain why a backbone finds two images similar, with a heatmap on each."""
    (model,) = parse_model_options(values)
    with disable_gc():
        from deepshap.cli.audit import parse_style
        from deepshap.cli.similarity import run_similarity

    pipeline_options = select_values(values, PIPELINE_OPTIONS)
    run_similarity((first, second), model, values["out"], parse_style(values), pipeline_options)


@app.command()
@add_options(MODEL, DEVICE, *MODEL_OPTIONS)
def inspect(**values: Any) -> int:
    """List the rule for each layer type, and every operator that has none.

    The exit status is 1 if Deep SHAP cannot explain the model.
    """
    (model,) = parse_model_options(values)
    classifier = model.load_classifier(for_inspection=True)
    from deepshap.cli.inspection import inspect_model

    return inspect_model(classifier)


def _process_images(
    paths: list[Path], values: dict[str, Any], model_count: int, is_audit: bool
) -> int:
    models = parse_model_options(values, model_count)
    with disable_gc():
        from deepshap.cli.audit import run_audit_command

    return run_audit_command(paths, models, values, is_audit)
