import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

from deepshap.core.methods import REFERENCE_KINDS
from deepshap.pipeline.references.synthetic import (
    PER_INPUT_KINDS,
    draw_per_input_references,
    draw_shared_references,
)


def draw_references(kind, pixels, seed=0):
    return torch.cat(
        [
            draw_shared_references(kind, pixels.shape, seed),
            draw_per_input_references(kind, pixels, seed),
        ]
    )


@given(st.sampled_from(REFERENCE_KINDS), st.lists(st.integers(1, 9), min_size=2, max_size=4))
def test_every_kind_makes_pixels_of_any_shape(kind, shape):
    references = draw_references(kind, torch.rand(shape))
    assert list(references.shape[1:]) == shape and references.dtype == torch.float32
    assert references.min() >= 0 and references.max() <= 1


@pytest.mark.parametrize("kind", REFERENCE_KINDS)
def test_a_kind_is_shared_between_inputs_only_if_it_ignores_their_pixels(kind):
    first, second = (draw_references(kind, torch.rand(3, 8, 8)) for _ in range(2))
    assert (kind in PER_INPUT_KINDS) != torch.equal(first, second)


@pytest.mark.parametrize("kind", ["blur", "mean"])
def test_blur_and_mean_keep_each_channels_colour_and_lose_the_detail(kind):
    pixels = torch.rand(3, 64, 64) * torch.tensor([1, 0.5, 0]).view(3, 1, 1)
    (reference,) = draw_references(kind, pixels)
    torch.testing.assert_close(reference.mean((1, 2)), pixels.mean((1, 2)))
    assert reference[0].std() < pixels[0].std() / 5


def test_blur_is_a_gaussian_filter_with_mirrored_edges_on_any_scale():
    pixels = 255 * torch.rand(2, 40, 60)
    expected = ndimage.gaussian_filter(pixels.numpy(), (0, 2, 3), truncate=8)
    torch.testing.assert_close(draw_references("blur", pixels)[0], torch.from_numpy(expected))


@pytest.mark.parametrize("kind", ["mixed", "leaves", "noise"])
def test_random_kinds_follow_their_seed_alone(kind):
    pixels = torch.zeros(3, 16, 16)
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    references = draw_references(kind, pixels, seed=1)
    assert len(references.unique(dim=0)) == 8
    assert torch.equal(references, draw_references(kind, pixels, seed=1))
    assert not torch.equal(references, draw_references(kind, pixels, seed=2))
    assert torch.equal(torch_state, torch.get_rng_state())
    assert (numpy_state == np.random.get_state()[1]).all()


def test_noise_falls_as_one_over_frequency():
    amplitude = (
        torch.fft.fft2(draw_references("noise", torch.zeros(3, 128, 128)))
        .abs()
        .mean((0, 1))[0, 1:40]
    )
    slope = np.polyfit(np.log(np.arange(1, 40)), amplitude.log().numpy(), 1)[0]
    assert slope == pytest.approx(-1, abs=0.1)


def test_leaves_have_the_edges_of_a_photograph_and_noise_has_none():
    leaves, noise = (
        draw_references(kind, torch.zeros(3, 128, 128)).diff() for kind in ("leaves", "noise")
    )
    assert stats.kurtosis(leaves, None) > 5 and abs(stats.kurtosis(noise, None)) < 1


def test_mixed_is_half_leaves_and_half_soft_leaves_on_the_blurred_image():
    pixels = torch.rand(3, 128, 128) * 0.2 + torch.linspace(0.3, 0.5, 128)
    (sharp, soft), blurred = (
        draw_references("mixed", pixels).chunk(2),
        draw_references("blur", pixels),
    )
    assert torch.equal(sharp, draw_references("leaves", pixels)[:4])
    assert (soft - blurred).mean((2, 3)).abs().max() < 0.005 < (soft - blurred).std((2, 3)).min()
    assert soft.diff().abs().max() < sharp.diff().abs().max() / 3


def test_the_blurred_image_keeps_its_scale_under_the_leaves():
    assert (draw_references("mixed", torch.full((3, 16, 16), 200.0))[4:] - 200).abs().max() < 1


def test_overwriting_references_does_not_change_the_next_ones():
    first = draw_references("leaves", torch.zeros(3, 8, 8))
    expected = first.clone()
    first.zero_()
    assert torch.equal(draw_references("leaves", torch.zeros(3, 8, 8)), expected)
