"""Study files, from their errors to their reports."""

import csv
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from safetensors.torch import save_file

import epsball as eb
from epsball import study
from epsball.attacks.attacker import Attacker
from epsball.results.kinds import report_of
from epsball.study.reading import BUNDLED, read_study

HEAD = f"""
[data]
stripes = "stripes.npz"
[models]
mixer = '{toys.__file__}:mixer'
cnn = '{toys.__file__}:cnn'
"""
TRANSFER = """
[[transfer]]
name = "table"
data = "stripes"
sources = "mixer"
targets = ["cnn", "mixer"]
attacks = ["mim", "pgd+ma"]
steps = 2
"""
CHAIN = """
[[evaluate]]
name = "strong"
data = "stripes"
limit = 6
model = "@hardened/fgsm"
eps = [0.05, 0.3]
attacks = "pgd(steps=2)"
[[train]]
name = "hardened"
data = "stripes"
model = "mixer"
recipe = ["fgsm", "n-fgsm"]
eps = 0.4
epochs = 2
batch_size = 8
validation = 3
[[heads]]
name = "heads"
data = "stripes"
limit = 4
model = "@hardened/fgsm"
[[transfer]]
name = "sweep"
data = "stripes"
sources = "@hardened/fgsm"
targets = ["@hardened", "@hardened/n-fgsm+jpeg"]
attacks = "mim+tr+ma(keep={p})"
heads = "@heads"
steps = 2
sweep = { p = [0.5, 0.9] }
pictures = true
"""


@pytest.fixture
def write(tmp_path):
    toys.save_stripes(tmp_path / "stripes.npz", 27)

    def write(text, head=HEAD):
        (tmp_path / "study.toml").write_bytes((head + text).encode())
        return tmp_path / "study.toml"

    return write


