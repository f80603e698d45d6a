"""A verdict is what the user's model answers for that image alone, and a figure says no more than it shows."""

import copy
import json
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import timm
import torch
import toys
from torch import nn
from torch.utils.checkpoint import checkpoint

import epsball as eb
from epsball import parts

IMAGES, LABELS = toys.problem(toys.cnn(), 12)
EPS = 24 / 255  # enough to break every image


def spoilt(value, columns, clean=IMAGES):
    """A model whose scores are spoilt for anything but the clean images."""
    network = toys.cnn()

    def function(images):
        is_perturbed = (images[:, None] != clean).flatten(2).any(2).all(1)
        return network(images).masked_fill(is_perturbed[:, None] & torch.isin(torch.arange(10), columns), value)

    return function


NOT_FINITE = [(torch.nan, [3]), (torch.nan, LABELS), (torch.inf, LABELS), (-torch.inf, range(10))]


@pytest.mark.parametrize(("value", "columns"), NOT_FINITE)
@pytest.mark.parametrize("suite", ["fast", "autoattack"])
def test_no_finite_answer_is_no_right_answer(value, columns, suite):
    model = spoilt(value, torch.as_tensor(columns), IMAGES[:3])
    report = eb.evaluate(model, IMAGES[:3], LABELS[:3], eps=1e-4, suite=suite)
    assert (report.clean_accuracy, report.robust_accuracy, report.summary["no_answer"]) == (1, 0, 3)
    assert any("no answer" in text and "3 images" in text for text in report.warnings)


def test_no_finite_answer_is_counted_in_transfer_and_never_hits_a_target(tmp_path):
    result = eb.transfer(toys.cnn(), spoilt(torch.nan, torch.tensor(3)), IMAGES, LABELS, "fgsm", aim=3, out=tmp_path)
    (cell,) = result.cells
    assert (cell["targeted"]["hit"], cell["fooled"], cell["no_answer"]) == (0, 12, 12)
    assert any("no answer" in text for text in result.warnings)


@pytest.mark.parametrize("labels", [LABELS, None])
@pytest.mark.parametrize("is_random", [False, True])
def test_a_clean_image_without_an_answer_is_wrong(labels, is_random):
    noise = (lambda logits: logits + 0.01 * torch.randn_like(logits)) if is_random else (lambda logits: logits)
    model = toys.Wrapped(spoilt(torch.nan, LABELS, IMAGES[1:9]), after=noise)
    for result in (eb.evaluate(model, IMAGES, labels, eps=0), eb.attack(model, IMAGES, labels, eps=0)):
        assert result.clean_accuracy == pytest.approx(8 / 12)


def test_a_tie_that_the_model_breaks_wrongly_is_a_success():
    """Its scores are clipped to zero for perturbed images, where argmax gives class 0."""
    model = spoilt(0, torch.arange(10), IMAGES[:2])
    assert LABELS[:2].all()
    assert eb.evaluate(model, IMAGES[:2], LABELS[:2], eps=1e-4).robust_accuracy == 0


LABEL_ONLY = {
    "argmax": lambda logits: logits.argmax(1),
    "as floats": lambda logits: logits.softmax(1).max(1).indices.float(),
    "one-hot": lambda logits: nn.functional.one_hot(logits.argmax(1), 10),
    "list": lambda logits: logits.argmax(1).tolist(),
    "numpy": lambda logits: logits.detach().numpy().argmax(1),
}


@pytest.mark.parametrize("form", LABEL_ONLY)
def test_a_model_that_returns_labels_is_known_for_one(form):
    model = toys.Wrapped(toys.cnn(), after=LABEL_ONLY[form])
    cells = eb.transfer(toys.mixer(), [model, toys.cnn()], IMAGES, LABELS, "fgsm", eps=EPS).cells
    assert (cells[0]["images"], cells[0]["fooled"]) == (12, cells[1]["fooled"])
    report = eb.evaluate(model, IMAGES[:2], LABELS[:2], eps=0.5 if form == "numpy" else EPS)
    assert "only labels" in report.warnings[0]
    assert (report.clean_accuracy, report.robust_accuracy) == (1, 0)
    assert ("weak" in " ".join(report.summary["doubts"])) == (form == "numpy")


def test_probabilities_that_are_changed_in_place_decide_the_verdict():
    model = toys.Wrapped(toys.cnn(), after=lambda logits: (p := logits.softmax(1)).copy_(p.roll(1, 1)))
    assert eb.attack(model, IMAGES, (LABELS + 1) % 10, "square", eps=0).clean_accuracy == 1


GATED = """
import torch, toys

def constant():
    return toys.Wrapped(toys.cnn(3), after=lambda logits: 1e-3 * logits + torch.tensor([1.0, 0, 0]))

def sound():
    return toys.cnn(3)

def blind():
    return toys.Wrapped(toys.cnn(3), after=torch.Tensor.detach)
"""


