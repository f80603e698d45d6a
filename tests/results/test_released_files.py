"""What the first release stored still opens whole. tests/fixtures/format-1/make.py wrote it."""

import csv
import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import epsball as eb
from epsball import study

RELEASED = Path(__file__).parents[1] / "fixtures" / "format-1"
JOBS = ["attack", "transfer", "targeted", "evaluate", "train"]


@pytest.fixture
def made(tmp_path, monkeypatch):
    """The script's models and jobs, to be run in a copy of its folder."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    return SimpleNamespace(**runpy.run_path("make.py"))


def summary_of(folder):
    return json.loads((RELEASED / folder / "summary.json").read_text())


def csv_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.usefixtures("made")
@pytest.mark.parametrize("folder", [*JOBS, "study"])
def test_a_report_is_rebuilt_with_the_same_figures(cli, folder):
    shutil.rmtree(f"{folder}/tables")
    assert cli("report", folder)[0] == 0
    page, tables = Path(folder, "report.html").read_text(), list(RELEASED.glob(f"{folder}/tables/*.csv"))
    assert tables
    for table in tables:
        before, after = csv_rows(table), csv_rows(Path(folder, "tables", table.name))
        assert [{key: row[key] for key in before[0]} for row in after] == before
        assert all(f"{100 * float(row['value']):.1f}" in page for row in before)
    assert len(pd.read_parquet(f"{folder}/results.parquet")) > 0


@pytest.mark.parametrize("job", JOBS)
def test_another_job_is_refused_and_the_same_one_runs_again(made, job):
    with pytest.raises(eb.EpsballError, match="different job"):
        getattr(made, job)(job, seed=1)
    assert json.loads(Path(job, "summary.json").read_text()) == summary_of(job)
    assert getattr(made, job)(job).summary["images"] == summary_of(job)["images"]


@pytest.mark.usefixtures("made")
def test_a_study_runs_again_in_its_folders():
    result = study.run("study.toml", "study")
    assert {cell["status"] for cell in result.cells} == {"done"}
    assert [cell["folder"] for cell in result.cells] == [cell["folder"] for cell in summary_of("study")["cells"]]
    assert not [path for path in Path("study").glob("earlier/*/*") if path.is_dir()]
    # The released figures are from bf16 gradients, and fp32 fools one image less. Their report is then kept.
    same_precision = {cell["summary"]["precision"] for cell in result.cells} == {"bfloat16", "float32"}
    assert not (same_precision and Path("study/earlier").exists())


def test_a_trained_model_gives_the_recorded_logits(made):
    logits = eb.load(made.cnn(), weights="train")(eb.dataset(made.DATA).tensors()[0])
    torch.testing.assert_close(logits, torch.from_numpy(np.load("logits.npy")), rtol=1e-4, atol=1e-4)


def test_a_finished_training_is_not_trained_again(made):
    assert made.train("train").history == summary_of("train")["history"]


def test_a_half_finished_training_carries_on_from_its_epoch(made):
    (first,) = torch.load("half-trained/resume.pt", weights_only=True)["history"]
    result = made.train("half-trained")
    assert result.history[0] == first  # with its seconds, which no second run would repeat
    assert result.history[1]["loss"] == pytest.approx(summary_of("train")["history"][1]["loss"], rel=0.05)


def test_heads_are_used_as_they_are(made):
    options = {"attack": "bim+tr", "steps": 1, "heads": "heads.safetensors", "allow_low_accuracy": True}
    eb.attack(made.mixer(), made.DATA, out="refined", **options)
    (used,) = Path("refined/heads").iterdir()
    assert torch.equal(eb.Heads.load(used).weight, eb.Heads.load("heads.safetensors").weight)


def test_generated_images_are_read_trained_on_and_added_to(made):
    images, labels = eb.dataset("generate").tensors()
    assert images.shape == (4, 3, 8, 8)
    assert labels.bincount(minlength=3).tolist() == summary_of("generate")["class_counts"]
    assert made.train(None, generated="generate", epochs=1).summary["generated_images"] == 4
    made.save_generator()
    assert made.generate("generate", count=6)["images"] == 6
    assert torch.equal(eb.dataset("generate").tensors()[0][:4], images)
    with pytest.raises(eb.EpsballError, match="another seed"):
        made.generate("generate", count=8, seed=1)
