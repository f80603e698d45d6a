"""Models of any family and size are fitted to the data, and load again."""

import gc

import pytest
import torch
import toys
from tiny_runs import train, trainer_after, write_folders

import epsball as eb


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["vgg11_bn", "resnet18", "wide_resnet50_2", "vit_b_16", "swin_t", "convnext_tiny", "maxvit_t"]
)
def test_the_papers_architectures_take_real_steps(name):
    gc.collect()  # the last case's traceback and mock hold gigabytes in a cycle
    model = eb.load(f"torchvision:{name}", pretrained=False, size=224 if name in ("vit_b_16", "maxvit_t") else 32)
    options = {"count": 7, "epochs": 1, "batch_size": 3, "validation": 1, "learning_rate": 1e-5, "averaging": 0}
    trainer = trainer_after("fast-fgsm", model, optimiser="adamw", **options)
    before, after = (trainer.weights[when] for when in ("before", "last"))
    first = next(key for key, value in before.items() if value.ndim == 4)
    assert not torch.equal(before[first], after[first])
    assert all(value.isfinite().all() for value in after.values())
    assert trainer.model_with("last")(toys.pictures(1)).shape == (1, 3)


@pytest.mark.parametrize(
    "name", [pytest.param("cifar-resnet18", marks=pytest.mark.slow), "cifar-wrn-10-1", "cifar-mixer", "cifar-maxvit-2"]
)
def test_built_in_architectures_train_and_load_again(name, tmp_path):
    result = train(model=name, count=12, epochs=1, batch_size=4, validation=2, optimiser="adamw", eps=0.5, out=tmp_path)
    images = toys.pictures(2)
    assert result.summary["plan"]["learning_rate"] == 2e-3  # the rate for fresh weights
    assert torch.equal(eb.load(tmp_path)(images), result.model(images))


def test_other_classes_of_the_same_number_get_their_own_names(tmp_path):
    model = eb.load(toys.cnn(3), class_names=["x", "y", "z"])
    assert eb.train(model, write_folders(tmp_path), epochs=1, eps=0.5).model.class_names == ("ant", "bee", "cat")


def test_a_module_from_memory_loads_with_the_folder_as_weights(tmp_path):
    result = train(model=toys.cnn(), eps=0.5, out=tmp_path)
    with pytest.raises(eb.EpsballError, match="folder as weights"):
        eb.load(tmp_path)
    assert eb.load(toys.cnn(), weights=tmp_path).fingerprint() == result.model.fingerprint()


@pytest.mark.download
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "microsoft/resnet-50"])
def test_a_pretrained_model_is_fine_tuned_gently_and_loads_again(name, tmp_path):
    options = {"count": 10, "epochs": 1, "batch_size": 8, "validation": 2, "eps": 0.5, "out": tmp_path}
    result = train(model=eb.load(name, size=32), **options)
    assert result.summary["plan"]["learning_rate"] == 0.005
    assert torch.equal(eb.load(tmp_path)(toys.pictures(2)), result.model(toys.pictures(2)))
