"""What the check after each epoch finds, and what a run does about it."""

from contextlib import contextmanager
from unittest import mock

import pytest
import toys
from tiny_runs import UNTRAINED, train, trainer_after

import epsball as eb
from epsball.training import checkpoints, validation
from epsball.training.validation import Figures

GOOD = [Figures(0.9, 0.6, robust, robust) for robust in (0.41, 0.45, 0.43)]
COLLAPSED = Figures(0.9, 0.9, 0.01, 0.01)
ENOUGH = {"count": 60, "validation": 30}


@contextmanager
def checks_giving(*figures):
    """Yields the hash of the weights at each check."""
    weights, waiting = [], list(figures)

    def check(fast_model, images, threat, seed, retried_share=None):
        if retried_share is not None:  # of the kept epoch, once more
            return Figures(1, 1, 1, 1)
        weights.append(fast_model.classifier.model.fingerprint())
        return waiting.pop(0)

    with mock.patch.object(validation, "check", check):
        yield weights
    assert not waiting


def test_in_the_papers_regime_a_collapse_is_named_and_the_best_epoch_is_kept(trained, tmp_path):
    with (
        checks_giving(*GOOD, COLLAPSED, COLLAPSED) as weights,
        pytest.warns(eb.EpsballWarning, match="collapsed at epoch 4.*catastrophic"),
    ):
        result = train("fgsm", trained, epochs=5, eps=0.5, out=tmp_path, **ENOUGH)
    assert (result.summary["kept_epoch"], result.summary["collapses"]) == (2, [])
    assert result.model.fingerprint() == eb.load(tmp_path).fingerprint() == weights[1]
    assert eb.load(tmp_path, weights=tmp_path / "last.safetensors").fingerprint() == weights[4]


def test_a_collapse_sends_the_run_back_to_its_best_epoch_with_more_steps(tmp_path):
    with checks_giving(*GOOD, COLLAPSED, COLLAPSED, GOOD[1], GOOD[1]) as weights:
        result = train("fast-fgsm", epochs=4, learning_rate=1e-3, out=tmp_path, **ENOUGH)
    assert [epoch["phase"] for epoch in result.history] == ["fast-fgsm"] * 2 + ["fast-fgsm with 10 steps of PGD"] * 2
    assert [epoch["epoch"] for epoch in result.summary["collapses"]] == [4, 3]
    assert result.model.fingerprint() == weights[-1]
    assert "robustness collapsed in epoch 4" in (tmp_path / "report.html").read_text()


def test_after_a_collapse_nothing_of_the_collapsed_weights_is_left():
    with checks_giving(COLLAPSED, *GOOD[:2]):
        recovered = trainer_after("n-fgsm", validated=True, **ENOUGH)
    from_the_start = trainer_after("pgd(steps=3)", **ENOUGH)
    assert recovered.model_with("last").fingerprint() == from_the_start.model_with("last").fingerprint()


def test_a_run_that_went_back_resumes_to_the_same_weights(tmp_path):
    figures, save = (GOOD[0], COLLAPSED, GOOD[0], GOOD[1]), checkpoints.save
    options = {"epochs": 3, "validated": True, "device": "cpu", **ENOUGH}
    with checks_giving(*figures):
        whole = trainer_after("n-fgsm", **options)

    def save_and_stop(trainer, folder):
        save(trainer, folder)
        raise KeyboardInterrupt

    with checks_giving(*figures):
        for _ in range(3):
            with mock.patch.object(checkpoints, "save", save_and_stop), pytest.raises(KeyboardInterrupt):
                trainer_after("n-fgsm", out=tmp_path, **options)
        resumed = trainer_after("n-fgsm", out=tmp_path, **options)
    assert resumed.model_with("best").fingerprint() == whole.model_with("best").fingerprint()


def test_the_check_notices_when_its_short_attack_has_been_fooled(trained, monkeypatch):
    monkeypatch.setattr(validation, "_SHORT", "bim(steps=1,step_size=1e-9)")
    options = {"epochs": 1, "learning_rate": 1e-9, "eps": 0.3, "count": 90, "validation": 60}
    (epoch,) = trainer_after("clean", trained, validated=True, **options).history
    assert (epoch.clean_accuracy > 0.9, epoch.pgd_accuracy) == (True, 0)


def test_the_kept_epoch_has_about_the_figure_that_evaluate_gives():
    images, labels = toys.stripes(90, seed=5, contrast=0.12)
    result = train("pgd", epochs=8, validation=None, validation_data=eb.dataset(images, labels))
    assert result.summary["training_images"] == 40
    again = eb.evaluate(result.model, images, labels, eps="8/255", allow_low_accuracy=True)
    assert 0 < again.robust_accuracy < again.clean_accuracy
    logged = result.history[result.summary["kept_epoch"] - 1]["pgd_accuracy"]
    assert logged == pytest.approx(again.robust_accuracy, abs=0.03)


@contextmanager
def starting_at(clean):
    with mock.patch.object(validation, "accuracy", return_value=clean):
        yield


def at(clean, robust):
    return Figures(clean, robust, robust, robust)


@pytest.fixture(scope="module")
def trained():
    return eb.train(UNTRAINED, *toys.stripes(60), "clean", epochs=10, batch_size=8).model


def test_the_most_robust_epoch_within_the_limit_is_kept(trained):
    with starting_at(0.9), checks_giving(at(0.89, 0.2), at(0.8, 0.6), at(0.85, 0.4), at(0.87, 0.3)) as weights:
        trainer = trainer_after("pgd", trained, validated=True, epochs=4, max_clean_drop=0.05)
    assert (trainer.kept_epoch, trainer.model_with("best").fingerprint()) == (3, weights[2])


def test_smaller_budgets_win_back_clean_accuracy(trained, tmp_path):
    with starting_at(0.9), checks_giving(at(0.7, 0.5), at(0.7, 0.6), at(0.8, 0.5), at(0.86, 0.4)) as weights:
        result = train("pgd", trained, max_clean_drop=0.05, out=tmp_path)
        assert train("pgd", trained, max_clean_drop=0.05, out=tmp_path).history == result.history
    assert [epoch["phase"] for epoch in result.history] == ["pgd", "pgd", "75% of eps", "50% of eps"]
    assert (result.summary["least_clean_accuracy"], result.model.fingerprint()) == (0.85, weights[3])
    assert "Clean against robust accuracy" in (tmp_path / "report.html").read_text()


def test_if_nothing_is_within_the_limit_the_starting_weights_are_kept(trained, tmp_path):
    with starting_at(0.9), checks_giving(*[at(0.5, 0.4)] * 7), pytest.warns(eb.EpsballWarning, match="No epoch was"):
        result = train("pgd", trained, max_clean_drop=0, out=tmp_path)
    assert result.model.fingerprint() == trained.fingerprint()


def test_a_fresh_model_is_first_trained_so_that_there_is_something_to_drop_from():
    trainer = trainer_after("pgd", max_clean_drop=1e-9, validated=True, epochs=6)
    assert [epoch.phase for epoch in trainer.history[:4]] == ["clean"] * 3 + ["pgd"]
    assert trainer.least_clean > 0.6
