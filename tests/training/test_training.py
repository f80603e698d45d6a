"""Training: recipes, the loop, its checks and its files."""

import gc
import json
import math
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import toys
from safetensors.torch import load_file
from torch.nn import functional as F

import epsball as eb
from epsball import parts
from epsball.training import loop, recipes, validation
from epsball.training.images import augmented
from epsball.training.losses import Batch, Generalised, Mart, Trades, kl_divergence
from epsball.training.searches import KurakinBim

UNTRAINED = f"{toys.__file__}:untrained"


@pytest.fixture(autouse=True)
def short_square(monkeypatch):
    """Every run ends in an evaluation, whose 5,000 steps of Square are tested elsewhere."""
    from epsball.attacks import catalogue

    monkeypatch.setitem(catalogue.BASES, "square", catalogue.Base("", eb.Attack(parts.Square(steps=10))))


def train(recipe=recipes.DEFAULT, model=UNTRAINED, count=160, **options):
    defaults = {"eps": "8/255", "epochs": 2, "steps": 2, "batch_size": 32, "validation": 16}
    return eb.train(model, *toys.stripes(count), recipe, **defaults | options)


def write_folders(folder, count=60):
    for index, (image, label) in enumerate(zip(*toys.stripes(count), strict=True)):
        toys.save(image, folder / ("ant", "bee", "cat")[label] / f"{index}.png")
    return folder


@pytest.mark.parametrize("recipe", [*recipes.METHODS, *recipes.SEQUENCES, "trades+awp", recipes.DEFAULT])
def test_every_recipe_learns(recipe):
    options = {"generated": eb.dataset(*toys.stripes(80, seed=2))} if "ddpm" in recipe else {}
    if recipe == "transferred":
        options["source"] = toys.cnn(3)
    model = train("clean", epochs=4).model if recipe == "ddpm" else UNTRAINED
    result = train(recipe, model, epochs=6, learning_rate=0.01, **options)
    assert result.clean_accuracy > 0.8
    assert ("generated_accuracy" in result.summary) == ("ddpm" in recipe)


def test_adversarial_training_drops_a_brittle_feature_that_clean_training_uses():
    images, labels = toys.stripes(600, contrast=0.12)
    images += (F.one_hot(labels, 3) * 0.03 - 0.01).view(-1, 3, 1, 1)  # a tint that eps can reverse
    options = {"eps": "12/255", "epochs": 5, "batch_size": 32, "optimiser": "adamw", "learning_rate": 0.003}
    clean, robust = (
        eb.train(toys.linear(3, (3, 16, 16)), images, labels, name, **options) for name in ("clean", "pgd")
    )
    assert robust.robust_accuracy > clean.robust_accuracy + 0.2


def test_trades_is_finite_on_extreme_logits():
    clean = torch.tensor([[200.0, -200, 0]], requires_grad=True)
    adversarial = torch.zeros(1, 3, requires_grad=True)
    assert kl_divergence(clean, adversarial).item() == pytest.approx(math.log(3))
    for loss in (Trades(), Mart(), Generalised()):
        value = loss(lambda logits: logits, Batch(clean, adversarial, torch.tensor([1]), 0, 1))
        value = torch.dot(*value) if isinstance(value, tuple) else value
        assert all(
            slope.isfinite().all() for slope in torch.autograd.grad(value, (clean, adversarial), materialize_grads=True)
        )


def test_losses_follow_their_papers():
    clean, adversarial = toys.pictures(2, (5, 4)) * 6
    labels = torch.tensor([0, 1, 2, 3, 0])
    batch, p, q = Batch(clean, adversarial.requires_grad_(), labels, 0, 1), clean.softmax(1), adversarial.softmax(1)
    divergence, own = (p * (p / q).log()).sum(1), F.one_hot(labels, 4).bool()
    assert Trades()(lambda z: z, batch).mean().item() == pytest.approx((-p[own].log() + 6 * divergence).mean().item())
    mart = -q[own].log() - (1 - q.masked_fill(own, 0).amax(1)).log() + 5 * divergence * (1 - p[own])
    assert Mart()(lambda z: z, batch).mean().item() == pytest.approx(mart.mean().item())
    ours, theirs = (
        torch.autograd.grad(value, adversarial)[0]
        for value in (torch.dot(*Generalised(0.5)(lambda z: z, batch)), -q[own].sqrt().sum())
    )
    torch.testing.assert_close(ours / ours.norm(), theirs / theirs.norm())


@pytest.mark.parametrize(("levels", "steps"), [(2, 2), (8, 10), (16, 20), (32, 36)])
def test_kurakins_rule(levels, steps):
    search = KurakinBim().suited_to(eb.core.threats.Linf(levels / 255))
    assert (search.steps, search.step_size) == (steps, 1 / 255)