@pytest.mark.parametrize(
    ("model", "labelled", "code", "cause"),
    [
        ("sound", True, 0, ""),
        ("constant", True, 1, "without seeing"),
        ("sound", False, 1, "no true labels"),
        ("blind", True, 1, "weak upper bound"),
    ],
)
def test_the_gate_passes_only_what_has_been_shown(cli, tmp_path, monkeypatch, model, labelled, code, cause):
    from epsball.attacks import catalogue

    for name, search in {"square": parts.Square(2), "nes": parts.Nes(1, pairs=1)}.items():
        monkeypatch.setitem(catalogue.BASES, name, catalogue.Base("", eb.Attack(search)))
    (tmp_path / "nets.py").write_text(GATED)
    images = toys.pictures(15)
    labels = torch.tensor([0] * 9 + [1] * 4 + [2] * 2) if model == "constant" else toys.answers(toys.cnn(3), images)
    data = toys.save_arrays(tmp_path / "data.npz", images, labels if labelled else None)
    options = ("--eps", "1e-5", "--min-robust-accuracy", 0.5, "--json", "--label-base", 0)
    result, output, errors = cli("evaluate", data, "--model", f"{tmp_path}/nets.py:{model}", *options)
    assert json.loads(output)["robust_accuracy"] > 0.5
    assert (result, cause in errors) == (code, True)


def batch_dependent(kind):
    """The model, and the module whose state must not change."""
    network = toys.cnn()
    if kind == "no running statistics":
        network[2] = nn.BatchNorm2d(8, track_running_stats=False)
    elif kind == "dynamic int8":
        network = torch.ao.quantization.quantize_dynamic(network)
    elif kind == "function around train mode":
        return (lambda images: network(images)), network.train()
    elif kind == "unregistered module in train mode":
        return toys.Wrapped(lambda images: network(images)), network.train()
    elif kind == "scaled by the batch's maximum":
        return toys.Wrapped(network, before=lambda images: images / images.mean((1, 2, 3)).max() / 2), network
    return network, network


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    "kind",
    [
        "no running statistics",
        "dynamic int8",
        "function around train mode",
        "unregistered module in train mode",
        "scaled by the batch's maximum",
    ],
)
def test_verdicts_hold_for_each_image_alone(kind):
    def alone(images):
        twin = batch_dependent(kind)[0]
        return torch.cat([toys.answers(twin, image[None]) for image in images])

    (model, network), images = batch_dependent(kind), IMAGES * torch.linspace(0.3, 1, 12).view(-1, 1, 1, 1)
    before, labels = copy.deepcopy(dict(network.named_buffers())), alone(images)
    result = eb.attack(model, images, labels, "square(steps=30)", eps=0.03)
    assert any("depends on the batch" in text for text in result.warnings)
    assert result.clean_accuracy == 1
    assert result.success.any()
    assert torch.equal(result.success, alone(result.images) != labels)
    torch.testing.assert_close(dict(network.named_buffers()), before, rtol=0, atol=0)


def test_standardised_weights_are_not_taken_for_batch_statistics():
    network = toys.cnn()
    network[1] = toys.randomised(timm.layers.StdConv2d(3, 8, 3))
    assert not eb.attack(network, IMAGES, None, "fgsm").warnings


def test_the_callers_default_dtype_makes_no_difference():
    model = toys.cnn()
    torch.set_default_dtype(torch.float64)
    try:
        assert eb.evaluate(model, IMAGES, LABELS, eps=[0.02, EPS]).robust_accuracy == 0
    finally:
        torch.set_default_dtype(torch.float32)


def test_different_images_get_different_draws():
    def start(images):
        return eb.attack(toys.cnn(), images, None, "pgd", steps=1, step_size=1e-9).images - images

    first, second = (IMAGES / 2 + 0.25).split(6)
    assert torch.equal(start(first), start(first))
    assert torch.corrcoef(torch.stack([start(first).flatten(), start(second).flatten()]))[0, 1].abs() < 0.1
    twins = start(first[:1].expand(2, -1, -1, -1))
    assert not torch.allclose(twins[0], twins[1])


@pytest.mark.parametrize("build", [toys.resnet, toys.vit, lambda: eb.load(toys.Homemade(), blocks="body")])
@pytest.mark.parametrize("where", ["inputs", "branches", "results"])
def test_an_edit_runs_at_every_place_in_a_block(build, where):
    @dataclass(frozen=True)
    class Halve(eb.Edit):
        def applied(self, surrogate, at):
            return surrogate.blocks.editing(where, lambda values, site: values / 2)

    model = build()
    plain, edited = (eb.attack(model, IMAGES, None, one).images for one in ("fgsm", eb.parse_attack("fgsm") + Halve()))
    assert not torch.equal(plain, edited)


