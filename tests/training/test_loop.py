"""The training loop: its batches, its validation, and carrying on after an interruption."""

import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import toys
from safetensors.torch import load_file
from tiny_runs import UNTRAINED, batches_of, train, trainer_after, write_folders

import epsball as eb
from epsball.training import checkpoints, validation


def test_each_batch_has_its_share_of_generated_images_and_no_held_out_one():
    white = eb.dataset(torch.ones(20, 3, 16, 16), torch.zeros(20))
    batches = batches_of("pgd", generated=white, generated_share=0.25, augment="none", epochs=8)
    assert {int((batch.clean.amin((1, 2, 3)) == 1).sum()) for batch in batches} == {4}
    assert len(torch.cat([batch.clean for batch in batches]).unique(dim=0)) == 40 - 8 + 1


def test_the_test_set_has_no_say_in_the_weights():
    first, second = (train(test=eb.dataset(*toys.stripes(20, seed=seed)), seed=3, eps=0.5) for seed in (5, 6))
    assert first.model.fingerprint() == second.model.fingerprint()
    assert first.summary["images"] == 20


def test_label_leaking_is_named():
    with (
        mock.patch.object(validation, "accuracy", return_value=1),
        pytest.warns(eb.EpsballWarning, match="label leaking"),
    ):
        eb.train(UNTRAINED, toys.pictures(60), torch.arange(60) % 3, "fgsm", eps=0.5, epochs=1, validation=20)


def test_awp_and_averaging_change_the_result_and_the_users_model_is_left_alone():
    model = toys.cnn(3).train()
    before = eb.load(model).fingerprint()
    trainers = [
        trainer_after("pgd", model),
        trainer_after("pgd+awp", model),
        trainer_after("pgd", model, averaging=0),
        trainer_after("pgd+awp(gamma=0)", model),
    ]
    hashes = [trainer.model_with("best").fingerprint() for trainer in trainers]
    assert len(set(hashes[:3])) == 3
    assert hashes[3] == hashes[0]
    assert eb.load(model).fingerprint() == before
    assert model.training


def test_a_model_that_rounds_its_input_is_still_attacked_in_training():
    rounding = toys.Wrapped(toys.cnn(), before=lambda images: (images * 255).round() / 255)
    last = batches_of("clean(epochs=1),fgsm", rounding)[-1]
    assert (last.adversarial != last.clean).float().mean() > 0.9


@pytest.mark.parametrize("recipe", ["fgsm-once,stochastic", "trades+awp,n-fgsm"])
def test_resuming_after_any_epoch_gives_the_same_weights(tmp_path, recipe):
    """The run is stopped after every epoch, within phases and between them."""
    options = {"device": "cpu", "validated": True, "validation": 4}
    whole, save, epochs_done = trainer_after(recipe, **options), checkpoints.save, []

    def save_and_stop(trainer, folder):
        save(trainer, folder)
        epochs_done.append(len(trainer.history))
        raise KeyboardInterrupt

    for _ in whole.history:
        with mock.patch.object(checkpoints, "save", save_and_stop), pytest.raises(KeyboardInterrupt):
            trainer_after(recipe, out=tmp_path, **options)
    assert epochs_done == [epoch.epoch for epoch in whole.history]
    resumed = trainer_after(recipe, out=tmp_path, **options)
    for name in ("best", "last"):
        assert resumed.model_with(name).fingerprint() == whole.model_with(name).fingerprint()


@pytest.mark.slow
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
