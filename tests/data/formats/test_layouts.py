"""How a folder's splits, classes and label files fit together."""

import os

import pytest
import toys
from on_disk import IMAGES, labelled, labels_seen, lay_out, read, write

import epsball as eb


def test_clutter_is_ignored_and_a_damaged_file_is_named(tmp_path):
    write(tmp_path, "a.PNG", "b.png", "c.png", "._a.png", "__MACOSX/a.png", ".DS_Store", "Thumbs.db")
    assert list(labels_seen(tmp_path)) == ["a.PNG", "b.png", "c.png"]
    (tmp_path / "c.png").write_bytes((tmp_path / "c.png").read_bytes()[:300])
    with pytest.raises(eb.EpsballError, match=r"c\.png"):
        labels_seen(tmp_path)


def test_other_folders_do_not_turn_splits_into_classes(tmp_path):
    write(tmp_path, "train/0/a.png", "train/1/b.png", "Test/1/c.png", "annotations/x.png")
    assert labels_seen(tmp_path) == {"1/c.png": 1}
    (tmp_path / "all.csv").write_text("path,label\ntrain/0/a.png,0\ntrain/1/b.png,5\nTest/1/c.png,7\n")
    assert labels_seen(tmp_path) == {"Test/1/c.png": 7}
    assert list(labels_seen(eb.dataset(tmp_path, tmp_path / "all.csv", split="train")).values()) == [0, 5]
    assert eb.dataset(tmp_path, label_base=1, training=True).test().label_base == 1


def test_a_limit_takes_from_every_class_folder(tmp_path):
    write(tmp_path, *(f"{label}/{index}.png" for label in range(3) for index in range(4)))
    assert list(labels_seen(eb.dataset(tmp_path, limit=3))) == ["0/0.png", "1/0.png", "2/0.png"]
    assert list(labels_seen(eb.dataset(tmp_path, skip=3, limit=4))) == ["0/1.png", "0/2.png", "1/1.png", "2/1.png"]


TRAIN = {"1.png": "cat", "2.png": "dog"}

TEST = {"3.png": "dog"}

