"""`Intervention`: a serialisable change that adds a shortcut to an image or removes it."""

import base64
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import Tensor

from deepshap.auditing.shortcuts.descriptors import Descriptors
from deepshap.auditing.shortcuts.image_tensors import PatchStack, convert_from_pil, convert_to_pil
from deepshap.core.errors import DeepShapError
from deepshap.core.explanation.thumbnail import Box

if TYPE_CHECKING:
    from deepshap.auditing.shortcuts.audited_images import AuditedImages

# "remove" acts on the class's images that have the shortcut, and "add" on images of other classes.
Action = Literal["remove", "add"]
# The indices of the images that have a shortcut, clearest first, each with its box in the input.
Members = dict[int, Box | None]

_MAX_TENSOR_SIZE = 2**26  # elements; saved tensors have at most 2**24


class ActionText(NamedTuple):
    """How a finding names an action and its control."""

    change: str  # "hiding it"
    control: str = ""  # "hiding another area"; empty if the action has no control


@dataclass(frozen=True, eq=False)
class Intervention(ABC):
    """A change to images (C, H, W) of any size, whose pixels run from 0 to 1.

    Subclasses are frozen dataclasses whose fields are JSON values, tensors or patch stacks.
    """

    type_name: ClassVar[str]  # in JSON
    # Whether it acts on the source image, because resizing would change what it does.
    precedes_transform: ClassVar[bool] = False
    # The descriptors' mask that `apply` and `remove` take, if they take one.
    mask_field: ClassVar[str | None] = None

    @property
    @abstractmethod
    def actions(self) -> dict[Action, ActionText]:
        """The actions that the search tests."""

    def can_perform(self, action: Action) -> bool:
        """Return whether `action` changes images. Blur, for one, cannot be removed."""
        return action in self.actions

    @abstractmethod
    def apply(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        """Return `image` with the shortcut added, or unchanged where that is impossible."""

    def remove(self, image: Tensor, rng: Generator, mask: Tensor | None = None) -> Tensor:
        """Return `image` with the shortcut removed, or unchanged where that is impossible."""
        return image

    def create_pair(
        self, action: Action, image: Tensor, rng: Generator, mask: Tensor | None
    ) -> list[Tensor]:
        """Return the changed image and, if the action has a control, an equally large change
        that leaves the shortcut alone. By default, that moves each pixel as far the other way."""
        changed = (self.apply if action == "add" else self.remove)(image, rng, mask)
        if not self.actions[action].control:
            return [changed]
        return [changed, clamp_like(2 * image - changed, image)]

    @abstractmethod
    def compute_scores(self, descriptors: Descriptors) -> np.ndarray:
        """Return (N,) scores that are positive for the images that have the shortcut."""

    def find_members(self, images: "AuditedImages") -> Members:
        """Find the images that have the shortcut, in any data set."""
        return dict.fromkeys(rank_positive_scores(self.compute_scores(images.descriptors)))

    def to_json(self) -> dict[str, Any]:
        """Return a JSON value that `load_intervention` reads."""
        names = [field.name for field in fields(self) if field.compare]
        return {"type": self.type_name} | {n: _encode_value(getattr(self, n)) for n in names}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Create an intervention of this type from the result of `to_json`."""
        return cls(**{name: _decode_value(data[name]) for name in data if name != "type"})


@dataclass(frozen=True)
class Augmentation:
    """A picklable transform that makes a shortcut independent of the class.

    With `probability` it adds the shortcut, and otherwise it removes it where that is possible.
    It draws from torch's generator, like torchvision's transforms.
    """

    intervention: Intervention
    probability: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.probability <= 1:
            raise DeepShapError(f"probability={self.probability!r} is not a number from 0 to 1.")

    def __call__(self, image: Image.Image | Tensor) -> Image.Image | Tensor:
        """Transform a Pillow image, or a tensor (C, H, W) of uint8 or of floats from 0 to 1."""
        if isinstance(image, Image.Image):
            return convert_to_pil(self._transform_pixels(convert_from_pil(image)))
        if isinstance(image, Tensor) and image.ndim == 3:
            scale = 255 if image.dtype == torch.uint8 else 1
            pixels = image.detach().cpu().float() / scale
            if pixels.min() >= -0.01 and pixels.max() <= 1.01:
                result = self._transform_pixels(pixels) * scale
                return (result.round() if scale > 1 else result).to(image)
        raise DeepShapError(
            "the transform of a finding takes a Pillow image, or a tensor (C, H, W) of uint8 or of "
            "floats from 0 to 1. Put it before Normalize."
        )

    def _transform_pixels(self, pixels: Tensor) -> Tensor:
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        is_added = rng.random() < self.probability
        change = self.intervention.apply if is_added else self.intervention.remove
        return change(pixels, rng).clamp(0, 1)


def rank_positive_scores(scores: np.ndarray) -> list[int]:
    """Return the indices of the positive scores, the highest first."""
    return np.argsort(-scores, kind="stable")[: (scores > 0).sum()].tolist()


def clamp_like(changed: Tensor, image: Tensor) -> Tensor:
    """Clamp `changed` from black to white, or to the range of `image` where that is wider."""
    low, high = image.aminmax()
    return changed.clamp(min(float(low), 0), max(float(high), 1))


def _encode_value(value: Any) -> Any:
    if isinstance(value, PatchStack):
        return asdict(value)
    if not isinstance(value, Tensor):
        return value
    array = value.numpy().astype("<f2" if value.is_floating_point() else "u1")
    data = base64.b64encode(zlib.compress(array.tobytes())).decode()
    return {"shape": list(array.shape), "dtype": array.dtype.str, "zlib": data}


def _decode_value(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    if "jpeg" in data:
        stack = PatchStack(**data)
        stack.layers  # noqa: B018  (decoding now, so that a damaged file is refused when it is read)
        return stack
    dtype, size = np.dtype(data["dtype"]), prod(data["shape"])
    if dtype.str not in ("|u1", "<f2") or not 0 < size <= _MAX_TENSOR_SIZE:
        raise ValueError(f"unsupported tensor of type {dtype} and shape {data['shape']}")
    buffer = zlib.decompressobj().decompress(base64.b64decode(data["zlib"]), size * dtype.itemsize)
    tensor = torch.from_numpy(np.frombuffer(buffer, dtype).reshape(data["shape"]).copy())
    return tensor.float() if tensor.is_floating_point() else tensor
