"""A shipped file gives its module's results, and opening one runs nothing that came with it."""

import json
import pickle
import zipfile
from pathlib import Path

import onnx
import pytest
import shipping
import torch
import toys
from onnx import helper
from torch import nn

import epsball as eb
from epsball.models.diagnostics import diagnose
from epsball.models.fast.tuning import tune

pytestmark = pytest.mark.usefixtures("short_suites")

IMAGES, LABELS = toys.problem(toys.cnn(), 12)
EPS = 0.004
WRITERS = {
    "new.onnx": shipping.onnx,
    "old.onnx": shipping.old_onnx,
    "fixed.pt2": shipping.exported,
    "any.pt2": lambda *arguments: shipping.exported(*arguments, dynamic=True),
    "traced.pt": shipping.traced,
    "frozen.pt": shipping.frozen,
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gradient(model):
    images = IMAGES[:5].clone().requires_grad_()
    return torch.autograd.grad(model(images).gather(1, LABELS[:5, None]).sum(), images)[0]


def tuned(model):
    with torch.no_grad():
        return tune(diagnose(eb.load(model), IMAGES, "cpu"), "fp32")


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, change(name, content))


@pytest.mark.parametrize("build", [toys.cnn, toys.vit])
@pytest.mark.parametrize("name", WRITERS)
def test_scores_and_gradients_are_the_modules(name, build):
    model = build()
    path = WRITERS[name](model, IMAGES[:2], Path(name))
    with torch.no_grad():
        assert torch.allclose(eb.load(path)(IMAGES[:5]), model(IMAGES[:5]), atol=1e-4)
    assert torch.allclose(gradient(tuned(path)), gradient(model), atol=1e-3)


@pytest.mark.parametrize("name", ["new.onnx", "fixed.pt2", "frozen.pt"])
def test_the_same_images_are_robust(name):
    path = WRITERS[name](toys.cnn(), IMAGES[:1], Path(name))
    expected = eb.evaluate(toys.cnn(), IMAGES, LABELS, eps=EPS)
    report = eb.evaluate(path, IMAGES, LABELS, eps=EPS)
    assert 0 < expected.robust.sum() < len(IMAGES)
    assert torch.equal(report.robust, expected.robust)
    assert not report.warnings


@pytest.mark.parametrize("name", ["new.onnx", "fixed.pt2", "traced.pt"])
def test_a_fixed_batch_of_channels_last_levels_that_ends_in_a_softmax(name):
    def before(levels):
        return levels.permute(0, 3, 1, 2).float().reshape(4, 3, 16, 16) / 255

    model = toys.Wrapped(toys.cnn(), before, lambda logits: logits.softmax(1)).eval()
    levels = (IMAGES[:4] * 255).round().byte().permute(0, 2, 3, 1).contiguous()
    if name == "traced.pt":  # it does not say what it takes, and this one would take floats too
        model.before = lambda levels: before(levels >> 0)[:, :, :, :] + 0 * levels[:, 15, 15, 2].sum()
    path = WRITERS[name](model, levels, Path(name))
    loaded = eb.load(path)
    with torch.no_grad():
        assert torch.allclose(loaded(IMAGES[:7]), toys.cnn()(IMAGES[:7]).softmax(1), atol=1e-4)
    if name != "traced.pt":
        report = eb.evaluate(loaded, IMAGES, LABELS, eps=1 / 255)
        assert report.robust.sum() <= eb.evaluate(toys.cnn(), IMAGES, LABELS, eps=1 / 255).robust.sum()
        assert "weak" not in " ".join(report.summary["doubts"])
        with pytest.raises(eb.EpsballError, match="takes uint8"):
            eb.load(path, mean=0.5)


def test_a_file_that_returns_only_the_class_is_attacked_through_its_twin():
    model = toys.Wrapped(toys.cnn(), after=lambda logits: logits.argmax(1)).eval()
    path = shipping.old_onnx(model, IMAGES[:1], Path("labels.onnx"))
    expected = eb.evaluate(toys.cnn(), IMAGES, LABELS, eps=EPS)
    assert torch.equal(eb.evaluate(path, IMAGES, LABELS, eps=EPS).robust, expected.robust)


def test_files_serve_as_source_and_target_and_a_changed_weight_is_another_job(cli):
    data = toys.save_arrays(Path("data.npz"), IMAGES, LABELS)
    shipping.onnx(toys.cnn(), IMAGES[:1], Path("source.onnx"))
    shipping.exported(toys.cnn(), IMAGES[:1], Path("target.pt2"))
    arguments = ("transfer", data, "--source", "source.onnx", "--target", "target.pt2", "--out", "out", "--json")
    code, output, _ = cli(*arguments)
    assert (code, json.loads(output)["cells"][0]["fooling_rate"]) == (0, 1)
    weights = Path("source.onnx.data")
    weights.write_bytes(b"\1" + weights.read_bytes()[1:])
    assert "different job" in cli(*arguments)[2]


def test_mean_and_std_apply():
    path = shipping.old_onnx(toys.cnn()[1:], IMAGES[:1], Path("bare.onnx"))
    assert torch.allclose(gradient(tuned(eb.load(path, mean=0.5, std=0.25))), gradient(toys.cnn()), atol=1e-3)


