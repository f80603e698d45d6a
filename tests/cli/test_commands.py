"""The command line and the folders that it writes."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch
import toys

import epsball as eb

CNN, MIXER = f"{toys.__file__}:cnn", f"{toys.__file__}:mixer"


@pytest.fixture
def folder(tmp_path):
    images, labels = toys.problem(toys.cnn(), 12)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        toys.save(image, tmp_path / "data" / str(int(label)) / f"a{index}.JPEG")
    return tmp_path / "data"


@pytest.mark.parametrize(("eps", "levels"), [("8/255", 8), ("0.03", 7), ("2.5/255", 2)])
def test_saved_images_are_inside_the_budget_and_score_as_reported(cli, folder, tmp_path, eps, levels):
    code, output, _ = cli("attack", folder, "--model", CNN, "--eps", eps, "--out", tmp_path / "out", "--json")
    summary = json.loads(output)
    assert code == 0
    assert summary == json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (summary["format_version"], summary["images"], summary["clean_accuracy"]) == (1, 12, 1)
    (saved, labels), (clean, _) = (eb.dataset(tmp_path / "out" / name).tensors() for name in ("images", "clean"))
    assert len(list((tmp_path / "out" / "images").glob("*/a0.png"))) == 1
    assert torch.equal(clean, eb.dataset(folder).tensors()[0])
    assert ((saved - clean) * 255).round().abs().max() == levels
    assert (toys.answers(toys.cnn(), saved) == labels).sum() == round(summary["robust_accuracy"] * 12)
    assert pd.read_parquet(tmp_path / "out" / "results.parquet").success.mean() == summary["error_rate"]


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        (["--eps", "0.4/255"], "survives rounding to 8 bits"),
        (["--eps", "8"], "8/255"),
        (["--attack", "mim+am"], "Choose from"),
        (["--device", "cuda:99"], "--device cpu"),
        (["--label-base", "1"], "label"),
        (["--precision", "fp8"], "bf16"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(cli, folder, tmp_path, arguments, cure):
    code, output, errors = cli("attack", folder, "--model", CNN, "--out", tmp_path / "out", *arguments)
    assert (code, output) == (2, "")
    assert cure in errors
    assert len(errors.splitlines()) <= 2
    assert not (tmp_path / "out").exists()


def test_accuracy_near_chance_stops_the_job(cli, folder):
    arguments = ("attack", folder, "--model", CNN)
    for old in list(folder.iterdir()):
        old.rename(folder / f"0{(int(old.name) + 5) % 10}")
    code, _, errors = cli(*arguments)
    assert code == 2
    assert "--allow-low-accuracy" in errors
    assert cli(*arguments, "--allow-low-accuracy")[0] == 0


def test_no_output_overwrites_another(tmp_path):
    for name, image in zip(["a.jpg", "a.png", "a.png.png", "B.png", "b.bmp"], toys.pictures(5), strict=True):
        toys.save(image, tmp_path / "data" / name)
    eb.attack(toys.cnn(), tmp_path / "data", out=tmp_path / "out")
    assert len({path.name.lower() for path in (tmp_path / "out" / "images").iterdir()}) == 5


def test_inputs_and_other_results_are_never_replaced_by_accident(cli, folder, tmp_path):
    def attack(data, out, *more):
        return cli("attack", data, "--model", CNN, "--out", out, "--allow-low-accuracy", *more)[0]

    out = folder / "results"
    assert attack(folder, out) == attack(folder, out) == 0
    first = (out / "summary.json").read_text()
    assert json.loads(first)["images"] == 12
    assert attack(folder, out, "--limit", "3") == 2
    assert attack(folder, out, "--overwrite", "--attack", "mim+ma") == 2
    assert attack(out / "images", out, "--overwrite") == attack(folder, folder, "--overwrite") == 2
    assert (out / "summary.json").read_text() == first
    assert attack(folder, out, "--limit", "3", "--overwrite") == 0
    assert len(eb.dataset(out / "images")) == 3
    toys.save(toys.pictures(1)[0], out / "heads" / "mine.png")
    assert attack(folder, out, "--limit", "3") == 2
    assert (out / "heads" / "mine.png").exists()
    (tmp_path / "mine" / "images").mkdir(parents=True)
    assert attack(folder, tmp_path / "mine", "--overwrite") == 2


def test_transfer_counts_match_scoring_by_hand_across_input_sizes():
    source, small = toys.mixer(), eb.load(toys.linear(10), size=8)
    images, _ = toys.problem(source, 60)
    labels = torch.where(torch.arange(60) < 30, toys.answers(source, images), toys.answers(small, images))
    result = eb.transfer(source, [small, source], images, labels, ["mim", "mim+ma"], eps=0.1)
    right = toys.answers(small, images) == labels
    fooled = []
    for name in ("mim", "mim+ma"):
        alone = eb.transfer(source, small, images, labels, name, eps=0.1).rows
        fooled.append(torch.tensor((alone.prediction != alone.label).to_numpy())[right])
    made = eb.attack(source, images[:30], labels[:30], "mim", eps=0.1).images
    assert result.rows.prediction[:30].tolist() == toys.answers(small, made).tolist()
    assert [cell["images"] for cell in result.cells[::2]] == [int(right.sum())] * 2
    assert [cell["fooled"] for cell in result.cells[::2]] == [int(hits.sum()) for hits in fooled]
    difference = result.summary["differences"][0]
    assert (difference["attack"], difference["baseline"]) == ("mim+ma", "mim")
    assert difference["gained"] == (fooled[1] & ~fooled[0]).sum()
    both = right & (toys.answers(source, images) == labels)
    kept = eb.transfer(source, small, images, labels, only_correct=True)
    assert kept.rows.id.tolist() == both.nonzero()[:, 0].tolist()


def test_fit_heads_then_transfer(cli, folder, tmp_path):
    heads = tmp_path / "heads.safetensors"
    assert cli("fit-heads", folder, "--model", MIXER, "--out", heads)[0] == 0
    assert cli("fit-heads", folder, "--model", MIXER, "--out", heads)[0] == 2
    arguments = ("--attack", "mim", "--attack", "bim+tr+ma", "--heads", heads, "--allow-low-accuracy", "--aim", "3")
    code, output, errors = cli("transfer", folder, "--source", MIXER, "--target", CNN, *arguments)
    assert code == 0
    assert "Targeted success rate" in output
    assert "bim+tr+ma" in output
    assert "No heads" not in errors


def test_list_shows_every_part(cli):
    code, output, _ = cli("list", "attacks")
    assert code == 0
    assert all(word in output for word in ("fgsm", "tim", "+ma", "probability=0.7"))


NO_TORCH = """
import contextlib, sys
from epsball import cli

