"""A user's own attacks in an evaluation, and the examples that it keeps."""

import json
import re
from pathlib import Path

import pytest
import torch
import torchattacks
import toys
from safetensors import safe_open

import epsball as eb
from epsball.evaluation.robustness import suites
from epsball.results import adversarial

IMAGES, LABELS = toys.problem(toys.cnn(), 24)
EPS = 2 / 255


@pytest.fixture
def no_suite(monkeypatch):
    monkeypatch.setitem(suites.SUITES, "fast", suites.Suite(lambda *_: None))


def one_step(model, images, labels, eps):
    images.requires_grad_()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    return (images + eps * images.grad.sign()).clamp(0, 1)


def peer(model, images, labels, eps):
    return torchattacks.PGD(model, eps, eps / 4, 20)(images, labels)


def wrong(images):
    return toys.answers(toys.cnn(), images) != LABELS


@pytest.mark.usefixtures("no_suite")
def test_each_attack_gets_all_that_the_suite_left_and_the_report_says_what_it_adds(tmp_path):
    by_one_step = wrong(one_step(toys.cnn(), IMAGES.clone(), LABELS, EPS))
    report = eb.evaluate(toys.cnn(), IMAGES, LABELS, eps=EPS, attacks=[peer, one_step, "fgsm"], out=tmp_path)
    first, second, third = report.stages
    assert [stage["name"] for stage in report.stages] == ["peer", "one_step", "fgsm"]
    assert first["alone"] == first["found"] == (~report.robust).sum() > 0
    assert (second["alone"], second["found"], second["queries"]) == (by_one_step.sum(), 0, len(IMAGES))
    assert abs(third["alone"] - second["alone"]) <= 1
    assert torch.equal(wrong(report.images), ~report.robust)
    assert 'id="own-attacks"' in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("no_suite")
def test_a_function_gets_the_users_own_module_and_leaves_no_trace():
    model, seen = toys.cnn().train(), []

    def spy(given, images, labels, eps):
        seen.append((given is model, given.training, eps))
        return one_step(given, images, labels, eps)

    images = IMAGES.clone()
    eb.evaluate(model, images, LABELS, eps=EPS, attacks=spy, device="cpu")
    assert set(seen) == {(True, False, EPS)}
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.equal(images, IMAGES)


@pytest.mark.usefixtures("no_suite")
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("cheat", [lambda x: 1 - x, lambda x: x * torch.nan, lambda x: x + 2, lambda x: x.mul_(0)])
def test_images_outside_the_budget_never_count_as_they_are(cheat, norm):
    with pytest.warns(eb.EpsballWarning, match="outside the budget"):
        report = eb.evaluate(toys.cnn(), IMAGES, LABELS, eps=1e-5, norm=norm, attacks=lambda _, x, *__: cheat(x))
    assert report.robust.all()
    assert torch.equal(report.images, IMAGES)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda model, images: images, r"\(model, images, labels, eps\) failed with TypeError"),
        (lambda model, images, labels, eps: None, "not NoneType"),
        (lambda model, images, labels, eps: images[:1], "of shape"),
        (lambda model, images, labels, eps: (images * 255).byte(), "torch.uint8"),
    ],
)
def test_a_mistake_in_a_function_does_not_wait_for_the_suite(monkeypatch, function, error):
    monkeypatch.setitem(suites.SUITES, "fast", suites.Suite(lambda *_: pytest.fail("The suite ran.")))
    with pytest.raises(eb.EpsballError, match=error):
        eb.evaluate(toys.cnn(), IMAGES, LABELS, attacks=function)


@pytest.mark.usefixtures("no_suite")
def test_a_function_works_from_a_file_on_the_command_line(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def brighter(model, images, labels, eps):\n    return (images + eps).clamp(0, 1)"
    )
    data = toys.save_arrays(tmp_path / "data.npz", IMAGES, LABELS)
    options = ("--eps", "100/255", "--attack", f"{tmp_path}/mine.py:brighter", "--label-base", 0)
    code, output, _ = cli("evaluate", data, "--model", f"{toys.__file__}:cnn", *options)
    broken = int(wrong((IMAGES + 100 / 255).clamp(0, 1)).sum())
    assert (code, broken > 0) == (0, True)
    assert f"brighter adds {broken} broken images" in output


@pytest.mark.usefixtures("short_suites")
@pytest.mark.parametrize("classes", [2, 3])
def test_substitutions_are_in_the_report(tmp_path, classes):
    eb.evaluate(toys.cnn(classes), IMAGES[:2], eps=1e-5, suite="autoattack", out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert f"With {classes} classes, the DLR loss is replaced by the plain margin" in page
    assert f"try {classes - 1} targets in place of 9" in page


@pytest.mark.usefixtures("short_suites")
def test_the_manuals_lines_score_the_kept_examples_again(tmp_path, monkeypatch):
    monkeypatch.setattr(adversarial, "_VALUES_PER_FILE", 5 * IMAGES[0].numel())
    monkeypatch.chdir(tmp_path)
    labels = LABELS.index_fill(0, torch.tensor([1]), (int(LABELS[1]) + 1) % 10)
    page = (Path(__file__).parents[3] / "docs" / "evaluate.md").read_text()
    lines = next(block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "load_file" in block)
    assert "epsball" not in lines
    assert len([line for line in lines.splitlines() if line]) <= 10
    for _ in range(2):  # the second time from the shards
        eb.evaluate(toys.cnn(), IMAGES, labels, eps="1/255,2/255", out="results", keep_images=False)
        exec(lines, names := {"model": toys.cnn()})
        summary = json.loads(Path("results/summary.json").read_text())
        assert 0 < names["right"] == summary["robust"] < names["count"] == len(IMAGES)
    parts = sorted(Path("results/adversarial").iterdir())
    assert len(parts) > 1
    assert safe_open(parts[0], "pt").metadata() == {"format_version": "1"}
