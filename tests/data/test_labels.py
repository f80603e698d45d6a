"""What labels as written mean to a model."""

import numpy as np
import pytest
import torch
import toys
from on_disk import labels_seen, write

import epsball as eb


@pytest.mark.parametrize("base", [0, 1, None])
def test_the_model_settles_what_labels_count_from(tmp_path, base):
    model = toys.Wrapped(toys.cnn(), after=lambda logits: logits - 30 * (torch.arange(10) % 9 == 0))
    _, labels = toys.problem(model, 12)
    write(tmp_path, *(f"{index}.png" for index in range(12)))
    written = (labels + 3) % 9 + 1 if base is None else labels + base
    (tmp_path / "labels.csv").write_text("id,label\n" + "".join(f"{i},{y}\n" for i, y in enumerate(written.tolist())))
    if base is None:
        with pytest.raises(eb.EpsballError, match="label_base"):
            eb.attack(model, tmp_path)
    else:
        result = eb.attack(model, tmp_path, eps=0)
        assert result.clean_accuracy == 1
        assert f"count from {base}" in result.summary["notes"][0]


@pytest.mark.parametrize(
    ("folders", "expected"),
    [(["0", "1", "10", "100", "2"], [0, 1, 10, 100, 2]), (["n01440764", "n02102040"], [0, 217])],
)
def test_class_folders_are_not_numbered_by_their_order(tmp_path, folders, expected):
    write(tmp_path, *(f"{name}/x.png" for name in folders))
    assert list(labels_seen(tmp_path, toys.cnn(1000)).values()) == expected


def test_class_folders_are_matched_by_name(tmp_path):
    names = ["tench, Tinca tinca", "goldfish, Carassius auratus", "crane, bird", "crane, machine"]
    model = eb.load(toys.cnn(4), class_names=names)
    assert labels_seen(write(tmp_path, "Goldfish/x.png", "tench/x.png"), model) == {
        "Goldfish/x.png": 1,
        "tench/x.png": 0,
    }
    with pytest.raises(eb.EpsballError, match=r"'pike' match none.*'crane' match several"):
        labels_seen(write(tmp_path, "crane/x.png", "pike/x.png"), model)


def test_a_split_that_lacks_a_class_keeps_the_training_labels(tmp_path):
    write(tmp_path, "train/ant/x.png", "train/bee/x.png", "train/cat/x.png", "test/ant/x.png", "test/cat/x.png")
    for data in (tmp_path, tmp_path / "test"):
        assert labels_seen(data, toys.cnn(3)) == {"ant/x.png": 0, "cat/x.png": 2}
    with pytest.raises(eb.EpsballError, match="class_names"):
        labels_seen(tmp_path, toys.cnn(4))


@pytest.mark.data
@pytest.mark.download
def test_the_competition_set_reads_as_it_is(real):
    result = eb.attack("resnet50.a1_in1k", eb.dataset(real / "nips17"), eps=0, targets="table")
    assert result.clean_accuracy > 0.9
    assert (result.rows.label[0], result.rows.aim[0]) == (305, 778)


@pytest.mark.parametrize("base", [0, 1])
def test_what_labels_count_from_is_decided_once_for_all_splits(tmp_path, base):
    images, labels = toys.stripes(12)
    middle = labels == 1
    np.savez(
        tmp_path / "d.npz", x_train=images, y_train=labels + base, x_test=images[middle], y_test=labels[middle] + base
    )
    result = eb.train(toys.untrained(), tmp_path / "d.npz", recipe="clean", epochs=1, eps=0.5)
    assert set(result.rows.label) == {1}
