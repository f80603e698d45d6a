"""Files and labels as users have them."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toys

import epsball as eb
from epsball.core.preprocessing import Preprocessing


def labels_seen(data, model=None, **options):
    rows = eb.attack(model or toys.cnn(), data, eps=0, allow_low_accuracy=True, **options).rows
    return dict(zip(rows.image, rows.label, strict=True))


def write(folder, *names):
    for name, image in zip(names, toys.pictures(len(names)), strict=True):
        toys.save(image, folder / name)
    return folder


@pytest.mark.parametrize(
    "table",
    [
        "filename,label\na.png,3\nb.png,0\n",
        "\ufeffFilename;Label\r\na.png;3\r\nb.png;0\r\n",
        "My labels\n\n Image ID \t True_Label\n\nimages\\A.PNG\t3.0\n b \t0\n\t\n",
        "file,class\na.png,3.00E+00\nb.png\xa0,0\n",
        'label,notes,path\n3,"x, y",C:\\data\\images\\a.png\n0,,./images/b.png\n',
    ],
)
def test_label_tables_as_people_save_them(tmp_path, table):
    write(tmp_path, "images/a.png", "images/b.png")
    (tmp_path / "labels.csv").write_bytes(table.encode())
    assert labels_seen(tmp_path) == {"a.png": 3, "b.png": 0}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("file,weight\na.png,0.5\n", "'file', 'weight'.*--label-column"),
        ("file,label\na.png,\n", "Line 2"),
        ("file,label\na.png,0\na,1\n", "second label"),
        ("file,label\nc.png,0\n", "No image"),
        ("file,label\na.png,0\nb.png,cat\n", "mix numbers and names"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, table, cause):
    (write(tmp_path, "a.png", "b.png") / "labels.csv").write_text(table)
    with pytest.raises(eb.EpsballError, match=cause):
        labels_seen(tmp_path)


@pytest.mark.parametrize("base", [0, 1, None])
def test_the_model_settles_what_labels_count_from(tmp_path, base):
    model = toys.Wrapped(toys.cnn(), after=lambda logits: logits - 30 * (torch.arange(10) % 9 == 0))
    _, labels = toys.problem(model, 12)
    write(tmp_path, *(f"{index}.png" for index in range(12)))
    written = (labels + 3) % 9 + 1 if base is None else labels + base
    (tmp_path / "labels.csv").write_text("id,label\n" + "".join(f"{i},{y}\n" for i, y in enumerate(written.tolist())))
    if base is None:
        with pytest.raises(eb.EpsballError, match="--label-base"):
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
    with pytest.raises(eb.EpsballError, match="--classes"):
        labels_seen(tmp_path, toys.cnn(4))


def test_clutter_is_ignored_and_a_damaged_file_is_named(tmp_path):
    write(tmp_path, "a.PNG", "b.png", "c.png", "._a.png", "__MACOSX/a.png", ".DS_Store", "Thumbs.db")
    assert list(labels_seen(tmp_path)) == ["a.PNG", "b.png", "c.png"]
    (tmp_path / "c.png").write_bytes((tmp_path / "c.png").read_bytes()[:300])
    with pytest.raises(eb.EpsballError, match=r"c\.png"):
        labels_seen(tmp_path)


def test_parquet_is_read_in_any_order_across_files(tmp_path):
    images = toys.pictures(700, (3, 4, 4))
    for part, rows in enumerate(torch.arange(700).split(400)):
        cells = []
        for row in rows:
            buffer = io.BytesIO()
            eb.data.decoding.to_picture(images[row]).save(buffer, "png")
            cells.append({"bytes": buffer.getvalue(), "path": None})
        table = pa.table({"img": cells, "label": (rows % 10).tolist()})
        pq.write_table(table, tmp_path / f"test-{part}.parquet", row_group_size=150)
    data = eb.dataset(tmp_path)
    for rows in ([699, 0, 399, 400], [150, 149], [650], [3], list(range(700))):
        assert torch.equal(data.source.read(rows, Preprocessing()) / 255, images[rows])
    assert data.subset(skip=398, limit=4).tensors()[1].tolist() == [8, 9, 0, 1]


@pytest.mark.data
@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        ("Landscape_6.jpg", "Landscape_1.jpg"),
        ("hopper_orientation_3.webp", "hopper.webp"),
        ("hopper_orientation_6.webp", "hopper.webp"),
        ("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg"),
        *((f"hopper.{suffix}", "hopper.png") for suffix in ("avif", "bmp", "gif", "jpg")),
    ],
)
def test_pictures_decode_as_a_viewer_shows_them(real, odd, plain):
    first, second = (eb.dataset(real / "formats" / name).tensors()[0] for name in (odd, plain))
    assert (first - second).abs().mean() < 0.05


@pytest.mark.data
def test_sixteen_bits_are_scaled_and_every_format_is_attacked(real):
    deep = eb.dataset(real / "formats" / "basn0g16.png").tensors()[0]
    assert 0.3 < deep.mean() < 0.7
    assert eb.attack(eb.load(toys.cnn(), size=16), real / "formats").images.shape == (23, 3, 16, 16)


@pytest.mark.data
@pytest.mark.download
def test_the_competition_set_reads_as_it_is(real):
    result = eb.attack("resnet50.a1_in1k", eb.dataset(real / "nips17"), eps=0, targets="table")
    assert result.clean_accuracy > 0.9
    assert (result.rows.label[0], result.rows.aim[0]) == (305, 778)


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
