"""`skip` and `limit` keep the data's mix of classes, and unreadable images are all named."""

from collections import Counter

import pytest
import torch
import torchvision
import toys
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import epsball as eb

SORTED = [0] * 60 + [1] * 27 + [2] * 13
ORDERS = {
    "sorted": SORTED,
    "nearly sorted": [2, *SORTED[1:70], 0, *SORTED[71:-1], 1],
    "sorted twice": SORTED[::2] + SORTED[1::2],
    "in turn": [0, 1, 2] * 13 + [0, 1] * 14 + [0] * 33,
}
IMAGES = toys.pictures(100, (3, 4, 4))


def mix(data):
    counts = Counter(data.labels[row] for row in data.rows)
    return [counts[label] for label in sorted(counts)]


def forms(labels, folder):
    pairs = TensorDataset(IMAGES, torch.tensor(labels))
    yield IMAGES, labels
    yield toys.save_arrays(folder / "data.npz", IMAGES, labels), None
    yield list(zip(IMAGES, labels, strict=True)), None
    yield DataLoader(Subset(pairs, range(100)), 7, shuffle=True), None


@pytest.mark.parametrize("order", ORDERS)
def test_a_sample_keeps_the_mix_and_ranges_do_not_overlap(tmp_path, order):
    for images, labels in forms(ORDERS[order], tmp_path):
        first, rest = eb.dataset(images, labels, limit=45), eb.dataset(images, labels, skip=45)
        assert mix(first) == [27, 12, 6]
        assert sorted([*first.rows, *rest.rows]) == list(range(100))
        assert torch.equal(first.tensors()[0], IMAGES[list(first.rows)])


def test_a_sample_of_class_folders_keeps_the_mix(tmp_path):
    for row, label in enumerate(SORTED):
        toys.save(IMAGES[row], tmp_path / "abc"[label] / f"{row}.png")
    for data in (tmp_path, torchvision.datasets.ImageFolder(tmp_path)):
        assert mix(eb.dataset(data, limit=45)) == [27, 12, 6]


def test_a_long_data_set_that_hides_its_labels_is_probed_for_order():
    labels = [label for label in SORTED for _ in range(5)]
    assert mix(eb.dataset([(IMAGES[0], label) for label in labels], limit=45)) == [27, 12, 6]


def test_a_sample_of_many_small_classes_comes_from_all_over():
    data = eb.dataset(IMAGES.repeat(20, 1, 1, 1), torch.arange(2000) // 2, limit=100)
    assert all(abs(count - 10) <= 2 for count in torch.bincount(data.tensors()[1] // 100, minlength=10))


def test_a_stream_that_seems_sorted_gives_a_warning():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(IMAGES, SORTED, strict=True)

    with pytest.warns(eb.EpsballWarning, match="sorted by class"):
        eb.dataset(Stream(), limit=45)


def test_shuffled_data_gives_its_first_rows(tmp_path):
    for seed in range(5):
        order = torch.randperm(100, generator=torch.Generator().manual_seed(seed))
        for images, labels in forms(torch.tensor(SORTED)[order].tolist(), tmp_path):
            assert list(eb.dataset(images, labels, skip=3, limit=20).rows) == list(range(3, 23))


@pytest.mark.parametrize("command", ["attack", "evaluate", "train"])
def test_all_unreadable_images_are_named_at_once(cli, tmp_path, command):
    for row in range(90):
        toys.save(IMAGES[row], tmp_path / "data" / str(row // 30) / f"{row}.png")
    for name in ("0/0.png", "1/44.png", "2/89.png"):
        (tmp_path / "data" / name).write_bytes(b"<html>")
    code, _, errors = cli(
        command, tmp_path / "data", "--model", f"{toys.__file__}:untrained", "--out", tmp_path / "out"
    )
    assert code == 2
    assert "3 images cannot be read: '0/0.png', '1/44.png', '2/89.png'" in errors
    with pytest.raises(eb.EpsballError, match=r"3 images .*0\.png.*44\.png.*89\.png"):
        eb.dataset(torchvision.datasets.ImageFolder(tmp_path / "data"))
