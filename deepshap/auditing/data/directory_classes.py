"""The class that an image's parent directories name."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache

from deepshap.auditing.data.samples import GroundTruthError, format_names
from deepshap.models.labels import find_class

Directories = tuple[str, ...]  # outermost first


class ClassNameMatcher:
    """Matches class and directory names to labels, including labels that are paths."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        self._find_label = cache(lambda name: find_class(name, labels))
        # Places365's "/a/arena/hockey" is stored as a/arena/hockey, arena/hockey or arena-hockey.
        self._path_labels: dict[Directories, int] = {}
        for index, label in enumerate(labels):
            if "/" in label and (parts := tuple(filter(None, label.split("/")))):
                short = parts[1:] if len(parts) > 1 and len(parts[0]) == 1 else parts
                for spelling in (parts, short, ("-".join(short),), ("_".join(short),)):
                    self._path_labels.setdefault(spelling, index)

    def find_class(self, name: str) -> int | None:
        """Return the class whose label, synonym or path is `name`, if there is exactly one."""
        index = self._find_label(name)
        return self._path_labels.get(tuple(name.strip("/").split("/"))) if index is None else index

    def find_synonym_class(self, name: str) -> int | None:
        """Return the class that `name` or else one of its comma-separated synonyms names."""
        indices = (self.find_class(synonym.strip()) for synonym in (name, *name.split(",")))
        return next((index for index in indices if index is not None), None)

    def match_directories(self, directories: Directories) -> dict[int, str]:
        """Return every class that one or several consecutive `directories` name, with that name."""
        matches: dict[int, str] = {}
        start = 0
        while start < len(directories):
            end = len(directories) if self._path_labels else start + 1
            while end > start + 1 and directories[start:end] not in self._path_labels:
                end -= 1
            name = "/".join(directories[start:end])
            if (index := self.find_class(name)) is not None:
                matches[index] = name
            start = end
        if len(matches) > 1:
            # A split may be named like a class, as "train" is in CIFAR-100, and so may the whole
            # data set, as in pneumonia/normal. A number may be a class above numbered shards.
            index, name = next(iter(matches.items()))
            if name.casefold() == "train" or (name == directories[0] and not name.isdecimal()):
                del matches[index]
        return matches


def match_class_names(
    all_directories: Iterable[Directories], labels: tuple[str, ...]
) -> dict[Directories, int]:
    """Return the class that each path names, for the paths that name one.

    Raises:
        GroundTruthError: If a path names several classes.
    """
    matcher, classes = ClassNameMatcher(labels), {}
    for directories in all_directories:
        if len(matches := matcher.match_directories(directories)) > 1:
            raise GroundTruthError(
                f"the path {'/'.join(directories)} names {len(matches)} classes "
                f"({format_names(list(matches.values()))}), so the true class of its images is "
                "ambiguous. Rename the directories that are not classes, or pass a CSV table."
            )
        if matches:
            classes[directories] = next(iter(matches))
    return classes


def match_one_or_rest(
    all_directories: Collection[Directories], label: str
) -> dict[Directories, int]:
    """Assign class 1 to the directories named `label`, and class 0 to their siblings."""
    depths = {
        directories: depth
        for directories in all_directories
        for depth, name in enumerate(directories)
        if find_class(name, (label,)) is not None
    }
    parents = {directories[:depth] for directories, depth in depths.items()}
    return {
        directories: int(directories in depths)
        for directories in all_directories
        if any(directories[:depth] in parents for depth in range(len(directories)))
    }


def match_class_indices(
    all_directories: Iterable[Directories], labels: tuple[str, ...], class_count: int
) -> dict[Directories, int]:
    """Return each path's class if every path has one directory that is named by a class index."""
    # The numbers may be names in their training order: ImageFolder sorts "10" before "2".
    if any(map(str.isdecimal, labels)) or (not labels and class_count > 10):
        return {}
    numbers = {
        directories: [name for name in directories[1:] or directories if name.isdecimal()]
        for directories in all_directories
    }
    if any(len(names) != 1 for names in numbers.values()):
        return {}
    if not are_class_indices([names[0] for names in numbers.values()], class_count):
        return {}
    return {directories: int(names[0]) for directories, names in numbers.items()}


def are_class_indices(names: Sequence[str], class_count: int) -> bool:
    """Return whether `names` are class indices, rather than numbered shards or years.

    A few consecutive numbers from 0 or 1 may be shards, or classes that are counted from 1.
    """
    if not names or not all(name.isdecimal() for name in names):
        return False
    numbers = sorted(set(map(int, names)))
    is_initial_run = numbers[0] <= 1 and numbers[-1] - numbers[0] == len(numbers) - 1
    return numbers[-1] < class_count and (len(numbers) == class_count or not is_initial_run)
