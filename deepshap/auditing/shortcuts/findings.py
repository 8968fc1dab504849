"""The result of the search as plain data, and its JSON form in findings.json."""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, get_args, overload

from deepshap.auditing.shortcuts.candidates import Kind
from deepshap.auditing.shortcuts.detectors import load_intervention
from deepshap.auditing.shortcuts.interventions import Action, ActionText, Augmentation, Intervention
from deepshap.auditing.shortcuts.statistics import Estimate
from deepshap.auditing.shortcuts.trials import MIN_STRENGTH, Effect
from deepshap.core.errors import DeepShapError, format_exception, format_option
from deepshap.core.explanation.thumbnail import Box
from deepshap.core.formatting import format_number

KINDS: tuple[Kind, ...] = get_args(Kind)
MEASURES = (
    "findings",
    "strength",
    "untested",
    "counterfactual_accuracy",
    *(f"{kind}_strength" for kind in KINDS),
)
MODEL_TAGS = "AB"

_MAX_FILE_SIZE = 2**30


@dataclass(frozen=True)
class Reliance:
    """How much one model relies on a finding.

    Attributes:
        strength: The fraction of the score gap that the finding accounts for.
        proven: Whether the strength is large enough, and its interval lies above 0.
        score_unit: "log-odds" or "value".
        score_gap: The class's mean score on its own images minus that on the others, or None
            for a finding in all classes.
        effects: For each action, its effect and, if it has a control, the control's.
    """

    strength: Estimate
    proven: bool
    score_unit: str
    score_gap: float | None
    effects: Mapping[Action, tuple[Effect, ...]]

    def to_json(self) -> dict[str, Any]:
        """Return the keys that findings.json has for one model."""
        data = self.strength.to_json("strength")
        data |= {"proven": self.proven, "score_unit": self.score_unit, "score_gap": self.score_gap}
        for action, (effect, *controls) in self.effects.items():
            data[action] = effect.to_json()
            if controls:
                data[action]["control"] = controls[0].to_json()
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Reliance":
        """Read the result of `to_json`."""
        effects = {
            action: tuple(Effect.from_json(e) for e in (row, row.get("control")) if e)
            for action in get_args(Action)
            if (row := data.get(action))
        }
        strength = Estimate.from_json(data, "strength")
        return cls(strength, data["proven"], data["score_unit"], data["score_gap"], effects)


