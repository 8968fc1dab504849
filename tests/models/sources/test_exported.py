from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from deepshap import DeepShapError, explain, load, load_model
from deepshap.cli import run_command
from tests.images import PREPROCESS, create_image, create_small_cnn


def test_an_exported_view_fits_another_memory_layout(tmp_path):
    class Flat(torch.nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    x = torch.rand(2, 3, 4, 4)
    torch.export.save(torch.export.export(Flat(), (x,)), tmp_path / "flat.pt2")
    assert load_model(tmp_path / "flat.pt2").model(x.mT).equal(x.mT.flatten(1))


def test_an_export_declares_its_input_size(tmp_path):
    model = create_small_cnn()
    torch.export.save(torch.export.export(model, (torch.zeros(1, 3, 24, 32),)), tmp_path / "m.pt2")
    classifier = load_model(tmp_path / "m.pt2", mean=0, std=1)
    stretched = transforms.ToTensor()(transforms.Resize((24, 32))(create_image()))
    assert classifier.preprocessing.read_input(create_image()).equal(stretched)
    torch.testing.assert_close(classifier.model(stretched[None]), model(stretched[None]))


def test_a_torchscript_file_is_a_model_not_a_checkpoint(tmp_path):
    model, path = create_small_cnn(), tmp_path / "traced.pt"
    torch.jit.trace(model, torch.zeros(1, 3, 32, 32)).save(path)
    with pytest.raises(DeepShapError, match="Pass it as the model"):
        load_model("test_resnet", weights=path)
    actual = explain(load_model(path, preprocess=PREPROCESS), create_image(), references="black")
    expected = explain(model, create_image(), preprocess=PREPROCESS, references="black")
    torch.testing.assert_close(actual.values, expected.values)


# Class 1 is the red in the top left quarter, and class 0 reads nothing.
WEIGHTS = np.zeros((3, 32, 32, 2), np.float32)
WEIGHTS[0, :16, :16, 1] = 4 / 256


@pytest.fixture
def write_onnx(tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)

    def write_model(rows="N", channels_last=False, outputs="float[?, 2] y"):
        shape = f"{rows}, 32, 32, 3" if channels_last else f"{rows}, 3, 32, 32"
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 17]> g (float[{shape}] x) => ({outputs})'
            "{ flat = Flatten(x) y = MatMul(flat, w) }"
        )
        weights = np.moveaxis(WEIGHTS, 0, 2) if channels_last else WEIGHTS
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights.reshape(-1, 2), "w"))
        onnx.save(model, "m.onnx")

    pixels = np.zeros((32, 32, 3), np.uint8)
    pixels[:16, :16, 0] = pixels[16:, 16:, 0] = 255
    Image.fromarray(pixels).save("two.png")
    return write_model


def assert_credits_the_top_left(explanation):
    assert explanation.method == "kernel" and explanation.outputs.item() == pytest.approx(4)
    assert explanation.values[0, 0, :, :16, :16].sum() == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize(("rows", "channels_last"), [("N", False), (1, True), (7, False)])
def test_an_onnx_file_is_explained_by_kernel_shap(rows, channels_last, write_onnx):
    write_onnx(rows, channels_last)
    classifier = load_model("m.onnx", mean=0, std=1)
    assert_credits_the_top_left(explain(classifier, "two.png", references="black", score="logit"))


def test_an_onnx_file_with_two_outputs_from_the_command_line(write_onnx, capsys):
    write_onnx(1, outputs="float[?, ?] flat, float[?, 2] y")
    line = (
        "explain two.png --model m.onnx --mean 0 --std 1 --references black --score logit --out out"
    )
    assert run_command(line.split()) == 1 and "--output" in capsys.readouterr().err
    assert run_command(f"{line} --output y".split()) == 0
    assert_credits_the_top_left(load("out/two.png.npz"))


def test_a_damaged_onnx_file_is_refused_in_one_line(write_onnx):
    write_onnx()
    Path("m.onnx").write_bytes(Path("m.onnx").read_bytes()[:999])
    with pytest.raises(DeepShapError, match=r"^cannot load the model m\.onnx.*$"):
        load_model("m.onnx")