def results(out):
    return pd.read_parquet(out / "results.parquet").drop(columns="seconds")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("attacks", "atacks", r"\[\[transfer\]\] 'table': Unknown key 'atacks'. Did you mean 'attacks'"),
        ("[[transfer]]", "[[tranfer]]", "Did you mean 'transfer'"),
        ('data = "stripes"\n', "", "'data' is missing"),
        ("steps = 2", 'steps = "two"', "steps cannot be 'two'"),
        ("steps = 2", "eps = 8/255", 'eps = "8/255"'),
        ("steps = 2", "eps = 8", "key 'eps'.*8/255"),
        ("steps = 2", 'precision = "fp33"', "Did you mean 'fp32'"),
        ("pgd+ma", "pgd+maa", "key 'attacks'.*Did you mean 'ma'"),
        ('"cnn",', '"cnnn",', "key 'targets'.*Did you mean 'cnn'"),
        ('"cnn",', '"@trained",', r"Unknown \[\[train\]\] step 'trained'"),
        ('"stripes"', '"my\\test"', "single quotes"),
        ('"stripes"', '"./nowhere"', "key 'data'.*no file or folder"),
        ('"table"', '"../table"', "may hold only letters"),
        ("steps = 2", "sweep = {p = [1]}", r"No option has a \{p\}"),
        ("steps = 2", f"steps = {list(range(1, 999))}\nlimit = {list(range(1, 999))}", "limit of 10,000"),
        ("steps = 2", "#" * 2**20, "at most 1,048,576"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_found_before_any_work(write, tmp_path, old, new, message):
    with pytest.raises(eb.EpsballError, match=message):
        study.run(write(CHAIN + TRANSFER.replace(old, new)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_file_as_an_editor_saves_it_gives_the_same_cells(write, tmp_path):
    clean = study.dry_run(write(TRANSFER))["cells"]
    toys.save_stripes(tmp_path / "données" / "a.npz", 27)
    head = "\ufeff# My study\n\n" + HEAD.replace('"stripes.npz"', "'donne\u0301es\\a.npz'").replace(
        "[models]", "[ Models ]"
    )
    text = (
        TRANSFER.replace("[[transfer]]", "[[Transfer]]")
        .replace("steps", "  STEPS ")
        .replace('"mixer"', '" mixer "')
        .replace("= 2", '= "2"')
    )
    messy = study.dry_run(write(text.replace("\n", "\r\n"), head))["cells"]
    assert [cell | {"seconds": 0} for cell in messy] == [cell | {"seconds": 0} for cell in clean]


def test_a_python_file_is_announced_before_it_runs_and_a_dry_run_leaves_it(cli, write, tmp_path):
    (tmp_path / "net.py").write_text("import sys\nprint('running', file=sys.stderr)\nfrom toys import cnn")
    path = write(TRANSFER.replace('"cnn",', '"net.py:cnn",'))
    code, output, errors = cli("run", path, "--dry-run")
    assert (code, "running" in errors, "1 cells" in output) == (0, False, True)
    code, _, errors = cli("run", path, "--out", tmp_path / "out")
    assert code == 0
    assert errors.index("runs the Python file " + str(tmp_path / "net.py")) < errors.index("running")


OWN_PARTS = """
import sys
from epsball import parts
from epsball.core.threats import Linf

print("running", file=sys.stderr)

class Search(parts.Ascent):
    pass

class Darker(Linf):
    norm = "darker"

    def project(self, images, clean):
        return super().project(images, clean).minimum(clean)
"""


@pytest.mark.parametrize(
    ("keys", "norm"),
    [('norm = "own.py:Darker"\neps = 0.1\nattack = "bim"', "darker"), ('attack = "own.py:Search+mi"', "linf")],
    ids=["threat", "search"],
)
def test_a_threat_or_search_from_a_file_beside_the_study_is_announced_and_used(cli, write, tmp_path, keys, norm):
    path = write(f'[[attack]]\nname = "a"\ndata = "stripes"\nmodel = "cnn"\nsteps = 2\n{keys}')
    assert "no Python file" in cli("run", path, "--dry-run")[2]
    (tmp_path / "own.py").write_text(OWN_PARTS)
    code, _, errors = cli("run", path, "--dry-run")
    assert (code, "running" in errors) == (0, False)
    code, output, errors = cli("run", path, "--out", tmp_path / "out", "--json")
    assert code == 0
    assert errors.index(f"runs the Python file {tmp_path / 'own.py'}") < errors.index("running")
    assert json.loads(output)["cells"][0]["summary"]["norm"] == norm


@pytest.mark.usefixtures("short_suites")
def test_a_chain_of_steps_over_seeds_and_then_only_what_is_missing(cli, write, tmp_path, monkeypatch):
    out, path = tmp_path / "out", write(CHAIN, "seeds = [0, 1]\n" + HEAD)
    first = study.run(path, out)
    assert [cell["step"] for cell in first.cells if cell["seed"] == 1] == [
        *["hardened"] * 2,
        "heads",
        "strong",
        *["sweep"] * 2,
    ]
    assert {cell["status"] for cell in first.cells} == {"done"}
    assert len({cell["summary"]["models"].popitem()[1] for cell in first.cells if cell["step"] == "strong"}) == 2
    before = results(out)
    monkeypatch.setattr(Attacker, "__call__", None)
    monkeypatch.setattr("epsball.training.validation.accuracy", lambda *_: 0.0)  # the one attack that is not stored
    study.run(path, out)
    pd.testing.assert_frame_equal(before, results(out))
    assert not (out / "earlier").exists()

    page = (out / "report.html").read_text()
    shutil.rmtree(out / "cells")
    shutil.rmtree(out / "tables")
    monkeypatch.setattr(torch.nn.Module, "__init__", None)
    assert cli("report", out)[0] == 0
    assert len((out / "report.html").read_text()) == len(page)
    rows = list(csv.DictReader((out / "tables" / "sweep.csv").read_text("utf-8-sig").splitlines()))
    cells = [cell["summary"]["cells"][0] for cell in first.cells if cell["varied"] == {"p": "0.5"}]
    assert (len(rows), rows[0]["seeds"]) == (6, "2")
    assert float(rows[0]["value"]) == pytest.approx(sum(cell["fooling_rate"] for cell in cells) / 2)


def test_changed_weights_set_the_earlier_result_aside(write, tmp_path):
    path, out = write(TRANSFER.replace('"cnn",', f"'{toys.__file__}:cnn=w.safetensors',")), tmp_path / "out"
    hashes = []
    for seed in (1, 2):
        save_file(toys.cnn(seed=seed).state_dict(), tmp_path / "w.safetensors")
        result = study.run(path, out)
        hashes.append(result.cells[0]["summary"]["models"])
    assert hashes[0] != hashes[1]
    assert any("earlier result is now in" in warning for warning in result.warnings)
    assert json.loads((out / "earlier" / "1" / "table" / "summary.json").read_text())["models"] == hashes[0]
    assert len(list(out.glob("shards/adversarial-*/*.parquet"))) == 2


def test_a_model_that_cannot_be_had_stays_in_the_report(write, tmp_path, monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr("timm.create_model", offline)
    head = HEAD + 'own = { needs = "your checkpoint" }\n'
    text = TRANSFER.replace('"cnn",', '"cnn", "own", "resnet18",').replace('s = "mixer"', 's = ["mixer", "own"]')
    text += 'published = { source = "A paper", columns = ["own"], rows = { "mixer / mim" = [12.5] } }\n'
    text += '[[evaluate]]\nname = "alone"\ndata = "stripes"\nmodel = "own"'
    result = study.run(write(text, head), tmp_path / "out")
    assert [cell["status"] for cell in result.cells] == ["done", "unavailable"]
    table = (tmp_path / "out" / "tables" / "table.md").read_text().splitlines()
    assert table[2] == "| source | attack | cnn | own | resnet18 | mixer |"
    assert "| not available \\[12.5\\] | not available |" in table[4]
    assert table[6].startswith("| own | mim | not available")
    assert all(text in (tmp_path / "out" / "report.html").read_text() for text in ("your checkpoint", "no network"))


def test_names_stay_text_in_every_export(tmp_path):
    names = ["=HYPERLINK(1)", r"\input{x} 5% a_b & $c", "<script>|*x*"]
    source, *targets = (eb.load(toys.cnn(seed=seed), name=name) for seed, name in enumerate(names))
    eb.transfer([source, targets[0]], targets, toys.pictures(4), attacks="fgsm", out=tmp_path)
    table = {
        suffix: (tmp_path / "tables" / f"transfer.{suffix}").read_text("utf-8-sig") for suffix in ("csv", "md", "tex")
    }
    assert list(csv.reader(table["csv"].splitlines()))[1][:3] == ["'=HYPERLINK(1)", "fgsm", names[1]]
    assert r"\textbackslash{}input\{x\} 5\% a\_b \& \$c" in table["tex"]
    assert r"\<script\>\|\*x\*" in table["md"]
    assert "<script>" not in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_studies_pass_a_dry_run(cli, name):
    code, output, _ = cli("run", name, "--dry-run", "--json")
    assert code == 0
    assert all(cell["seconds"] > 0 for cell in json.loads(output)["cells"])
    assert name in cli("list", "studies")[1]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "published"), [("maxwells-demon", 384), ("adversarial-training", 184)])
def test_the_full_studies_run_through_on_tiny_models(tmp_path, name, published):
    loaded, data = read_study(name)[0], toys.save_stripes(tmp_path / "data.npz", 6)
    np.savez(data, **{f"{key}_{split}": array for key, array in np.load(data).items() for split in ("train", "test")})
    models = {key: f"{toys.__file__}:{'mixer' if 'mixer' in key else 'plain'}" for key in loaded.models}
    models |= {"ddpm": toys.save_generator(tmp_path / "generator")} if "ddpm" in models else {}
    changes = {"data": dict.fromkeys(loaded.data, data), "models": models, "limit": 6, "steps": 1, "epochs": 1}
    text = BUNDLED[name].read_text().replace("only_correct = true", "")  # random models agree on no image
    (tmp_path / "study.toml").write_text(text.replace("100, 500", "20, 30").replace("steps = 100", "steps = 2"))
    result = study.run(tmp_path / "study.toml", tmp_path / "out", **changes)
    assert {cell["status"] for cell in result.cells} == {"done"}
    tables = report_of(result.summary).tables()
    figures = [figure for table in tables for row in table.rows.values() for figure in row.values()]
    assert sum(figure.published is not None for figure in figures) == published
    assert not any(figure.absence == "not available" for figure in figures)


def kill_again_and_again(path, folder):
    """Forks from a process that has its imports behind it, so that the kills fall on the work."""
    torch.set_num_threads(1)
    study.run(path, folder / "whole")
    out, dice, finished = folder / "killed", random.Random(0), {}
    total = len(list(folder.glob("whole/shards/*/*.parquet")))
    for progress in sorted(dice.randrange(total - 2) for _ in range(20)):
        process = multiprocessing.get_context("fork").Process(target=study.run, args=(path, out))
        process.start()
        while process.is_alive() and len(list(out.glob("shards/*/*.parquet"))) < progress:
            time.sleep(0.003)
        time.sleep(dice.uniform(0, 0.1))
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        for shard in out.glob("shards/*/*.parquet"):
            assert finished.setdefault(shard, shard.stat().st_mtime_ns) == shard.stat().st_mtime_ns
    study.run(path, out)
    assert len(finished) > total / 2
    assert all(shard.stat().st_mtime_ns == written for shard, written in finished.items())


@pytest.mark.slow
def test_twenty_kills_change_nothing(write, tmp_path):
    program = "import sys, study.test_studies as t; t.kill_again_and_again(*map(t.Path, sys.argv[1:]))"
    command = [sys.executable, "-W", "ignore", "-c", program, write(CHAIN + TRANSFER), tmp_path]
    subprocess.run(command, check=True, cwd=Path(toys.__file__).parent, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    pd.testing.assert_frame_equal(results(tmp_path / "whole"), results(tmp_path / "killed"))
    whole, killed = (
        {path.relative_to(out) for path in out.glob("shards/*/*.parquet")}
        for out in (tmp_path / "whole", tmp_path / "killed")
    )
    assert whole == killed


def test_a_sweep_over_targets_has_a_folder_for_each_cell_and_marks_an_ensembles_members(write, tmp_path):
    text = TRANSFER.replace('"cnn",', '"cnn", "cnn+jpeg(quality={q})",').replace('s = "mixer"', 's = "mixer+cnn"')
    result = study.run(write(text + "sweep = { q = [25, 75] }"), tmp_path / "out")
    assert not (tmp_path / "out" / "earlier").exists()
    assert [cell["white_box"] for cell in result.cells[0]["summary"]["cells"][:3]] == [True, False, True]


BROKEN = """
import sys
from toys import Wrapped, cnn

def fail(error):
    raise error

def while_running():
    return Wrapped(cnn(), before=lambda images: images if len(images) < 9 else fail(RuntimeError("it broke")))

def while_loading():
    fail(RuntimeError("it broke"))

def by_exiting():
    sys.exit("it broke")
"""


@pytest.mark.parametrize("how", ["while_running", "while_loading", "by_exiting"])
def test_the_other_cells_run_whatever_one_raises(cli, write, tmp_path, how):
    (tmp_path / "broken.py").write_text(BROKEN)
    text = f'[[evaluate]]\nname = "e"\ndata = "stripes"\nmodel = ["broken.py:{how}", "cnn"]\neps = 0'
    code, output, _ = cli("run", write(text), "--out", tmp_path / "out")
    assert code == 1
    cells = json.loads((tmp_path / "out" / "summary.json").read_text())["cells"]
    assert [cell["status"] for cell in cells] == ["failed", "done"]
    assert all("it broke" in text for text in (output, (tmp_path / "out" / "report.html").read_text()))


@pytest.mark.parametrize("left", ['{"format_version": 1, "ki', "", '{"format_version": 1}'])
def test_a_damaged_summary_is_made_again(write, tmp_path, left):
    path, out = write('[[evaluate]]\nname = "e"\ndata = "stripes"\nmodel = "cnn"\neps = 0'), tmp_path / "out"
    study.run(path, out)
    (out / "summary.json").write_text(left)
    study.run(path, out)
    assert json.loads((out / "summary.json").read_text())["cells"][0]["status"] == "done"
    assert (out / "earlier" / "1" / "report.html").exists()
    assert "damaged" not in (out / "tables" / "e.md").read_text()


def test_report_names_the_cure_for_a_damaged_summary(cli, tmp_path):
    (tmp_path / "summary.json").write_text('{"format_version": 1, "ki')
    code, _, errors = cli("report", tmp_path)
    assert (code, "Run the command that wrote it again" in errors) == (2, True)


def test_a_warning_given_as_a_model_loads_stays_with_the_tables(write, tmp_path):
    warns = "from epsball.runtime.messages import warn\nfrom toys import cnn\nwarn('Mind the gap.')"
    (tmp_path / "net.py").write_text(warns)
    study.run(write('[[evaluate]]\nname = "e"\ndata = "stripes"\nmodel = "net.py:cnn"\neps = 0'), tmp_path / "out")
    assert all("Mind the gap." in (tmp_path / "out" / name).read_text() for name in ("report.html", "tables/e.tex"))
