"""The options of the commands, with their help text."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import typer

from deepshap.core.errors import DeepShapError
from deepshap.core.methods import MAX_REFERENCES, METHOD_TITLES, REFERENCE_KINDS


class Option(NamedTuple):
    """One command-line option."""

    name: str  # the flag is this name with dashes
    type: Any  # what typer parses: int, bool, list[str], a Literal and so on
    help: str
    metavar: str | None = None
    default: Any = None  # `...` makes the option required

    @property
    def flag(self) -> str:
        """The option as it is typed."""
        return f"--{self.name.replace('_', '-')}"


def add_options(*options: Option) -> Callable[[Any], Any]:
    """Return a decorator that adds `options` to a command, which takes them as `**keywords`."""

    def decorate_command(command: Any) -> Any:
        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters += map(_create_parameter, options)
        command.__signature__ = signature.replace(parameters=parameters)
        return command

    return decorate_command


def select_values(values: Mapping[str, Any], options: Iterable[Option]) -> dict[str, Any]:
    """Return the entries of a command's `values` that belong to `options` and are not None."""
    return {o.name: values[o.name] for o in options if values.get(o.name) is not None}


def _create_parameter(option: Option) -> inspect.Parameter:
    declaration = typer.Option(option.flag, help=option.help, metavar=option.metavar)
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if option.default is ... else option.default,
        annotation=Annotated[option.type | None, declaration],
    )


def _reject_numbers(paths: list[Path]) -> list[Path]:
    """Catch an option's second number, which arrives as a path if a space precedes it."""
    for path in paths:
        if re.fullmatch(r"[\d.]*\d[,)\]]?", str(path)) and not path.exists():
            raise DeepShapError(
                f"{path} is not an image. Join an option's numbers without spaces, "
                "as in --mean 0.485,0.456,0.406 or --size 224x320."
            )
    return paths


Paths = Annotated[list[Path], typer.Argument(metavar="PATH", hidden=True, callback=_reject_numbers)]

# Model options are lists of text: `compare` takes each once per model, and any may be "-".
MODEL = Option(
    "model",
    list[str],
    "A timm name, torchvision:NAME, a Hugging Face name or directory, file.py:function, "
    "package.module:function, or a .pt2 export.",
    "NAME",
    default=...,
)
DEVICE = Option("device", str, "cpu, cuda:1 and so on. The default is a CUDA GPU, if any.", "NAME")
# These are the keywords of `load_model`.
MODEL_OPTIONS = tuple(
    Option(name, list[str], help_text, metavar)
    for name, metavar, help_text in (
        ("weights", "FILE", "A checkpoint: a safetensors file or a state dict."),
        ("weights_key", "KEY", "The state dict to use, if the checkpoint holds several."),
        (
            "transform_input",
            "true|false",
            "For a torchvision GoogLeNet or Inception v3 checkpoint: true if training started "
            "from the pretrained weights, otherwise false.",
        ),
        (
            "labels",
            "FILE|DIRECTORY",
            "The class names: a text, CSV or JSON file, the training directory, a list such as "
            "cat,dog, or imagenet.",
        ),
        ("returns", "KIND", "What the outputs are: logits, multilabel, probabilities or values."),
        ("output", "KEY|INDEX", "The item that holds the scores, if the model returns several."),
        (
            "preprocess",
            "SOURCE",
            "Your evaluation transform as file.py:object, or pretrained for the architecture's.",
        ),
        ("size", "N|HxW", "The input size in training. Images are stretched to it."),
        ("resize", "N", "Resize the shorter side to N, then crop the centre to --size."),
        ("interpolation", "NAME", "The resampling filter: bilinear, bicubic, nearest and so on."),
        ("mean", "R,G,B", "The mean that is subtracted from pixel values between 0 and 1."),
        ("std", "R,G,B", "The standard deviation by which the difference is divided."),
        ("channels", "N", "1 for greyscale, 3 for colour, or the number of bands."),
        ("white", "VALUE", "The stored value that represents white, in files of over 8 bits."),
        ("window", "CENTRE,WIDTH", "The range of a scan from black to white, or minmax."),
        ("bands", "R,G,B", "The indices of a multispectral file's red, green and blue bands."),
        ("slice", "N|middle", "The slice of a volume that a model of 2D images receives."),
        ("prompt", "TEXT", "For CLIP and SigLIP, the template for each label: 'a {}'."),
        ("similar_to", "PATH", "Explain the similarity to these images instead of a class."),
    )
)

