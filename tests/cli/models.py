"""Tiny classifiers that the tests name on the command line, as a user's own file."""

import numpy as np
import torch
from torch import nn


def create_colour_model(classes=3):
    """Predict the strongest colour: red, green or blue."""
    model = nn.Sequential(
        nn.Conv2d(3, 3, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes)
    )
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(3)[:, :, None, None])
        model[4].weight.copy_(4 * torch.eye(3)[:classes])
        model[0].bias.zero_()
        model[4].bias.zero_()
    return model


def create_redness_model():
    """One logit, above zero for a red image."""
    model = create_colour_model(classes=1)
    nn.init.constant_(model[4].bias, -1)
    return model


def create_timm_model():
    import timm

    return timm.create_model("test_resnet", num_classes=3)


def create_model_with_preprocessing():
    return (
        create_colour_model(),
        lambda image: torch.tensor(np.array(image.resize((12, 12)))).movedim(2, 0) / 255,
    )


class RunningMaximum(nn.Module):
    """A running maximum has no rule, so Deep SHAP refuses it."""

    def forward(self, x):
        return x.flatten(2).cummax(-1).values.mean(-1)


def create_unsupported_model():
    return nn.Sequential(nn.ReLU(), RunningMaximum())


class Fragile(nn.Module):
    """Returns NaN for a white image."""

    def forward(self, x):
        return (0.9 - x.mean((2, 3))).log()


def create_multilabel_model():
    """Three independent logits, each above zero where its colour is strong."""
    model = create_colour_model()
    nn.init.constant_(model[4].bias, -0.5)
    return model


def create_age_model():
    """A regression: 58, and a little more for a red image."""
    model = create_colour_model(classes=1)
    nn.init.constant_(model[4].bias, 58)
    return model


def create_red_probability_model():
    return nn.Sequential(create_redness_model(), nn.Sigmoid())
