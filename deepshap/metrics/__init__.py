"""Metrics of heatmaps: faithfulness, localisation, agreement and occlusion."""

from deepshap.metrics.faithfulness import Curves, faithfulness
from deepshap.metrics.localisation import Localisation, localisation
from deepshap.metrics.map_agreement import agreement
from deepshap.metrics.occlusion import WhatIf, what_if

__all__ = [
    "Curves",
    "Localisation",
    "WhatIf",
    "agreement",
    "faithfulness",
    "localisation",
    "what_if",
]
