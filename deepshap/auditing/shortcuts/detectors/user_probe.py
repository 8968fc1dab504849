"""The user's own transforms, tested like the built-in probes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator
from PIL import Image
from torch import Tensor

from deepshap.auditing.shortcuts.audited_images import AuditedImages
from deepshap.auditing.shortcuts.candidates import Candidate
from deepshap.auditing.shortcuts.descriptors import Descriptors
from deepshap.auditing.shortcuts.image_tensors import (
    convert_from_pil,
    convert_to_pil,
    match_channels,
)
from deepshap.auditing.shortcuts.interventions import Action, ActionText, Intervention
from deepshap.core.errors import DeepShapError, format_exception

ProbeFunction = Callable[[Image.Image], Image.Image]

_PILOT_IMAGE_COUNT = 16


@dataclass(frozen=True, eq=False)
class UserProbe(Intervention):
    """A function from a Pillow image to a Pillow image. Only its name is saved."""

    name: str
    function: ProbeFunction | None = field(default=None, compare=False)

    type_name = "probe"
    precedes_transform = True

    @property
    def actions(self) -> dict[Action, ActionText]:
        return {"add": ActionText("applying it")}

    def apply(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        if self.function is None:
            raise DeepShapError(
                f"saved findings hold only the name of the probe {self.name!r}. "
                "Pass its function again, as a probe of that name."
            )
        try:
            result = self.function(convert_to_pil(image))
            if not isinstance(result, Image.Image):
                raise TypeError(f"it returned a {type(result).__name__}")
        except Exception as error:
            raise DeepShapError(
                f"the probe {self.name!r} failed ({format_exception(error)}). "
                "It must take a Pillow image and return one."
            ) from error
        return match_channels(convert_from_pil(result), len(image))

    def compute_scores(self, descriptors: Descriptors) -> np.ndarray:
        return np.zeros(len(descriptors))


def create_probe_candidates(images: AuditedImages, probe: UserProbe) -> list[Candidate]:
    """Create a test of the probe's effect on accuracy, and one for the class that gains most."""
    # The end of the order, since the tests start from its beginning.
    indices = images.order[-_PILOT_IMAGE_COUNT:].tolist()
    changed = images.run_changed(probe, "add", indices)[:, 0]
    gains = images.compute_scores(changed) - images.compute_scores(images.get_outputs(indices))
    class_indices = [int(gains.mean(0).argmax()), None]
    title = f"the probe {probe.name}"
    return [Candidate("probe", images, index, probe, {}, title, "") for index in class_indices]