@dataclass(frozen=True)
class Finding:
    """A candidate for a shortcut, and the result of its test.

    Attributes:
        kind: Its category, such as "pattern" or "compression".
        label: The class that it is evidence for, or None if it occurs in all classes.
        title: A short noun phrase, such as "a mark (bottom right, orange)".
        sentence: What was detected and what the test showed.
        images: The names of the images that have it, the clearest first.
        boxes: Its box (left, top, right, bottom) in each of them, in fractions of the image.
            Empty for a property of the whole image.
        models: For each model its reliance, or None if the model lacks the class.
        leans_more: The index of the model that relies on it more, if the difference is clear.
        action_texts: The names of the tested actions and of their controls.
        replayed: Whether it was given in `findings=`.
        intervention: Adds the shortcut to an image or removes it.
        strip: A JPEG file that shows some of its images.
        strip_caption: Says which.
    """

    kind: Kind
    label: str | None
    title: str
    sentence: str
    images: tuple[str, ...] = field(repr=False)
    boxes: Mapping[str, Box] = field(repr=False)
    models: tuple[Reliance | None, ...] = field(repr=False)
    leans_more: int | None = field(repr=False)
    action_texts: Mapping[Action, ActionText] = field(repr=False)
    replayed: bool = field(default=False, repr=False)
    intervention: Intervention | None = field(default=None, repr=False, compare=False)
    strip: bytes = field(default=b"", repr=False)
    strip_caption: str = field(default="", repr=False)

    @property
    def strength(self) -> float:
        """The fraction of the score gap that it accounts for, in the model that relies on it most.

        For a finding in all classes, it is the fraction of correct predictions that it costs.
        """
        return select_strongest(self.models).strength.mean

    @property
    def proven(self) -> bool:
        return select_strongest(self.models).proven

    def as_transform(self, probability: float = 0.5) -> Augmentation:
        """Create a picklable augmentation that makes the shortcut independent of the class.

        Args:
            probability: That of adding the shortcut to an image. From the other images it is
                removed, where that is possible.

        Returns:
            A transform of Pillow images, and of tensors (C, H, W) before their normalisation.

        Raises:
            DeepShapError: If the finding has no intervention.
        """
        if self.intervention is None:
            reason = "was saved by deepshap 0.2" if self.proven else "was dismissed"
            raise DeepShapError(
                f"this {self.kind} finding {reason}, so it holds no intervention. "
                "Use a finding of a new audit."
            )
        return Augmentation(self.intervention, probability)

    def table(self) -> list[dict[str, str]]:
        """Return a formatted row for each action and control, with 95% intervals in brackets."""
        rows = []
        for tag, model in zip(MODEL_TAGS, self.models, strict=False):
            prefix = f"{tag}: " * (len(self.models) > 1)
            for action, effects in model.effects.items() if model else ():
                change, control = self.action_texts[action]
                names = (change[:1].upper() + change[1:], f"Control, {control}")
                group = (self.label or "") if action == "remove" else "other" * bool(self.label)
                unit = select_strongest(self.models).score_unit
                for name, effect in zip(names, effects, strict=False):
                    rows.append(_format_row(prefix + name, group, effect, unit))
        return rows

    def to_json(self, include_strip: bool = False) -> dict[str, Any]:
        """Return its entry of findings.json, with the effects in the most reliant model."""
        data: dict[str, Any] = {"kind": self.kind, "class": self.label, "title": self.title}
        data |= {"sentence": self.sentence, **select_strongest(self.models).to_json()}
        if len(self.models) > 1:
            models = zip(MODEL_TAGS, self.models, strict=True)
            data["leans_more"] = None if self.leans_more is None else MODEL_TAGS[self.leans_more]
            data["models"] = {tag: model and model.to_json() for tag, model in models}
        if include_strip:
            data["strip"] = base64.b64encode(self.strip).decode()
            data["strip_caption"] = self.strip_caption
        return data | {
            "replayed": self.replayed,
            "actions": {action: text._asdict() for action, text in self.action_texts.items()},
            "images": list(self.images),
            "boxes": {name: list(box) for name, box in self.boxes.items()},
            "intervention": self.intervention and self.intervention.to_json(),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Finding":
        """Read the result of `to_json`, or a finding that deepshap 0.2 saved."""
        if data["kind"] not in KINDS:
            raise ValueError(f"unknown kind {data['kind']!r}")
        models = data["models"].values() if "models" in data else [data]
        action_texts: dict[Action, ActionText] = {
            "remove": ActionText("removing it", "an equal change"),
            "add": ActionText("adding it", "an equal change"),
        }
        if "actions" in data:
            action_texts = {action: ActionText(**text) for action, text in data["actions"].items()}
        intervention = data.get("intervention")
        return cls(
            kind=data["kind"],
            label=data["class"],
            title=data.get("title", data["kind"]),
            sentence=data["sentence"],
            images=tuple(data["images"]),
            boxes={name: tuple(box) for name, box in data.get("boxes", {}).items()},
            models=tuple(Reliance.from_json(model) if model else None for model in models),
            leans_more=MODEL_TAGS.index(data["leans_more"]) if data.get("leans_more") else None,
            action_texts=action_texts,
            replayed=data.get("replayed", False),
            intervention=intervention and load_intervention(intervention),
            strip=base64.b64decode(data.get("strip", "")),
            strip_caption=data.get("strip_caption", ""),
        )


class Coverage(NamedTuple):
    """How far one kind of shortcut was searched."""

    kind: Kind
    candidate_count: int
    tested_count: int
    reason: str = ""  # why it was not searched, such as "needs masks"


@dataclass(frozen=True)
class Findings(Sequence[Finding]):
    """The proven findings, strongest first, and what else the search established.

    Attributes:
        found: The items of the sequence.
        dismissed: The candidates that were tested without a clear effect, strongest first.
        sentence: What was tested and what was not.
        coverage: The same in numbers, for each kind.
        counterfactual_accuracy: For each model, its accuracy with the strongest finding swapped.
    """

    found: tuple[Finding, ...]
    dismissed: tuple[Finding, ...] = field(repr=False)
    sentence: str
    coverage: tuple[Coverage, ...] = field(default=(), repr=False)
    counterfactual_accuracy: tuple[Estimate | None, ...] = field(default=(), repr=False)

    @overload
    def __getitem__(self, index: int) -> Finding: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Finding]: ...
    def __getitem__(self, index: int | slice) -> Finding | Sequence[Finding]:
        return self.found[index]

    def __len__(self) -> int:
        return len(self.found)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.found)

    @property
    def near_misses(self) -> tuple[Finding, ...]:
        """The dismissed candidates that more images might prove."""
        return tuple(finding for finding in self.dismissed if is_near_miss(finding.models))

    @property
    def searched(self) -> bool:
        """Whether there is a verdict: a finding, or else a search of every applicable kind."""
        return bool(self.found) or is_complete(self.coverage)

    @property
    def tested_count(self) -> int:
        return sum(row.tested_count for row in self.coverage)

    @property
    def untested_count(self) -> int:
        return sum(row.candidate_count for row in self.coverage) - self.tested_count

    def get_measures(self, model_index: int = 0) -> dict[str, float | None]:
        """Return the values of `MEASURES` for one model.

        A strength is that of the strongest finding. Without a finding it is 0 if the search was
        made, and None if it was not. After an incomplete search, `findings` and `strength` would
        only be lower bounds, so they are None.
        """
        strengths = [
            (finding.kind, reliance.strength.mean)
            for finding in self.found
            if (reliance := finding.models[model_index]) and reliance.proven
        ]
        measures: dict[str, float | None] = dict.fromkeys(MEASURES)
        if is_complete(self.coverage):
            measures["findings"] = len(strengths)
            measures["strength"] = max((strength for _, strength in strengths), default=0.0)
        if any(not row.reason or row.candidate_count for row in self.coverage):
            measures["untested"] = self.untested_count
        measures |= {f"{row.kind}_strength": 0.0 for row in self.coverage if not row.reason}
        measures |= {f"{kind}_strength": strength for kind, strength in sorted(strengths)}
        if self.counterfactual_accuracy and (accuracy := self.counterfactual_accuracy[model_index]):
            measures["counterfactual_accuracy"] = accuracy.mean
        return measures

    def to_json(self, include_strips: bool = False) -> dict[str, Any]:
        """Return the keys of findings.json. With `include_strips`, `from_json` restores all."""
        return {
            "findings": [finding.to_json(include_strips) for finding in self.found],
            "dismissed": [finding.to_json(include_strips) for finding in self.dismissed],
            "searched": self.sentence,
            "coverage": [row._asdict() for row in self.coverage],
            "counterfactual_accuracy": [
                estimate and estimate.to_json("accuracy")
                for estimate in self.counterfactual_accuracy
            ],
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Findings":
        """Read the result of `to_json`, or the findings.json of deepshap 0.2."""
        accuracies = data.get("counterfactual_accuracy", ())
        return cls(
            tuple(map(Finding.from_json, data["findings"])),
            tuple(map(Finding.from_json, data["dismissed"])),
            data["searched"],
            tuple(Coverage(**row) for row in data.get("coverage", ())),
            tuple(row and Estimate.from_json(row, "accuracy") for row in accuracies),
        )


def load_findings(source: str | PathLike | Finding | Iterable[Finding]) -> tuple[Finding, ...]:
    """Load the proven findings of an audit.

    Args:
        source: A findings.json of any release, its directory, a finding, or several findings.

    Raises:
        DeepShapError: If `source` is none of those, or the file is damaged.
    """
    remedy = "Pass the findings.json that an audit wrote."
    if not isinstance(source, str | PathLike):
        findings = tuple(source) if isinstance(source, Iterable) else (source,)
        if not all(isinstance(finding, Finding) for finding in findings):
            raise DeepShapError(f"{format_option('findings')} is {source!r:.60}. {remedy}")
        return findings
    path = Path(source) / "findings.json" if Path(source).is_dir() else Path(source)
    try:
        if path.stat().st_size > _MAX_FILE_SIZE:
            raise ValueError("it is larger than 1 GiB")
        return tuple(map(Finding.from_json, json.loads(path.read_bytes())["findings"]))
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
        zlib.error,
    ) as error:
        raise DeepShapError(
            f"cannot read findings from {path} ({format_exception(error):.120}). {remedy}"
        ) from None


