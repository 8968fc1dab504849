"""The meaning of a model's outputs, from which every probability, score and title follows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError, check_choice, format_option
from deepshap.core.formatting import format_number, format_percent

Returns = Literal["logits", "multilabel", "probabilities", "values"]
Score = Literal["logit", "centred_logit", "probability", "log_odds"]

_MIN_REFERENCE_COUNT = 8  # a trained logit does not stay between 0 and 1 on this many references
_SUM_TOLERANCE = 1e-2  # the rounding error of a distribution's sum in half precision


@dataclass(frozen=True)
class OutputSpec:
    """The meaning of outputs (..., outputs). Its methods take them as the model returns them.

    Attributes:
        returns: What the outputs are.
        assumed: Whether `returns` was inferred, because nothing declared it.
        binary: Whether a single output stands for two classes, and is high for the second.
    """

    returns: Returns = "logits"
    assumed: bool = False
    binary: bool = False

    @property
    def has_probabilities(self) -> bool:
        """Whether the outputs are probabilities, or can be converted to them."""
        return self.returns != "values"

    def has_softmax(self, outputs: Tensor) -> bool:
        """Return whether `outputs` are the logits of mutually exclusive classes."""
        return self.returns == "logits" and outputs.shape[-1] > 1

    def expand_binary(self, outputs: Tensor) -> Tensor:
        """Return `outputs` as (..., classes), with a column for a binary model's first class."""
        if not self.binary:
            return outputs
        first_class = 1 - outputs if self.returns == "probabilities" else -outputs
        return torch.cat([first_class, outputs], -1)

    def convert_scores(self, outputs: Tensor, score: Score) -> Tensor:
        """Return every class's `score` (..., classes). Probabilities and values are unchanged."""
        scores = self.expand_binary(outputs)
        if score == "logit" or self.returns in ("probabilities", "values"):
            return scores
        if score == "centred_logit":
            return scores - scores.mean(-1, keepdim=True)
        if not self.has_softmax(outputs):  # an independent logit is its class's log-odds
            return scores.sigmoid() if score == "probability" else scores
        return scores.softmax(-1) if score == "probability" else _compute_log_odds(scores)

    def compute_display_values(self, outputs: Tensor) -> Tensor:
        """Return the numbers to display (..., classes): probabilities, or else the values."""
        return self.convert_scores(outputs, "probability")

    def format_display_value(self, reading: float) -> str:
        """Format a displayed number, as "98%", "softmax 50%" or "58"."""
        if not self.has_probabilities:
            return format_number(reading, digits=4)
        prefix = "softmax " if self.assumed and self.returns == "logits" else ""
        return prefix + format_percent(reading)

    def resolve_score(self, score: Score | None, outputs: Tensor) -> Score:
        """Return `score` or, for None, "centred_logit" under a softmax and "logit" otherwise.

        Raises:
            DeepShapError: If `score` is "centred_logit" and the model has no softmax.
        """
        if score is None:
            return "centred_logit" if self.has_softmax(outputs) else "logit"
        if score == "centred_logit" and not self.has_softmax(outputs):
            raise DeepShapError(
                f"{format_option('score', score)} needs the logits of a softmax over two or more "
                f"classes, but the model has {outputs.shape[-1]} outputs with "
                f"{format_option('returns', self.returns)}. Omit {format_option('score')} to "
                "explain the outputs as they are."
            )
        return score

    def get_unit(self, score: Score) -> str:
        """Return the unit of the values when `score` is explained.

        Raises:
            DeepShapError: If `score` cannot be computed from these outputs.
        """
        check_choice("score", score, get_args(Score))
        if self.returns == "probabilities" and score != "log_odds":
            return "probability"
        if self.returns == "values" and score == "logit":
            return "value"
        if self.returns in ("logits", "multilabel"):
            return score
        if self.assumed and self.returns == "values":
            raise _create_ambiguity_error(
                f"{format_option('score', score)} depends on the meaning of the outputs, which "
                "stay within 0 and 1"
            )
        raise DeepShapError(
            f"{format_option('score', score)} needs logits, but the model returns {self.returns}. "
            f"Omit {format_option('score')} to explain them as they are."
        )


def resolve_outputs(
    returns: Returns | None,
    outputs: Tensor,
    compute_reference_outputs: Callable[[], Tensor],
    score: Score | None = None,
    labels: int = 0,
) -> OutputSpec:
    """Return the declared meaning of `outputs`, or else the most conservative one that fits.

    Args:
        returns: The declared meaning, if any.
        outputs: The model's outputs (N, outputs) on the inputs.
        compute_reference_outputs: Called only if `outputs` are ambiguous.
        score: The requested score.
        labels: The number of class names.

    Raises:
        DeepShapError: If `outputs` contradict `returns`, or one binary output is ambiguous.
    """
    is_single = outputs.shape[-1] == 1
    binary = is_single and labels == 2 and returns != "values"
    if returns == "probabilities" and not is_in_unit_range(outputs):
        low, high = outputs.aminmax()
        raise DeepShapError(
            f"the model is declared to return probabilities, but its outputs run from {low:.3g} to "
            f"{high:.3g}. Pass {format_option('returns', 'logits')} for one class per image, or "
            f"{format_option('returns', 'multilabel')}."
        )
    if returns is not None:
        return OutputSpec(returns, binary=binary)
    if is_in_unit_range(outputs) and is_in_unit_range(others := compute_reference_outputs()):
        if binary and len(others) < _MIN_REFERENCE_COUNT:  # the prediction depends on the meaning
            raise _create_ambiguity_error(
                "the model's one output lies within 0 and 1, so it may be a probability or a logit"
            )
        sums = torch.cat([outputs, others.to(outputs)]).sum(-1)
        is_distribution = not is_single and bool(((sums - 1).abs() < _SUM_TOLERANCE).all())
        # Other numbers between 0 and 1 may be similarities, which are not probabilities.
        return OutputSpec("probabilities" if is_distribution or binary else "values", True, binary)
    if not is_single:
        return OutputSpec("logits", assumed=True)
    # Two class names, or a request for a probability, imply that a single output is a logit.
    if binary or score in ("probability", "log_odds"):
        return OutputSpec("logits", binary=binary)
    return OutputSpec("values", assumed=True)


def check_returns(returns: Returns | None) -> None:
    """Raise a `DeepShapError` unless `returns` is None or one of `Returns`."""
    if returns is not None:
        check_choice("returns", returns, get_args(Returns))


def is_in_unit_range(outputs: Tensor) -> bool:
    """Return whether all `outputs` lie between 0 and 1, up to rounding."""
    return bool(((outputs >= 0) & (outputs <= 1 + 1e-6)).all())


def _create_ambiguity_error(cause: str) -> DeepShapError:
    choices = format_option("returns", "probabilities"), format_option("returns", "logits")
    return DeepShapError(f"{cause}. Pass {' or '.join(choices)}.")


def _compute_log_odds(logits: Tensor) -> Tensor:
    # 1 − p loses digits only for the top class, so the other classes are summed directly there.
    top_class = logits.argmax(-1, keepdim=True)
    other_classes = logits.scatter(-1, top_class, -torch.inf).logsumexp(-1, keepdim=True)
    top_log_odds = logits.gather(-1, top_class) - other_classes
    log_p = logits.log_softmax(-1)
    return (log_p - (-log_p.exp()).log1p()).scatter(-1, top_class, top_log_odds)
