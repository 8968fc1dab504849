"""Estimators of a game's Shapley values. They know nothing of models."""

from deepshap.shapley.enumeration import exact
from deepshap.shapley.game import Estimate, Game
from deepshap.shapley.kernel_shap import kernel
from deepshap.shapley.permutations import sampling
from deepshap.shapley.surrogate import lime

__all__ = ["Estimate", "Game", "exact", "kernel", "lime", "sampling"]
