"""`train` from end to end."""

import json

import pytest
import torch
import toys
from tiny_runs import UNTRAINED, train, write_folders

import epsball as eb


def test_the_output_folder_works_as_a_model_everywhere(cli, tmp_path):
    write_folders(tmp_path / "data" / "train", 120)
    write_folders(tmp_path / "data" / "test", 12)
    arguments = ("--size", "24", "--mean", "0.1", "--std", "0.9", "--epochs", "6", "--batch-size", "16", "--json")
    code, output, _ = cli(
        "train", tmp_path / "data", "--model", f"{toys.__file__}:cnn", "--out", tmp_path / "m", *arguments
    )
    summary, model = json.loads(output), eb.load(tmp_path / "m")
    assert (code, summary["images"], summary["training_images"]) == (0, 12, 108)
    assert (model.class_names, model.preprocessing.size, model.size) == (("ant", "bee", "cat"), (16, 16), (24, 24))
    assert model.std.item() == pytest.approx(0.9)
    assert 'id="before-after"' in (tmp_path / "m" / "report.html").read_text()
    again = json.loads(cli("evaluate", tmp_path / "data", "--model", tmp_path / "m", "--json")[1])
    assert (again["clean_accuracy"], again["robust_accuracy"]) == (
        summary["clean_accuracy"],
        summary["robust_accuracy"],
    )
    assert cli("train", tmp_path / "data", "--model", tmp_path / "m", "--out", tmp_path / "m", "--overwrite")[0] == 2
    assert cli("train", tmp_path / "data", "--model", UNTRAINED, "--out", tmp_path / "m")[0] == 2
    assert eb.load(tmp_path / "m").fingerprint() == model.fingerprint()


def test_a_rerun_carries_on_only_if_it_is_the_same_job(tmp_path):
    data = write_folders(tmp_path / "data")
    options = {"epochs": 1, "eps": 0.5, "out": data / "eps=0.5"}
    first = eb.train(UNTRAINED, data, **options).model
    assert eb.train(UNTRAINED, data, **options).model.fingerprint() == first.fingerprint()
    smooth = toys.untrained()
    smooth[3] = torch.nn.SiLU()
    for other in (eb.load(UNTRAINED, std=0.5), smooth):
        with pytest.raises(eb.EpsballError, match="different job"):
            eb.train(other, data, **options)
    assert eb.load(str(data / "eps=0.5")).fingerprint() == first.fingerprint()


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"recipe": "trade"}, "Did you mean 'trades'"),
        ({"recipe": "trades+gce"}, "own loss"),
        ({"recipe": "pgd(step=3)"}, "Did you mean 'steps'"),
        ({"recipe": "fgsm-ddpm"}, "generated"),
        ({"recipe": "transferred"}, "source"),
        ({"eps": 8}, "8/255"),
        ({"epochs": 0}, "`epochs` must be at least 1"),
        ({"validation": 500}, "Cannot hold out"),
        ({"optimiser": "sgd", "learning_rate": 1e20}, "learning_rate"),
    ],
)
def test_mistakes_name_the_cure(options, cure):
    with pytest.raises(eb.EpsballError, match=cure):
        train(**options)