def is_complete(coverage: Sequence[Coverage]) -> bool:
    """Return whether every kind was searched, except those that need an option and lack it."""
    return bool(coverage) and not any(
        row.reason and (row.candidate_count or row.kind not in ("background", "probe"))
        for row in coverage
    )


def is_near_miss(models: Sequence[Reliance | None]) -> bool:
    """Return whether an unproven strength is at least half the minimum, and may reach it."""
    strength = select_strongest(models).strength
    return strength.mean >= MIN_STRENGTH / 2 and strength.high >= MIN_STRENGTH


def select_strongest(models: Sequence[Reliance | None]) -> Reliance:
    """Select the model that relies on a finding most, preferring one where it is proven."""
    return max(filter(None, models), key=lambda model: (model.proven, model.strength.mean))


def format_estimate(estimate: Estimate) -> str:
    """Format a mean with its interval, as in "40% (31% to 49%)"."""
    return "{:z.0%} ({:z.0%} to {:z.0%})".format(*estimate).replace("-", "−")


def _format_row(change: str, group: str, effect: Effect, unit: str) -> dict[str, str]:
    scores = (format_number(value, signed=bool(value), digits=2) for value in effect.score_change)
    accuracy = "unknown"
    if effect.accuracy_change:
        points = (round(100 * value) for value in effect.accuracy_change)
        accuracy = "{} ({} to {})".format(*(format_number(p, signed=bool(p)) for p in points))
    return {
        "Change": change,
        "Images": f"{effect.image_count} {group}".strip(),
        f"Change in {unit}": "{} ({} to {})".format(*scores),
        "Flipped": format_estimate(effect.flip_rate),
        "Accuracy, in points": accuracy,
    }
