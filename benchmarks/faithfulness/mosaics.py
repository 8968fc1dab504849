"""Localisation on 2×2 mosaics: does each class's heatmap lie in that class's cell?"""

from torch.nn import functional

from benchmarks.faithfulness import peers
from benchmarks.faithfulness.benchmark import format_interval
from deepshap.heatmaps.heatmap import heatmap

_CHANCE = 0.25


def create_mosaics(images, targets):
    """Tile four images of different classes into each input; return them with classes (N, 4)."""
    indices = sorted({int(target): index for index, target in enumerate(targets)}.values())
    indices = indices[: len(indices) // 4 * 4]
    cells = functional.interpolate(images[indices], None, 0.5, "bilinear", antialias=True)
    tiled = cells.unflatten(0, (-1, 2, 2)).permute(0, 3, 1, 4, 2, 5)
    return tiled.reshape(-1, *images.shape[1:]), targets[indices].view(-1, 4)


def compute_positive_shares(maps):
    """Return the share of each heatmap's positive values (N, 4, H, W) that lies in its own cell."""
    cells = functional.adaptive_avg_pool2d(maps.clamp_min(0), 2).flatten(2)
    shares = cells.diagonal(dim1=1, dim2=2) / cells.sum(2)
    return shares.nan_to_num(_CHANCE).flatten().numpy()


def compute_top_decile_shares(maps):
    """Return the share of each heatmap's top tenth of pixels that lies in its own cell.

    It depends only on the ranking, not on the heatmap's zero level. Ties all count.
    """
    thresholds = maps.flatten(2).quantile(0.9, dim=2, interpolation="higher")
    return compute_positive_shares((maps >= thresholds[..., None, None]).float())


def compare_on_mosaics(benchmark):
    """Yield both measures. Grad-CAM is not smoothed, which would carry it across the cells."""
    mosaics, classes = create_mosaics(benchmark.images, benchmark.targets)
    deep_maps = heatmap(benchmark.explain_images(mosaics, classes))
    repeated = mosaics.repeat_interleave(4, 0)
    cam_maps = peers.run_peer(benchmark, peers.compute_grad_cam, repeated, classes.flatten())
    measures = {"Positive share": compute_positive_shares, "Top tenth": compute_top_decile_shares}
    for name, measure in measures.items():
        deep, cam = measure(deep_maps), measure(cam_maps.unflatten(0, classes.shape))
        means = f"Deep SHAP {deep.mean():.3f}, Grad-CAM {cam.mean():.3f}"
        yield name, f"{means}, difference {format_interval(deep - cam, '+')} on {len(deep)} images"
