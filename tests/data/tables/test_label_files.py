"""Files beside the images are read, or named with the cure."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from on_disk import (
    lay_out,
    read,
)

import epsball as eb

NUMBERS = {"a.png": 3, "b.png": 0, "c.png": 3}

WORDS = {"a.png": "pug", "b.png": "collie", "c.png": "pug"}

IDS = {"a.png": "n01440764", "b.png": "n02102040", "c.png": "n01440764"}


def lines(form, labels, header=""):
    """A table's text, with one line for each image."""
    return header + "".join(form.format(file=file, id=file[0], label=label) + "\n" for file, label in labels.items())


HAM10000 = """lesion_id,image_id,dx,dx_type,age,sex
L1,a,pug,histo,80.0,male
L2,b,collie,histo,5.0,male
L3,c,pug,other,5.0,female
"""

COCO = {
    "images": [{"id": at, "file_name": name} for at, name in enumerate(WORDS)],
    "annotations": [{"image_id": at, "category_id": at % 2} for at in range(3)],
    "categories": [{"id": 0, "name": "pug"}, {"id": 1, "name": "collie"}],
}

FORMS = {
    "json lines": ("metadata.jsonl", lines('{{"file_name": "{file}", "label": {label}}}', NUMBERS), NUMBERS),
    "no header": ("val.txt", lines("{file} {label}", NUMBERS), NUMBERS),
    "no header, absent first": ("list.csv", lines("{file},{label}", {"z.png": 1} | NUMBERS), NUMBERS),
    "colons": ("labels.yaml", lines("{file}: {label}", NUMBERS), NUMBERS),
    "label first": ("list.txt", lines("{label} {file}", WORDS), WORDS),
    "tiny imagenet": ("val_annotations.txt", lines("{file}\t{label}\t0\t9\t44\t62", IDS), IDS),
    "solution": (
        "LOC_val_solution.csv",
        lines("{id},{label} 1 2 3 4 {label} 5 6 7 8 ", IDS, "ImageId,PredictionString\n"),
        IDS,
    ),
    "breed": ("labels.csv", lines("{id},{label}", WORDS, "id,breed\n"), WORDS),
    "dx": ("meta.csv", HAM10000, WORDS),
    "diagnosis": ("train.csv", lines("{id},{label}", NUMBERS, "id_code,diagnosis\n"), NUMBERS),
    "unknown headers": ("table.csv", "nr,foto,tier,width\n1,a.png,pug,4\n2,b.png,collie,4\n3,c.png,pug,5\n", WORDS),
    "column per class": ("_classes.csv", "filename, pug, collie\na.png, 1, 0\nb.png, 0, 1\nc.png, 1.0, 0.0\n", WORDS),
    "target beside words": ("labels.csv", "filename,label,target\na.png,pug,1\nb.png,collie,0\nc.png,pug,1\n", WORDS),
    "row ids": ("labels.csv", "id,name,label\n1,a.png,3\n2,b.png,0\n3,c.png,3\n", NUMBERS),
    "json map": ("labels.json", NUMBERS, NUMBERS),
    "json pairs": ("dataset.json", {"labels": list(NUMBERS.items())}, NUMBERS),
    "json classes": ("meta/test.json", {"pug": ["a.png", "c.png"], "collie": ["b.png"]}, WORDS),
    "json columns": ("data.json", {"file": dict(enumerate(WORDS)), "class": dict(enumerate(WORDS.values()))}, WORDS),
    "json record for each id": ("info.json", {file[0]: {"label": label} for file, label in WORDS.items()}, WORDS),
    "coco": ("annotations/val.json", COCO, WORDS),
}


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


@pytest.mark.parametrize(
    ("image", "file", "data"),
    [
        ("a.png", "a.txt", "."),
        ("images/val/a.png", "labels/val/a.txt", "images/val"),
        ("valid/images/a.png", "valid/labels/a.txt", "."),
        ("JPEGImages/a.png", "Annotations/a.xml", "."),
    ],
)
def test_a_label_file_for_each_image_is_named(tmp_path, recwarn, image, file, data):
    lay_out(tmp_path, image, {file: "0 0.5 0.5 0.1 0.1"})
    assert read(tmp_path / data, "none") is None
    assert not recwarn
    with pytest.warns(eb.EpsballWarning, match=f"{file}.*filename,label"):
        read(tmp_path / data)


@pytest.mark.parametrize(("name", "content"), [("test.txt", "z.png\n"), ("train_test_split.txt", "1 0\n2 1\n")])
def test_a_file_of_splits_that_cannot_be_used_is_named(tmp_path, name, content):
    with pytest.warns(eb.EpsballWarning, match=name):
        assert len(eb.dataset(lay_out(tmp_path, "cat/a.png dog/b.png", {name: content}))) == 2
