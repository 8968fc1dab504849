import dataclasses
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text

import deepshap
from deepshap import DeepShapError
from deepshap.core.explanation.thumbnail import Thumbnail
from deepshap.core.normalisation import Normalisation
from deepshap.core.outputs import OutputSpec
from tests.images import create_explanation

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1.npz"


def create_full_explanation():
    """Return the contents of fixtures/format-1.npz. Neither may ever change."""
    ramp = torch.arange(2 * 2 * 3 * 4 * 4.0)
    return create_explanation(
        ramp.view(2, 2, 3, 4, 4) / 64,
        method="kernel",
        inputs=ramp[:96].view(2, 3, 4, 4) / 32 - 1,
        probabilities=torch.tensor([[0.5, 0.375], [0.25, 0.125]]),
        class_probabilities=torch.tensor([[0.5, 0.375, 0.125], [0.25, 0.125, 0.625]]),
        score="log_odds",
        against=torch.full((2, 2), 2),
        segments=torch.stack([torch.arange(16) // 8, torch.arange(16) // 6]).view(2, 4, 4),
        segment_values=(ramp[:4].view(2, 2), ramp[:6].view(2, 3)),
        std_errors=(ramp[:4].view(2, 2) / 8, ramp[:6].view(2, 3) / 8),
        settings={"model": "tiny", "seed": 0, "fallback": "no rule for aten.sort"},
        labels={0: "cat", 1: "Möwe", 2: "$x$"},
        feature_names=("a", "b", "c"),
        photos=(
            Thumbnail(ramp[:72].view(4, 6, 3).byte(), (0.25, 0.0, 0.75, 1.0), "a.jpg"),
            Thumbnail(ramp[:48].view(4, 4, 3).byte(), (0.0, 0.0, 1.0, 1.0), "b.png", None),
        ),
        normalisation=Normalisation((0.5, 0.5, 0.5), (0.25, 0.25, 0.25)),
        patch_size=2,
    )


def assert_same(first, second):
    assert type(first) is type(second)
    if dataclasses.is_dataclass(first):
        for field in dataclasses.fields(first):
            assert_same(getattr(first, field.name), getattr(second, field.name))
    elif isinstance(first, dict):
        assert_same(tuple(first.items()), tuple(second.items()))
    elif isinstance(first, tuple):
        for a, b in zip(first, second, strict=True):
            assert_same(a, b)
    elif isinstance(first, torch.Tensor):
        torch.testing.assert_close(first, second, rtol=0, atol=0)
    else:
        assert first == second


def create_two_argument_explanation():
    values = (torch.randn(2, 1, 3).double(), torch.randn(2, 1, 2, 5))
    inputs = (torch.randn(2, 3).double(), torch.randn(2, 2, 5).half())
    return dataclasses.replace(create_explanation(values[0]), values=values, inputs=inputs)


def create_image_and_video_explanation():
    inputs = (torch.rand(2, 3, 4, 4), torch.rand(2, 3, 4, 4), torch.rand(2, 3, 3, 4, 4))
    photos = create_full_explanation().photos
    return dataclasses.replace(
        create_explanation(inputs[0][:, None]),
        values=tuple(part[:, None] for part in inputs),
        inputs=inputs,
        axes=(None, None, "TCHW"),
        photos=photos,
        other_photos={1: tuple(dataclasses.replace(p, size=(60, 40)) for p in photos[::-1])},
        normalisation=Normalisation((0.5,), (0.25,), bgr=True),
        output_spec=OutputSpec("multilabel"),
        class_outputs=torch.randn(2, 2),
    )


def save_with_changes(path, **changes):
    create_full_explanation().save(path)
    members = {**np.load(path), **changes}
    np.savez(path, **{name: value for name, value in members.items() if value is not None})
    return path


@pytest.mark.parametrize(
    "factory",
    [create_full_explanation, create_two_argument_explanation, create_image_and_video_explanation],
)
def test_every_field_survives_saving(factory, tmp_path):
    explanation = factory()
    explanation.save(tmp_path / "new" / "é.npz")
    assert_same(deepshap.load(tmp_path / "new" / "é.npz"), explanation)


def test_a_file_in_the_first_format_still_loads():
    assert_same(deepshap.load(FORMAT_1), create_full_explanation())


def test_bfloat16_is_saved_without_loss(tmp_path):
    explanation = create_explanation(torch.randn(1, 1, 4).bfloat16())
    explanation.save(tmp_path / "e.npz")
    assert deepshap.load(tmp_path / "e.npz").values.equal(explanation.values.float())


def test_numpy_alone_reads_the_file():
    with np.load(FORMAT_1, allow_pickle=False) as file:
        assert file["format_version"] == 1
        assert file["values"][1, 1, 2, 3, 3] == 191 / 64
        assert json.loads(file["metadata"].item())["labels"]["1"] == "Möwe"


def test_a_newer_file_asks_for_an_upgrade(tmp_path):
    with pytest.raises(DeepShapError, match=r"version 2, newer .* Upgrade"):
        deepshap.load(save_with_changes(tmp_path / "e.npz", format_version=2))


def test_fields_that_a_later_release_adds_are_skipped(tmp_path):
    path = save_with_changes(tmp_path / "e.npz", novelty=np.ones(3))
    assert_same(deepshap.load(path), create_full_explanation())


@pytest.mark.parametrize(
    "changes",
    [
        {"format_version": None},
        {"values": None},
        {"metadata": "{"},
        {"outputs": np.zeros((3, 2))},
        {"targets": np.zeros((2, 2))},
        {"photos.0": np.zeros(3)},
        {"values": np.array([{"pickled": 1}], object)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_file_with_wrong_contents_is_refused(changes, tmp_path):
    with pytest.raises(DeepShapError, match="damaged or not a saved explanation"):
        deepshap.load(save_with_changes(tmp_path / "e.npz", **changes))


CORRUPTIONS = [
    lambda array: array[..., None],
    lambda array: array[..., 0],
    lambda array: array[..., :0],
    lambda array: array[..., :1],
    lambda array: array.ravel(),
    lambda array: array.ravel()[0],
    lambda array: array.astype(np.complex64),
    lambda array: array.astype(str),
]


@pytest.mark.parametrize("name", sorted(set(np.load(FORMAT_1)) - {"metadata", "format_version"}))
def test_every_misshapen_array_is_refused_in_one_line(name, tmp_path):
    members, path = dict(np.load(FORMAT_1)), tmp_path / "e.npz"
    for corrupt in CORRUPTIONS:
        np.savez(path, **members | {name: corrupt(members[name])})
        with pytest.raises(DeepShapError, match=r"\A[^\n]*is damaged[^\n]*\Z"):
            deepshap.load(path)


@pytest.mark.parametrize(
    "changes",
    [
        {"axes": ["TCHW"]},
        {"patch_size": 0},
        {"labels": {"0": 7}},
        {"normalisation": [[0, 0], [1]]},
        {"output_spec": {"returns": "odds"}},
        {"photos": [{"crop": [0, 0, 0, 1], "name": "", "frame": None}] * 2},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_metadata_that_cannot_be_drawn_is_refused(changes, tmp_path):
    metadata = json.loads(np.load(FORMAT_1)["metadata"].item()) | changes
    with pytest.raises(DeepShapError, match="damaged"):
        deepshap.load(save_with_changes(tmp_path / "e.npz", metadata=json.dumps(metadata)))


def render_figure(explanation, view):
    figure, buffer = explanation.plot(view), io.BytesIO()
    figure.savefig(buffer, format="rgba", dpi=40)
    return buffer.getvalue(), " ".join(text.get_text() for text in figure.findobj(Text))


@pytest.mark.parametrize("view", ["smooth", "regions", "waterfall"])
def test_a_file_in_the_first_format_is_drawn_with_its_labels_and_values(view):
    original = create_full_explanation()[0, 1]
    pixels, text = render_figure(deepshap.load(FORMAT_1)[0, 1], view)
    assert "Möwe" in text
    assert pixels == render_figure(original, view)[0]
    segment_values = (-original.segment_values[0],)
    negated = dataclasses.replace(original, values=-original.values, segment_values=segment_values)
    assert pixels != render_figure(negated, view)[0]


def test_an_old_files_single_output_is_shown_as_its_value(tmp_path):
    path, probability = tmp_path / "e.npz", torch.ones(1, 1)
    create_explanation(
        torch.full((1, 1, 1), 57.0), probabilities=probability, class_probabilities=probability
    ).save(path)
    members = dict(np.load(path))
    metadata = json.loads(members["metadata"].item())
    del metadata["output_spec"], metadata["other_photos"]
    np.savez(path, **members | {"metadata": json.dumps(metadata)})
    loaded = deepshap.load(path)
    assert loaded.returns == "values" and loaded.display_values.tolist() == [[58]]


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_damaged_file_is_refused_or_loads_intact(tmp_path_factory, position, truncate):
    data, path = bytearray(FORMAT_1.read_bytes()), tmp_path_factory.mktemp("damage") / "e.npz"
    offset = int(position * len(data))
    data[offset] ^= 0x10
    path.write_bytes(data[:offset] if truncate else data)
    try:
        loaded = deepshap.load(path)
    except DeepShapError as error:
        assert str(path) in str(error) and "\n" not in str(error)
    else:
        assert_same(loaded, create_full_explanation())


def test_a_file_that_inflates_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(deepshap.core.explanation.archive, "_MAX_INFLATED_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "e.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("values.npy", bytes(100_000))
    with pytest.raises(DeepShapError, match="inflates"):
        deepshap.load(tmp_path / "e.npz")


def test_an_open_file_is_not_a_path():
    for function in (deepshap.load, create_full_explanation().save):
        with pytest.raises(DeepShapError, match="BytesIO is not a path"):
            function(io.BytesIO())


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(DeepShapError, match=r"absent\.npz: No such file"):
        deepshap.load(tmp_path / "absent.npz")


@pytest.mark.parametrize(
    ("index", "rows", "columns"),
    [
        (1, [1], [0, 1]),
        (-1, [1], [0, 1]),
        ((0, 1), [0], [1]),
        ((slice(None), 0), [0, 1], [0]),
        (([1, 0], [1]), [1, 0], [1]),
        (torch.tensor([False, True]), [1], [0, 1]),
    ],
)
def test_indexing_keeps_both_axes_of_every_field(index, rows, columns):
    explanation = create_full_explanation()
    part = explanation[index]
    assert part.values.equal(explanation.values[rows][:, columns])
    assert part.residual.equal(explanation.residual[rows][:, columns])
    assert part.inputs.equal(explanation.inputs[rows])
    assert part.std_errors[0].equal(explanation.std_errors[rows[0]][columns])
    assert part.photos == tuple(explanation.photos[row] for row in rows)


@pytest.mark.parametrize("index", [2, (0, 2), "cat", (0, 0, 0), slice(5, 6), 0.5])
def test_a_bad_index_is_refused(index):
    with pytest.raises(DeepShapError, match="2 inputs and 2 targets"):
        create_full_explanation()[index]


def test_the_prediction_need_not_be_a_target():
    explanation = create_full_explanation()
    assert explanation.predictions.tolist() == [0, 2]


def test_the_residual_is_what_the_values_leave():
    explanation = create_explanation(torch.ones(1, 1, 4), outputs=torch.tensor([[7.5]]))
    assert explanation.residual.tolist() == [[2.5]]


def test_a_map_is_net_negative_if_its_values_sum_below_zero():
    values = torch.tensor([[[5.0, -6], [-5, 6], [1, -1]]])
    assert create_explanation(values).net_negative.tolist() == [[True, False, False]]


def test_an_argument_keeps_its_own_thumbnails_and_axes():
    explanation = create_image_and_video_explanation()
    second, video = explanation[1].argument(1), explanation.argument(2)
    assert second.photos[0].name == "a.jpg" and second.values.equal(explanation.values[1][1:])
    assert video.photos is None and video.input_axes == "TCHW"
    with pytest.raises(DeepShapError, match="argument is 3"):
        explanation.argument(3)


def test_the_repr_is_one_short_line():
    text = repr(create_explanation(torch.zeros(50, 20, 3, 8, 8), labels={0: "cat" * 100}))
    assert len(text) < 130 and "(50, 20, 3, 8, 8)" in text


@pytest.fixture
def shap():
    import matplotlib.pyplot as plt

    yield pytest.importorskip("shap")
    plt.close("all")


@pytest.mark.parametrize(("rows", "channels"), [(3, 3), (2, 3), (2, 1)])
def test_shap_draws_images_with_their_labels(shap, rows, channels):
    import matplotlib.pyplot as plt

    values = torch.randn(rows, 2, channels, 8, 8)
    explanation = create_explanation(values, targets=torch.arange(2 * rows).view(rows, 2))
    shap.plots.image(explanation.to_shap(), show=False)
    last = plt.gcf().axes[3 * rows - 1]
    assert any(ax.get_title().endswith(f"class {2 * rows - 1}") for ax in plt.gcf().axes)
    np.testing.assert_allclose(last.images[-1].get_array(), values[-1, -1].sum(0), atol=1e-6)
    shap.plots.image(explanation[0, 0].to_shap(), show=False)
    np.testing.assert_allclose(explanation.to_shap()[1].values, values[1].permute(2, 3, 1, 0))


def test_shap_draws_vectors(shap):
    values = torch.randn(6, 2, 3)
    explanation = create_explanation(
        values, inputs=torch.randn(6, 3), feature_names=("age", "dose", "mass")
    )
    converted = explanation[:, 1].to_shap()
    np.testing.assert_array_equal(explanation.to_shap()[:, :, "class 1"].values, values[:, 1])
    np.testing.assert_array_equal(converted[:, "dose"].values, values[:, 1, 1])
    shap.plots.beeswarm(converted, show=False)
    shap.plots.waterfall(converted[0], show=False)
    names = {label.get_text() for label in shap.plots.bar(converted, show=False).get_yticklabels()}
    assert {"age", "dose", "mass"} <= names


def test_several_inputs_convert_to_a_list(shap):
    assert [part.values.shape for part in create_two_argument_explanation().to_shap()] == [
        (2, 3),
        (2, 2, 5),
    ]
