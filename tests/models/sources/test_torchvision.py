"""Models from torchvision."""

import pytest
import torch
import torchvision

from deepshap import DeepShapError, load_model
from tests.images import create_image


def test_a_torchvision_name_provides_its_preprocessing_and_labels(tmp_path, monkeypatch):
    model, weights = torchvision.models.squeezenet1_1(), torchvision.models.SqueezeNet1_1_Weights
    (cache := tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(model.state_dict(), cache / weights.DEFAULT.url.rpartition("/")[2])
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    classifier = load_model("squeezenet1_1")
    assert classifier.preprocessing.read_input(create_image()).equal(
        weights.DEFAULT.transforms()(create_image())
    )
    assert (classifier.labels[281], classifier.returns) == ("tabby", "logits")
    batch = torch.randn(1, 3, 32, 32)
    assert classifier.model(batch).equal(model.eval()(batch))


@pytest.mark.parametrize("transform_input", [False, True])
def test_the_user_states_googlenets_transform_input(transform_input, tmp_path):
    arguments = {"num_classes": 2, "aux_logits": False, "init_weights": False}
    model = torchvision.models.googlenet(transform_input=transform_input, **arguments)
    batch = torch.randn(2, 3, 32, 32)
    torch.optim.swa_utils.update_bn([batch], model)  # so that the outputs depend on the input
    torch.save(model.state_dict(), path := tmp_path / "best.pt")
    with pytest.raises(DeepShapError, match="transform_input="):
        load_model("googlenet", weights=path)
    classifier = load_model("googlenet", weights=path, transform_input=transform_input)
    assert classifier.model(batch).equal(model.eval()(batch))