def test_an_edit_of_blocks_that_never_run_is_an_error():
    model = toys.Homemade()
    model.spare = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(eb.EpsballError, match="never reaches"):
        eb.attack(eb.load(model, blocks="spare"), IMAGES, None, "fgsm+ma")


def test_models_with_their_classes_in_different_orders_are_not_compared():
    first, second = (eb.load(toys.cnn(3), class_names=names) for names in (["a", "b", "c"], ["A", "C", "B"]))
    with pytest.raises(eb.EpsballError, match=r"same order.*'b' as class 1 and 2"):
        eb.transfer(toys.cnn(3), [first, second], IMAGES, attacks="fgsm")
    with pytest.raises(eb.EpsballError, match="same order"):
        eb.attack([first, second], IMAGES, attack="fgsm")


def test_a_row_of_auto_says_what_ran():
    cells = eb.transfer([[toys.cnn(), toys.mixer()], toys.vit()], toys.cnn(), IMAGES[:2], passes=10).cells
    assert [cell["attack"] for cell in cells] == ["auto (ran as mim)", "auto"]


@pytest.mark.parametrize(
    "options",
    [
        {"attack": "pgd", "norm": "l2", "eps": 1e20},
        {"attack": "pgd", "norm": "l2", "eps": 1, "step_size": 1e30},
        {"attack": "bim+mi(decay=10000000)", "norm": "l2", "eps": 1},
    ],
)
def test_sizes_that_would_overflow_are_refused(options):
    with pytest.raises(eb.EpsballError):
        eb.attack(toys.cnn(), IMAGES, LABELS, **options)


@pytest.mark.parametrize("attack", ["pgd", "apgd", "square(steps=50)"])
def test_the_largest_l2_budget_fools_everything(attack):
    assert eb.attack(toys.cnn(), IMAGES, LABELS, attack, norm="l2", eps=1e4).fooling_rate == 1


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("attack", ["fgsm", "fgsm+ma+sgm"])
def test_checkpointing_changes_nothing(reentrant, attack):
    class Checkpointed(toys.Wrapped):
        def forward(self, images):
            return checkpoint(self.model, images, use_reentrant=reentrant)

    model = Checkpointed(toys.resnet()).train()
    results = [eb.attack(one, IMAGES, None, attack).images for one in (model, toys.resnet())]
    assert torch.equal(*results)
    assert eb.load(model).fingerprint() == eb.load(toys.resnet()).fingerprint()
    assert all(parameter.grad is None for parameter in model.parameters())


@contextmanager
def broken(monkeypatch, part):
    from epsball.models.fast import onednn

    class Renamed:
        def __getattr__(self, name):
            if name == part:
                raise AttributeError(name)
            return getattr(torch.ops.mkldnn, name)

    def fail(*arguments):
        raise RuntimeError("an operator has changed")

    if part == "backward":
        monkeypatch.setattr(onednn.Convolution, "backward", fail)
    else:
        monkeypatch.setattr(onednn, "_onednn", Renamed())
    yield


@pytest.mark.parametrize("part", ["backward", "_linear_pointwise", "_reorder_convolution_weight"])
def test_a_failure_of_the_tuned_path_falls_back_to_the_plain_model(monkeypatch, part):
    expected = eb.attack(toys.cnn(), IMAGES, LABELS, "fgsm", precision="fp32").images
    with broken(monkeypatch, part):
        result = eb.attack(toys.cnn(), IMAGES, LABELS, "fgsm", precision="fp32")
    assert (result.images != expected).float().mean() < 1e-3
    assert not result.warnings


def test_any_other_backward_error_is_shown():
    model = toys.Wrapped(toys.cnn(), before=lambda images: images.exp().sub_(1))
    with pytest.raises(eb.EpsballError, match=r"backward pass.*inplace"):
        eb.evaluate(model, IMAGES[:1], eps=0.5)


@pytest.mark.parametrize("fails_in", ["state", "model"])
def test_the_pool_shrinks_when_its_state_does_not_fit(fails_in):
    held = [0]

    @dataclass(frozen=True)
    class Hungry(parts.Apgd):
        def init(self, problem):
            held[0] = len(problem.clean)
            if fails_in == "state" and held[0] > 4:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().init(problem)

    def beside_the_state(images):
        if held[0] > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return images

    model, images = toys.cnn().double(), IMAGES.double()
    result = eb.attack(toys.Wrapped(model, beside_the_state), images, LABELS, eb.Attack(Hungry(5)), batch_size=1)
    torch.testing.assert_close(result.images, eb.attack(model, images, LABELS, "apgd(steps=5)").images)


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
