"""The `Game` type, its evaluation and budget, and the result of an estimator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from numbers import Integral
from typing import Any, Concatenate, ParamSpec

import numpy as np
import scipy
import torch
from torch import Tensor

from deepshap.core.errors import DeepShapError, format_exception, format_option

Game = Callable[[Tensor], Any]  # bool coalitions (B, players) to worths (B,) or (B, T)
P = ParamSpec("P")

DEFAULT_BUDGET = 512
MAX_BUDGET = 2**20
_MAX_ENTRIES = 2**27  # budget × players, which sets the memory of a solve
_COALITIONS_PER_CALL = 4096


@dataclass(frozen=True, eq=False)
class Estimate:
    """Float64 values, (players,) for a game with one output and (T, players) for one with T."""

    values: Tensor
    std_errors: Tensor | None  # values ± 1.96 of them is a 95% interval; None for LIME
    calls: int  # coalitions evaluated


class GameEvaluator:
    """Evaluates `game` in chunks, validates its results and counts the coalitions."""

    def __init__(self, game: Game) -> None:
        self._game = game
        self._output_shape: torch.Size | None = None
        self._call_count = 0

    def __call__(self, coalitions: np.ndarray) -> Tensor:
        """Return the worths (B, T) in float64."""
        chunks = torch.from_numpy(coalitions).split(_COALITIONS_PER_CALL)
        return torch.cat([self._evaluate_chunk(chunk) for chunk in chunks])

    def build_estimate(self, values: Tensor, std_errors: Tensor | None) -> Estimate:
        """Return the result for `values` (players, T), without the T axis if the game has none."""

        def match_output_shape(columns: Tensor) -> Tensor:
            return (columns.T if self._output_shape else columns[:, 0]).contiguous()

        errors = None if std_errors is None else match_output_shape(std_errors)
        return Estimate(match_output_shape(values), errors, self._call_count)

    def _evaluate_chunk(self, coalitions: Tensor) -> Tensor:
        count = len(coalitions)
        returned = self._game(coalitions.clone())
        if not isinstance(returned, Tensor):
            try:
                returned = torch.from_numpy(np.array(returned, dtype=np.float64))
            except (TypeError, ValueError) as error:
                raise DeepShapError(
                    f"the game must return numbers ({format_exception(error)}). "
                    "Return one worth, or one row of worths, per coalition."
                ) from None
        worths = returned.detach().cpu().to(torch.float64, copy=True)  # MPS has no float64
        if self._output_shape is None:
            self._output_shape = worths.shape[1:2]
        if worths.shape != (count, *self._output_shape) or not worths.numel():
            raise DeepShapError(
                f"the game returned shape {tuple(worths.shape)} for {count} coalitions. "
                "Return (coalitions,) or (coalitions, outputs), the same on every call."
            )
        if not worths.isfinite().all():
            raise DeepShapError(
                "the game returned NaN or infinity. Give every coalition a finite worth, "
                "the empty one too."
            )
        self._call_count += count
        return worths.reshape(count, -1)


def run_on_cpu(
    estimator: Callable[Concatenate[Game, P], Estimate],
) -> Callable[Concatenate[Game, P], Estimate]:
    """Decorate an estimator so that only its game uses the user's default device."""

    @wraps(estimator)
    def run_estimator(game: Game, *args: P.args, **kwargs: P.kwargs) -> Estimate:
        if (default_device := torch.get_default_device()).type == "cpu":
            return estimator(game, *args, **kwargs)

        def evaluate_game(coalitions: Tensor) -> Any:
            with default_device:
                return game(coalitions.to(default_device))

        with torch.device("cpu"):
            return estimator(evaluate_game, *args, **kwargs)

    return run_estimator


def compute_t_correction(degrees_of_freedom: int) -> float:
    """Return Student's factor, which keeps ±1.96 estimated standard errors a 95% interval."""
    return float(scipy.special.stdtrit(degrees_of_freedom, 0.975) / scipy.special.ndtri(0.975))


def validate_integer(number: Any, name: str, least: int) -> int:
    """Return `number`, or raise a `DeepShapError` unless it is an integer of at least `least`."""
    if not isinstance(number, Integral) or int(number) < least:
        raise DeepShapError(
            f"{format_option(name, number)} is invalid. Use an integer of at least {least}."
        )
    return int(number)


def validate_budget(budget: Any, least: int) -> int | None:
    """Return `budget`, or raise a `DeepShapError` unless it is None or within the limits."""
    if budget is not None and validate_integer(budget, "budget", least) > MAX_BUDGET:
        raise DeepShapError(
            f"{format_option('budget', budget)} exceeds the limit of {MAX_BUDGET:,}. Reduce it."
        )
    return None if budget is None else int(budget)


def resolve_call_budget(budget: int | None, players: int, minimum: int) -> int:
    """Return the number of coalitions to evaluate.

    Raises:
        DeepShapError: If `budget` is below the estimator's `minimum`, or above the memory limit.
    """
    if budget is None:
        budget = max(DEFAULT_BUDGET, 8 * players)
    budget = validate_integer(budget, "budget", 0)
    coalition_count = 2 ** min(players, 64)
    calls, minimum = min(budget, coalition_count), min(minimum, coalition_count)
    if calls < minimum:
        raise DeepShapError(
            f"{format_option('budget', budget)} cannot determine the values of {players} players. "
            f"Use at least {minimum}, or fewer regions or features."
        )
    limit = min(MAX_BUDGET, _MAX_ENTRIES // players)
    if calls > limit:
        raise DeepShapError(
            f"{format_option('budget', budget)} exceeds the limit of {limit:,} for {players:,} "
            "players. Use a smaller budget, or fewer regions or features."
        )
    return calls