def batches_of(recipe, **options):
    with mock.patch.object(loop.Learner, "__call__", autospec=True, side_effect=loop.Learner.__call__) as spy:
        train(recipe, toys.randomised(toys.untrained()), **options)
    return [call.args[3] for call in spy.call_args_list]


@pytest.mark.parametrize(
    ("recipe", "reach"), [("fgsm", 1), ("bim(steps=10)", 1), ("pgd", 1), ("fast-fgsm", 1), ("n-fgsm", 3)]
)
def test_each_attack_uses_its_whole_budget(recipe, reach):
    last = batches_of(recipe)[-1]
    assert (last.adversarial - last.clean).abs().max() == pytest.approx(reach * 8 / 255, rel=0.01)


def test_n_fgsm_starts_from_a_valid_image():
    seen = []

    def record(images):
        seen.append(images.detach().clone())
        return images

    model = toys.Wrapped(toys.linear(3, (3, 16, 16)), before=record)
    eb.train(model, toys.pictures(20).round(), torch.arange(20) % 3, "n-fgsm", eps=0.25, epochs=1, batch_size=8)
    assert [float(bound) for bound in torch.cat(seen).aminmax()] == [0, 1]


def test_generated_images_that_the_model_cannot_label_are_left_out():
    def nan_if_white(images):
        return images.masked_fill((images == 1).flatten(1).all(1).view(-1, 1, 1, 1), torch.nan)

    images, labels = toys.stripes(40, seed=2)
    images[2::4] = 1
    model = toys.Wrapped(toys.linear(3, (3, 16, 16)), before=nan_if_white)
    with pytest.warns(eb.EpsballWarning, match="NaN for .* generated images"):
        result = train("ddpm", model, count=40, eps=0.5, epochs=1, generated=eb.dataset(images, labels))
    assert math.isfinite(result.history[0]["loss"])


def test_stochastic_training_leaves_a_share_of_batches_or_epochs_clean():
    def left_clean(recipe):
        batches = batches_of(recipe, epochs=16, count=144, batch_size=8, steps=1)
        return torch.tensor([torch.equal(batch.clean, batch.adversarial) for batch in batches]).view(16, 16).float()

    by_batch, by_epoch = left_clean("stochastic"), left_clean("stochastic-epoch(clean=0.5)")
    assert by_batch.mean() == pytest.approx(0.15, abs=0.06)
    assert by_batch.mean(1).max() < 1
    assert set(by_epoch.mean(1).tolist()) == {0, 1}


def test_perturbing_once_shows_the_same_images_in_every_epoch():
    def sums(recipe):
        batches = batches_of(recipe, count=144)
        return torch.cat([batch.adversarial.sum((1, 2, 3)) for batch in batches]).view(2, -1).sort().values

    once, fresh = sums("fgsm-once"), sums("fgsm")
    assert torch.equal(once[0], once[1])
    assert not torch.equal(fresh[0], fresh[1])
    assert (once[0] - fresh[0]).abs().mean() < (once[0] - sums("clean")[0]).abs().mean()


def test_each_batch_has_its_share_of_generated_images_and_no_held_out_one():
    white = eb.dataset(torch.ones(20, 3, 16, 16), torch.zeros(20))
    batches = batches_of("pgd", generated=white, generated_share=0.25, augment="none", epochs=15)
    assert {int((batch.clean.amin((1, 2, 3)) == 1).sum()) for batch in batches} == {8}
    assert len(torch.cat([batch.clean for batch in batches]).unique(dim=0)) == 160 - 16 + 1


def test_the_test_set_has_no_say_in_the_weights():
    first, second = (train(test=eb.dataset(*toys.stripes(20, seed=seed)), seed=3) for seed in (5, 6))
    assert first.model.fingerprint() == second.model.fingerprint()
    assert first.summary["images"] == 20


def test_a_collapse_is_named_and_the_epoch_before_it_is_kept(tmp_path):
    weights, scores = [], iter([0.35, 0.41, 0.43, 0.01, 0.0])

    def multi_step(surrogate, *_):
        weights.append(surrogate.classifier.model.fingerprint())
        return 0.9, next(scores)

    with (
        mock.patch.object(validation, "clean_and_multi_step_accuracy", multi_step),
        mock.patch.object(validation, "accuracy", side_effect=lambda *_: 0.5 + len(weights) / 10),
        pytest.warns(eb.EpsballWarning, match="collapsed at epoch 4.*catastrophic"),
    ):
        result = train("fast-fgsm", epochs=5, out=tmp_path)
    assert result.summary["kept_epoch"] == 3
    assert result.model.fingerprint() == eb.load(tmp_path).fingerprint() == weights[2]
    assert eb.load(tmp_path, weights=tmp_path / "last.safetensors").fingerprint() == weights[4]


