"""A figure says no more than it shows."""

import json

import pytest
import torch
import toys

import epsball as eb

IMAGES, LABELS = toys.problem(toys.cnn(), 12)


EPS = 24 / 255  # enough to break every image


GATED = """
import hiding, torch, toys

def constant():
    return toys.Wrapped(toys.cnn(3), after=lambda logits: 1e-3 * logits + torch.tensor([1.0, 0, 0]))

def sound():
    return toys.cnn(3)

def blind():
    return hiding.opaque(toys.cnn(3))
"""


@pytest.mark.usefixtures("short_suites")
@pytest.mark.parametrize(
    ("model", "labelled", "code", "cause"),
    [
        ("sound", True, 0, ""),
        ("constant", True, 1, "without seeing"),
        ("sound", False, 1, "no true labels"),
        ("blind", True, 1, "weak upper bound"),
    ],
)
def test_the_gate_passes_only_what_has_been_shown(cli, tmp_path, model, labelled, code, cause):
    (tmp_path / "nets.py").write_text(GATED)
    images = toys.pictures(15)
    labels = torch.tensor([0] * 9 + [1] * 4 + [2] * 2) if model == "constant" else toys.answers(toys.cnn(3), images)
    data = toys.save_arrays(tmp_path / "data.npz", images, labels if labelled else None)
    options = ("--eps", "1e-5", "--min-robust-accuracy", 0.5, "--json", "--label-base", 0)
    result, output, errors = cli("evaluate", data, "--model", f"{tmp_path}/nets.py:{model}", *options)
    assert json.loads(output)["robust_accuracy"] > 0.5
    assert (result, cause in errors) == (code, True)


@pytest.mark.usefixtures("short_suites")
def test_the_callers_default_dtype_makes_no_difference():
    model = toys.cnn()
    torch.set_default_dtype(torch.float64)
    try:
        assert eb.evaluate(model, IMAGES, LABELS, eps=[0.02, EPS]).robust_accuracy == 0
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_report_names_the_datas_classes(tmp_path):
    images = toys.pictures(9)
    for index, (image, label) in enumerate(zip(images, toys.answers(toys.cnn(3), images), strict=True)):
        toys.save(image, tmp_path / "data" / ("car", "ship", "truck")[label] / f"{index}.png")
    for name in ("car", "ship", "truck"):
        (tmp_path / "data" / name).mkdir(exist_ok=True)
    report = eb.evaluate(toys.cnn(3), tmp_path / "data", eps=0.5, out=tmp_path / "out")
    assert {row["name"] for row in report.summary["classes"]} <= {"car", "ship", "truck"}
    assert {example["label"] for example in report.summary["examples"]} <= {"car", "ship", "truck"}
    assert report.summary["preprocessing"]["Sequential"]["mean"] is None
