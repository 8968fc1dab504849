"""What precision="bfloat16" does to the values. This runs, slowly, on any processor."""

import skimage.data
from PIL import Image

import deepshap
from benchmarks.speed.workloads import TIMM


def generate_rows(options):
    yield "bfloat16", "Error of the single values", "Correlation of the maps", "Residual"
    image = Image.fromarray(skimage.data.chelsea())
    for name in (name for name in ("ResNet-18", "ResNet-50") if options.only in name):
        model = deepshap.load_model(TIMM[name])
        exact, reduced = (deepshap.Pipeline(model, precision=p)(image) for p in (None, "bfloat16"))
        error = (reduced.values - exact.values).norm() / exact.values.norm()
        agreement = float(deepshap.metrics.agreement(exact, reduced))
        residual = float(reduced.residual / (reduced.outputs - reduced.base_values))
        yield name, f"{error:.0%}", f"{agreement:.4f}", f"{abs(residual):.2%}"
