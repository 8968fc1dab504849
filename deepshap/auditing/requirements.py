"""Requirements such as "inside >= 0.6", which decide whether a run passes."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deepshap.core.errors import DeepShapError, format_option

EVERY_CLASS = "*"
COUNT_MEASURES = ("images", "failed", "failed_masks", "findings", "untested")
_FRACTION_MEASURES = (
    *("accuracy", "counterfactual_accuracy", "worst_group_accuracy"),
    *("inside", "area", "pointing", "border", "net_negative"),
)
_OPERATORS = {
    ">=": operator.ge,
    "≥": operator.ge,
    "<=": operator.le,
    "≤": operator.le,
    "==": operator.eq,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}
_SYNTAX = re.compile(
    r"\s*(?P<measure>[\w-]+?)(_(?P<model>[ab]))?\s*(\[(?P<label>.+)\])?\s*"
    rf"(?P<operator>{'|'.join(_OPERATORS)})\s*"
    r"(?P<bound>[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)\s*(?P<percent>%)?\s*",
    re.IGNORECASE,
)
_MAX_PRINTED_VALUES = 4


class Verdict(NamedTuple):
    """The outcome of one requirement."""

    requirement: str
    passed: bool
    # The values that failed or, if none did, all. A key is "A, cat", "cat", "A" or "".
    measured: dict[str, float | None]

    def __str__(self) -> str:
        phrases = []
        for scope, value in list(self.measured.items())[:_MAX_PRINTED_VALUES]:
            text = "not measured" if value is None else f"{value:.4g}"
            phrases.append(f"{scope}: {text}" if scope else text)
        if len(self.measured) > _MAX_PRINTED_VALUES:
            phrases.append("...")
        return f"{self.requirement} ({'; '.join(phrases)})"

    def describe(self) -> str:
        """Return a line such as "FAILED: accuracy >= 0.9 (0.75)"."""
        return f"{'passed' if self.passed else 'FAILED'}: {self}"


@dataclass(frozen=True)
class Requirement:
    """A comparison of one measure with a bound."""

    text: str
    measure: str
    model: int | None  # None applies to every model
    label: str | None  # a class, EVERY_CLASS, or None for all images together
    operator: str
    bound: float

    @classmethod
    def from_text(cls, text: str) -> "Requirement":
        """Parse a requirement such as "accuracy_b[cat] >= 90%".

        Raises:
            DeepShapError: If the syntax is wrong, or the bound does not suit the measure.
        """
        if not (match := _SYNTAX.fullmatch(str(text))):
            raise DeepShapError(
                f"cannot parse the requirement {text!r:.80}. Write a measure, a comparison and a "
                f"number, in quotes: {format_option('require', 'inside >= 0.6')}."
            )
        measure = match["measure"].lower().replace("-", "_")
        bound = float(match["bound"]) / (100 if match["percent"] else 1)
        if measure in _FRACTION_MEASURES and not 0 <= bound <= 1:
            raise DeepShapError(
                f"{measure} is a fraction from 0 to 1, but the bound is {bound:g}. "
                "Write it as 0.6 or 60%."
            )
        if measure in COUNT_MEASURES and match["percent"]:
            raise DeepShapError(
                f"{measure} is a count, but the bound in {text!r} is a percentage. "
                "Write a whole number."
            )
        model = "ab".index(match["model"].lower()) if match["model"] else None
        label = match["label"] and match["label"].strip()
        return cls(text.strip(), measure, model, label, match["operator"], bound)

    def evaluate(
        self, measures: Sequence[Mapping[str | None, Mapping[str, float | None]]]
    ) -> Verdict:
        """Compare the measured values with the bound. A value that is missing or None fails.

        Args:
            measures: For each model, the measures by class name, and overall under None.
        """
        values: dict[str, float | None] = {}
        for model, by_class in enumerate(measures):
            if self.model not in (None, model):
                continue
            labels = [self.label]
            if self.label == EVERY_CLASS:
                labels = [label for label in by_class if label] or labels
            for label in labels:
                scope = ", ".join(filter(None, ["AB"[model] if len(measures) > 1 else "", label]))
                values[scope] = by_class.get(label, {}).get(self.measure)
        compare = _OPERATORS[self.operator]
        failures = {
            scope: value
            for scope, value in values.items()
            if value is None or not compare(round(value, 9), round(self.bound, 9))
        }
        return Verdict(self.text, not failures, failures or values)


def parse_requirements(texts: str | Sequence[str] | None) -> list[Requirement]:
    """Parse the value of require=, which is one requirement or several."""
    return list(map(Requirement.from_text, [texts] if isinstance(texts, str) else texts or ()))
