import numpy as np
import pytest
import torch
from PIL import Image

from deepshap.auditing.shortcuts import crop_source_tile, describe_batch, estimate_normalisation
from deepshap.auditing.shortcuts.descriptors import Descriptors
from deepshap.auditing.shortcuts.image_statistics import STATISTICS
from deepshap.core.normalisation import Normalisation
from deepshap.core.outputs import OutputSpec
from tests.auditing.shortcuts.synthetic import IDENTITY, create_images


def describe_images(inputs, normalisation=IDENTITY, heatmaps=None, **options):
    heatmaps = torch.zeros(len(inputs), 56, 56) if heatmaps is None else heatmaps
    outputs = torch.zeros(len(inputs), 2)
    return describe_batch(inputs, heatmaps, outputs, OutputSpec(), normalisation, **options)


@pytest.mark.parametrize("shape", [(3, 224, 224), (3, 128, 128), (1, 1, 1), (5, 9, 700)])
def test_a_descriptor_is_small_and_finite_for_noise_and_for_flat_images(shape):
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0)).round()
    packed = describe_images(torch.stack([noise, noise * 0, noise * 0 + 1]))
    assert max(map(len, packed)) <= 6000
    assert all(np.isfinite(Descriptors(packed)[name]).all() for name in STATISTICS)


def test_a_descriptor_depends_on_the_pixels_and_not_on_batch_layout_or_normalisation():
    images, normalisation = create_images(4), Normalisation((0.4, 0.5, 0.6), (0.2, 0.3, 0.2), True)
    expected = Descriptors(describe_images(images)[2:3])
    inputs = normalisation.normalise_pixels(images[2:3]).movedim(1, -1)
    actual = Descriptors(describe_images(inputs, normalisation, input_axes="HWC"))
    for name in STATISTICS:
        np.testing.assert_allclose(actual[name], expected[name], atol=0.01, err_msg=name)
    assert (actual.decode_previews([0]) - expected.decode_previews([0])).abs().mean() < 0.002


def test_the_evidence_mask_has_the_shape_of_the_heatmap():
    heatmaps = torch.zeros(1, 48, 48)
    heatmaps[0, 10, 4:44] = 1
    descriptors = Descriptors(describe_images(create_images(1), heatmaps=heatmaps))
    expected = torch.zeros(48, 48)
    expected[9:12, 3:45] = 1
    assert torch.equal(descriptors.decode_mask("evidence_mask", 0), expected)


@pytest.mark.parametrize(("shape", "axes"), [((5, 3, 8, 8), "TCHW"), ((1, 8, 8, 8), "CDHW")])
def test_clips_crops_and_volumes_have_empty_descriptors(shape, axes):
    assert describe_images(torch.zeros(2, *shape), input_axes=axes) == [b"", b""]


def test_the_source_tile_starts_on_a_jpeg_block():
    columns = np.broadcast_to(np.arange(203, dtype=np.uint8), (77, 203))
    tile = crop_source_tile(Image.fromarray(columns.copy()))
    assert (
        tile.shape == (3, 64, 64)
        and tile[0, 0, 0] % 16 == 0
        and tile[0, 0, 0] < 101 < tile[0, 0, -1]
    )


def test_an_unknown_normalisation_is_estimated_from_black_and_white():
    pixels = torch.tensor([0.0, 0.3, 1]).view(3, 1, 1, 1).expand(3, 3, 2, 2)
    inputs = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)).normalise_pixels(pixels)
    torch.testing.assert_close(estimate_normalisation(inputs).restore_pixels(inputs), pixels)
