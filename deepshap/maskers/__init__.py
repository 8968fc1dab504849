"""Maskers turn coalitions into model inputs."""

from deepshap.maskers.base import Masker, Masking
from deepshap.maskers.features import FeatureMasker
from deepshap.maskers.superpixel import SuperpixelMasker, segment_superpixels

__all__ = ["FeatureMasker", "Masker", "Masking", "SuperpixelMasker", "segment_superpixels"]
