from dataclasses import replace

import pytest
import torch
from torch import nn

from deepshap import DeepShapError
from deepshap.auditing.shortcuts import MEASURES, SearchOptions, search_shortcuts
from deepshap.auditing.shortcuts.detectors.templates import Template
from tests.auditing.shortcuts.synthetic import (
    IMAGE_COUNT,
    ODD_NAMES,
    Model,
    add_marks,
    create_images,
    prepare_model,
    score_mark,
    search_model,
)


@pytest.fixture(scope="module")
def images():
    """The odd images have a mark, and are redder."""
    images = create_images()
    images[1::2, 0] += 0.1
    return add_marks(images)


@pytest.fixture(scope="module")
def mark_model(images):
    return prepare_model(Model(score_mark), images)


@pytest.fixture(scope="module")
def colour_model(images):
    return prepare_model(Model(lambda x: 80 * (x[:, 0] - x[:, 2]).mean((1, 2)) - 4), images)


def test_each_of_two_models_relies_on_its_own_shortcut(colour_model, mark_model):
    findings = search_shortcuts([colour_model, mark_model])
    assert sorted((f.kind, f.leans_more) for f in findings) == [("colour", 0), ("pattern", 1)]
    first, second = findings.get_measures(0), findings.get_measures(1)
    assert first["pattern_strength"] == second["colour_strength"] == 0
    accuracies = sorted(measures["counterfactual_accuracy"] for measures in (first, second))
    assert accuracies == pytest.approx([0, 1], abs=0.1)


def test_a_search_without_findings_gives_zeros_and_the_plain_accuracy():
    images = create_images()
    images[:, 0, 20, 20] = torch.arange(IMAGE_COUNT) % 2 * 0.01 + 0.5
    images[:, 1, 20, 20] = 0.505
    model = Model(lambda x: 0 * x[:, 0, 0, 0] + 1)
    prepared = prepare_model(Model(lambda x: 800 * (x[:, 0, 20, 20] - x[:, 1, 20, 20])), images)
    # The descriptors say that the classes differ, but no change moves this model's score.
    classifier = replace(prepared.classifier, model=model)
    findings = search_shortcuts([replace(prepared, classifier=classifier)])
    assert not findings and findings.searched
    expected = dict.fromkeys(MEASURES, 0) | {"counterfactual_accuracy": 1}
    assert findings.get_measures() == expected | {
        "background_strength": None,
        "probe_strength": None,
    }
    assert "Not searched: background (needs masks)." in findings.sentence


@pytest.mark.parametrize(
    ("images", "reason"),
    [
        (add_marks(create_images(3)), "at least 4 images"),
        (add_marks(create_images(6)), "at least 4 images predicted as one class"),
        (torch.zeros(6, 1, 8, 8, 8), "two-dimensional"),
    ],
)
def test_a_search_that_was_impossible_measures_nothing_and_says_why(images, reason):
    model = Model(score_mark if images.ndim == 4 else lambda x: x.flatten(1).sum(1))
    findings = search_model(model, images)
    assert not findings and not findings.searched and reason in findings.sentence
    assert findings.get_measures() == dict.fromkeys(MEASURES)


def test_a_kind_that_the_budget_left_untested_has_no_strength(colour_model):
    findings = search_shortcuts([colour_model], SearchOptions(budget=1))
    measures = findings.get_measures()
    assert measures["colour_strength"] is measures["strength"] is measures["findings"] is None
    assert measures["untested"] > 0 and "search_budget=" in findings.sentence
    assert search_shortcuts([colour_model]).get_measures()["untested"] == 0


def test_the_search_is_repeatable_in_threads_and_leaves_the_random_state(mark_model):
    state = torch.get_rng_state()
    assert search_shortcuts([replace(mark_model, worker_count=2)]) == search_shortcuts([mark_model])
    assert torch.equal(torch.get_rng_state(), state)


