"""Work that was done once is not done again, and work on other inputs is never taken for it."""

import errno
import json
import os

import pandas as pd
import pytest
import torch
import toys

import epsball as eb
from epsball.attacks.attacker import Attacker
from epsball.attacks.edits.backward import with_gradient
from epsball.results import shards
from epsball.results.folder import SCRATCH, locked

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
    "change", ["weights", "code", "order", "backward", "pixels", "label", "eps", "seed", "precision", "own part"]
)
def test_a_changed_input_is_attacked_again(tmp_path, attacked, change):
    class Own(eb.View):
        def __call__(self, images, at):
            return images

    slope = [1.0]
    inner = toys.Wrapped(toys.cnn(), before=lambda x: with_gradient(x, lambda gradient: gradient * slope[0]))
    model = toys.Wrapped(inner, after=lambda z: z[:, list(range(10))])
    (images, labels), attack, options = toys.problem(model, 4), eb.parse_attack("pgd"), {"precision": "fp32"}
    attack = attack + Own() if change == "own part" else attack
    eb.attack(model, images, labels, attack, out=tmp_path, **options)
    earlier = (tmp_path / "summary.json").read_text()
    inner.model[1].bias.data[0] += 1e-6 * (change == "weights")
    model.before = (lambda x: x.clamp(0, 0.999)) if change == "code" else model.before
    model.after = (lambda z: z[:, [1, 0, *range(2, 10)]]) if change == "order" else model.after
    slope[0] = 3.0 if change == "backward" else 1.0
    images[1, 0, 0, 0] = 1 - images[1, 0, 0, 0] if change == "pixels" else images[1, 0, 0, 0]
    labels[1] = (labels[1] + (change == "label")) % 10
    options |= {"eps": {"eps": 0.1}, "seed": {"seed": 1}, "precision": {"precision": "bf16"}}.get(change, {})
    if change != "own part":
        with pytest.raises(eb.EpsballError, match="different job"):
            eb.attack(model, images, labels, attack, out=tmp_path, **options)
        assert (tmp_path / "summary.json").read_text() == earlier
    result = eb.attack(model, images, labels, attack, out=tmp_path, overwrite=True, **options)
    assert attacked == [4, 4]
    assert torch.equal(result.images, eb.attack(model, images, labels, attack, out=tmp_path / "new", **options).images)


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


def test_a_second_run_on_a_folder_is_refused(tmp_path):
    with locked(tmp_path):
        (tmp_path / SCRATCH).mkdir()
        with pytest.raises(eb.EpsballError, match="Another run"):
            eb.attack(toys.cnn(), toys.pictures(2), out=tmp_path)
        assert (tmp_path / SCRATCH).exists()


def short_of_memory(model, most):
    def check(images):
        if len(images) > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return images

    return toys.Wrapped(model, before=check)


def test_running_out_of_memory_lowers_the_batch_size():
    model, images = toys.mixer().double(), toys.pictures(20).double()
    tight = short_of_memory(model, 3)
    result = eb.attack(tight, images, None, "dim")
    torch.testing.assert_close(result.images, eb.attack(model, images, None, "dim").images)
    assert any("Memory ran out" in note for note in result.summary["notes"])
    assert torch.equal(*(eb.evaluate(one, images[:8], eps=0.2).robust for one in (model, tight)))
    torch.testing.assert_close(eb.gradcam(tight, images), eb.gradcam(model, images))
    with pytest.raises(eb.EpsballError, match="Not even one image"):
        eb.attack(short_of_memory(model, 0), images)


def test_training_takes_a_batch_in_pieces_when_memory_is_short():
    model, (images, labels) = toys.mixer().double(), toys.stripes(66)
    options = {"epochs": 1, "batch_size": 16, "validation": 2, "optimiser": "sgd", "eps": 0.01}
    whole, pieces = (
        eb.train(one, images, labels, **options).model.state_dict() for one in (model, short_of_memory(model, 5))
    )
    for first, second in zip(whole.values(), pieces.values(), strict=True):
        torch.testing.assert_close(first, second)
