"""Results on the same images are paired, and others are refused."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import toys
from torch import nn

import epsball as eb
from epsball.core.stats import paired_interval

RELEASED = Path(__file__).parents[2] / "fixtures" / "format-1"
IMAGES = toys.pictures(12, (1, 4, 4)) * 0.2 + torch.linspace(0.5, 0.8, 12).view(-1, 1, 1, 1)
LABELS = torch.ones(12).long()


def threshold(level):
    """Class 1 is a mean above the level, so an image's distance under linf is how far above that it is."""
    layer = nn.Linear(16, 2)
    with torch.no_grad():
        layer.weight.copy_(torch.tensor([[0.0], [1 / 16]]).expand(2, 16))
        layer.bias.copy_(torch.tensor([0, -level]))
    return nn.Sequential(nn.Flatten(), layer)


def means():
    return IMAGES.mean((1, 2, 3))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def measure(out, level=0.4, images=IMAGES, labels=LABELS, **options):
    return eb.distance(threshold(level), images, labels, out=out, **options)


def test_distances_are_paired(cli):
    for out, level in (("old", 0.4), ("new", 0.5), ("same", 0.4)):
        measure(out, level)
    result = eb.compare("old", "new", "same")
    new, same = (entry for entry in result.differences if entry["measure"] == "median")
    assert [new["difference"], *new["interval"]] == pytest.approx([-0.1] * 3, abs=1e-3)
    assert (same["difference"], same["interval"]) == (0, [0, 0])
    for entry in result.differences:
        if entry["measure"] == "robust_accuracy" and entry["run"] == "new":
            lost = int(((means() - 0.4 > entry["eps"]) & (means() - 0.5 < entry["eps"])).sum())
            assert (entry["lost"], entry["gained"], entry["interval"]) == (lost, 0, paired_interval(0, lost, 12))
    assert [(entry["run"], int(entry["image"])) for entry in result.worse] == [
        ("new", row) for row in means().argsort()
    ]
    assert not eb.compare("new", "old").worse

    code, output, _ = cli("compare", "old", "new", "--out", "both")
    assert code == 0
    assert all(words in output for words in ("Median distance", "worse", "Images that got worse in new: 12"))
    page = Path("both/report.html").read_text()
    assert page.count('alt="Adversarial"') == 6
    assert "new less old" in Path("both/tables/compare.md").read_text()
    assert cli("report", "both")[0] == 0
    assert Path("both/report.html").read_text().count('alt="Adversarial"') == 6


@pytest.mark.usefixtures("short_suites")
def test_evaluations_are_paired_at_the_budgets_that_they_share():
    eb.evaluate(threshold(0.4), IMAGES, LABELS, eps=[0.1, 0.3], out="old")
    eb.evaluate(threshold(0.7), IMAGES, LABELS, eps=[0.05, 0.3], out="new")
    result = eb.compare("old", "new", out="both")
    clean, robust = result.differences
    assert clean["lost"] == (means() < 0.7).sum()
    assert (robust["eps"], robust["lost"], robust["gained"]) == (0.3, (means() > 0.7).sum(), 0)
    assert len(result.worse) == 12
    eb.evaluate(threshold(0.4), IMAGES, LABELS, eps=[0.2, 0.25, 0.3], out="finer")
    assert not eb.compare("old", "finer").worse


def test_attacks_are_paired():
    results = [eb.attack(threshold(level), IMAGES, LABELS, "fgsm", eps=0.3, out=f"{level}") for level in (0.4, 0.5)]
    robust = eb.compare("0.4", "0.5").differences[-1]
    assert [robust["first"], robust["other"]] == [result.robust_accuracy for result in results]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"norm": "l2"}, "norm differs, linf against l2"),
        ({"attack": "fmn(steps=20)"}, "method differs"),
        ({"images": IMAGES[:9], "labels": LABELS[:9]}, "3 are only in old"),
        ({"images": IMAGES.flip(0)}, "other pixels"),
        ({"images": IMAGES * 0.99}, "other pixels"),
        ({"labels": torch.arange(12).clamp_max(1)}, "labels differ for 1 images"),
        ({"labels": None}, "only one of them had labels"),
        ({"targets": 0}, "target classes differ"),
    ],
)
def test_other_results_are_refused_with_the_difference(options, words):
    measure("old")
    measure("new", **options)
    with pytest.raises(eb.EpsballError, match=words):
        eb.compare("old", "new", out="both")
    assert not Path("both").exists()


@pytest.mark.usefixtures("short_suites")
def test_other_mistakes_are_named():
    measure("old")
    measure("new")
    for name, eps in (("small", 0.1), ("large", 0.2)):
        eb.evaluate(threshold(0.4), IMAGES, LABELS, eps=eps, out=name)
    for folders, words in (
        (["old"], "at least two"),
        (["old", "./old"], "given twice"),
        (["old", "absent"], "no readable summary.json"),
        (["old", "small"], "distance by nearest against the fast suite"),
        (["small", "large"], r"share no eps \(small has 0.1; large has 0.2\)"),
    ):
        with pytest.raises(eb.EpsballError, match=words):
            eb.compare(*folders)
    with pytest.raises(eb.EpsballError, match="would mix with or replace the input"):
        eb.compare("old", "new", out="old")
    Path("new/results.parquet").write_text("half a file")
    with pytest.raises(eb.EpsballError, match=r"results\.parquet cannot be read"):
        eb.compare("old", "new")


def test_rows_are_matched_by_name_and_names_stay_text():
    images = toys.pictures(4)
    for index, image in enumerate(images):
        toys.save(image, Path("photos", f"<i>{index}.png"))
    for out, seed in (("<b>old", 0), ("new", 1)):
        eb.distance(toys.cnn(seed=seed), "photos", out=out)
    expected = eb.compare("<b>old", "new").summary
    pd.read_parquet("new/results.parquet")[::-1].to_parquet("new/results.parquet")
    assert eb.compare("<b>old", "new", out="both").summary["worse"] == expected["worse"]
    page = Path("both/report.html").read_text()
    assert "&lt;b&gt;old" in page
    assert not any(tag in page for tag in ("<b>old", "<i>"))


@pytest.mark.parametrize("kind", ["evaluate", "train", "attack"])
def test_released_results_can_be_compared(kind):
    for name in ("old", "new"):
        shutil.copytree(RELEASED / kind, name)
    robust = eb.compare("old", "new", out="both").differences[-1]
    assert robust["first"] == robust["other"] == json.loads(Path("old/summary.json").read_text())["robust_accuracy"]