for command in [[], *([name] for name in cli._COMMANDS)]:
    with contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
assert not {"torch", "pandas"} & set(sys.modules)
"""


def test_no_help_imports_torch():
    done = subprocess.run([sys.executable, "-c", NO_TORCH], check=True, capture_output=True, text=True)
    assert all(text in done.stdout for text in ("fit-heads", "--min-confidence", "--dry-run"))


def test_further_attacks_make_an_evaluation_another_job(cli, folder, tmp_path):
    def evaluate(*attacks):
        flags = [word for attack in attacks for word in ("--attack", attack)]
        return cli("evaluate", folder, "--model", CNN, "--eps", 0, "--out", tmp_path / "out", *flags)[0]

    assert [evaluate("fgsm", "pgd"), evaluate("fgsm", "pgd"), evaluate("fgsm"), evaluate()] == [0, 0, 2, 2]


@pytest.mark.download
def test_demo(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, output, _ = cli("demo")
    assert code == 0
    assert "100.0%" in output
    assert (tmp_path / "epsball-demo" / "report.html").stat().st_size > 100_000


@pytest.mark.browser
def test_report_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    name = "<img src=x onerror=document.title='run'>"
    source = eb.load(toys.mixer(), name=name, class_names=[f"<b>{index}" for index in range(10)])
    result = eb.transfer(source, source, toys.pictures(6), attacks=["mim", "mim+ma"], out=tmp_path / "out")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "out" / "report.html").as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert name in page.inner_text("#fooling")
        assert "<b>" in page.inner_text("figcaption")
        assert f"{100 * result.cells[0]['fooling_rate']:.1f}%" in page.inner_text("#fooling td")
        assert "mim+ma against mim" in page.inner_text("#differences")
        assert page.eval_on_selector("#cost", "image => image.naturalWidth") > 0
        assert page.eval_on_selector_all("figure img", "all => all.map(image => image.naturalWidth)") == [16] * 40
