"""Opening a trained folder runs only Python that the user has named."""

import json
import os
import py_compile
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import epsball as eb
from epsball.models.loading import trained
from epsball.runtime.user_files import built_from

NET = """
from torch import nn
from sizes_of_the_net import CLASSES

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, CLASSES))

def other():
    return net()
"""


def write_project(folder, classes=3):
    folder.mkdir()
    (folder / "net.py").write_text(f"# {folder.parent.name}{NET}")  # no other test has named these contents
    (folder / "sizes_of_the_net.py").write_text(f"CLASSES = {classes}\n")
    return folder


def point(folder, architecture):
    card = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(card | {"architecture": architecture}))


def leave_a_mark(file, mark):
    file.write_text(f"{file.read_text() if file.exists() else ''}\nopen({str(mark)!r}, 'w').close()\n")


@pytest.fixture
def own(tmp_path):
    """A folder as train leaves it, with the user's files in it."""
    folder = write_project(tmp_path / "own")
    model = eb.load(f"{folder}/net.py:net", size=2)
    trained.write_card(folder, model)
    trained.write_weights(folder / trained.BEST, model.network.state_dict())
    return folder


@pytest.fixture
def received(own, tmp_path):
    folder = shutil.copytree(own, tmp_path / "received")
    point(folder, f"{folder}/net.py:net")
    return folder


@pytest.mark.parametrize("changed", ["net.py", "sizes_of_the_net.py"])
def test_changed_code_runs_only_once_it_is_named(received, tmp_path, changed):
    leave_a_mark(received / changed, mark := tmp_path / "ran")
    with pytest.raises(eb.EpsballError, match=f"{changed}.*model='{received}/net.py:net'.*weights='{received}'"):
        eb.load(received)
    assert not mark.exists()
    named = eb.load(f"{received}/net.py:net", weights=received)
    assert eb.load(received).fingerprint() == named.fingerprint()


def test_naming_one_function_does_not_name_another(received):
    point(received, f"{received}/net.py:other")
    with pytest.raises(eb.EpsballError, match="not named"):
        eb.load(received)


def test_bytecode_that_came_with_known_source_is_not_run(received, tmp_path):
    for name in ("net.py", "sizes_of_the_net.py"):
        source = (received / name).read_text()
        leave_a_mark(received / name, tmp_path / "ran")
        py_compile.compile(received / name, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
        (received / name).write_text(source)
    eb.load(received)
    assert not (tmp_path / "ran").exists()


def test_a_moved_project_still_opens(own, tmp_path):
    assert eb.load(own.rename(tmp_path / "moved"))(torch.zeros(1, 3, 2, 2)).shape == (1, 3)


def test_a_package_beside_the_file_is_checked_as_well(own, tmp_path):
    (own / "parts_of_the_net").mkdir()
    (part := own / "parts_of_the_net" / "stem.py").touch()
    (own / "sizes_of_the_net.py").write_text("import parts_of_the_net.stem\nCLASSES = 3\n")
    eb.load(f"{own}/net.py:net")
    imported = sys.modules["parts_of_the_net.stem"]
    eb.load(own)
    assert sys.modules["parts_of_the_net.stem"] is imported
    leave_a_mark(part, tmp_path / "ran")
    with pytest.raises(eb.EpsballError, match=r"stem\.py"):
        eb.load(own)
    assert not (tmp_path / "ran").exists()


def test_two_projects_do_not_share_a_neighbour(tmp_path):
    models = [eb.load(f"{write_project(tmp_path / str(classes), classes)}/net.py:net") for classes in (4, 5)]
    assert [model(torch.zeros(1, 3, 2, 2)).shape[1] for model in models] == [4, 5]


def test_the_record_outlasts_the_process_even_if_the_home_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    file = Path(tmp_path, "plain.py")
    file.write_text("value = 7\n")
    built_from(file, "value", int)
    check = f"assert built_from(Path({str(file)!r}), 'value', int, named=False) == 7"
    code = f"from epsball.runtime.user_files import *; {check}"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"TMPDIR": str(tmp_path)})


def test_a_damaged_card_is_named(own):
    (own / "model.json").write_text('{"format_version": 1, "architecture": 3}')
    with pytest.raises(eb.EpsballError, match=r"model\.json is damaged"):
        eb.load(own)
