import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn
from torchvision import transforms

import deepshap
from deepshap import DeepShapError, load_image, metrics
from tests.images import PREPROCESS, create_image, create_small_cnn


def predict(images, preprocess=PREPROCESS):
    torch.manual_seed(0)
    pipeline = deepshap.Pipeline(create_small_cnn(), preprocess=preprocess, returns="logits")
    return pipeline.predict(images)[0]


@pytest.mark.parametrize(
    "decode", [load_image, lambda image: load_image(image).numpy(), transforms.PILToTensor()]
)
def test_decoded_pixels_are_preprocessed_like_their_file(decode):
    images = [create_image(), create_image(seed=1)]
    assert predict(decode(images[0])).equal(predict(images[0]))
    assert predict([decode(image) for image in images]).equal(predict(images))


def test_decoded_pixels_keep_their_bit_depth():
    image = Image.fromarray(np.full((40, 40), 30_100, np.uint16))
    tensor_transform = transforms.Compose(
        [transforms.Resize(32), transforms.Normalize(0.46, 0.001)]
    )
    expected = predict(image, tensor_transform)
    torch.testing.assert_close(predict(load_image(image), tensor_transform), expected)


@pytest.mark.parametrize("wrap", [lambda pixels: pixels, lambda pixels: [pixels]])
def test_pixels_of_the_models_own_shape_are_ambiguous(wrap):
    with pytest.raises(DeepShapError, match=r"an image or a preprocessed input.*images\[None\]"):
        predict(wrap(load_image(create_image(32, 32))))


def test_they_are_not_ambiguous_if_preprocessing_changes_nothing():
    transform = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    assert predict(transform(create_image()), transform).equal(predict(create_image(), transform))


def test_a_normalised_input_is_not_preprocessed_again():
    model_input = PREPROCESS(create_image())
    assert predict(model_input).equal(predict(create_image()))
    assert predict(model_input[None]).equal(predict(create_image()))
    with pytest.raises(DeepShapError, match="Stack preprocessed ones"):
        predict([model_input, model_input])


@pytest.mark.parametrize("axes", ["HWC", None])
@pytest.mark.parametrize("options", [{}, {"method": "kernel", "segments": 8}], ids=str)
def test_a_channels_last_transform_gives_the_same_heatmap(axes, options):
    net, options = create_small_cnn(), {"references": "blur", "returns": "logits", **options}
    expected = deepshap.explain(net, create_image(), preprocess=PREPROCESS, **options)
    actual = deepshap.explain(
        lambda images: net(images.permute(0, 3, 1, 2)),
        create_image(),
        preprocess=lambda image: PREPROCESS(image).permute(1, 2, 0),
        axes=axes,
        **options,
    )
    torch.testing.assert_close(actual.values.movedim(-1, 2), expected.values)
    overlays = [
        np.asarray(deepshap.plot.overlay(result, create_image())) for result in (actual, expected)
    ]
    assert np.abs(np.subtract(*overlays, dtype=float)).mean() < 0.1


def test_masks_boxes_and_overlays_follow_a_padding_transform():
    def pad_to_square(image):
        return transforms.ToTensor()(ImageOps.pad(image, (64, 64)))

    image, box = Image.new("RGB", (256, 128)), (32, 16, 96, 48)
    image.paste("white", box)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    options = {"references": "black", "returns": "values", "targets": 0}
    explanation = deepshap.explain(model, image, preprocess=pad_to_square, **options)
    for region in ({"masks": image.convert("L")}, {"boxes": box}):
        assert metrics.localisation(explanation, **region).inside > 0.85
    overlay = np.asarray(deepshap.plot.overlay(explanation, image)).astype(int)
    rows, columns = np.nonzero(np.ptp(overlay, axis=2) > 40)
    np.testing.assert_allclose([columns.mean(), rows.mean()], (64, 32), atol=2)
