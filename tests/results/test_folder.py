"""No run deletes an input, a model or a user's file, and no damaged file blocks a folder."""

import json
from functools import partial
from unittest import mock

import pytest
import torch
import toys

import epsball as eb
from epsball import study
from epsball.results.folder import SCRATCH, locked
from epsball.training import loop

UNTRAINED = f"{toys.__file__}:untrained"


def train(out, **options):
    return eb.train(UNTRAINED, *toys.stripes(30), **{"epochs": 2, "eps": 0.5, "batch_size": 8, "out": out} | options)


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".replacement" not in path.parts
    }


@pytest.mark.parametrize("epochs_done", [0, 1])
def test_the_old_model_stays_until_its_replacement_is_finished(tmp_path, epochs_done):
    old, before, train_epoch = train(tmp_path).model, contents(tmp_path), loop.Learner.train_epoch

    def fail(learner, phase, phase_index, epoch, *arguments):
        if epoch == epochs_done:
            raise KeyboardInterrupt
        return train_epoch(learner, phase, phase_index, epoch, *arguments)

    with mock.patch.object(loop.Learner, "train_epoch", fail), pytest.raises(KeyboardInterrupt):
        train(tmp_path, seed=1, overwrite=True)
    assert contents(tmp_path) == before
    new = train(tmp_path, seed=1, overwrite=True)
    assert ("Carrying on after epoch 1." in new.summary["notes"]) == (epochs_done == 1)
    assert eb.load(tmp_path).fingerprint() == new.model.fingerprint() != old.fingerprint()
    assert "Carrying on after epoch 2." in train(tmp_path, seed=1).summary["notes"]
    assert not any("Carrying on" in note for note in train(tmp_path, seed=1, overwrite=True).summary["notes"])


@pytest.fixture
def attacked(tmp_path):
    """A result folder whose images are in class folders."""
    for index, (image, label) in enumerate(zip(*toys.stripes(6), strict=True)):
        toys.save(image, tmp_path / "data" / str(int(label)) / f"{index}.png")
    eb.attack(toys.mixer(), tmp_path / "data", None, "fgsm+tr", out=tmp_path / "out", allow_low_accuracy=True)
    return tmp_path / "out"


@pytest.mark.parametrize("given_as", ["list", "link", "heads", "test", "generated"])
def test_an_input_inside_the_result_is_refused(attacked, tmp_path, given_as):
    inside, outside = sorted(attacked.glob("images/*/*.png")), sorted(tmp_path.glob("data/*/*.png"))
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.png").symlink_to(inside[0])
    before, options = contents(attacked), {"out": attacked, "overwrite": True}
    attack = partial(eb.attack, toys.mixer(), attack="fgsm", **options)
    jobs = {
        "list": lambda: attack([*inside, *outside]),
        "link": lambda: attack(tmp_path / "links"),
        "heads": lambda: attack(outside, heads=next(attacked.glob("heads/*"))),
        "test": lambda: train(test=attacked / "images", **options),
        "generated": lambda: train(generated=attacked / "images", **options),
    }
    with pytest.raises(eb.EpsballError, match="replace the input"):
        jobs[given_as]()
    assert contents(attacked) == before


def test_the_users_own_files_among_a_results_are_kept(attacked):
    mine = [attacked / name for name in ("images/0/mine.png", "tables/notes.md", "clean/figure.png", "heads/h.pt")]
    for path in mine:
        path.write_text("mine")
    eb.evaluate(toys.cnn(), toys.pictures(2), eps=0.5, out=attacked, overwrite=True)
    assert [path.read_text() for path in mine] == ["mine"] * 4
    assert [*attacked.glob("images/*/*"), *attacked.glob("heads/*")] == [mine[0], mine[3]]
    assert not list(attacked.glob("tables/attack.*"))


@pytest.mark.parametrize("damage", ["", '{"format_version": 1, "ki', "[]"])
def test_a_damaged_marker_has_a_cure_that_works(tmp_path, damage):
    def run(**options):
        return eb.attack(toys.cnn(), toys.pictures(2), None, "fgsm", out=tmp_path, **options)

    first = run()
    (tmp_path / "epsball-job.json").write_text(damage)
    with pytest.raises(eb.EpsballError, match=r"damaged.*overwrite=True"):
        run()
    assert torch.equal(run(overwrite=True).images, first.images)
    assert torch.equal(run().images, first.images)


def test_a_second_run_on_a_folder_is_refused(tmp_path):
    with locked(tmp_path):
        (tmp_path / SCRATCH).mkdir()
        with pytest.raises(eb.EpsballError, match="Another run"):
            eb.attack(toys.cnn(), toys.pictures(2), out=tmp_path)
        assert (tmp_path / SCRATCH).exists()


def test_a_study_mends_damaged_markers(tmp_path):
    toys.save_stripes(tmp_path / "data.npz", 3)
    (tmp_path / "study.toml").write_text(
        f"[[attack]]\nname = 'a'\ndata = 'data.npz'\nmodel = '{toys.__file__}:cnn'\nattack = 'fgsm'"
    )
    study.run(tmp_path / "study.toml", tmp_path / "out")
    for marker in tmp_path.rglob("epsball-job.json"):
        marker.write_text("")
    assert study.run(tmp_path / "study.toml", tmp_path / "out").cells[0]["status"] == "done"
    assert json.loads((tmp_path / "out" / "epsball-job.json").read_text())["kind"] == "study"