@pytest.mark.parametrize(("form", "helpers"), [("QDQ", []), ("QOperator", [toys.cnn()]), ("torch", [toys.cnn()])])
def test_int8_leaves_no_more_standing_than_the_float_models_examples(form, helpers):
    images = toys.pictures(32)
    if form == "torch":
        quantised = shipping.torch_int8(toys.cnn(), images)
    else:
        quantised = shipping.onnx_int8(toys.cnn(), images, Path("int8.onnx"), form)
    model = eb.load(quantised, gradients_from=helpers)
    labels = toys.answers(model, images)
    examples = eb.evaluate(toys.cnn(), images, labels, eps=EPS).images
    report = eb.evaluate(model, images, labels, eps=EPS)
    assert 0 < report.robust.sum() <= (toys.answers(model, examples) == labels).sum()
    assert torch.equal(toys.answers(model, report.images) == labels, report.robust)
    assert not report.summary["doubts"]


def test_without_a_twin_the_operator_is_named_and_the_figure_is_a_weak_bound():
    path = shipping.frozen(shipping.torch_int8(toys.cnn(), IMAGES), IMAGES[:2], Path("int8.pt"))
    report = eb.evaluate(path, IMAGES[:2], LABELS[:2], eps=EPS)
    assert "the operator quantized::" in " ".join(report.warnings)
    assert "weak upper bound" in report.summary["doubts"][-1]


def write_graph(operator, *inputs, domain=""):
    described = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs]
    node = helper.make_node(operator, [name for name, _ in inputs], ["y"], domain=domain)
    graph = helper.make_graph([node], "g", described, [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ours", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), "model.onnx")
    return "model.onnx"


def test_a_file_that_cannot_run_names_its_fault():
    image = ("pixels", [1, 3, 16, 16])
    with pytest.raises(eb.EpsballError, match="Mystery"):
        eb.load(write_graph("Mystery", image, domain="ours"))
    with pytest.raises(eb.EpsballError, match="the inputs 'pixels', 'mask'"):
        eb.load(write_graph("Add", image, ("mask", [1])))
    with pytest.raises(eb.EpsballError, match=r"'words' has the shape \[any, 9\]"):
        eb.load(write_graph("Relu", ("words", ["n", 9])))
    shipping.onnx(toys.cnn(), IMAGES[:1], Path("split.onnx"))
    Path("split.onnx.data").unlink()
    with pytest.raises(eb.EpsballError, match=r"split\.onnx\.data"):
        eb.load("split.onnx")
    with pytest.raises(eb.EpsballError, match="cannot classify an image of shape"):
        eb.attack(shipping.traced(toys.linear(3), toys.pictures(1, (3, 8, 8)), Path("small.pt")), IMAGES)


@pytest.mark.parametrize("name", ["page.onnx", "page.pt2"])
def test_a_web_page_or_a_missing_file_is_named(name):
    with pytest.raises(eb.EpsballError, match=f"no model at {name}"):
        eb.load(name)
    Path(name).write_text("<html>Not found</html>")
    with pytest.raises(eb.EpsballError, match=f"Could not load {name}"):
        eb.load(name)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_pickles_and_text_in_an_exported_file_never_run():
    path = shipping.exported(toys.cnn(), IMAGES[:2], Path("model.pt2"), dynamic=True)
    code = "__import__('pathlib').Path('ran').touch()"

    def with_code(name, content):
        if name.endswith("sample_inputs/model.pt"):
            return pickle.dumps(Touches())
        content = content.replace(b'"guards_code": [', f'"guards_code": ["{code}"], "rest": ['.encode())
        return content.replace(b'"expr_str": "', f'"expr_str": "{code} or '.encode())

    rewrite(path, with_code)
    assert eb.attack(path, IMAGES, LABELS, "fgsm").success.any()
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (b'"use_pickle": false', b'"use_pickle": true', "pickled object"),
        (b"torch.ops.aten.relu.default", b"torch.serialization.load", "calls torch.serialization.load"),
        (b"torch.ops.aten.relu.default", b"torch.ops.aten.from_file.default", "from_file"),
    ],
)
def test_an_exported_file_that_needs_more_is_refused(before, after, words):
    path = shipping.exported(toys.cnn(), IMAGES[:2], Path("model.pt2"))
    rewrite(path, lambda name, content: content.replace(before, after) if name.endswith(".json") else content)
    with pytest.raises(eb.EpsballError, match=f"could run code.*{words}.*trust=True"):
        eb.load(path)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = toys.cnn()

    def forward(self, images):
        return torch.cond(images.mean() > -1, lambda one: self.net(one), lambda one: -self.net(one), (images,))


def test_a_trusted_file_is_opened_by_torch():
    path = shipping.exported(Branching().eval(), IMAGES[:1], Path("model.pt2"))
    with pytest.raises(eb.EpsballError, match="higher_order"):
        eb.load(path)
    assert torch.equal(toys.answers(eb.load(path, trust=True), IMAGES), LABELS)


def test_torchscript_that_writes_files_is_refused():
    path = shipping.traced(toys.cnn(), IMAGES[:1], Path("model.pt"))
    rewrite(
        path,
        lambda name, text: (
            text.replace(b"return", b"torch.save(1, 'ran')\n    return") if name.endswith(".py") else text
        ),
    )
    with pytest.raises(eb.EpsballError, match="calls save"):
        eb.load(path)