def test_label_leaking_is_named():
    with (
        mock.patch.object(validation, "accuracy", return_value=1),
        pytest.warns(eb.EpsballWarning, match="label leaking"),
    ):
        eb.train(UNTRAINED, toys.pictures(60), torch.arange(60) % 3, "fgsm", epochs=1, validation=20)


def test_awp_and_averaging_change_the_result_and_the_users_model_is_left_alone():
    model = toys.cnn(3).train()
    before = eb.load(model).fingerprint()
    results = [
        train("pgd", model),
        train("pgd+awp", model),
        train("pgd", model, averaging=0),
        train("pgd+awp(gamma=0)", model),
    ]
    hashes = [result.model.fingerprint() for result in results]
    assert len(set(hashes[:3])) == 3
    assert hashes[3] == hashes[0]
    assert eb.load(model).fingerprint() == before
    assert model.training


def test_augmentation_mirrors_and_shifts():
    images, rng = toys.pictures(1).expand(400, -1, -1, -1), eb.Rng.seeded(0, torch.arange(400))
    flipped = augmented(images, "flip", rng)
    assert 160 < (flipped == images.flip(3)).flatten(1).all(1).sum() < 240
    padded = F.pad(torch.cat([images[:1], images[:1].flip(3)]), (2, 2, 2, 2), "reflect")
    crops = torch.cat([padded[..., top : top + 16, left : left + 16] for top in range(5) for left in range(5)])
    assert torch.equal(augmented(images, "crop", rng).unique(dim=0), crops.unique(dim=0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vgg11_bn", "resnet18", "wide_resnet50_2", "vit_b_16", "swin_t", "convnext_tiny"])
def test_the_papers_architectures_take_real_steps(name):
    gc.collect()  # the last case's traceback and mock hold gigabytes in a cycle
    model = eb.load(f"torchvision:{name}", pretrained=False, size=224 if name == "vit_b_16" else 32)
    with mock.patch("epsball.api.training.before_and_after", side_effect=KeyboardInterrupt) as end:  # noqa: SIM117
        with (
            mock.patch.object(validation, "clean_and_multi_step_accuracy", return_value=(0, 0)),
            pytest.raises(KeyboardInterrupt),
        ):
            train(
                "fast-fgsm",
                model,
                count=7,
                epochs=1,
                batch_size=3,
                validation=1,
                optimiser="adamw",
                learning_rate=1e-5,
                averaging=0,
            )
    trainer = end.call_args.args[0]
    before, after = (trainer.weights[when] for when in ("before", "last"))
    first = next(key for key, value in before.items() if value.ndim == 4)
    assert not torch.equal(before[first], after[first])
    assert all(value.isfinite().all() for value in after.values())
    assert trainer.model_with("last")(toys.pictures(1)).shape == (1, 3)


@pytest.mark.parametrize("name", ["cifar-resnet18", "cifar-wrn-10-1", "cifar-mixer"])
def test_built_in_architectures_train_and_load_again(name, tmp_path):
    result = train(model=name, count=12, epochs=1, batch_size=4, validation=2, optimiser="adamw", eps=0.5, out=tmp_path)
    images = toys.pictures(2)
    assert result.summary["plan"]["learning_rate"] == 2e-3  # the rate for fresh weights
    assert torch.equal(eb.load(tmp_path)(images), result.model(images))


def test_the_output_folder_works_as_a_model_everywhere(cli, tmp_path):
    write_folders(tmp_path / "data" / "train", 120)
    write_folders(tmp_path / "data" / "test", 12)
    arguments = ("--size", "24", "--mean", "0.1", "--std", "0.9", "--epochs", "6", "--batch-size", "16", "--json")
    code, output, _ = cli(
        "train", tmp_path / "data", "--model", f"{toys.__file__}:cnn", "--out", tmp_path / "m", *arguments
    )
    summary, model = json.loads(output), eb.load(tmp_path / "m")
    assert (code, summary["images"], summary["training_images"]) == (0, 12, 108)
    assert (model.class_names, model.preprocessing.size, model.size) == (("ant", "bee", "cat"), (16, 16), (24, 24))
    assert model.std.item() == pytest.approx(0.9)
    assert 'id="before-after"' in (tmp_path / "m" / "report.html").read_text()
    again = json.loads(cli("evaluate", tmp_path / "data", "--model", tmp_path / "m", "--json")[1])
    assert (again["clean_accuracy"], again["robust_accuracy"]) == (
        summary["clean_accuracy"],
        summary["robust_accuracy"],
    )
    assert cli("train", tmp_path / "data", "--model", tmp_path / "m", "--out", tmp_path / "m", "--overwrite")[0] == 2
    assert cli("train", tmp_path / "data", "--model", UNTRAINED, "--out", tmp_path / "m")[0] == 2
    assert eb.load(tmp_path / "m").fingerprint() == model.fingerprint()


def test_a_rerun_carries_on_only_if_it_is_the_same_job(tmp_path):
    data = write_folders(tmp_path / "data")
    options = {"epochs": 1, "eps": 0.5, "out": data / "eps=0.5"}
    first = eb.train(UNTRAINED, data, **options).model
    assert eb.train(UNTRAINED, data, **options).model.fingerprint() == first.fingerprint()
    smooth = toys.untrained()
    smooth[3] = torch.nn.SiLU()
    for other in (eb.load(UNTRAINED, std=0.5), smooth):
        with pytest.raises(eb.EpsballError, match="different job"):
            eb.train(other, data, **options)
    assert eb.load(str(data / "eps=0.5")).fingerprint() == first.fingerprint()


def test_other_classes_of_the_same_number_get_their_own_names(tmp_path):
    model = eb.load(toys.cnn(3), class_names=["x", "y", "z"])
    assert eb.train(model, write_folders(tmp_path), epochs=1, eps=0.5).model.class_names == ("ant", "bee", "cat")


def test_a_model_that_rounds_its_input_is_still_attacked_in_training():
    rounding = toys.Wrapped(toys.cnn(), before=lambda images: (images * 255).round() / 255)
    with mock.patch.object(loop.Learner, "__call__", autospec=True, side_effect=loop.Learner.__call__) as spy:
        train("clean(epochs=1),fgsm", rounding)
    last = spy.call_args.args[3]
    assert (last.adversarial != last.clean).float().mean() > 0.9


def test_a_module_from_memory_loads_with_the_folder_as_weights(tmp_path):
    result = train(model=toys.cnn(), out=tmp_path)
    with pytest.raises(eb.EpsballError, match="folder as weights"):
        eb.load(tmp_path)
    assert eb.load(toys.cnn(), weights=tmp_path).fingerprint() == result.model.fingerprint()


@pytest.mark.parametrize("stop", [1, 2, 3, 5])
@pytest.mark.parametrize("recipe", ["fgsm-once,stochastic", "trades(epochs=3)+awp,n-fgsm(epochs=3)"])
def test_resuming_after_any_epoch_gives_the_same_weights(tmp_path, recipe, stop):
    from epsball.training import checkpoints

    save = checkpoints.save

    def save_and_stop(trainer, folder):
        save(trainer, folder)
        if len(trainer.history) == stop:
            raise KeyboardInterrupt

    with mock.patch.object(checkpoints, "save", save_and_stop), pytest.raises(KeyboardInterrupt):
        train(recipe, out=tmp_path, device="cpu")
    resumed = train(recipe, out=tmp_path, device="cpu")
    assert f"Carrying on after epoch {stop}." in resumed.summary["notes"]
    assert resumed.model.fingerprint() == train(recipe, device="cpu").model.fingerprint()


def test_a_killed_run_resumes_to_the_same_weights(cli, tmp_path):
    common = ["train", write_folders(tmp_path / "data"), "--model", UNTRAINED, "--epochs", "25", "--batch-size", "8"]
    common += ["--device", "cpu", "--out"]
    with subprocess.Popen([sys.executable, "-m", "epsball", *common, tmp_path / "killed"]) as process:
        while process.poll() is None and not (tmp_path / "killed" / "resume.pt").exists():
            time.sleep(0.01)
        time.sleep(0.2)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Carrying on after epoch" in cli(*common, tmp_path / "killed")[2]
    assert cli(*common, tmp_path / "whole")[0] == 0
    for name in ("best.safetensors", "last.safetensors"):
        torch.testing.assert_close(*(load_file(tmp_path / run / name) for run in ("killed", "whole")), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"recipe": "trade"}, "Did you mean 'trades'"),
        ({"recipe": "trades+gce"}, "own loss"),
        ({"recipe": "pgd(step=3)"}, "Did you mean 'steps'"),
        ({"recipe": "fgsm-ddpm"}, "--generated"),
        ({"recipe": "transferred"}, "--source"),
        ({"eps": 8}, "8/255"),
        ({"epochs": 0}, "at least 1 epoch"),
        ({"validation": 500}, "Cannot hold out"),
        ({"optimiser": "sgd", "learning_rate": 1e20}, "--learning-rate"),
    ],
)
def test_mistakes_name_the_cure(options, cure):
    with pytest.raises(eb.EpsballError, match=cure):
        train(**options)


@pytest.mark.download
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "microsoft/resnet-50"])
def test_a_pretrained_model_is_fine_tuned_gently_and_loads_again(name, tmp_path):
    options = {"count": 10, "epochs": 1, "batch_size": 8, "validation": 2, "eps": 0.5, "out": tmp_path}
    result = train(model=eb.load(name, size=32), **options)
    assert result.summary["plan"]["learning_rate"] == 0.005
    assert torch.equal(eb.load(tmp_path)(toys.pictures(2)), result.model(toys.pictures(2)))
