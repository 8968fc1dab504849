import io
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image

from deepshap import DeepShapError
from deepshap.auditing.data.sources import open_data
from tests.auditing.data.helpers import TRANSFORM, load_all, resolve_classes, write_images

NAMES = ["cat/0.png", "cat/1.png", "dog/0.png", "fox/0.png"]
TARGETS = [0, 0, 1, 2]


def create_image_folder(transform=TRANSFORM, root="val", **options):
    write_images(*(f"{root}/{name}" for name in NAMES))
    return ImageFolder(root, transform, **options)


def create_tensors(count=12):
    return data.TensorDataset(torch.arange(count).float().view(-1, 1, 1, 1), torch.arange(count))


def list_targets(source):
    return [item.target for item in load_all(source).values()]


def create_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("save_options", [{"mode": "RGBA"}, {"exif": create_exif(6)}])
def test_an_image_folder_is_used_as_it_yields_and_decodes(save_options):
    write_images(*(f"val/{name}" for name in NAMES), **save_options)
    dataset = ImageFolder("val", TRANSFORM)
    loaded = load_all(dataset)
    assert list(loaded) == NAMES
    for item, (tensor, target), (path, _) in zip(
        loaded.values(), dataset, dataset.samples, strict=True
    ):
        assert torch.equal(item.image, tensor) and item.target == target
        assert np.array_equal(item.original, dataset.loader(path))
        assert not item.original.getexif() and item.orientation == (
            6 if "exif" in save_options else 1
        )
    assert dataset.transform is dataset.transforms.transform is TRANSFORM


@pytest.mark.parametrize(
    ("loader", "transform"),
    [
        (decode_image, lambda tensor: tensor[:, :4] / 255),
        (lambda path: np.array(Image.open(path)), lambda array: torch.tensor(array[:4] / 255)),
        (lambda path: Image.open(path).convert("L"), TRANSFORM),
    ],
    ids=["tensor", "array", "grey"],
)
def test_the_transform_reproduces_the_input_from_an_rgb_copy_of_the_original(loader, transform):
    with open_data(create_image_folder(transform, loader=loader)) as source:
        item = source.load(source.samples[2])
        assert torch.equal(source.transform(item.original.convert("RGB")), item.image)


class ScaledInPlace(ImageFolder):
    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        return image.mul_(2), target


class InspectsTransform(ImageFolder):
    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        return image * len(self.transform.transforms), target


@pytest.mark.parametrize("dataset_type", [ScaledInPlace, InspectsTransform])
def test_a_transform_that_is_not_the_whole_preprocessing_is_not_reported(dataset_type):
    expected = create_image_folder()[0][0] * 2
    with open_data(dataset_type("val", TRANSFORM)) as source:
        item = source.load(source.samples[0])
    assert torch.equal(item.image, expected) and source.transform is item.original is None


def test_random_augmentation_is_refused():
    transform = transforms.Compose([transforms.RandomHorizontalFlip(), TRANSFORM])
    with pytest.raises(DeepShapError, match="evaluation transform"):
        load_all(create_image_folder(transform))


def test_a_broken_item_fails_alone_and_leaves_the_dataset_unchanged():
    dataset = create_image_folder()
    Path("val/cat/0.png").write_text("broken")
    with open_data(dataset) as source:
        with pytest.raises(DeepShapError, match="UnidentifiedImageError"):
            source.load(source.samples[0])
        assert source.load(source.samples[1]).original.size == (12, 10)
    assert dataset.transform is TRANSFORM


def test_other_threads_see_the_users_transform_during_a_load():
    observed = []

    def transform_image(image):
        observed.extend([dataset.transform, dataset.transforms.transform])
        return TRANSFORM(image)

    dataset = create_image_folder(transform_image)
    assert all(item.original for item in load_all(dataset).values())
    assert set(observed) == {transform_image}


class OpensOnFirstUse(data.Dataset):
    """Keeps one handle per process, as data sets in HDF5 and LMDB files do."""

    opened_by = None

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        return torch.zeros(1, 2, 2), int(self.opened_by == os.getpid())


@pytest.mark.skipif(sys.platform != "linux", reason="needs forked workers")
def test_a_worker_does_not_inherit_a_handle_that_listing_opened():
    with open_data(dataset := OpensOnFirstUse()) as source:
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        loader = data.DataLoader(source.samples, None, collate_fn=source.load, **options)
        assert [item.target for item in loader] == [1, 1]
    assert dataset.opened_by is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs forked workers")
def test_a_worker_init_fn_configures_the_users_dataset():
    def initialise_worker(_):
        data.get_worker_info().dataset.opened_by = -1

    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = data.DataLoader(OpensOnFirstUse(), worker_init_fn=initialise_worker, **options)
    with open_data(loader) as source:
        items = data.DataLoader(
            source.samples, None, collate_fn=source.load, **source.loader_options
        )
        assert [item.target for item in items] == [0, 0]


