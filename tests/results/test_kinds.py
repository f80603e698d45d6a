"""Every table says what its figures are, and none shows a figure that was not measured."""

import base64
import csv
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import toys

import epsball as eb
from epsball.cli.terminal import print_result
from epsball.results import kinds
from epsball.results.kinds.base import MeasuredReport
from epsball.results.report.layout import Measurement

RELEASED = Path(__file__).parents[1] / "fixtures" / "format-1"
CNN, OTHER = "make.py:cnn", "make.py:other"
TRANSFER = f'[[transfer]]\nname = "t"\ndata = "stripes.npz"\nsources = "{CNN}"\ntargets = ["{CNN}", "{OTHER}"]\n'


@pytest.fixture(autouse=True)
def _beside_released_results(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "here", ignore=shutil.ignore_patterns("shards")))


def texts(folder, name):
    """The page without its pictures, the Markdown and the LaTeX."""
    page = re.sub(r'"data:[^"]*"', "", Path(folder, "report.html").read_text())
    return [page, *(Path(folder, "tables", f"{name}.{suffix}").read_text() for suffix in ("md", "tex"))]


def lines(folder, name):
    return list(csv.DictReader(Path(folder, "tables", f"{name}.csv").read_text("utf-8-sig").splitlines()))


def charts(folder):
    found = re.findall(r"svg\+xml;base64,([^\"]*)", Path(folder, "report.html").read_text())
    return [base64.b64decode(one).decode() for one in found]


def rebuild(cli, folder, change):
    summary = json.loads(Path(folder, "summary.json").read_text())
    change(summary)
    Path(folder, "summary.json").write_text(json.dumps(summary))
    assert cli("report", folder)[0] == 0
    return summary


def run_study(cli, text):
    Path("new.toml").write_text(text)
    return cli("run", "new.toml", "--out", "out")


def test_targeted_rates_are_named_with_their_budget_count_and_white_box_cells(cli):
    options = ("--attack", "fgsm", "--attack", "bim", "--aim", 1, "--out", "out")
    output = cli("transfer", "stripes.npz", "--source", CNN, "--target", CNN, "--target", OTHER, *options)[1]
    page, *exports = texts("out", "transfer")
    assert not any("ooling" in text for text in exports)
    for text in (page, output, *exports):
        assert all(word in text for word in ("Targeted success rate", "linf", "16/255", "8 images", "white-box"))
    assert "Targeted success rate" in charts("out")[0]
    told = [(one["metric"], one["norm"], one["eps_label"], one["white_box"]) for one in lines("out", "transfer")]
    assert told == [("targeted success rate", "linf", "16/255", mark) for mark in ("True", "False")] * 2


def test_a_targeted_study_is_named_in_its_page_and_chart(cli):
    output = run_study(cli, TRANSFER + 'attacks = "bim(steps={n})"\naim = 1\nsweep = { n = [1, 2] }')[1]
    for text in (output, *texts("out", "t"), *charts("out")):
        assert "ooling" not in text
        assert all(word in text for word in ("Targeted success rate", "linf", "16/255", "8 images", "white-box"))


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("attack", ["fgsm", "linf", "16/255", "3 images"]),
        ("transfer", ["Fooling rate", "linf", "24/255", "12 images"]),
        ("evaluate", ["fast suite", "linf", "64/255", "12 images"]),
        ("train", ["fast suite", "fgsm", "linf", "64/255", "3 images"]),
    ],
)
def test_each_kind_keeps_its_conditions_and_warnings(cli, capsys, kind, words):
    print_result(rebuild(cli, kind, lambda summary: summary.update(warnings=["Mind the gap."])), None, False)
    for text in (capsys.readouterr().out, *texts(kind, kind)):
        assert all(word in text for word in (*words, "Mind the gap."))
    assert {one["warnings"] for one in lines(kind, kind)} == {"Mind the gap."}


@pytest.mark.parametrize("kind", ["evaluate", "train"])
def test_doubts_missing_answers_and_preprocessing_are_shown(cli, capsys, kind):
    def change(summary):
        steps = eb.load(toys.cnn(), mean=[0.485, 0.456, 0.406], std=0.25, size=8).describe_input()
        summary.update(doubts=["It is a weak bound."], no_answer=2)
        summary["preprocessing"] = dict.fromkeys(summary["models"], steps)

    print_result(rebuild(cli, kind, change), None, False)
    for text in (capsys.readouterr().out, *texts(kind, kind)):
        assert "It is a weak bound." in text
        assert "no answer" in text.lower()
    assert "2" in {one["no_answer"] for one in lines(kind, kind)}
    assert "0.485, 0.456, 0.406" in texts(kind, kind)[0]


