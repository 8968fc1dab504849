"""Each image's true class among one model's outputs, from its target or its directories."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from deepshap.auditing.data.columns import format_cell
from deepshap.auditing.data.directory_classes import (
    ClassNameMatcher,
    Directories,
    are_class_indices,
    match_class_indices,
    match_class_names,
    match_one_or_rest,
)
from deepshap.auditing.data.samples import (
    DataSource,
    GroundTruthError,
    LabelSet,
    Sample,
    Target,
    format_names,
)
from deepshap.core.errors import format_option
from deepshap.core.outputs import Returns
from deepshap.models.labels import is_imagenet

_BOOLEANS = {"false": 0, "true": 1}
_MISSING_VALUES = ("na", "n/a", "#n/a", "nan", "null", "none", "-")  # as tables spell them


class GroundTruth(NamedTuple):
    """One image's true classes."""

    classes: tuple[int, ...]  # the model's indices: one, unless the data is multi-label
    label: str
    complete: bool = False  # all other classes are known to be absent


class GroundTruthResolver:
    """Maps the targets and directories of a `DataSource` to one model's class indices.

    Args:
        source: The data.
        labels: The model's class names, if it has any.
        output_count: The number of the model's outputs.
        returns: What the outputs are declared to be.
        is_optional: Whether classes that do not fit become the `missing_reason` instead of an
            error, for a run that only draws heatmaps.

    Attributes:
        labels: The names to use for the model's classes: its own, or else the data's. A single
            output that separates two classes has two.
        missing_reason: Why no image has a true class, with the remedy; None if some have one.
        expects_classes: Whether the data looks labelled, so that `missing_reason` needs a notice.

    Raises:
        GroundTruthError: If the data's classes do not fit the outputs, or are ambiguous.
    """

    def __init__(
        self,
        source: DataSource,
        labels: tuple[str, ...] | None,
        output_count: int,
        returns: Returns | None = None,
        is_optional: bool = False,
    ) -> None:
        self.labels = labels or None
        self.missing_reason: str | None = None
        self._output_count, self._returns = output_count, returns
        self._class_count = max(output_count, 2)
        self._directory_classes: dict[Directories, int] = {}
        self._index_map: dict[int | str, int] = {}  # from a Dataset's indices, where they differ
        self._reads_text_as_index = self._has_unnamed_indices = False
        try:
            self._match_source(source)
        except GroundTruthError as error:
            if not is_optional:
                raise
            self.missing_reason, self._ignores_targets = str(error), True

    def resolve_sample(self, sample: Sample, target: Target) -> GroundTruth | None:
        """Return the true classes of `sample`, whose loaded target is `target`, if it has any.

        Raises:
            GroundTruthError: If `target` does not fit the model's outputs.
        """
        if target is not None:
            return self._resolve_target(target, sample.name)
        return self._create_truth([self._directory_classes.get(sample.directories)])

    def check_target_offset(self, outcomes: Iterable[tuple[Sequence[int], Sequence[int]]]) -> None:
        """Refuse class indices that the predictions show to be counted from 1.

        Without class names or an image of the last class, nothing else reveals such indices.

        Args:
            outcomes: The true classes and the predicted classes of each labelled image.

        Raises:
            GroundTruthError: If no target is 0, and most predictions are one below their target.
        """
        pairs = [(*true, *predicted) for true, predicted in outcomes if len(true) == 1]
        targets = {pair[0] for pair in pairs}
        if not self._has_unnamed_indices or len(targets) < 2 or 0 in targets:
            return
        shifted_count = sum(pair[1:] == (pair[0] - 1,) for pair in pairs)
        if 2 * shifted_count > len(pairs):
            raise GroundTruthError(
                f"the targets appear to be counted from 1: none is 0, and {shifted_count:,} of "
                f"{len(pairs):,} predictions are one below their target. Subtract 1 from them or, "
                "if they are right, replace them by the classes' names."
            )

    def _match_source(self, source: DataSource) -> None:
        all_directories = list(dict.fromkeys(sample.directories for sample in source.samples))
        targets = [target for target in source.known_targets if target is not None]
        has_targets = bool(targets or source.class_names)
        has_columns = any(sample.columns for sample in source.samples)  # one may hold the classes
        is_labelled = has_targets or has_columns or len(all_directories) > 1
        self.expects_classes = is_labelled and self._returns != "values"

        if self._output_count == 1 and self._returns == "values":
            self.missing_reason = "the model returns one value, which is not a class."
        elif any(all_directories):
            self._match_directories(all_directories)
        elif has_targets:
            self._match_targets(source.known_targets, source.class_names or ())
        else:
            self.missing_reason = (
                "the data states no class. Make each item (image, class), "
                f"or set {format_option('label_column')}."
            )
        self._matcher = ClassNameMatcher(self.labels or ())
        self._ignores_targets = bool(self.missing_reason) and (
            has_targets or self._output_count == 1
        )
        truths = [self._resolve_target(target, "the data") for target in targets]
        if targets and not any(truths) and not self.missing_reason:
            self.missing_reason = "the data's targets are negative or missing. Add the classes."

    def _match_directories(self, all_directories: Sequence[Directories]) -> None:
        labels = self.labels or ()
        if len(labels) == 1:
            classes = match_one_or_rest(all_directories, labels[0])
        else:
            classes = match_class_names(all_directories, labels)
        if not classes and self._is_known_classifier():
            classes = match_class_indices(all_directories, labels, self._class_count)
        self._directory_classes = classes
        if classes:
            self._name_binary_classes(())
        else:
            names = sorted({directories[-1] for directories in all_directories})
            self.missing_reason = self._describe_unmatched_names("directory", names)

    def _match_targets(self, targets: Sequence[Target], class_names: Sequence[str]) -> None:
        entries = [
            entry
            for target in targets
            for entry in (target.classes if isinstance(target, LabelSet) else [target])
            if not (isinstance(entry, str) and entry.casefold() in _MISSING_VALUES)
        ]
        texts = list(dict.fromkeys(entry for entry in entries if isinstance(entry, str)))
        names = [text for text in texts if _parse_index(text) is None]
        # None is an empty cell in a table, but in a Dataset it may be a regression's target.
        is_binary = set(map(_parse_index, texts or entries)) <= {0, 1} and len(class_names) <= 2
        matcher = ClassNameMatcher(self.labels or ())
        has_label_name = any(matcher.find_class(name) is not None for name in names)
        is_classifier = self._is_known_classifier() or is_binary or has_label_name
        if not is_classifier or (names and not self.labels):
            self.missing_reason = self._describe_unmatched_names("target", names)
            return
        self._name_binary_classes(class_names or names)
        if class_names:
            self._match_dataset_classes(class_names)
        # One reading holds for a whole column: with the labels 1, 2 and 3, "1" is the first class.
        matcher = ClassNameMatcher(self.labels or ())
        self._reads_text_as_index = not names and any(
            matcher.find_class(_normalise_number(text)) is None for text in texts
        )
        self._has_unnamed_indices = not class_names and (self._reads_text_as_index or not texts)

    def _match_dataset_classes(self, class_names: Sequence[str]) -> None:
        """Keep a Dataset's indices, unless its names or their count contradict the model's."""
        has_equal_count = len(class_names) == self._class_count
        if not self.labels and has_equal_count:
            self.labels = tuple(class_names)
            return
        labels = self.labels or ()
        matcher, name_counts = ClassNameMatcher(labels), Counter(class_names)
        indices = list(map(matcher.find_synonym_class, class_names))
        is_contradicted = any(
            index not in (None, position) and name_counts[class_names[position]] == 1
            for position, index in enumerate(indices)
        )
        if is_imagenet(labels) and is_imagenet(tuple(class_names)):
            return
        if is_imagenet(labels) and are_class_indices(class_names, len(labels)):  # ImageNetV2
            indices = list(map(int, class_names))
        elif has_equal_count and not is_contradicted:
            return
        self._index_map = {key: index for key, index in enumerate(indices) if index is not None}
        if unmatched := [n for key, n in enumerate(class_names) if key not in self._index_map]:
            cause = f"no label matches {format_names(unmatched)}" if labels else "no labels"
            raise GroundTruthError(
                f"the data has {len(class_names)} classes ({format_names(class_names)}), but the "
                f"model has {self._describe_outputs()} and {cause}. Give "
                f"{format_option('labels')} one name per output, spelled as in the data."
            )

    def _is_known_classifier(self) -> bool:
        """Whether the model is a classifier; a single, undeclared output may be a regression."""
        return self._output_count > 1 or len(self.labels or ()) == 2 or self._returns is not None

    def _name_binary_classes(self, class_names: Sequence[str]) -> None:
        """Give a single output two labels, which makes it a binary classifier."""
        if self._output_count > 1 or len(self.labels or ()) == 2:
            return
        if not self.labels:
            self.labels = tuple(class_names) if len(class_names) == 2 else ("class 0", "class 1")
            return
        matcher, positive = ClassNameMatcher(self.labels), self.labels[0]
        others = [name for name in class_names if matcher.find_class(name) is None]
        self.labels = (others[0] if len(others) == 1 else f"not {positive}", positive)

    def _resolve_target(self, target: Target, owner: str) -> GroundTruth | None:
        if target is None or self._ignores_targets:
            return None
        if not isinstance(target, LabelSet):
            return self._create_truth([self._resolve_class(target, owner)])
        if len(target.classes) != 1 and self._returns == "values":
            return None
        if target.vector_length not in (None, len(self._index_map) or self._class_count):
            raise GroundTruthError(
                f"{owner} has a target vector with {target.vector_length} entries, but the model "
                f"has {self._describe_outputs()}. Give each item one entry per output."
            )
        if len(target.classes) != 1 and self._returns not in ("multilabel", "probabilities"):
            raise GroundTruthError(
                f"{owner} has a target with {len(target.classes)} classes, but the model predicts "
                f"1 of {self._class_count}. Pass {format_option('returns', 'multilabel')} if its "
                "outputs are independent logits."
            )
        classes = [self._resolve_class(entry, owner) for entry in target.classes]
        return self._create_truth(classes, complete=True)

    def _resolve_class(self, target: int | str, owner: str) -> int | None:
        number = _parse_index(target)
        if isinstance(target, str) and (number is None or not self._reads_text_as_index):
            index = self._matcher.find_class(
                target if number is None else _normalise_number(target)
            )
            if index is not None or target.casefold() in (*_MISSING_VALUES, "-1"):
                return index
            number = None
        if number is None:
            raise GroundTruthError(
                f"{owner} has the class {target!r:.60}, which is not one of the model's "
                f"{self._class_count} labels ({format_names(self.labels or ())}). Correct it, or "
                f"give {format_option('labels')} the names as the data spells them."
            )
        if number < 0 and self._output_count > 1:  # such as -1 for an unlabelled image
            return None
        if not 0 <= number < (len(self._index_map) or self._class_count):
            raise GroundTruthError(
                f"{owner} has the target {number}, which needs {abs(number) + 1} classes counted "
                f"from 0, but the model has {self._describe_outputs()}. Use targets from 0 to "
                f"{self._class_count - 1}, or wrap the model to have one output per class."
            )
        return self._index_map.get(number, number)

    def _create_truth(
        self, classes: Sequence[int | None], complete: bool = False
    ) -> GroundTruth | None:
        indices = tuple(sorted({index for index in classes if index is not None}))
        if None in classes:
            return None
        return GroundTruth(indices, format_class_names(indices, self.labels or ()), complete)

    def _describe_outputs(self) -> str:
        is_binary = self._output_count == 1
        return "1 output for 2 classes" if is_binary else f"{self._output_count} outputs"

    def _describe_unmatched_names(self, kind: str, names: Sequence[str]) -> str:
        option = format_option("labels")
        if not self._is_known_classifier():
            return (
                "the model's one output is shown as a value. "
                f"If it is a classifier, give {option} its two classes."
            )
        if not self.labels:
            return (
                f"the model has no class names. Give {option} the training directory or the names."
            )
        return (
            f"no {kind} ({format_names(names)}) matches any label ({format_names(self.labels)}). "
            f"Rename them, or give {option} their names in the order of the outputs."
        )


def _parse_index(target: int | str | None) -> int | None:
    """Return the integer that a target is or spells, such as 3 for "3.0" and 1 for "True"."""
    if not isinstance(target, str):
        return target
    text = _normalise_number(target)
    return int(text) if re.fullmatch(r"-?\d{1,18}", text) else _BOOLEANS.get(text.casefold())


def _normalise_number(text: str) -> str:
    """Return "3" for "3.0" or "3.0e+00", as pandas, NumPy and spreadsheets write an integer."""
    is_float = re.fullmatch(r"-?\d+([.,]\d+|([.,]\d+)?[eE][+-]\d\d)", text)
    return (format_cell(float(text.replace(",", "."))) or text) if is_float else text


def format_class_names(classes: Sequence[int], labels: Sequence[str]) -> str:
    """Return the names of `classes` joined by " + ", or "none" if there are no classes."""
    names = [labels[index] if index < len(labels) else f"class {index}" for index in classes]
    return " + ".join(names) or "none"
