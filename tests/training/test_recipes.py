"""What each recipe shows the model, and that the model learns from it."""

import math

import pytest
import torch
import toys
from tiny_runs import batches_of, train, trainer_after
from torch.nn import functional as F

import epsball as eb
from epsball.core.threats import parse_threat
from epsball.training import recipes
from epsball.training.searches import KurakinBim


@pytest.mark.parametrize("recipe", [*recipes.METHODS, "fgsm-bim", "trades+awp", "n-fgsm+gce"])
def test_every_recipe_learns(recipe):
    options = {"count": 104, "epochs": 4, "learning_rate": 0.02}
    if recipe == "ddpm":  # it learns its own answers, so it must keep what it knew
        options |= {"generated": eb.dataset(*toys.stripes(80, seed=2)), "learning_rate": 0.002}
        options["model"] = trainer_after("clean", count=104, epochs=4, learning_rate=0.02).model_with("best")
    if recipe == "transferred":
        options["source"] = toys.cnn(3)
    trainer = trainer_after(recipe, **options)
    images, labels = toys.stripes(30, seed=3)
    assert (toys.answers(trainer.model_with("best"), images) == labels).float().mean() > 0.8
    assert trainer.model_with("best").fingerprint() != trainer.model_with("phase start").fingerprint()


@pytest.mark.parametrize("name", recipes.SEQUENCES)
def test_a_sequence_is_its_two_methods_in_turn(name):
    assert [phase.name for phase in recipes.parse_recipe(name)] == name.split("-")


def test_adversarial_training_drops_a_brittle_feature_that_clean_training_uses():
    images, labels = toys.stripes(600, contrast=0.12)
    images += (F.one_hot(labels, 3) * 0.03 - 0.01).view(-1, 3, 1, 1)  # a tint that eps can reverse
    options = {"eps": "12/255", "epochs": 5, "batch_size": 32, "optimiser": "adamw", "learning_rate": 0.003}
    clean, robust = (
        eb.train(toys.linear(3, (3, 16, 16)), images, labels, name, **options) for name in ("clean", "pgd")
    )
    assert robust.robust_accuracy > clean.robust_accuracy + 0.2


@pytest.mark.parametrize(("levels", "steps"), [(2, 2), (8, 10), (16, 20), (32, 36)])
def test_kurakins_rule(levels, steps):
    search = KurakinBim().suited_to(parse_threat(levels / 255, "linf"))
    assert (search.steps, search.step_size) == (steps, 1 / 255)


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


def test_stochastic_training_leaves_a_share_of_batches_or_epochs_clean():
    def left_clean(recipe):
        batches = batches_of(recipe, epochs=16, count=40, batch_size=2, steps=1)
        return torch.tensor([torch.equal(batch.clean, batch.adversarial) for batch in batches]).view(16, 16).float()

    by_batch, by_epoch = left_clean("stochastic"), left_clean("stochastic-epoch(clean=0.5)")
    assert by_batch.mean() == pytest.approx(0.15, abs=0.06)
    assert by_batch.mean(1).max() < 1
    assert set(by_epoch.mean(1).tolist()) == {0, 1}


def test_perturbing_once_shows_the_same_images_in_every_epoch():
    def sums(recipe):
        batches = batches_of(recipe)
        return torch.cat([batch.adversarial.sum((1, 2, 3)) for batch in batches]).view(2, -1).sort().values

    once, fresh = sums("fgsm-once"), sums("fgsm")
    assert torch.equal(once[0], once[1])
    assert not torch.equal(fresh[0], fresh[1])
    assert (once[0] - fresh[0]).abs().mean() < (once[0] - sums("clean")[0]).abs().mean()


def test_generated_images_that_the_model_cannot_label_are_left_out():
    def nan_if_white(images):
        return images.masked_fill((images == 1).flatten(1).all(1).view(-1, 1, 1, 1), torch.nan)

    images, labels = toys.stripes(40, seed=2)
    images[2::4] = 1
    model = toys.Wrapped(toys.linear(3, (3, 16, 16)), before=nan_if_white)
    with pytest.warns(eb.EpsballWarning, match="NaN for .* generated images"):
        result = train("ddpm", model, count=40, eps=0.5, epochs=1, generated=eb.dataset(images, labels))
    assert result.summary["generated_accuracy"] > 0
    assert math.isfinite(result.history[0]["loss"])