def test_rows_that_differ_in_metric_norm_or_budget_say_so(cli):
    def change(summary):
        first = summary["cells"][0] | {"varied": {"p": "1"}}
        second = json.loads(json.dumps(first)) | {"varied": {"p": "2"}}
        second["summary"] |= {"norm": "l2", "eps": 0.5, "eps_label": "0.5"}
        for cell in second["summary"]["cells"]:
            cell["targeted"] = {"images": 8, "hit": 4, "rate": 0.5, "interval": [0.2, 0.8]}
        summary["cells"][:1] = [first, second]

    rebuild(cli, "study", change)
    table = texts("study", "table")[1]
    assert "| 1 | cnn | fgsm | fooling rate | linf | 16/255 | 8.3 (1.5 to 35.4), white-box, 12 images |" in table
    assert "| 2 | cnn | fgsm | targeted success rate | l2 | 0.5 | 50.0 (21.5 to 78.5), white-box, 8 images |" in table


def test_the_attack_that_ran_takes_its_planned_row_and_published_figure(cli):
    def change(summary):
        for cell in summary["cells"][0]["summary"]["cells"]:
            cell |= {"asked": "fgsm", "attack": "fgsm (ran as mim)"}

    rebuild(cli, "study", change)
    told = [(one["attack"], one["status"], one["published"]) for one in lines("study", "table")]
    assert told == [("fgsm (ran as mim)", "done", ""), ("fgsm (ran as mim)", "done", "0.125")]


def test_a_sweep_may_be_named_like_a_column(cli):
    run_study(cli, TRANSFER + 'attacks = "{attack}"\neps = "{eps}/255"\nsweep = { eps = [4], attack = ["fgsm"] }')
    assert [(one["eps"], one["eps_label"], one["status"]) for one in lines("out", "t")] == [("4", "4/255", "done")] * 2


def test_a_mean_over_fewer_seeds_says_so(cli):
    def change(summary):
        lost = {key: value for key, value in summary["cells"][0].items() if key != "summary"}
        summary["cells"].append(lost | {"seed": 1, "status": "failed", "reason": "It broke."})

    rebuild(cli, "study", change)
    assert all("1 of 2 seeds" in text and "It broke." in text for text in texts("study", "table"))


def test_a_rate_of_no_images_is_not_plotted_as_zero(cli):
    def change(summary):
        for cell in summary["cells"][2:]:
            cell |= {"images": 0, "fooled": 0, "fooling_rate": None, "interval": [0, 1]}

    rebuild(cli, "transfer", change)
    assert [label for label in ("fgsm", "bim") if f" {label} -->" in charts("transfer")[0]] == ["fgsm"]
    assert [one["status"] for one in lines("transfer", "transfer")] == ["done", "done", "no images", "no images"]


@pytest.mark.parametrize("kind", ["attack", "evaluate"])
def test_data_without_labels_has_no_clean_accuracy(cli, kind):
    toys.save_arrays(Path("bare.npz"), torch.rand(3, 3, 8, 8), None)
    arguments = (kind, "bare.npz", "--model", CNN, "--eps", "0.9")
    code, output, _ = cli(*arguments)
    assert code == cli(*arguments, "--out", "out")[0] == 0
    assert not re.search(r"Clean accuracy\W*(<b>)?100", output + texts("out", kind)[0])
    assert (lines("out", kind)[0]["value"], lines("out", kind)[0]["status"]) == ("", "no labels")
    assert all("agreement with clean predictions" in text.lower() for text in (output, *texts("out", kind)))


def test_a_new_kind_is_one_class_and_one_line(cli, capsys, monkeypatch):
    class NoiseReport(MeasuredReport):
        def conditions(self):
            return {"metric": "accuracy under noise", **self.budget()}

        def measurements(self):
            yield Measurement("Noisy", self.under_attack("accuracy under noise"), 0.25, self.summary["images"])

    monkeypatch.setattr(kinds.base, "NoiseReport", NoiseReport, raising=False)
    monkeypatch.setitem(kinds.KINDS, "noise", "base:NoiseReport")
    summary = rebuild(cli, "evaluate", lambda summary: summary.update(kind="noise", warnings=["Mind the gap."]))
    print_result(summary, None, False)
    output = capsys.readouterr().out
    rebuild(cli, "study", lambda study: study["cells"][0].update(kind="noise", summary=summary))
    for text in (output, *texts("evaluate", "noise"), *texts("study", "table")):
        assert all(word in text for word in ("Accuracy under noise", "Noisy", "25.0", "12 images", "Mind the gap."))


def test_a_damaged_picture_does_not_cost_the_report(cli):
    Path("transfer/gallery/0-clean.png").write_bytes(b"")
    assert cli("report", "transfer")[0] == 0