def test_reloads_and_model_calls_do_not_grow_with_the_data_set(mark_model):
    loaded, copy_count = [], 40

    def load_input(index):
        loaded.append(index)
        return mark_model.load_input(index % IMAGE_COUNT)

    large = replace(
        mark_model,
        names=list(map(str, range(IMAGE_COUNT * copy_count))),
        descriptors=mark_model.descriptors * copy_count,
        true_classes=mark_model.true_classes * copy_count,
        load_input=load_input,
    )
    batch_sizes = mark_model.classifier.model.batch_sizes
    batch_sizes.clear()
    findings = search_shortcuts([large])
    assert len(findings[0].images) == len(ODD_NAMES) * copy_count
    assert len(loaded) < 250 and sum(batch_sizes) < 1500


def test_a_mark_that_the_model_ignores_is_sought_in_a_sample_only(mark_model, monkeypatch):
    matched_counts, match, copy_count = [], Template.match, 40
    monkeypatch.setattr(
        Template, "match", lambda self, x: matched_counts.append(len(x)) or match(self, x)
    )
    large = replace(
        mark_model,
        classifier=replace(mark_model.classifier, model=Model(lambda x: 0 * x[:, 0, 0, 0] + 1)),
        names=list(map(str, range(IMAGE_COUNT * copy_count))),
        descriptors=mark_model.descriptors * copy_count,
        true_classes=mark_model.true_classes * copy_count,
        load_input=lambda index: mark_model.load_input(index % IMAGE_COUNT),
    )
    dismissed = search_shortcuts([large]).dismissed
    mark = next(finding for finding in dismissed if finding.title.startswith("a mark"))
    assert mark.label == "odd" and mark.sentence.startswith("At least")
    assert sum(matched_counts) < len(large.names)


def test_the_first_model_tests_only_what_the_last_one_proves(colour_model, mark_model):
    options = SearchOptions(detects_in_last_model=True)
    findings = search_shortcuts([colour_model, mark_model], options)
    (mark,) = findings
    assert [model.proven for model in mark.models] == [False, True]
    assert findings.dismissed and all(f.models[0] is None for f in findings.dismissed)


@pytest.mark.parametrize(
    ("returns", "head", "labels"),
    [
        ("probabilities", lambda z: torch.stack([-z, z], 1).sigmoid(), ["plain", "odd"]),
        ("multilabel", lambda z: torch.stack([0 * z - 1, z], 1), ["never", "odd"]),
        ("logits", lambda z: z[:, None], ["plain", "odd"]),
        ("values", lambda z: 50 + 10 * z[:, None], ["odd"]),
        ("logits", lambda z: nn.functional.pad(torch.stack([-z, z], 1), (998, 0)), None),
    ],
)
def test_every_kind_of_output_gives_the_same_finding(returns, head, labels):
    model, images = Model(score_mark, head), add_marks(create_images())
    findings = search_model(model, images, returns=returns, labels=labels, true_classes=None)
    mark = findings[0]
    assert (mark.label, sorted(mark.images)) == ("odd" if labels else "class 999", ODD_NAMES)
    assert mark.strength == pytest.approx(1, abs=0.05)
    assert {row["Accuracy, in points"] for row in mark.table()} == {"unknown"}
    assert findings.get_measures()["counterfactual_accuracy"] is None


def test_a_function_of_channels_last_arrays_is_searched_too():
    def predict(arrays):
        return Model(score_mark)(torch.from_numpy(arrays).movedim(-1, 1)).numpy()

    images = add_marks(create_images(12)).movedim(1, -1)
    findings = search_model(predict, images, method="kernel", segments=(4, 4), budget=40)
    assert sorted(findings[0].images) == ODD_NAMES[:6]


@pytest.mark.parametrize(
    "options", [{"budget": 0}, {"budget": 1.5}, {"probes": [abs]}, {"probes": {"name": 1}}]
)
def test_invalid_options_are_refused(options):
    with pytest.raises(DeepShapError, match=r"search_budget|probes="):
        SearchOptions(**options)


def test_a_model_that_mixes_the_rows_of_a_batch_is_tested_image_by_image(mark_model):
    # Alone in its batch, an image gets the score that `mark_model` gives it.
    model = Model(lambda x: score_mark(x).mean().expand(len(x)))
    mixing = replace(mark_model, classifier=replace(mark_model.classifier, model=model))
    assert search_shortcuts([mixing]) == search_shortcuts([mark_model])
