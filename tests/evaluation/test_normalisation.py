"""A normalisation that is only a guess is checked against the labels."""

import json
from dataclasses import replace

import pytest
import timm
import torch
import toys

import epsball as eb


def colourful(count):
    return (toys.pictures(count, (3, 2, 2)).repeat_interleave(16, 2).repeat_interleave(16, 3) * 255).round() / 255


def centred(network, head, inputs):
    """Every class is then the answer for some of the inputs."""
    with torch.no_grad():
        head.bias -= network(inputs).mean(0)
    return network


def weights_trained_with(path, mean, std):
    """A file for cifar-cnn, and images with the labels that it gives under that normalisation."""
    images, network = colourful(48), toys.randomised(eb.load("cifar-cnn").network)
    inputs = (images - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    torch.save(centred(network, network[-1], inputs).state_dict(), path)
    return images, toys.answers(network, inputs)


def settled(model, data):
    from epsball.evaluation.normalisation import with_best_normalisation

    return with_best_normalisation(model, data, "cpu")


@pytest.mark.parametrize(("mean", "std"), [([0], [1]), ([0.5], [0.25])])
@pytest.mark.parametrize("first_label", [0, 1])
def test_the_clear_winner_is_taken_whatever_the_labels_count_from(tmp_path, mean, std, first_label):
    images, labels = weights_trained_with(tmp_path / "w.pt", mean, std)
    model = eb.load("cifar-cnn", weights=tmp_path / "w.pt")
    before = model.fingerprint()
    best = settled(model, replace(eb.dataset(images, labels + first_label), label_base=None, rows=[3]))
    assert torch.equal(toys.answers(best, images), labels)
    assert (best.describe_input()["mean"], best.describe_input()["std"]) == (mean, std)
    assert model.fingerprint() == before


def test_normalisations_that_are_alike_are_told_apart(tmp_path):
    images, labels = weights_trained_with(tmp_path / "w.pt", [0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010])
    model = eb.load(eb.load("cifar-cnn", weights=tmp_path / "w.pt"), mean=0, std=1)
    model.normalisation_is_guess = True
    assert torch.equal(toys.answers(settled(model, eb.dataset(images, labels)), images), labels)


def test_a_job_uses_the_winner_and_names_it(cli, tmp_path):
    data = toys.save_arrays(tmp_path / "data.npz", *weights_trained_with(tmp_path / "w.pt", [0], [1]))
    options = ("--model", "cifar-cnn", "--weights", tmp_path / "w.pt", "--eps", "0", "--allow-low-accuracy", "--json")
    summary = json.loads(cli("evaluate", data, *options)[1])
    assert summary["clean_accuracy"] == 1
    assert any("no normalisation" in note for note in summary["notes"])


def test_members_are_settled_one_by_one_behind_their_defence(tmp_path):
    images, labels = weights_trained_with(tmp_path / "w.pt", [0], [1])
    model = eb.load(f"cifar-cnn={tmp_path}/w.pt+cifar-cnn+resize")
    best = settled(model, eb.dataset(images, labels))
    assert [member["std"] for member in best.describe_input()["members"]] == [[1], [0.25]]
    assert [member["std"] for member in model.describe_input()["members"]] == [[0.25], [0.25]]
    assert best.defences == model.defences


def test_a_given_normalisation_is_never_questioned(tmp_path):
    images, labels = weights_trained_with(tmp_path / "w.pt", [0], [1])
    model = eb.load("cifar-cnn", weights=tmp_path / "w.pt", mean=0.5, std=0.25)
    assert settled(model, eb.dataset(images, labels)) is model


def test_labels_that_nothing_fits_keep_the_guess(tmp_path):
    images, _ = weights_trained_with(tmp_path / "w.pt", [0], [1])
    model = eb.load("cifar-cnn", weights=tmp_path / "w.pt")
    for labels in (torch.arange(48) % 10, torch.arange(48)):
        assert settled(model, eb.dataset(images, labels)).fingerprint() == model.fingerprint()


def test_a_timm_module_gets_its_own_normalisation_or_a_warning():
    images, network = colourful(48), toys.randomised(timm.create_model("test_resnet", num_classes=10))
    inputs = (images - 0.5) / 0.5
    labels = toys.answers(centred(network, network.fc, inputs), inputs)
    assert torch.equal(toys.answers(settled(eb.load(network), eb.dataset(images, labels)), images), labels)
    with pytest.warns(eb.EpsballWarning, match="no normalisation"):
        settled(eb.load(network), eb.dataset(images))
