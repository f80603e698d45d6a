"""Labels as data sets keep them on disk."""

# ruff: noqa: E501
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toys

import epsball as eb
from epsball.data.decoding import to_picture

CNN = f"{toys.__file__}:cnn"
IMAGE = toys.pictures(1, (3, 4, 4))[0]
NUMBERS = {"a.png": 3, "b.png": 0, "c.png": 3}
WORDS = {"a.png": "pug", "b.png": "collie", "c.png": "pug"}
IDS = {"a.png": "n01440764", "b.png": "n02102040", "c.png": "n01440764"}


def lay_out(folder, images, files=()):
    for name in images.split() if isinstance(images, str) else images:
        toys.save(IMAGE, folder / name)
    for name, content in dict(files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def labelled(data):
    """Each image's file name, with its label as written."""
    return data.labels and {data.names[row].rpartition("/")[2]: data.labels[row] for row in data.rows}


def read(*arguments, **options):
    return labelled(eb.dataset(*arguments, **options))


FORMS = {
    "json lines": ("metadata.jsonl", "".join(json.dumps({"file_name": k, "label": v}) + "\n" for k, v in NUMBERS.items()), NUMBERS),
    "no header": ("val.txt", "a.png 3\nb.png 0\nc.png 3\n", NUMBERS),
    "no header, absent first": ("list.csv", "z.png,1\na.png,3\nb.png,0\nc.png,3\n", NUMBERS),
    "colons": ("labels.yaml", "a.png: 3\nb.png: 0\nc.png: 3\n", NUMBERS),
    "label first": ("list.txt", "pug a.png\ncollie b.png\npug c.png\n", WORDS),
    "tiny imagenet": ("val_annotations.txt", "".join(f"{k}\t{v}\t0\t{len(v)}\t44\t62\n" for k, v in IDS.items()), IDS),
    "solution": ("LOC_val_solution.csv", "ImageId,PredictionString\n" + "".join(f"{k[0]},{v} 1 2 3 4 {v} 5 6 7 8 \n" for k, v in IDS.items()), IDS),
    "breed": ("labels.csv", "id,breed\na,pug\nb,collie\nc,pug\n", WORDS),
    "dx": ("meta.csv", "lesion_id,image_id,dx,dx_type,age,sex\nL1,a,pug,histo,80.0,male\nL2,b,collie,histo,5.0,male\nL3,c,pug,other,5.0,female\n", WORDS),
    "diagnosis": ("train.csv", "id_code,diagnosis\na,3\nb,0\nc,3\n", NUMBERS),
    "unknown headers": ("table.csv", "nr,foto,tier,width\n1,a.png,pug,4\n2,b.png,collie,4\n3,c.png,pug,5\n", WORDS),
    "column per class": ("_classes.csv", "filename, pug, collie\na.png, 1, 0\nb.png, 0, 1\nc.png, 1.0, 0.0\n", WORDS),
    "target beside words": ("labels.csv", "filename,label,target\na.png,pug,1\nb.png,collie,0\nc.png,pug,1\n", WORDS),
    "row ids": ("labels.csv", "id,name,label\n1,a.png,3\n2,b.png,0\n3,c.png,3\n", NUMBERS),
    "json map": ("labels.json", NUMBERS, NUMBERS),
    "json pairs": ("dataset.json", {"labels": list(NUMBERS.items())}, NUMBERS),
    "json classes": ("meta/test.json", {"pug": ["a.png", "c.png"], "collie": ["b.png"]}, WORDS),
    "json columns": ("data.json", {"file": dict(enumerate(WORDS)), "class": dict(enumerate(WORDS.values()))}, WORDS),
    "coco": (
        "annotations/val.json",
        {
            "images": [{"id": at, "file_name": name} for at, name in enumerate(WORDS)],
            "annotations": [{"image_id": at, "category_id": at % 2} for at in range(3)],
            "categories": [{"id": 0, "name": "pug"}, {"id": 1, "name": "collie"}],
        },
        WORDS,
    ),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_a_label_file_beside_the_images_is_read(tmp_path, form):
    name, content, expected = FORMS[form]
    others = {"README.txt": "a.png is a dog", "classes.txt": "0 pug\n1 collie\n", "prices.csv": "item,price\nink,3\n"}
    lay_out(tmp_path, "images/a.png images/b.png images/c.png", {name: content, **others})
    for data in (tmp_path, tmp_path / "images"):
        assert read(data) == expected
    assert read(tmp_path, tmp_path / name) == expected


def test_a_parquet_table_of_file_names(tmp_path):
    pq.write_table(pa.table({"file": list(NUMBERS), "label": list(NUMBERS.values())}), tmp_path / "labels.parquet")
    assert read(lay_out(tmp_path, NUMBERS)) == read(tmp_path / "labels.parquet") == NUMBERS


@pytest.mark.parametrize(
    ("name", "content", "cure"),
    [
        ("labels.xlsx", b"PK", "CSV UTF-8"),
        ("imagelabels.mat", b"MATLAB", "filename,label"),
        ("ground_truth.txt", "3\n0\n3\n", "filename,label"),
        ("val.txt", "a.png 3\n".encode("utf-16"), "UTF-8"),
        ("labels.csv", "", "empty"),
        ("annotations.xml", "<annotations/>", "filename,label"),
        ("metadata.jsonl", '{"file_name": "a.png", ', "not JSON"),
        ("table.csv", "file,colour,shape\na.png,red,round\nb.png,red,flat\nc.png,blue,flat\n", "'colour' or 'shape'"),
        ("tags.csv", "file,cat,dog\na.png,1,1\nb.png,0,1\n", "marks 2 classes"),
    ],
)
def test_a_label_file_that_cannot_be_read_is_named_with_the_cure(tmp_path, name, content, cure):
    with pytest.raises(eb.EpsballError, match=f"{name}.*{cure}"):
        eb.dataset(lay_out(tmp_path, NUMBERS, {name: content}))
    assert read(tmp_path, "none") is None


def test_files_about_something_else_are_no_obstacle(tmp_path):
    files = {
        "README.txt": "caf\xe9".encode("cp1252"),
        "notes.txt": "caf\xe9".encode("cp1252"),
        "labels.txt": "cat\ndog\n",
        "classes.txt": "0 cat\n1 dog\n",
        "log.csv": "epoch,steps\n0,10\n1,20\n",
        "config.json": {"size": 4, "layers": [1, 2]},
        "sizes.csv": "file,width,height\n0.png,4,4\n1.png,4,4\n",
    }
    assert read(lay_out(tmp_path / "flat", "0.png 1.png", files)) is None
    assert read(lay_out(tmp_path / "classes", "cat/0.png dog/1.png", files)) == {"0.png": "cat", "1.png": "dog"}
    files = {"stock.csv": "id,count\n0,4\n1,7\n", "train.txt": "0.png\n1.png\n"}
    assert len(eb.dataset(lay_out(tmp_path / "numbered", "cat/0.png cat/1.png dog/0.png dog/1.png", files))) == 4


def test_columns_can_be_named_everywhere(cli, tmp_path):
    table = "left,right,coarse,fine\na.png,b.png,1,0\nb.png,c.png,1,7\nc.png,a.png,0,7\n"
    lay_out(tmp_path / "data", NUMBERS, {"table.csv": table})
    assert read(tmp_path / "data", image_column="Right", label_column=4) == {"b.png": 0, "c.png": 7, "a.png": 7}
    command = ("attack", tmp_path / "data", "--model", CNN, "--eps", 0, "--allow-low-accuracy")
    code, _, errors = cli(*command)
    assert (code, "'left', 'right', 'coarse', 'fine'" in errors, "--image-column" in errors) == (2, True, True)
    assert cli(*command, "--image-column", "left", "--label-column", "fine")[0] == 0
    entry = 'd = { path = "data", image_column = "left", label_column = 4 }'
    (tmp_path / "s.toml").write_text(f'[data]\n{entry}\n[[evaluate]]\nname = "e"\ndata = "d"\nmodel = \'{CNN}\'\n')
    assert cli("run", tmp_path / "s.toml", "--dry-run")[0] == 0


def test_a_guessed_column_is_named(tmp_path):
    lay_out(tmp_path, NUMBERS, {"table.csv": "file,digit\na.png,3\nb.png,0\nc.png,3\n"})
    assert "'digit'" in eb.attack(toys.cnn(), tmp_path, eps=0, allow_low_accuracy=True).summary["notes"][0]


def test_a_row_number_is_not_taken_for_a_numbered_file(tmp_path):
    lay_out(tmp_path, "1.png 2.png", {"labels.csv": "id,name,label\n1,2.png,0\n2,1.png,5\n"})
    assert read(tmp_path) == {"2.png": 0, "1.png": 5}


def test_a_first_row_of_words_is_no_header_if_it_names_an_image(tmp_path):
    lay_out(tmp_path, "ant.png bee2.png", {"labels.csv": "ant,small\nbee2,large\n"})
    assert read(tmp_path) == {"ant.png": "small", "bee2.png": "large"}


def test_a_target_column_matters_only_to_an_attack_that_aims_at_it(tmp_path):
    lay_out(tmp_path, WORDS, {"labels.csv": "filename,label,target\na.png,pug,1\nb.png,collie,70\nc.png,pug,1\n"})
    assert eb.attack(toys.cnn(2), tmp_path, eps=0, allow_low_accuracy=True).rows.label.tolist() == [1, 0, 1]
    with pytest.raises(eb.EpsballError, match="target"):
        eb.attack(toys.cnn(2), tmp_path, eps=0, targets="table", allow_low_accuracy=True)


TRAIN, TEST = {"1.png": "cat", "2.png": "dog"}, {"3.png": "dog"}
LAYOUTS = {
    "submission": ("train/cat/1.png train/dog/2.png test/3.png", {"sample_submission.csv": "id,label\n3.png,0\n"}, None),
    "template": ("TrainImages/cat/1.png TrainImages/dog/2.png Final_Test/3.png", {"sample.csv": "id,label\n3.png,0\n"}, None),
    "usage": ("1.png 2.png 3.png", {"all.csv": "file,label,Usage\n1.png,cat,Training\n2.png,dog,Training\n3.png,dog,PublicTest\n"}, TEST),
    "competition": (
        "train_images/1.png train_images/2.png test_images/1.png",
        {"train.csv": "id,site,kind\n1,arm,cat\n2,arm,dog\n", "test.csv": "id,site\n1,leg\n"},
        None,
    ),
    "one table, two folders": ("train/1.png train/2.png test/3.png", {"labels.csv": "id,breed\n1,cat\n2,dog\n"}, None),
    "split column": ("1.png 2.png 3.png", {"all.csv": "filename,label,split\n1.png,cat,train\n3.png,dog,test\n2.png,dog,Train\n"}, TEST),
    "withheld rows": ("1.png 2.png 3.png", {"all.csv": "filename,label,set\n1.png,cat,train\n3.png,,test\n2.png,dog,train\n"}, None),
    "flag column": ("1.png 2.png 3.png", {"train.csv": "path,label,is_valid\n1.png,cat,False\n3.png,dog,True\n2.png,dog,False\n"}, TEST),
    "lists": ("images/1.png images/2.png images/3.png", {"train.txt": "1.png cat\n2.png dog\n", "val.txt": "3.png dog\n"}, TEST),
    "doubled": ("seg_train/seg_train/cat/1.png seg_train/seg_train/dog/2.png seg_test/seg_test/dog/3.png seg_pred/seg_pred/4.png", {}, TEST),
    "gtsrb": (
        "Final_Training/Images/cat/1.png Final_Training/Images/dog/2.png Final_Test/Images/3.png",
        {
            "Final_Test/Images/GT-final_test.test.csv": "Filename;Width;Roi.X1\n3.png;4;1\n",
            "Final_Test/Images/GT-final_test.csv": "Filename;Width;Roi.X1;ClassId\n3.png;4;1;dog\n",
        },
        TEST,
    ),
    "gtsrb withheld": ("Final_Training/Images/cat/1.png Final_Training/Images/dog/2.png Final_Test/Images/3.png", {}, None),
    "unlabelled test": ("train/cat/1.png train/dog/2.png val/dog/3.png test/4.png", {}, TEST),
    "tiny imagenet": (
        "train/cat/images/1.png train/dog/images/2.png val/images/3.png test/images/4.png",
        {"val/val_annotations.txt": "3.png\tdog\t0\t1\t4\t4\n", "wnids.txt": "cat\ndog\n", "words.txt": "cat\ta cat\n"},
        TEST,
    ),
    "table per folder": (
        "data/train/1.png data/train/2.png data/test/3.png",
        {"data/train/metadata.csv": "file_name,label\n1.png,cat\n2.png,dog\n", "data/test/metadata.jsonl": '{"file_name": "3.png", "label": "dog"}'},
        TEST,
    ),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_labelled_split_is_chosen(tmp_path, layout):
    images, files, test = LAYOUTS[layout]
    training = eb.dataset(lay_out(tmp_path, images, files), training=True)
    assert labelled(training) == read(tmp_path, split="train") == TRAIN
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


def test_parquet_with_other_headers_and_a_split_column(tmp_path):
    to_picture(IMAGE).save(buffer := io.BytesIO(), "png")
    columns = {"image": [buffer.getvalue()] * 3, "breed": ["pug", None, "collie"], "split": ["train", "test", "val"]}
    pq.write_table(pa.table(columns), tmp_path / "all.parquet")
    assert read(tmp_path / "all.parquet") == {"2": "collie"}
    assert read(tmp_path, training=True) == {"0": "pug"}


def test_images_and_labels_in_two_npy_files(tmp_path):
    images, labels = toys.problem(toys.cnn(), 5)
    arrays = {"X_test": images, "y_test": labels, "X_train": images[:2], "y_train": [0, 1]}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    for data in ([tmp_path], [tmp_path / "X_test.npy"], [tmp_path / "X_test.npy", tmp_path / "y_test.npy"]):
        found = eb.dataset(*data).tensors()
        assert torch.equal(found[0], images)
        assert torch.equal(found[1], labels)


@pytest.mark.parametrize("base", [0, 1])
def test_what_labels_count_from_is_decided_once_for_all_splits(tmp_path, base):
    images, labels = toys.stripes(12)
    middle = labels == 1
    np.savez(
        tmp_path / "d.npz", x_train=images, y_train=labels + base, x_test=images[middle], y_test=labels[middle] + base
    )
    result = eb.train(toys.untrained(), tmp_path / "d.npz", recipe="clean", epochs=1, eps=0.5)
    assert set(result.rows.label) == {1}
