"""The search for shortcuts: which candidates are tested, within which budget, and what remains."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, zip_longest
from numbers import Integral

import numpy as np
import torch

from deepshap.auditing.progress import create_progress_bar
from deepshap.auditing.shortcuts.audited_images import MIN_IMAGE_COUNT, AuditedImages, AuditedModel
from deepshap.auditing.shortcuts.candidates import Candidate, Kind, Proposal
from deepshap.auditing.shortcuts.detectors import DETECTORS
from deepshap.auditing.shortcuts.detectors.user_probe import (
    ProbeFunction,
    UserProbe,
    create_probe_candidates,
)
from deepshap.auditing.shortcuts.duplicates import TestedCandidate, remove_duplicates
from deepshap.auditing.shortcuts.findings import (
    KINDS,
    Coverage,
    Finding,
    Findings,
    is_complete,
    is_near_miss,
)
from deepshap.auditing.shortcuts.prefetching import map_ahead
from deepshap.auditing.shortcuts.presentation import create_finding, describe_search
from deepshap.auditing.shortcuts.replay import create_replay_candidate
from deepshap.auditing.shortcuts.trials import (
    Trial,
    estimate_counterfactual_accuracy,
    passes_screening,
    select_subjects,
)
from deepshap.core.errors import DeepShapError, format_option
from deepshap.models.labels import translate_class_indices
from deepshap.runtime.device import use_cpu_by_default

_PREFETCHED_PROPOSAL_COUNT = 2


@dataclass(frozen=True)
class SearchOptions:
    """The user's settings for the search.

    Attributes:
        probes: The user's own transforms by name, each from a Pillow image to a Pillow image.
        findings: Findings to replay.
        budget: The number of changed images after which no further candidate is started, per
            model. `probes` and `findings` are tested outside it. The default grows with the
            data set, and is always enough for each detector's first candidate.
        seed: Determines every sample.
        detects_in_last_model: Whether only the last model proposes candidates. The first then
            tests only those that are proven for the last.

    Raises:
        DeepShapError: If `probes` or `budget` is invalid, or a replayed probe has no function.
    """

    probes: Mapping[str, ProbeFunction] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    budget: int | None = None
    seed: int = 0
    detects_in_last_model: bool = False

    def __post_init__(self) -> None:
        if self.budget is not None and (not isinstance(self.budget, Integral) or self.budget < 1):
            raise DeepShapError(
                f"{format_option('search_budget', self.budget)} is not a positive integer. "
                "Pass the number of changed images that the search may test."
            )
        if not isinstance(self.probes, Mapping) or not all(
            isinstance(name, str) and callable(function) for name, function in self.probes.items()
        ):
            raise DeepShapError(
                f"probes= is {self.probes!r:.60}. Pass a dict from names to functions, each from a "
                "Pillow image to a Pillow image."
            )
        for probe in self._get_replayed_probes():
            if probe.function is None and probe.name not in self.probes:
                raise DeepShapError(
                    f"{format_option('findings')} holds only the name of the probe {probe.name!r}. "
                    "Pass its function again, as a probe of that name."
                )

    def get_cache_key(self) -> str | None:
        """Return a digest of the options, or None if they hold code, which cannot be compared."""
        if self.probes or self._get_replayed_probes():
            return None
        values = [[finding.to_json() for finding in self.findings], self.budget, self.seed]
        values.append(self.detects_in_last_model)
        return hashlib.sha256(json.dumps(values, default=int).encode()).hexdigest()

    def _get_replayed_probes(self) -> list[UserProbe]:
        return [f.intervention for f in self.findings if isinstance(f.intervention, UserProbe)]


@torch.no_grad()
@use_cpu_by_default()
def search_shortcuts(
    models: Sequence[AuditedModel],
    options: SearchOptions | None = None,
    show_progress: bool = False,
) -> Findings:
    """Search for shortcuts, and test each on every model.

    Args:
        models: One model, or two with the same images.
        options: Probes, findings to replay, the budget and the seed.
        show_progress: Whether to draw a progress bar.

    Raises:
        DeepShapError: If a model or one of the user's probes fails on a changed image.
    """
    options, image_count = options or SearchOptions(), len(models[0].names)
    if image_count < MIN_IMAGE_COUNT:
        return _skip_search(f"needs at least {MIN_IMAGE_COUNT} images")
    if not all(all(model.descriptors) for model in models):
        return _skip_search("needs a model whose one input is a two-dimensional image")
    budget = options.budget or _choose_budget(image_count) // (1 + options.detects_in_last_model)
    with ExitStack() as stack:
        views = [AuditedImages(model, options.seed, show_progress) for model in models]
        for images in views:
            stack.enter_context(images.runner.preserve_state())
            images.isolate_dependent_rows()
        proposing_views = views[-1:] if options.detects_in_last_model else views
        search = _Search(views, proposing_views)
        for proposal in _propose_user_candidates(views[0], options):
            search.test_candidates(proposal, proposal.create_candidates())
        budget *= len(proposing_views)
        with create_progress_bar("Testing shortcuts", budget, show_progress) as bar:
            search.test_detections(budget, options.budget is None, bar.update)
        return search.summarise_results()


class _Search:
    """The candidates that were tested so far, and the counts of those that were not."""

    def __init__(
        self, views: Sequence[AuditedImages], proposing_views: Sequence[AuditedImages]
    ) -> None:
        self._views, self._proposing_views = views, proposing_views
        self._proven: list[TestedCandidate] = []
        self._dismissed: list[Finding] = []
        self._tested_counts: Counter[Kind] = Counter()
        self._untestable: Counter[Kind] = Counter()
        self._untested_replays: set[Kind] = set()
        self._over_budget: Counter[Kind] = Counter()

    def test_detections(
        self,
        budget: int,
        completes_first_turn: bool,
        report_progress: Callable[[int], object],
    ) -> None:
        """Test what the detectors propose, until `budget` is spent."""
        views = self._proposing_views
        # In turns, so that every detector has its likeliest candidate tested first.
        detections = [detector(images) for detector in DETECTORS for images in views]
        turns = [list(filter(None, turn)) for turn in zip_longest(*detections)]
        proposals = list(chain.from_iterable(turns))
        min_count = len(turns[0]) if turns and completes_first_turn else 0
        # One thread, because a detector's later proposals depend on its earlier ones.
        thread_count, spent = min(views[0].model.worker_count, 1), 0
        created = map_ahead(
            lambda proposal: proposal.create_candidates(),
            proposals,
            thread_count,
            _PREFETCHED_PROPOSAL_COUNT,
        )
        with closing(created):
            for index, proposal in enumerate(proposals):
                if spent >= budget and index >= min_count:
                    self._over_budget[proposal.kind] += 1
                    continue
                cost = self.test_candidates(proposal, next(created), views)
                report_progress(max(min(cost, budget - spent), 0))
                spent += cost

    def test_candidates(
        self,
        proposal: Proposal,
        candidates: Sequence[Candidate],
        deciding_views: Sequence[AuditedImages] | None = None,
    ) -> int:
        """Test a proposal's candidates, and return the cost in changed images.

        Models that are not in `deciding_views` test only what those models prove.
        """
        if proposal.is_requested and not candidates:
            self._untestable[proposal.kind] += 1
            self._untested_replays.add(proposal.kind)
        views = deciding_views or self._views
        return proposal.cost + sum(self._test_candidate(c, views) for c in candidates)

    def summarise_results(self) -> Findings:
        """Remove duplicates, and compute the counterfactual accuracy."""
        proven = remove_duplicates(self._proven, len(self._proposing_views) > 1)
        proven.sort(key=lambda tested: -tested.strength)
        findings = tuple(map(create_finding, proven))
        # Two models give rise to the same candidate, and a user's probe to two.
        distinct = {_get_identity(finding): finding for finding in findings}
        for finding in sorted(self._dismissed, key=lambda f: (not f.replayed, -f.strength)):
            distinct.setdefault(_get_identity(finding), finding)
        dismissed = [finding for finding in distinct.values() if not finding.proven]
        dismissed.sort(key=lambda finding: -finding.strength)

        coverage = tuple(map(self._get_coverage, KINDS))
        trials = proven[0].trials if proven else [None] * len(self._views)
        accuracies = tuple(
            estimate_counterfactual_accuracy(images, trial)
            if trial or (not proven and is_complete(coverage))
            else None
            for images, trial in zip(self._views, trials, strict=True)
        )
        near_misses = [finding for finding in dismissed if is_near_miss(finding.models)]
        sentence = describe_search(self._views[0], coverage, near_misses)
        if count := self._over_budget.total():
            option = format_option("search_budget")
            sentence += f" The budget left {count:,} untested; raise it with {option}."
        if count := self._untestable.total():
            sentence += f" {count:,} could not be tested on these images."
        return Findings(findings, tuple(dismissed), sentence.strip(), coverage, accuracies)

    def _test_candidate(self, candidate: Candidate, deciding_views: Sequence[AuditedImages]) -> int:
        screening, confirmation = select_subjects(candidate)
        cost = round(candidate.search_cost * candidate.is_searched.sum())
        if not confirmation:
            self._untestable[candidate.kind] += 1
            if candidate.is_replayed:
                self._untested_replays.add(candidate.kind)
            return cost
        trials = [_create_trial(candidate, images) for images in self._views]
        deciding = [trial for trial in trials if trial and trial.images in deciding_views]
        for subjects in filter(None, (screening, confirmation)):
            for trial in deciding:
                trial.run(subjects)
            cost += sum(map(len, subjects.values()))
            if not any(passes_screening(trial.strength) for trial in deciding):
                break
        self._tested_counts[candidate.kind] += 1
        if not any(trial.is_proven for trial in deciding):
            tested = TestedCandidate([trial if trial in deciding else None for trial in trials])
            self._dismissed.append(create_finding(tested))
            return cost
        complete = candidate.search_all_images()
        for trial in filter(None, trials):
            trial.candidate = complete
            if trial not in deciding:
                trial.run(subjects)
        self._proven.append(TestedCandidate(trials))
        return cost + round(candidate.search_cost * (~candidate.is_searched).sum())

    def _get_coverage(self, kind: Kind) -> Coverage:
        tested_count = self._tested_counts[kind]
        untested_count = self._over_budget[kind] + self._untestable[kind]
        reasons = (_find_missing_requirement(images, kind) for images in self._views)
        reason = next(filter(None, reasons), "")
        if kind == "probe":
            reason = "" if tested_count else "needs a probe"
        if kind in self._untested_replays:
            reason = "a replayed finding could not be tested"
        if not reason and untested_count and not tested_count:
            reason = "over the budget" if self._over_budget[kind] else "too few images to test on"
        return Coverage(kind, tested_count + untested_count, tested_count, reason)


def _choose_budget(image_count: int) -> int:
    """Return 800 for up to 400 images, rising to 1,500, or a quarter of the images if more."""
    return max(800, min(2 * image_count, 1500), image_count // 4)


def _skip_search(reason: str) -> Findings:
    coverage = tuple(Coverage(kind, 0, 0, reason) for kind in KINDS)
    return Findings((), (), f"The search for shortcuts {reason}.", coverage)


def _propose_user_candidates(images: AuditedImages, options: SearchOptions) -> Iterator[Proposal]:
    def replay_finding(finding: Finding) -> list[Candidate]:
        return list(filter(None, [create_replay_candidate(images, finding, options.probes)]))

    for finding in options.findings:
        yield Proposal(finding.kind, partial(replay_finding, finding), is_requested=True)
    for name, function in options.probes.items():
        yield Proposal("probe", partial(create_probe_candidates, images, UserProbe(name, function)))


def _create_trial(candidate: Candidate, images: AuditedImages) -> Trial | None:
    """Create the trial on one model, or None if that model lacks the candidate's class."""
    if candidate.class_index is None:
        return Trial(candidate, images, None)
    labels = (view.model.classifier.labels for view in (candidate.images, images))
    with suppress(DeepShapError):
        class_index = int(translate_class_indices(torch.tensor([candidate.class_index]), *labels))
        if class_index < images.class_count:
            return Trial(candidate, images, class_index)
    return None


def _get_identity(finding: Finding) -> tuple[str, str | None]:
    return finding.title, None if finding.kind == "probe" else finding.label


def _find_missing_requirement(images: AuditedImages, kind: Kind) -> str:
    """Say what the images lack for a search of `kind`, or return an empty string."""
    is_usable = np.ones(len(images), bool)
    if kind == "background":
        is_usable &= images.descriptors["background_mask"].any(1)
        if not is_usable.any():
            return "needs masks"
    sizes = Counter(images.predictions[is_usable].tolist())
    own_sizes = [sizes[index] for index in images.classes if sizes[index] >= MIN_IMAGE_COUNT]
    if not own_sizes:
        return f"needs at least {MIN_IMAGE_COUNT} images predicted as one class"
    if kind != "pattern" and sizes.total() - min(own_sizes) < MIN_IMAGE_COUNT:
        return f"needs at least {MIN_IMAGE_COUNT} images of other classes to compare with"
    return ""