LAYOUTS = {
    "submission": (
        "train/cat/1.png train/dog/2.png test/3.png",
        {"sample_submission.csv": "id,label\n3.png,0\n"},
        None,
    ),
    "template": (
        "TrainImages/cat/1.png TrainImages/dog/2.png Final_Test/3.png",
        {"sample.csv": "id,label\n3.png,0\n"},
        None,
    ),
    "usage": (
        "1.png 2.png 3.png",
        {"all.csv": "file,label,Usage\n1.png,cat,Training\n2.png,dog,Training\n3.png,dog,PublicTest\n"},
        TEST,
    ),
    "competition": (
        "train_images/1.png train_images/2.png test_images/1.png",
        {"train.csv": "id,site,kind\n1,arm,cat\n2,arm,dog\n", "test.csv": "id,site\n1,leg\n"},
        None,
    ),
    "one table, two folders": ("train/1.png train/2.png test/3.png", {"labels.csv": "id,breed\n1,cat\n2,dog\n"}, None),
    "split column": (
        "1.png 2.png 3.png",
        {"all.csv": "filename,label,split\n1.png,cat,train\n3.png,dog,test\n2.png,dog,Train\n"},
        TEST,
    ),
    "withheld rows": (
        "1.png 2.png 3.png",
        {"all.csv": "filename,label,set\n1.png,cat,train\n3.png,,test\n2.png,dog,train\n"},
        None,
    ),
    "flag column": (
        "1.png 2.png 3.png",
        {"train.csv": "path,label,is_valid\n1.png,cat,False\n3.png,dog,True\n2.png,dog,False\n"},
        TEST,
    ),
    "lists": (
        "images/1.png images/2.png images/3.png",
        {"train.txt": "1.png cat\n2.png dog\n", "val.txt": "3.png dog\n"},
        TEST,
    ),
    "doubled": (
        "seg_train/seg_train/cat/1.png seg_train/seg_train/dog/2.png seg_test/seg_test/dog/3.png "
        "seg_pred/seg_pred/4.png",
        {},
        TEST,
    ),
    "gtsrb": (
        "Final_Training/Images/cat/1.png Final_Training/Images/dog/2.png Final_Test/Images/3.png",
        {
            "Final_Test/Images/GT-final_test.test.csv": "Filename;Width;Roi.X1\n3.png;4;1\n",
            "Final_Test/Images/GT-final_test.csv": "Filename;Width;Roi.X1;ClassId\n3.png;4;1;dog\n",
        },
        TEST,
    ),
    "gtsrb withheld": (
        "Final_Training/Images/cat/1.png Final_Training/Images/dog/2.png Final_Test/Images/3.png",
        {},
        None,
    ),
    "unlabelled test": ("train/cat/1.png train/dog/2.png val/dog/3.png test/4.png", {}, TEST),
    "tiny imagenet": (
        "train/cat/images/1.png train/dog/images/2.png val/images/3.png test/images/4.png",
        {"val/val_annotations.txt": "3.png\tdog\t0\t1\t4\t4\n", "wnids.txt": "cat\ndog\n", "words.txt": "cat\ta cat\n"},
        TEST,
    ),
    "table per folder": (
        "data/train/1.png data/train/2.png data/test/3.png",
        {
            "data/train/metadata.csv": "file_name,label\n1.png,cat\n2.png,dog\n",
            "data/test/metadata.jsonl": '{"file_name": "3.png", "label": "dog"}',
        },
        TEST,
    ),
    "lists of names": (
        "images/cat/1.png images/dog/2.png images/dog/3.png",
        {"meta/train.txt": "cat/1\ndog/2\n", "meta/test.txt": "dog/3\n", "meta/classes.txt": "cat\ndog\n"},
        TEST,
    ),
    "only a test list": ("cat/1.png dog/2.png dog/3.png", {"testing_list.txt": "dog/3.png\n"}, TEST),
    "folds": (
        "cat/1.png dog/2.png dog/3.png",
        {"train1.txt": "1.png\n2.png", "test1.txt": "3.png", "train2.txt": "1.png\n3.png", "test2.txt": "2.png"},
        TEST,
    ),
    "a table of splits": (
        "cat/1.png dog/2.png dog/3.png",
        {"s.csv": "file,split\n1.png,train\n2.png,train\n3.png,test\n"},
        TEST,
    ),
    "lists beside a table": (
        "1.png 2.png 3.png",
        {"labels.csv": "file,label\n1.png,cat\n2.png,dog\n3.png,dog\n", "train.txt": "1\n2\n", "test.txt": "3\n"},
        TEST,
    ),
    "trainval": ("1.png 2.png 3.png", {"trainval.txt": "1.png cat\n2.png dog\n", "test.txt": "3.png dog\n"}, TEST),
    "zeros for the test split": (
        "train/1.png train/2.png test/3.png test/4.png",
        {"train.txt": "1.png cat\n2.png dog\n", "test.txt": "3.png 0\n4.png 0\n"},
        None,
    ),
    "a map of class numbers": (
        "train/1.png train/2.png test/3.png",
        {"train.csv": "id,label\n1,cat\n2,dog\n", "label_num_to_disease_map.json": {"2": "rust", "3": "scab"}},
        None,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_labelled_split_is_chosen(tmp_path, layout):
    images, files, test = LAYOUTS[layout]
    training = eb.dataset(lay_out(tmp_path, images, files), training=True)
    assert labelled(training) == TRAIN
    if layout not in ("only a test list", "trainval"):  # their training images are those in no split
        assert read(tmp_path, split="train") == TRAIN
    assert read(tmp_path) == (test or TRAIN)
    tested = training.test() if training.test else None
    assert (tested and labelled(tested)) == test
    if test:  # it lacks the first class
        assert eb.attack(toys.cnn(2), tmp_path, eps=0, allow_low_accuracy=True).rows.label.tolist() == [1]


def test_a_split_does_not_take_another_splits_labels(tmp_path):
    lay_out(tmp_path, "train/1.png train/2.png test/1.png", {"trainLabels.csv": "id,label\n1,cat\n2,dog\n"})
    assert read(tmp_path) == read(tmp_path / "train") == TRAIN
    assert read(tmp_path / "test") is read(tmp_path, split="test") is None


def test_classes_are_found_below_a_wrapper_and_are_not_taken_for_splits(tmp_path):
    lay_out(tmp_path, "images/bullet_train/1.png images/test_tube/2.png images/train/3.png")
    assert read(tmp_path) == {"1.png": "bullet_train", "2.png": "test_tube", "3.png": "train"}


def test_awkward_file_names_stay_inside_the_output(tmp_path):
    names = ["..png", "é ü.png", "=1+1.png", "x" * 251 + ".bmp", os.fsdecode(b"caf\xe9.png"), "a\\..\\b.png"]
    for name, image in zip(names, IMAGES, strict=False):
        toys.save(image, tmp_path / "data" / "0" / f"n{name}"[-255:])
    (tmp_path / "data" / "0" / "again").symlink_to(tmp_path / "data")
    eb.attack(toys.cnn(), tmp_path / "data", attack="fgsm", out=tmp_path / "out", allow_low_accuracy=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out"]
    assert len(list((tmp_path / "out" / "images" / "0").iterdir())) == len(names)
