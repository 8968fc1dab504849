"""Helpers that create explanations with thumbnails and inspect the figures drawn from them."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image

from deepshap.core.explanation.thumbnail import Thumbnail
from deepshap.core.normalisation import Normalisation
from deepshap.heatmaps.masks import compute_coverage
from deepshap.models.classifier import Classifier
from deepshap.preprocessing.resize_crop import ResizeCropNormalize
from tests.images import create_explanation

GREY = torch.full((200, 400, 3), 128, dtype=torch.uint8)


def create_grey_explanation(values, crop=(0.25, 0.0, 0.75, 1.0), **fields):
    """Return an explanation of `values` that cover `crop` of a grey 400×200 image."""
    return create_explanation(values, photos=(Thumbnail(GREY, crop, "grey.png"),), **fields)


def create_brightness_model(mode, size=32):
    """Return a classifier whose one output is the input's mean."""
    preprocessing = ResizeCropNormalize(
        (3, size, size), Normalisation((0.0,), (1.0,)), (size + 4,) * 2, mode, "bilinear"
    )
    return Classifier(lambda x: x.mean((1, 2, 3))[:, None], mode, preprocessing)


def draw_square(size, x, y, radius=8):
    """Return a black image with a white square around (x, y)."""
    image = Image.new("RGB", size)
    image.paste("white", (x - radius, y - radius, x + radius, y + radius))
    return image


def measure_redness(image):
    """Return red minus blue, which is positive where the score is raised and 0 on grey."""
    colours = np.asarray(image, int)
    return colours[..., 0] - colours[..., 2]


def find_centroid(mask):
    return np.argwhere(mask).mean(0)[::-1] + 0.5


def list_texts(figure):
    return [text.get_text() for ax in figure.axes for text in ax.texts]


def render_overlays(sheet):
    """Return the title and the image of every heatmap panel."""
    page = sheet.page
    return [(p.heading.title, p.render_image(page.style, page.limit)) for p in page.heatmap_panels]


def render_background(sheet, index=0):
    """Return the image of a heatmap panel without its heatmap."""
    return replace(sheet.page.heatmap_panels[index], heatmap=None).render_image(sheet.page.style, 0)


def project_masks(explanation, masks=None, boxes=None):
    size = explanation.inputs.shape[2:]
    return compute_coverage(masks, boxes, explanation.photos, len(explanation), size)
