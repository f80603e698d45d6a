"""RobustBench's own loader, on a cache folder that holds random weights."""

import json
import sys
from pathlib import Path

import pytest
import torch
import toys

import epsball as eb
from epsball.models.loading import robustbench_models

PACKAGE = robustbench_models.utilities()
IMAGES = toys.pictures(2, (3, 32, 32))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROBUSTBENCH_HOME", raising=False)
    monkeypatch.setattr("gdown.download", lambda **_: pytest.fail("It tried to download."))


def zoo_of(data, threat):
    return PACKAGE.all_models[PACKAGE.BenchmarkDataset(data)][PACKAGE.ThreatModel(threat)]


def cached(name, threat, folder="models"):
    network = zoo_of("cifar10", threat)[name]["model"]().eval()
    path = Path(folder, "cifar10", threat, f"{name}.pt")
    path.parent.mkdir(parents=True)
    torch.save(network.state_dict(), path)
    return network


@pytest.mark.usefixtures("short_suites")
def test_its_threat_is_the_default_and_its_figure_stands_beside_ours(cli):
    network = cached("Wong2020Fast", "Linf")
    data = toys.save_arrays(Path("data.npz"), IMAGES, toys.answers(network, IMAGES))
    model = eb.load("robustbench:Wong2020Fast")
    with torch.no_grad():
        assert torch.equal(model(IMAGES), network(IMAGES))
    toys.save_arrays(data, IMAGES, (toys.answers(network, IMAGES) + 1) % 10)  # so that there is nothing to attack
    code, output, _ = cli(
        "evaluate", data, "--model", "robustbench:Wong2020Fast", "--out", "out", "--allow-low-accuracy"
    )
    assert code == 0
    assert all(
        "83.3% clean, and 43.2% robust at 8/255" in text for text in (output, Path("out/report.html").read_text())
    )
    assert json.loads(Path("out/summary.json").read_text())["eps"] == 8 / 255


def test_an_l2_model_brings_its_own_budget(monkeypatch):
    monkeypatch.setenv("ROBUSTBENCH_HOME", "elsewhere")
    cached("Rice2020Overfitting", "L2", "elsewhere")
    model = eb.load("robustbench:L2/Rice2020Overfitting")
    threats = [eb.attack(model, IMAGES, None, "fgsm", **options).summary for options in ({}, {"norm": "linf"})]
    assert [(one["norm"], one["eps"]) for one in threats] == [("l2", 0.5), ("linf", 8 / 255)]
    assert model.benchmark.robust_accuracy == 0.6768


def test_nearly_every_model_has_a_figure_and_a_known_framing():
    for data, threat in robustbench_models._BUDGETS:
        zoo = zoo_of(data, threat)
        listed = [robustbench_models._listed(name, data, threat)[1] is not None for name in zoo]
        assert sum(listed) > 0.8 * len(zoo)
        known = {*robustbench_models._FRAMINGS, "Crop288", None}
        assert {entry.get("preprocessing") for entry in zoo.values()} <= known


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(eb.EpsballError, match="Did you mean 'Wong2020Fast'"):
        eb.load("robustbench:Wong2020fast")
    with pytest.raises(eb.EpsballError, match="names no leaderboard"):
        eb.load("robustbench:svhn/Wong2020Fast")
    monkeypatch.setitem(sys.modules, "robustbench.utils", None)
    with pytest.raises(eb.EpsballError, match="need the robustbench package"):
        eb.load("robustbench:Wong2020Fast")
