from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

from deepshap import DeepShapError
from deepshap.repairing.checkpoint_writer import CheckpointWriter


def create_model():
    return nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))


def write_with_zero_head(model, weights, weights_key=None):
    writer = CheckpointWriter(weights.parent, model, "1", weights, weights_key)
    for parameter in model[1].parameters():
        nn.init.zeros_(parameter)
    writer.write_checkpoint()
    return writer.path


def test_only_the_chosen_entrys_last_layer_changes(tmp_path):
    model, path = create_model(), tmp_path / "best.ckpt"
    state = {f"module.{key}": value.half() for key, value in model.state_dict().items()}
    others = {"epoch": 3, "best": np.float32(0.5), "args": Namespace(data=Path("a/b"))}
    torch.save({"model": state, "ema": dict(state), "mean": np.arange(3.0), **others}, path)
    original_bytes = path.read_bytes()

    content = torch.load(write_with_zero_head(model, path, "ema"), weights_only=False)

    expected = {key: value * ("module.0" in key) for key, value in state.items()}
    torch.testing.assert_close(content.pop("ema"), expected, rtol=0, atol=0)
    torch.testing.assert_close(content.pop("model"), state, rtol=0, atol=0)
    assert content.pop("mean").tolist() == [0, 1, 2]
    assert content == others and type(content["best"]) is np.float32
    assert path.read_bytes() == original_bytes


def test_a_safetensors_file_keeps_its_format_and_metadata(tmp_path):
    model, path = create_model(), tmp_path / "model.safetensors"
    safetensors.torch.save_file(model.state_dict(), path, {"format": "pt"})

    repaired = write_with_zero_head(model, path)

    torch.testing.assert_close(safetensors.torch.load_file(repaired), dict(model.state_dict()))
    with safetensors.safe_open(repaired, "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_a_pruned_last_layer_is_refused(tmp_path):
    pruned = create_model()
    prune.l1_unstructured(pruned[1], "weight", 0.5)
    torch.save(pruned.state_dict(), tmp_path / "best.pt")
    with pytest.raises(DeepShapError, match="pruning mask"):
        write_with_zero_head(create_model(), tmp_path / "best.pt")


def test_a_changed_backbone_is_written_under_each_of_its_keys(tmp_path):
    shared, path = nn.Linear(2, 2), tmp_path / "best.pt"
    model = nn.Sequential(shared, nn.Linear(2, 2), shared)
    torch.save({"model": model.state_dict()}, path)
    nn.init.ones_(shared.weight)

    content = torch.load(write_with_zero_head(model, path))

    torch.testing.assert_close(content["model"], model.state_dict(), rtol=0, atol=0)
