"""Work that was done once is not done again, and a stored result is served only if it would come out the same."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from torch import nn

import epsball as eb
from epsball.attacks.attacker import Attacker
from epsball.attacks.edits.backward import with_gradient
from epsball.results import shards

IMAGES, LABELS = toys.problem(toys.cnn(), 24)
COLUMNS = ["id", "source", "attack", "target", "prediction", "distance", "queries"]


@pytest.fixture
def attacked(monkeypatch):
    """The number of images in each call of an attack."""
    counts, call = [], Attacker.__call__
    monkeypatch.setattr(
        Attacker, "__call__", lambda self, clean, *rest: counts.append(len(clean)) or call(self, clean, *rest)
    )
    return counts


def named(build, name):
    return eb.load(build(), name=name)


def test_more_targets_and_attacks_add_only_their_own_work(tmp_path, attacked):
    source, first, second = named(toys.mixer, "a"), named(toys.cnn, "b"), named(toys.vit, "c")
    images, labels = toys.problem(source, 10)

    def run(targets, attacks, out=tmp_path, count=10, **options):
        return eb.transfer(source, targets, images[:count], labels[:count], attacks, out=out, **options).rows[COLUMNS]

    run(first, "mim+tr", count=6)
    attacked.clear()
    with pytest.raises(eb.EpsballError, match="differs in: data"):
        run(first, "mim+tr")
    run([first, second], ["mim+tr", "dim"], count=6)
    assert attacked == [6]
    run([first, second], "dim", overwrite=True)
    grown = run([first, second], "dim")
    assert attacked == [6, 10]
    pd.testing.assert_frame_equal(grown, run([first, second], "dim", out=None))


@pytest.mark.parametrize(
    "change", ["weights", "code", "order", "backward", "pixels", "label", "eps", "seed", "precision"]
)
def test_a_changed_input_is_another_job_and_finds_no_stored_work(tmp_path, attacked, change):
    scale = [1.0]
    inner = toys.Wrapped(toys.cnn(), before=lambda x: with_gradient(x, lambda gradient: gradient * scale[0]))
    model = toys.Wrapped(inner, after=lambda z: z[:, list(range(10))])
    images, labels = toys.problem(model, 4)
    options = {"precision": "fp32"}

    def run(folder):
        return eb.attack(model, images, labels, "pgd", out=tmp_path / folder, **options)

    run("old")
    earlier = (tmp_path / "old" / "summary.json").read_text()
    match change:
        case "weights":
            inner.model[1].bias.data[0] += 1e-6
        case "code":
            model.before = lambda x: x.clamp(0, 0.999)
        case "order":
            model.after = lambda z: z[:, [1, 0, *range(2, 10)]]
        case "backward":
            scale[0] = 3.0
        case "pixels":
            images[1, 0, 0, 0] = 1 - images[1, 0, 0, 0]
        case "label":
            labels[1] = (labels[1] + 1) % 10
        case _:
            options[change] = {"eps": 0.1, "seed": 1, "precision": "bf16"}[change]
    with pytest.raises(eb.EpsballError, match="different job"):
        run("old")
    assert (tmp_path / "old" / "summary.json").read_text() == earlier

    # The new job's folder is given the old job's shards in place of its own, as a study's cells share theirs.
    fresh = run("new")
    shutil.rmtree(tmp_path / "new" / "shards")
    shutil.copytree(tmp_path / "old" / "shards", tmp_path / "new" / "shards")
    assert torch.equal(run("new").images, fresh.images)
    assert attacked == [4, 4, 1 if change in ("pixels", "label") else 4]


def test_work_with_a_users_own_part_is_never_stored(tmp_path, attacked):
    class Own(eb.View):
        def __call__(self, images, at):
            return images

    for _ in range(2):
        eb.attack(toys.cnn(), IMAGES[:4], LABELS[:4], eb.parse_attack("fgsm") + Own(), out=tmp_path)
    assert attacked == [4, 4]


def test_an_evaluation_is_replayed_from_its_shards(tmp_path, attacked):
    model = toys.cnn()
    images, labels = toys.problem(model, 12)
    first = eb.evaluate(model, images, labels, eps=[0.002, 0.01], out=tmp_path)
    calls = len(attacked)
    again = eb.evaluate(model, images, labels, eps=[0.002, 0.01], out=tmp_path)
    assert len(attacked) == calls
    assert 0 < first.robust_accuracy < 1
    assert torch.equal(first.images, again.images)
    assert first.stages == again.stages
    pd.testing.assert_frame_equal(first.rows, eb.evaluate(model, images, labels, eps=[0.002, 0.01]).rows)


@pytest.mark.parametrize(
    "damage", [lambda content: content[:100], lambda content: content[:3000] + b"\0" * 50 + content[3050:]]
)
def test_a_damaged_shard_is_made_again(tmp_path, damage):
    model, images = toys.cnn(), toys.pictures(8)
    first = eb.attack(model, images, None, "pgd", out=tmp_path)
    (shard,) = tmp_path.glob("shards/adversarial-*/*.parquet")
    shard.write_bytes(damage(shard.read_bytes()))
    again = eb.attack(model, images, None, "pgd", out=tmp_path)
    assert torch.equal(first.images, again.images)
    assert any("damaged" in note for note in again.summary["notes"])


def test_a_full_disk_loses_nothing(tmp_path, attacked, monkeypatch):
    model, images, write, room = toys.cnn(), toys.pictures(4), shards.write_atomically, [3]

    def until_full(path, content):
        room[0] -= "adversarial" in str(path)
        if room[0] <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, content)

    monkeypatch.setattr(shards, "write_atomically", until_full)
    eb.transfer(model, model, images, attacks="fgsm", out=tmp_path)
    with pytest.raises(eb.EpsballError, match="disk is full"):
        eb.transfer(model, model, images, attacks=["fgsm", "bim", "mim"], out=tmp_path)
    assert len(json.loads((tmp_path / "summary.json").read_text())["cells"]) == 1
    room[0] = 99
    assert len(eb.transfer(model, model, images, attacks=["fgsm", "bim", "mim"], out=tmp_path).cells) == 3
    assert len(attacked) == 4


class Embedded(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.body, head = toys.cnn()[:-1], toys.cnn()[-1]
        self.bias, self.keep = head.bias, keep
        self.embeddings = head.weight.detach().clone()
        self.hidden = [self.embeddings] if keep == "list" else None

    def forward(self, images):
        return self.body(images) @ (self.hidden[0] if self.keep == "list" else self.embeddings).T + self.bias


@pytest.mark.parametrize("keep", ["attribute", "list", "closure"])
@pytest.mark.parametrize("row", [0, 3, 6, 9])
def test_a_change_to_any_tensor_that_a_model_reads_is_seen(tmp_path, keep, row):
    module = Embedded(keep).eval()
    model = (lambda images: module(images)) if keep == "closure" else module

    def run():
        return eb.attack(model, IMAGES, LABELS, "fgsm", eps="2/255", out=tmp_path)

    run()
    module.embeddings[row] += 0.002 * toys.pictures(1, (256,))[0] - 0.001
    with pytest.raises(eb.EpsballError, match="different job"):
        run()


def one_hot_in_numpy(wrong_above):
    """Every such function answers alike for dull images."""
    network = toys.cnn()

    def function(images):
        pixels = images.detach().numpy()
        answers = toys.answers(network, torch.from_numpy(pixels)).numpy()
        return np.eye(10)[(answers + (pixels[:, 0, 0, 0] > wrong_above)) % 10]

    return function


def test_a_function_that_cannot_be_hashed_never_gets_anothers_verdicts(tmp_path):
    source, first, second = toys.cnn(), one_hot_in_numpy(2), one_hot_in_numpy(0.5)
    eb.transfer(source, first, IMAGES, LABELS, "fgsm", out=tmp_path)
    stored, fresh = (eb.transfer(source, [first, second], IMAGES, LABELS, "fgsm", out=out) for out in (tmp_path, None))
    assert stored.cells[1]["images"] == fresh.cells[1]["images"] < 24
    assert stored.rows.prediction.tolist() == fresh.rows.prediction.tolist()


@pytest.mark.parametrize("leave_torch", [lambda x: torch.from_numpy(x.detach().numpy()), lambda x: x * bool(x.sum())])
def test_work_outside_torch_is_kept_only_under_a_named_version(tmp_path, attacked, leave_torch):
    def run(version, folder):
        model = eb.load(toys.Wrapped(toys.cnn(), before=leave_torch), **({"version": version} if version else {}))
        return eb.attack(model, IMAGES, LABELS, "fgsm", out=tmp_path / folder)

    assert "version=" in " ".join(run(None, "a").summary["notes"])
    run(None, "a")
    assert len(attacked) == 2
    run("1", "b"), run("1", "b")
    assert len(attacked) == 3
    with pytest.raises(eb.EpsballError, match="different job"):
        run("2", "b")


@pytest.mark.parametrize("job", ["evaluate", "transfer"])
def test_stored_images_are_scored_again_before_the_rest_is_trusted(tmp_path, job):
    """The version is unchanged, and so are the answers for the fixed probes, whose values are never whole levels."""
    network, shift = toys.cnn(), [False]

    def function(images):
        levels = images.detach().numpy()[:, 0, 0, 1:3] * 255
        is_picture = torch.from_numpy(np.isclose(levels, levels.round(), atol=1e-3).all(1, keepdims=True) & shift[0])
        return torch.where(is_picture, network(images).roll(1, 1), network(images))

    def run(out):
        model = eb.load(function, version="1")
        if job == "evaluate":
            return eb.evaluate(model, IMAGES, LABELS, eps="24/255", out=out).rows
        return eb.transfer(network, model, IMAGES, LABELS, "fgsm", out=out).rows.drop(columns="seconds")

    first = run(tmp_path)
    shift[0] = True
    assert run(tmp_path).equals(run(None))
    assert not run(tmp_path).equals(first)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize(
    "build",
    [
        pytest.param(
            lambda: torch.jit.trace(toys.cnn(), IMAGES[:2]),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"),
        ),
        lambda: torch.ao.quantization.quantize_dynamic(toys.cnn()),
        lambda: eb.load(f"{toys.__file__}:cnn+{toys.__file__}:swin+jpeg"),
        lambda: toys.Wrapped(toys.cnn(), before=lambda images: images + 0.01 * torch.randn_like(images)),
        lambda: toys.Wrapped(toys.cnn(), after=lambda logits: logits.argmax(1)),
    ],
    ids=["scripted", "quantised", "defended ensemble", "random", "labels"],
)
def test_models_of_every_kind_carry_on_without_redoing_work(tmp_path, attacked, build):
    for _ in range(2):
        eb.attack(build(), IMAGES[:3], None, "square(steps=2)", out=tmp_path)
    assert attacked == [3]


def test_overwrite_computes_again_and_carries_on_only_with_its_own_work(tmp_path, attacked):
    stop = [False]

    class Interrupt(eb.View):
        def __call__(self, images, at):
            if stop[0]:
                raise KeyboardInterrupt
            return images

    def run(**options):
        attacks = ["fgsm", eb.parse_attack("fgsm") + Interrupt()]
        return eb.transfer(toys.cnn(), toys.cnn(), IMAGES, LABELS, attacks, out=tmp_path, **options)

    run(), run(overwrite=True), run(overwrite=True)
    assert len(attacked) == 6
    stop[0] = True
    with pytest.raises(KeyboardInterrupt):
        run(overwrite=True)
    stop[0] = False
    run(overwrite=True)
    assert len(attacked) == 6 + 2 + 1


@pytest.mark.slow
def test_an_edit_to_epsballs_own_code_gives_fresh_work(tmp_path):
    package = shutil.copytree(Path(eb.__file__).parent, tmp_path / "src" / "epsball")
    program = (
        "import epsball as eb, toys; "
        "print(eb.attack(toys.cnn(), toys.pictures(8), None, 'fgsm', eps=0.1, out='out').robust_accuracy)"
    )
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(package.parent), str(Path(__file__).parents[1])])}

    def run():
        command = [sys.executable, "-W", "ignore", "-c", program]
        return float(subprocess.check_output(command, cwd=tmp_path, env=variables))

    assert run() == 0
    for path in package.rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace("return gradient.sign()", "return -gradient.sign()"), "utf-8")
    assert run() > 0.5


@pytest.mark.parametrize("change", ["activation", "in training only", "constant"])
def test_other_code_in_forward_is_another_training_job(tmp_path, change):
    class Network(nn.Module):
        def __init__(self, change=None):
            super().__init__()
            torch.manual_seed(0)
            self.layers, self.change = toys.untrained(), change
            self.gain = torch.tensor([2.0 if change == "constant" else 1.0])

        def forward(self, images):
            images = images.tanh() if self.change == "activation" else images.relu()
            return self.layers(images.flip(2) if self.training and self.change == "in training only" else images) * (
                self.gain
            )

    def run(model):
        return eb.train(model, *toys.stripes(30), "fgsm", epochs=1, eps=0.5, out=tmp_path)

    run(Network())
    assert any("Carrying on" in note for note in run(Network()).summary["notes"])
    with pytest.raises(eb.EpsballError, match="different job"):
        run(Network(change))


def test_an_evaluations_work_is_found_again_when_the_pools_are_cut_otherwise(tmp_path, attacked):
    """As they are on another number of GPUs. Here the batch size cuts them."""
    images = toys.pictures(7, (3, 400, 400))
    for batch_size in (1, 7):
        attacked.clear()
        eb.evaluate(toys.plain(), images, eps=0.5, batch_size=batch_size, out=tmp_path)
        assert attacked == ([4, 3] if batch_size == 1 else [])
