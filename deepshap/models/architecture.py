"""Building a library's architecture with the head and the input channels of a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from deepshap.models.checkpoint import Checkpoint
from deepshap.models.initialisation import skip_initialisation

Convolution = nn.Conv2d | nn.Conv3d


@dataclass(frozen=True)
class BuildOptions:
    """What a model library needs, beside the name, to build a model."""

    checkpoint: Checkpoint | None = None  # replaces the pretrained weights
    size: tuple[int, ...] | None = None  # of the input; a transformer is built for one size
    needs_embeddings: bool = False  # rather than class scores, so a backbone is sufficient
    transform_input: bool | None = None  # of torchvision's GoogLeNet and Inception v3


def build_model(
    create_model: Callable[..., nn.Module], checkpoint: Checkpoint | None, is_head_optional: bool
) -> nn.Module:
    """Build a model, with the class count, input channels and weights of `checkpoint`.

    Args:
        create_model: Builds the architecture, and accepts `num_classes`.
        checkpoint: If None, the model keeps the weights that `create_model` loads.
        is_head_optional: Whether the checkpoint may lack the last linear layer.

    Raises:
        DeepShapError: If the checkpoint does not fit the architecture.
    """
    with skip_initialisation():
        model = create_model()
        if checkpoint is None:
            return model
        state = {key: saved.value for key, saved in checkpoint.match_tensors(model).items()}
        expected = model.state_dict()
        heads = [
            state[key]
            for key, tensor in expected.items()
            if key in state and state[key].ndim and state[key].shape[:1] != tensor.shape[:1]
        ]
        if getattr(model, "num_classes", None) == 0:  # a backbone to which the user added a head
            heads = [
                value for key, value in state.items() if key not in expected and value.ndim > 1
            ]
        if heads:
            model = create_model(num_classes=len(heads[-1]))
        linear_names = [name for name, m in model.named_modules() if isinstance(m, nn.Linear)]
        if is_head_optional and linear_names and f"{linear_names[-1]}.weight" not in state:
            model.set_submodule(linear_names[-1], nn.Identity())
        name, stem = find_first_convolution(model)
        weight = state.get(f"{name}.weight")
        if stem and weight is not None and weight.shape[1:2] not in ((), stem.weight.shape[1:2]):
            _set_input_channels(model, stem, weight.shape[1], has_bias=f"{name}.bias" in state)
        checkpoint.load_into(model)
    return model


def find_first_convolution(model: nn.Module) -> tuple[str, Convolution | None]:
    """Return the name and module of the model's first convolution, or `("", None)`."""
    convolutions = ((name, m) for name, m in model.named_modules() if isinstance(m, Convolution))
    return next(convolutions, ("", None))


def _set_input_channels(
    model: nn.Module, stem: Convolution, channel_count: int, has_bias: bool
) -> None:
    """Resize the first layer, as users do for grey or multispectral images."""
    for module in model.modules():  # Hugging Face's embeddings validate their input against this
        if getattr(module, "num_channels", None) == stem.in_channels and stem in module.modules():
            vars(module)["num_channels"] = channel_count
    stem.in_channels = channel_count
    shape = (stem.out_channels, channel_count, *stem.kernel_size)
    stem.weight = nn.Parameter(stem.weight.new_zeros(shape))
    stem.bias = nn.Parameter(stem.weight.new_zeros(stem.out_channels)) if has_bias else None