def test_a_dataset_that_closes_its_file_when_deleted_keeps_it_open():
    class ClosesFile(OpensOnFirstUse):
        def __del__(self):
            self.file.close()

    dataset = ClosesFile()
    dataset.file = io.BytesIO()
    assert len(load_all(dataset)) == 2 and not dataset.file.closed


def test_listing_loads_few_items_and_samples_are_small():
    class Counting(data.Dataset):
        load_count = 0

        def __len__(self):
            return 50_000

        def __getitem__(self, index):
            Counting.load_count += 1
            return torch.zeros(1, 2, 2), 0

    with open_data(Counting()) as source:
        assert len(source.samples) == 50_000 and 0 < Counting.load_count < 20
        assert len(pickle.dumps(source.samples[-1])) < 200


def test_a_source_loads_in_worker_processes_with_the_users_options():
    dataset = create_image_folder()
    with open_data(data.DataLoader(dataset, 2, num_workers=1)) as source:
        copy = pickle.loads(pickle.dumps(source))
        assert source.loader_options["num_workers"] == 1
        loader = data.DataLoader(copy.samples, None, collate_fn=copy.load, **copy.loader_options)
        assert all(torch.equal(a.image, b[0]) for a, b in zip(loader, dataset, strict=True))


def test_subsets_keep_their_file_names():
    subset = data.Subset(data.Subset(create_image_folder(), [3, 0, -3]), [0, 2])
    assert list(load_all(subset)) == [NAMES[1], NAMES[3]]


def test_concatenated_datasets_are_numbered_by_their_class_names():
    write_images("extra/fox/0.png", "extra/wolf/0.png")
    both = create_image_folder() + ImageFolder("extra", transforms.Compose(TRANSFORM.transforms))
    loaded = load_all(both)
    assert list(loaded)[3:5] == ["val/fox/0.png", "extra/fox/0.png"]
    assert all(item.original for item in loaded.values())
    _, classes = resolve_classes(both, 4, ["wolf", "fox", "dog", "cat"])
    assert classes == [(3,), (3,), (2,), (1,), (1,), (0,)]


def test_concatenated_datasets_with_different_transforms_have_no_common_one():
    other = transforms.Compose([TRANSFORM, transforms.Normalize(0.5, 0.5)])
    both = create_image_folder() + create_image_folder(other)
    with open_data(both) as source:
        assert source.transform is None and len({sample.name for sample in source.samples}) == 8
        assert torch.equal(source.load(source.samples[7]).image, both[7][0])


def test_tuples_of_synonyms_are_class_names():
    dataset = create_image_folder()
    dataset.classes = [("cat", "kitty"), ("dog",), ("fox", "vixen")]
    assert resolve_classes(dataset, 3)[0].labels == ("cat, kitty", "dog", "fox, vixen")
    assert resolve_classes(dataset, 3, ["vixen", "dog", "cat"])[1] == [(2,), (2,), (1,), (0,)]


def test_class_names_are_dropped_where_the_targets_were_remapped():
    edited = create_image_folder()
    edited.samples = [(path, target + 5) for path, target in edited.samples]
    for dataset in (edited, create_image_folder(target_transform=lambda target: target + 5)):
        assert resolve_classes(dataset, 10)[1] == [(5,), (5,), (6,), (7,)]
    assert resolve_classes(create_image_folder(target_transform=float), 3)[0].labels[1] == "dog"


LOADER_OPTIONS = {
    "shuffled, drop_last": lambda items: {"batch_size": 5, "shuffle": True, "drop_last": True},
    "sequential, drop_last": lambda items: {"batch_size": 5, "drop_last": True},
    "weighted": lambda items: {"sampler": data.WeightedRandomSampler([1] * 12, 12)},
    "with replacement": lambda items: {"sampler": data.RandomSampler(items, True, 4)},
    "distributed": lambda items: {"sampler": data.DistributedSampler(items, 5, 1)},
    "batch_sampler": lambda items: {"batch_sampler": data.BatchSampler(range(12), 5, True)},
    "indexed by lists": lambda items: {
        "sampler": data.BatchSampler(data.RandomSampler(items), 5, True),
        "batch_size": None,
    },
}


@pytest.mark.parametrize("kind", LOADER_OPTIONS)
def test_a_loader_gives_each_image_once(kind):
    items = create_tensors()
    loaded = list(load_all(data.DataLoader(items, **LOADER_OPTIONS[kind](items))).values())
    assert [item.target for item in loaded] == list(range(12))
    assert torch.equal(torch.stack([item.image for item in loaded]), items.tensors[0])


