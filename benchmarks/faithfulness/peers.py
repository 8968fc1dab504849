"""The peers' heatmaps (N, H, W) of the raw logit, for images (N, 3, H, W) and their classes."""

import copy
import sys
import types
from functools import cache
from unittest.mock import Mock

import torch
from torch import nn
from torch.nn import functional


def run_peer(benchmark, peer, images, targets):
    """Call the function `peer` in batches of eight images."""
    batches = zip(images.split(8), targets.split(8), strict=True)
    return torch.cat([peer(benchmark, *batch).cpu() for batch in batches])


def _sum_target_logits(logits, targets):
    return logits.gather(1, targets[:, None].to(logits.device)).sum()


def compute_grad_cam(benchmark, images, targets):
    """Run on a CNN's last feature map, or on the patch tokens that enter a ViT's last attention.

    The final ReLU is omitted: it would only tie the lower half of the ranking.
    """
    model = benchmark.model
    if benchmark.patch_size:
        activations = []
        layer = model.blocks[-1].norm1
        with layer.register_forward_hook(
            lambda _, __, out: activations.append(out.requires_grad_())
        ):
            score = _sum_target_logits(model(images), targets)
        features, gradient = (
            tokens[:, model.num_prefix_tokens :].mT.unflatten(2, model.patch_embed.grid_size)
            for tokens in (activations[0], *torch.autograd.grad(score, activations))
        )
    else:
        features = model.forward_features(images).requires_grad_()
        (gradient,) = torch.autograd.grad(
            _sum_target_logits(model.forward_head(features), targets), features
        )
    cam = (features * gradient.mean((2, 3), keepdim=True)).sum(1, keepdim=True)
    return functional.interpolate(cam, images.shape[2:], mode="bilinear")[:, 0].detach()


def compute_integrated_gradients(benchmark, images, targets):
    """Run with captum's defaults: 50 steps from zero, which is grey after normalisation."""
    from captum.attr import IntegratedGradients

    values = IntegratedGradients(benchmark.model).attribute(
        images, target=targets.tolist(), internal_batch_size=32
    )
    return values.sum(1).detach().float()


def compute_partition(benchmark, images, targets):
    """Run shap's recipe for images, with its default of 500 calls."""
    explainer, maps = _create_partition_explainer(benchmark), []
    for image, target in zip(images.permute(0, 2, 3, 1).cpu(), targets, strict=True):
        explanation = explainer(image[None].numpy(), outputs=target[None].numpy(), silent=True)
        maps.append(torch.from_numpy(explanation.values[0]).sum((2, 3)).float())
    return torch.stack(maps)


@cache
def _create_partition_explainer(benchmark):
    import shap  # its blur needs `pip install opencv-python-headless`

    def predict_logits(images):
        return benchmark.compute_logits(torch.from_numpy(images).permute(0, 3, 1, 2)).cpu().numpy()

    masker = shap.maskers.Image("blur(128,128)", (*benchmark.images.shape[2:], 3))
    return shap.PartitionExplainer(predict_logits, masker)


def compute_attn_lrp(benchmark, images, targets):
    """Apply lxt's recipe for torchvision's ViT to a copy of timm's. Needs `pip install lxt`."""
    # lxt's language models do not import beside transformers 5, and are not needed.
    sys.modules.setdefault("lxt.efficient.models", Mock())
    from lxt.efficient import patches, zennit_patches
    from zennit.composites import LayerMapComposite
    from zennit.core import BasicHook
    from zennit.rules import Gamma

    if BasicHook.forward is not zennit_patches.forward:
        zennit_patches.monkey_patch_zennit()
    model = copy.deepcopy(benchmark.model)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.LayerNorm):
            layer.forward = types.MethodType(patches.layer_norm_forward, layer)
        elif name.endswith("mlp.act"):
            layer.original_forward = layer.forward
            layer.forward = types.MethodType(patches.non_linear_forward, layer)
        elif name.endswith(("q_norm", "k_norm")):
            layer.forward = torch.Tensor.detach
    with LayerMapComposite([(nn.Conv2d, Gamma(0.25)), (nn.Linear, Gamma(0.05))]).context(model):
        images = images.clone().requires_grad_()
        _sum_target_logits(model(images), targets).backward()
    return (images * images.grad).sum(1).detach()
