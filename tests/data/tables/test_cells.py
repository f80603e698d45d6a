"""Label tables as people save them."""

import pytest
import toys
from on_disk import IMAGES, labels_seen, write

import epsball as eb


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
        ("file,weight\na.png,0.5\n", "'file', 'weight'.*label_column"),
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


def test_ids_that_lost_their_zeros_and_unquoted_commas(tmp_path):
    for name, image in zip(("007.png", "é.png"), IMAGES, strict=False):
        toys.save(image, tmp_path / name)
    (tmp_path / "labels.csv").write_text("sep=;\nID;Class\n7;0\ne\u0301;3\n", "utf-8")
    assert dict(zip((data := eb.dataset(tmp_path)).names, data.labels, strict=True)) == {"007.png": 0, "é.png": 3}
    (tmp_path / "labels.csv").write_text("id,class\n7,crane, bird\n")
    with pytest.raises(eb.EpsballError, match="more cells than the header"):
        eb.dataset(tmp_path)
    (tmp_path / "labels.csv").write_text("id,class\n7,0\n", "utf-16")
    with pytest.raises(eb.EpsballError, match="CSV UTF-8"):
        eb.dataset(tmp_path)