@pytest.mark.parametrize(
    "sampler",
    [
        data.SubsetRandomSampler([7, 1, 4]),
        data.WeightedRandomSampler([index in (1, 4, 7) for index in range(12)], 2),
    ],
)
def test_a_sampler_that_selects_a_split_keeps_it(sampler):
    loader = data.DataLoader(create_tensors(), 2, sampler=sampler, drop_last=True)
    assert list_targets(loader) == [1, 4, 7]


def test_a_custom_sampler_that_omits_random_items_is_refused():
    class HalfSampler(data.Sampler):
        def __iter__(self):
            return iter(torch.randperm(12)[:6].tolist())

    with pytest.raises(DeepShapError, match="HalfSampler draws 6 of 12"):
        load_all(data.DataLoader(create_tensors(), sampler=HalfSampler()))


def test_a_collate_function_preprocesses_and_the_items_other_keys_remain():
    def collate_images(items):
        pixel_values = torch.stack([TRANSFORM(item["image"]) for item in items])
        return {"pixel_values": pixel_values, "labels": [item["label"] for item in items]}

    image = Image.new("RGB", (4, 4), "red")
    loader = data.DataLoader(
        [{"image": image, "label": 1, "site": "A"}], 2, collate_fn=collate_images
    )
    (item,) = load_all(loader, group_by="site").values()
    assert torch.equal(item.image, TRANSFORM(image))
    assert (item.target, item.columns["site"]) == (1, "A")


class Stream(data.IterableDataset):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return (create_tensors()[index] for index in self.indices)


def test_a_stream_is_read_once_and_completely():
    loader = data.DataLoader(Stream(iter(range(5))), 2, drop_last=True)
    assert list_targets(loader) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("create", [Stream, lambda indices: [create_tensors()[i] for i in indices]])
def test_ranks_disagree_on_data_that_is_split_or_shuffled_by_rank(create):
    def compute_digest(indices):
        with open_data(create(indices)) as source:
            return source.digest

    assert compute_digest([0, 2]) == compute_digest([0, 2])
    assert len(set(map(compute_digest, ([0, 2], [1, 3], [2, 0])))) == 3


def test_group_keys_must_exist():
    with pytest.raises(DeepShapError, match="Make each item a dict"):
        load_all(create_tensors(), group_by="site")
    with pytest.raises(DeepShapError, match="Use one of: image, camera"):
        load_all([{"image": torch.zeros(1, 2, 2), "camera": 1}], group_by="site")


def test_a_hugging_face_dataset_keeps_file_names_classes_and_columns():
    import datasets

    write_images(*(f"val/{name}" for name in NAMES))
    columns = {"scan": [f"val/{name}" for name in NAMES], "kind": TARGETS, "site": [1, 1, 2, None]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("scan", datasets.Image())
    dataset = dataset.cast_column("kind", datasets.ClassLabel(names=["cat", "dog", "fox"]))
    dataset, options = dataset.select([3, 2, 0]), {"image_column": "scan", "label_column": "kind"}
    loaded = load_all(dataset, group_by="site", **options)
    assert {name: item.columns["site"] for name, item in loaded.items()} == {
        "fox/0.png": "",
        "dog/0.png": "2",
        "cat/0.png": "1",
    }
    assert np.array_equal(loaded["dog/0.png"].image, Image.open("val/dog/0.png"))
    for source in (dataset, dataset.to_iterable_dataset()):
        _, classes = resolve_classes(source, 3, ["fox", "cat", "dog"], **options)
        assert classes == [(0,), (2,), (1,)]


def test_a_hugging_face_group_column_gives_its_category_names():
    import datasets

    dataset = datasets.Dataset.from_dict({"image": [Image.new("RGB", (2, 2))] * 2, "site": [1, 0]})
    dataset = dataset.cast_column("site", datasets.ClassLabel(names=["north", "south"]))
    items = load_all(dataset, group_by="site").values()
    assert [item.columns["site"] for item in items] == ["south", "north"]


def test_a_hugging_face_list_of_class_labels_holds_indices():
    import datasets

    feature = datasets.List(datasets.ClassLabel(names=["a", "b", "c"]))
    columns = {"image": [Image.new("RGB", (2, 2))] * 4, "labels": [[0, 1], [1], [], [2, 0]]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("labels", feature)

    def encode_labels(batch):
        return {**batch, "labels": [[int(i in row) for i in range(3)] for row in batch["labels"]]}

    for source in (dataset, dataset.with_transform(encode_labels)):
        resolver, classes = resolve_classes(source, 3, returns="multilabel")
        assert (resolver.labels, classes) == (("a", "b", "c"), [(0, 1), (1,), (), (0, 2)])
