"""Which of a table's columns name the images and their labels."""

import pytest
import toys
from on_disk import CNN, lay_out, read

import epsball as eb

NUMBERS = {"a.png": 3, "b.png": 0, "c.png": 3}

WORDS = {"a.png": "pug", "b.png": "collie", "c.png": "pug"}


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


def test_numbers_beside_file_names_do_not_name_numbered_files(tmp_path):
    files = {
        "Test.csv": "ClassId,Path\n1,Test/00000.png\n0,Test/00001.png\n",
        "Meta.csv": "Path,ClassId,ShapeId\nMeta/0.png,0,0\nMeta/1.png,1,0\n",
    }
    lay_out(tmp_path, "Train/0/a.png Test/00000.png Test/00001.png Meta/0.png Meta/1.png", files)
    assert read(tmp_path / "Test") == {"00000.png": 1, "00001.png": 0}
