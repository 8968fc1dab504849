"""A model's options, from the text on the command line to the loaded classifier."""

import gc
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from deepshap.cli.options import MODEL, MODEL_OPTIONS, select_values
from deepshap.core.errors import DeepShapError, format_option

if TYPE_CHECKING:
    from deepshap.models.classifier import Classifier

_OWN_SETTING = "-"
# These describe the data, so one value serves two different models.
_DATA_OPTIONS = ("labels", "bands", "slice", "similar_to")


@contextmanager
def disable_gc() -> Iterator[None]:
    """Exempt the objects that the block creates from garbage collection.

    Importing torch creates about a million long-lived objects. Scanning them repeatedly, and
    again at exit, would add a second to every command.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@dataclass(frozen=True)
class ModelOptions:
    """The name of one model and the keywords of `load_model` for it."""

    name: str
    keywords: dict[str, Any]
    device: str | None

    @disable_gc()
    def load_classifier(self, for_inspection: bool = False) -> "Classifier":
        """Load the model on its device. The default is the CUDA GPU of this rank, if any."""
        import torch

        from deepshap.auditing.distributed import get_local_rank
        from deepshap.models.loader import load_for_inspection, load_model

        device = self.device
        if device in (None, "cuda") and torch.cuda.is_available():
            device = f"cuda:{get_local_rank() % torch.cuda.device_count()}"
        load: Any = load_for_inspection if for_inspection else load_model
        return load(self.name, **self.keywords, device=device)


def parse_model_options(values: Mapping[str, Any], model_count: int = 1) -> list[ModelOptions]:
    """Distribute a command's model options, each given once or once per model, over the models.

    Raises:
        DeepShapError: If an option is malformed, or is given too often or too rarely.
    """
    texts_by_option = {k: v for k, v in select_values(values, (MODEL, *MODEL_OPTIONS)).items() if v}
    has_different_models = len(set(texts_by_option["model"])) > 1
    for option, texts in texts_by_option.items():
        flag = format_option(option)
        if len(texts) > model_count:
            remedy = "once, or use deepshap compare" if model_count == 1 else "twice"
            raise DeepShapError(f"{flag} was given {len(texts)} times. Give it {remedy}.")
        # One model's normalisation would silently corrupt the other's results.
        if len(texts) == 1 and has_different_models and option not in _DATA_OPTIONS:
            raise DeepShapError(
                f"{flag} was given once for two different models. Give it for each, as in "
                f"{flag} {texts[0]} {flag} {texts[0]}, "
                f"with {flag} {_OWN_SETTING} for a model that keeps its own."
            )
    if model_count > 1 and all(len(texts) == 1 for texts in texts_by_option.values()):
        raise DeepShapError("there is only one model to compare. Give --model or --weights twice.")
    models = []
    for index in range(model_count):
        text_by_option = {key: texts[index % len(texts)] for key, texts in texts_by_option.items()}
        name = text_by_option.pop("model")
        keywords = {
            option: _parse_value(option, text)
            for option, text in text_by_option.items()
            if text != _OWN_SETTING
        }
        models.append(ModelOptions(name, keywords, values.get("device")))
    return models


def _parse_labels(text: str) -> str | list[str]:
    """Return a path unchanged, and split a list of names at its commas."""
    if "," not in text or "/" in text or os.path.exists(text):  # noqa: PTH110
        return text
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_numbers(text: str, number_type: type = float) -> list[Any]:
    """Parse numbers as they are typed or pasted: 224x320, 0.5,0.5,0.5 or [0.485, 0.456, 0.406]."""
    return [number_type(word) for word in re.split(r"[\s,xX×]+", text.strip("[]() ,"))]


# Each option's parser, and an example for the message if it raises a ValueError.
_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "size": (lambda text: _parse_numbers(text, int), "224, or height and width: 224x320"),
    "resize": (int, "256"),
    "mean": (_parse_numbers, "0.5, or one per channel: 0.485,0.456,0.406"),
    "std": (_parse_numbers, "0.5, or one per channel: 0.229,0.224,0.225"),
    "channels": (int, "1, 3 or the number of bands"),
    "white": (float, "4095"),
    "window": (lambda text: text if text == "minmax" else _parse_numbers(text), "40,400 or minmax"),
    "bands": (lambda text: _parse_numbers(text, int), "3,2,1"),
    "slice": (lambda text: text if text == "middle" else int(text), "40 or middle"),
    "transform_input": (lambda text: bool(["false", "true"].index(text.lower())), "true or false"),
    "labels": (_parse_labels, ""),
    "output": (lambda text: int(text) if re.fullmatch(r"-?\d+", text) else text, ""),
}


def _parse_value(option: str, text: str) -> Any:
    parse, example = _PARSERS.get(option, (str, ""))
    try:
        return parse(text)
    except ValueError:
        raise DeepShapError(
            f"cannot parse {format_option(option)} {text!r}. Write it as {example}."
        ) from None
