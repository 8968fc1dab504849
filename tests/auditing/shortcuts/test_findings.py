import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps

from deepshap import DeepShapError
from deepshap.auditing.shortcuts import Findings, SearchOptions, load_findings, search_shortcuts
from deepshap.auditing.shortcuts.image_tensors import convert_from_pil, convert_to_pil
from tests.auditing.shortcuts.synthetic import (
    ODD_NAMES,
    Model,
    add_marks,
    create_images,
    detect_mark,
    fit_model,
    prepare_model,
    score_mark,
    search_model,
)

RELEASED_FILE = Path(__file__).parents[2] / "fixtures" / "findings-0.2.json"


@pytest.fixture(scope="module")
def mark_model():
    return prepare_model(Model(score_mark), add_marks(create_images()))


@pytest.fixture(scope="module")
def findings(mark_model):
    return search_shortcuts([mark_model])


@pytest.fixture
def saved_file(findings, tmp_path):
    (tmp_path / "findings.json").write_text(json.dumps(findings.to_json(), allow_nan=False))
    return tmp_path / "findings.json"


def test_the_json_round_trip_is_exact(findings):
    data = json.loads(json.dumps(findings.to_json(include_strips=True), allow_nan=False))
    assert Findings.from_json(data) == findings
    assert Findings.from_json(data).to_json(include_strips=True) == data


def test_replay_lists_the_images_of_another_data_set_that_carry_the_mark(saved_file):
    images = add_marks(create_images(16, seed=5), [2, 9])
    model = Model(lambda x: score_mark(x) + 6 * (x[:, 0, 0, 0] > 0.9))
    images[10:, 0, 0, 0] = 1
    options = {"findings": load_findings(saved_file.parent)}
    (replayed,) = [f for f in search_model(model, images, options) if f.replayed]
    assert sorted(replayed.images) == sorted(replayed.boxes) == ["02", "09"]
    assert replayed.models[0].effects["add"][0].flip_rate.mean == 1


def test_replay_on_a_model_that_ignores_the_mark_dismisses_it(saved_file):
    images = add_marks(create_images())
    images[1::2, 0] += 0.1
    model = fit_model(images, lambda x: (x[:, 0] - x[:, 2]).mean((1, 2)))
    findings = search_model(model, images, {"findings": load_findings(saved_file)})
    (replayed,) = [finding for finding in findings.dismissed if finding.replayed]
    assert replayed.strength == pytest.approx(0, abs=0.1)
    assert sorted(replayed.images) == ODD_NAMES


def test_a_file_of_version_0_2_opens_whole_and_is_replayed(mark_model):
    saved = json.loads(RELEASED_FILE.read_text())
    rewritten = Findings.from_json(saved).to_json()
    for key in ("findings", "dismissed"):
        for old, new in zip(saved[key], rewritten[key], strict=True):
            assert flatten_json(new).items() >= flatten_json(old).items()
    loaded = load_findings(RELEASED_FILE)
    assert loaded[0].table()
    with pytest.raises(DeepShapError, match=r"saved by deepshap 0\.2"):
        loaded[0].as_transform()
    (replayed,) = search_shortcuts([mark_model], SearchOptions(findings=loaded))
    assert replayed.replayed and sorted(replayed.images) == ODD_NAMES


def test_a_finding_that_cannot_be_replayed_leaves_no_verdict(mark_model):
    undetectable = replace(load_findings(RELEASED_FILE)[0], label="unknown class")
    measures = search_shortcuts([mark_model], SearchOptions(findings=[undetectable])).get_measures()
    assert (measures["strength"], measures["untested"]) == (None, 1)


def flatten_json(value, path=()):
    if not isinstance(value, dict):
        return {path: tuple(value) if isinstance(value, list) else value}
    return {k: v for key in value for k, v in flatten_json(value[key], (*path, key)).items()}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_is_read(saved_file, findings, encoding):
    saved_file.write_text(saved_file.read_text() + "\r\n", encoding)
    assert load_findings(saved_file)[0].images == findings[0].images


@pytest.mark.parametrize(
    ("old", "new"),
    [('"findings"', '"x"'), ('"mark"', '"x"'), ('"zlib": "', '"zlib": "AAAA'), ("}]", "")],
)
def test_a_damaged_file_is_refused_by_name(saved_file, old, new):
    saved_file.write_text(saved_file.read_text().replace(old, new))
    with pytest.raises(DeepShapError, match=r"cannot read findings from .*findings\.json"):
        load_findings(saved_file)


def test_a_saved_probe_needs_its_function_again(mark_model, tmp_path):
    probes = {"invert": ImageOps.invert}
    findings = search_shortcuts([mark_model], SearchOptions(probes))
    loaded = Findings.from_json(findings.to_json()).found
    with pytest.raises(DeepShapError, match="only the name of the probe 'invert'"):
        SearchOptions(findings=loaded)
    replayed = search_shortcuts([mark_model], SearchOptions(probes, loaded))
    assert [(f.title, f.replayed) for f in replayed] == [(f.title, True) for f in findings]


def test_the_transform_makes_the_mark_independent_of_the_image(saved_file):
    transform = pickle.loads(pickle.dumps(load_findings(saved_file)[0].as_transform()))
    images = add_marks(create_images(80, seed=7))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        results = torch.stack([convert_from_pil(transform(convert_to_pil(x))) for x in images])
    has_mark = (detect_mark(results) > 0.5).float()
    assert [has_mark[::2].mean().item(), has_mark[1::2].mean().item()] == pytest.approx(
        [0.5] * 2, abs=0.2
    )


def test_the_transform_keeps_type_and_size_and_refuses_normalised_tensors(findings):
    transform = findings[0].as_transform(probability=1)
    assert transform(Image.new("L", (90, 70))).getextrema()[1] > 200
    assert transform(Image.new("RGB", (90, 70))).size == (90, 70)
    result = transform(torch.zeros(3, 50, 60, dtype=torch.uint8))
    assert (result.dtype, result.shape, result.max() > 200) == (torch.uint8, (3, 50, 60), True)
    with pytest.raises(DeepShapError, match="before Normalize"):
        transform(torch.full((3, 40, 40), -2.0))