# These are the keywords of `Pipeline`. An omitted option keeps the default of `Pipeline`.
_METHOD_NAMES = ", ".join(name for name in METHOD_TITLES if name != "linear")
PIPELINE_OPTIONS = (
    Option("method", str, f"The attribution method: auto, {_METHOD_NAMES}.", "NAME"),
    Option(
        "references",
        str,
        f"What each image is compared with: {', '.join(REFERENCE_KINDS)}, or a directory.",
        "KIND|DIRECTORY",
    ),
    Option(
        "max_references",
        str,
        f"The number of images drawn from a directory of references.  [default: {MAX_REFERENCES}]",
        "N|all",
    ),
    Option("max_rule", Literal["cross", "shapley"], "Deep SHAP's rule for max-pooling."),
    Option("activation_rule", Literal["rescale", "reveal_cancel"], "Its rule for activations."),
    Option(
        "precision",
        Literal["float32", "bfloat16"],
        "Deep SHAP's precision. float32 is the most accurate, and bfloat16 can be faster.",
    ),
    Option("compile", bool, "Compile Deep SHAP with TorchInductor; pays only in long runs."),
    Option("segments", int, "The number of superpixels, for methods that use regions.", "N"),
    Option("fill", Literal["blur", "mean"], "What replaces a hidden superpixel."),
    Option("budget", int, "The number of model passes per image, for sampling methods.", "N"),
    Option("axes", str, "The axes of one input, if its shape is ambiguous.", "TCHW"),
    Option("batch_size", int, "The number of rows per pass through the model.", "N"),
    Option("seed", int, "The seed of the references, the sampling and the search.", "N"),
)

EXPLANATION_OPTIONS = (
    Option("top_k", int, "Explain the K most probable classes.  [default: 1]", "K"),
    Option("target", list[str], "Explain this class, by name or index. Repeatable.", "CLASS"),
    Option("against", str, "Explain why the target rather than this class.", "CLASS"),
    Option("against_true", bool, "Explain why the prediction rather than the true class."),
    Option(
        "score",
        Literal["centred-logit", "logit", "probability", "log-odds"],
        "The explained quantity. The default is the centred logit for a softmax classifier, "
        "and otherwise the output itself.",
    ),
    Option(
        "view",
        Literal["smooth", "raw", "regions"],
        "How heatmaps are drawn. regions also tabulates the value of each superpixel.",
    ),
    Option("evaluate", bool, "Score each heatmap by deleting and inserting its top pixels."),
)

STYLE_OPTIONS = (
    Option(
        "vmax",
        str,
        "The limit of the colour scale, in the legend's unit, or shared for one limit that is "
        "computed from all images. By default each image has its own.",
        "VALUE|shared",
    ),
    Option("cmap", str, "A Matplotlib colormap, such as coolwarm.", "NAME"),
    Option("alpha", float, "The opacity of the heatmaps, from 0 to 1.", "VALUE"),
)

DATA_OPTIONS = (
    Option("image_column", str, "The column of a CSV file that holds the image paths.", "NAME"),
    Option("label_column", str, "The column that holds the true classes.", "NAME"),
    Option("group_by", list[str], "Report the accuracy per value of this column.", "NAME"),
)

RUN_OPTIONS = (
    Option("out", Path, "The output directory.", "DIRECTORY", default=Path("deepshap-out")),
    Option(
        "require",
        list[str],
        'Fail unless a condition such as "accuracy >= 0.9" holds. Repeatable.',
        "CONDITION",
    ),
    Option(
        "masks",
        Path,
        "The objects' locations: a directory of mask images, Pascal VOC or YOLO files, or a "
        "COCO JSON file.",
        "DIRECTORY|FILE",
    ),
    Option("mistakes", bool, "Show only the misclassified images."),
    Option("num_workers", int, "The number of processes that load images.", "N"),
)

AUDIT_OPTIONS = (
    Option("save_values", bool, "Also write each image's values (.npz) and figure (.png)."),
    Option(
        "probe",
        list[str],
        "Also test this function from a PIL image to a PIL image. Repeatable.",
        "FILE.py:FUNCTION",
    ),
    Option("findings", Path, "Also test the findings of an earlier audit.", "findings.json"),
    Option("search_budget", int, "The number of changed images that the search may test.", "N"),
)

REPAIR_OPTIONS = (
    Option("findings", Path, "The findings.json of an audit.", "FILE"),
    Option("select", list[int], "Remove finding N instead of the strongest. Repeatable.", "N"),
    Option(
        "probe",
        list[str],
        "A function from a PIL image to a PIL image: that of a selected finding or, without "
        "--findings, the change to repair against. Repeatable.",
        "FILE.py:FUNCTION",
    ),
    Option("out", Path, "The output directory.", "DIRECTORY", default=Path("deepshap-repaired")),
    *(
        option
        for option in (*RUN_OPTIONS, *AUDIT_OPTIONS, *DATA_OPTIONS)
        if option.name in ("masks", "num_workers", "search_budget", "image_column", "label_column")
    ),
)
