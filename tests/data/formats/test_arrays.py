"""NumPy's .npz and .npy files."""

import numpy as np
import pytest
import torch
import toys
from on_disk import IMAGES, LABELS, LEVELS, assert_reads_as_the_tensors

import epsball as eb


def test_images_and_labels_in_two_npy_files(tmp_path):
    images, labels = toys.problem(toys.cnn(), 5)
    arrays = {"X_test": images, "y_test": labels, "X_train": images[:2], "y_train": [0, 1]}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    for data in ([tmp_path], [tmp_path / "X_test.npy"], [tmp_path / "X_test.npy", tmp_path / "y_test.npy"]):
        found = eb.dataset(*data).tensors()
        assert torch.equal(found[0], images)
        assert torch.equal(found[1], labels)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": LEVELS, "labels": LABELS},
        {"X": LEVELS.transpose(0, 2, 3, 1), "Y": LABELS[:, None].numpy().astype(np.uint16)},
        {"arr_0": IMAGES.double().permute(0, 2, 3, 1), "arr_1": np.eye(10)[LABELS]},
        {"x_train": LEVELS[:2], "y_train": LABELS[:2], "x_test": LEVELS.astype(">i4"), "y_test": LABELS.float()},
    ],
)
def test_npz(tmp_path, arrays):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    assert_reads_as_the_tensors(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": LEVELS, "b": LABELS}, "Name two of them"),
        ({"images": LEVELS, "answers": LABELS}, "Name two of them"),
        ({"x": LEVELS.astype(float) + 0.5}, "Divide by 255"),
        ({"x": LEVELS[:, :, :, :3]}, "which axis"),
        ({"x": LEVELS.reshape(7, -1)}, "Reshape"),
        ({"x": LEVELS, "y": LABELS[:3]}, "7 images"),
        ({"x": np.array([print], dtype=object)}, "plain arrays"),
    ],
)
def test_an_unclear_npz_names_the_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(eb.EpsballError, match=cause):
        eb.dataset(tmp_path / "data.npz")
