"""The result type and its saved format."""

from deepshap.core.explanation.explanation import Explanation, Index, load

__all__ = ["Explanation", "Index", "load"]
