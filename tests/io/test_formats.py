import numpy as np
import pytest

from deepshap import DeepShapError, load_image
from deepshap.io.formats import find_images
from tests.images import create_image, to_pixel_tensor
from tests.scans import write_dicom, write_nifti


def test_find_images_skips_hidden_and_other_files(tmp_path):
    images = ["a/IMG_1.JPG", "a/b/no-suffix", "a/b/wrong.txt", "phone.heic"]
    for name in [*images, "a/._IMG_1.JPG", ".thumbnails/x.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        create_image().save(tmp_path / name, "JPEG")
    for name in [".DS_Store", "notes.txt", "a/Thumbs.db"]:
        (tmp_path / name).write_text("BM is no bitmap")
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    (tmp_path / "vanished").symlink_to("nowhere")
    assert find_images(tmp_path) == [tmp_path / name for name in [*images, "vanished"]]


def test_a_directory_without_images_is_refused(tmp_path):
    with pytest.raises(DeepShapError, match="no images"):
        find_images(tmp_path)
    with pytest.raises(DeepShapError, match="not a directory"):
        find_images(tmp_path / "absent")


def test_find_images_includes_scans(tmp_path):
    stored = np.zeros((2, 3), np.uint16)
    paths = [write_dicom(tmp_path / name, stored) for name in ("1.2.840.1", "IM0001", "a.DCM")]
    paths += [write_nifti(tmp_path / name, stored) for name in ("b.nii", "c.nii.gz")]
    write_dicom(tmp_path / "DICOMDIR", stored)
    (tmp_path / "c.json").write_text("{}")
    assert find_images(tmp_path) == paths


@pytest.mark.parametrize(
    ("name", "file_format"), [("a.tif", "BMP"), ("a.dcm", "PNG"), ("a.heic", "PNG"), ("a", "TIFF")]
)
def test_contents_override_a_wrong_suffix(name, file_format, tmp_path):
    create_image().save(tmp_path / name, file_format)
    assert load_image(tmp_path / name).equal(to_pixel_tensor(create_image()))
