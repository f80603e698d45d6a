"""Training runs that are as short as their tests allow."""

from contextlib import nullcontext
from unittest import mock

import pytest
import toys

import epsball as eb
from epsball.training import validation
from epsball.training.step import Backpropagation
from epsball.training.trainer import Trainer

UNTRAINED = f"{toys.__file__}:untrained"


class Trained(Exception):
    """Leaves a job between its last epoch and its final evaluation."""


def train(recipe="n-fgsm+gce", model=UNTRAINED, count=40, **options):
    defaults = {"eps": "8/255", "epochs": 2, "steps": 2, "batch_size": 16, "validation": 8}
    return eb.train(model, *toys.stripes(count), recipe, **defaults | options)


def trainer_after(*arguments, validated=False, **options):
    """The trainer of a run with no final evaluation. Unless it is `validated`, each phase keeps its last epoch."""
    run = Trainer.run

    def run_and_stop(trainer, after_epoch):
        run(trainer, after_epoch)
        raise Trained(trainer)

    unmeasured = mock.patch.object(validation, "check", return_value=validation.Figures(0, 0, 0, 0))
    with (
        mock.patch.object(Trainer, "run", run_and_stop),
        nullcontext() if validated else unmeasured,
        pytest.raises(Trained) as stopped,
    ):
        train(*arguments, **options)
    return stopped.value.args[0]


def batches_of(recipe, model=None, **options):
    """What each step learnt from."""
    with mock.patch.object(Backpropagation, "__call__", autospec=True, side_effect=Backpropagation.__call__) as spy:
        trainer_after(recipe, model or toys.cnn(3), **options)
    return [call.args[3] for call in spy.call_args_list]


def write_folders(folder, count=60):
    for index, (image, label) in enumerate(zip(*toys.stripes(count), strict=True)):
        toys.save(image, folder / ("ant", "bee", "cat")[label] / f"{index}.png")
    return folder
