"""torch's data sets and loaders give what the same pictures give as files."""

import pytest
import torch
import torchvision
import toys
from on_disk import IMAGES, LABELS, LEVELS, assert_reads_as_the_tensors
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

import epsball as eb
from epsball.core.preprocessing import Preprocessing
from epsball.data.decoding import to_picture


class Stream(IterableDataset):
    def __iter__(self):
        return ({"image": to_picture(image), "label": int(label)} for image, label in zip(IMAGES, LABELS, strict=True))


PAIRS = TensorDataset(IMAGES, LABELS)

STREAMS = {
    "dataset": PAIRS,
    "subset": Subset(TensorDataset(IMAGES.flip(0), LABELS.flip(0)), range(6, -1, -1)),
    "loader": DataLoader(PAIRS, 3),
    "training loader": DataLoader(PAIRS, 3, shuffle=True, drop_last=True),
    "unbatched loader": DataLoader(PAIRS, None),
    "pictures in dicts": Stream(),
    "channels last": list(zip(LEVELS.transpose(0, 2, 3, 1), LABELS.tolist(), strict=True)),
}


@pytest.mark.parametrize("name", STREAMS)
def test_torch_data_sets_and_loaders(name):
    assert_reads_as_the_tensors(STREAMS[name])
    state = torch.get_rng_state()
    assert len(eb.dataset(STREAMS[name], skip=2, limit=3)) == 3
    assert torch.equal(state, torch.get_rng_state())


def test_a_normalising_data_set_is_refused():
    with pytest.raises(eb.EpsballError, match="Undo the normalisation"):
        eb.evaluate(toys.cnn(), DataLoader(TensorDataset(IMAGES * 4 - 2, LABELS), 4))


def test_mixed_sizes_are_resized_alike_in_every_form(tmp_path):
    images = [toys.pictures(1, (3, *size))[0] for size in ((16, 16), (40, 20), (9, 33))]
    for index, image in enumerate(images):
        toys.save(image, tmp_path / f"{index}.png")
    model, paths = eb.load(toys.cnn(), size=16), sorted(tmp_path.iterdir())
    expected = eb.attack(model, tmp_path, eps=0).images
    for form in (images, paths, [to_picture(image) for image in images]):
        assert torch.equal(eb.attack(model, form, eps=0).images, expected)
        with pytest.raises(eb.EpsballError, match="`size`"):
            eb.attack(toys.cnn(), form)


def test_a_data_set_of_exact_and_inexact_images_gives_one_type():
    data = eb.dataset([(IMAGES[0], 0), (IMAGES[1] * 0.77, 1)])
    assert [data.source.read([row], Preprocessing()).dtype for row in (0, 1)] == [torch.float32] * 2


@pytest.mark.parametrize(
    ("folders", "expected"),
    [(["0", "10", "2"], [0, 10, 2]), (["n01440764", "n02102040"], [0, 217]), (["Goldfish", "tench"], [1, 0])],
)
def test_an_image_folder_gets_the_labels_of_its_path(tmp_path, folders, expected):
    for name in folders:
        toys.save(IMAGES[0], tmp_path / name / "a.png")
    model = eb.load(toys.cnn(1000), class_names=["tench, Tinca", "goldfish, Carassius", *map("c{}".format, range(998))])
    folder = torchvision.datasets.ImageFolder(tmp_path)
    in_parts = ConcatDataset([Subset(folder, [row]) for row in range(len(folder))])
    for data in (tmp_path, folder, in_parts):
        assert eb.attack(model, data, eps=0, allow_low_accuracy=True).rows.label.tolist() == expected


def test_an_image_folder_inside_the_output_is_not_overwritten(tmp_path):
    toys.save(IMAGES[0], tmp_path / "data" / "0" / "a.png")
    options = {"attack": "fgsm", "out": tmp_path / "out", "overwrite": True, "allow_low_accuracy": True}
    eb.attack(toys.cnn(), tmp_path / "data", **options)
    earlier = torchvision.datasets.ImageFolder(tmp_path / "out" / "images")
    for data in (earlier, ConcatDataset([Subset(earlier, [0])])):
        with pytest.raises(eb.EpsballError, match="replace the input"):
            eb.attack(toys.cnn(), data, **options)
