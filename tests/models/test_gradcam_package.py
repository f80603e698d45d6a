"""Agreement with the grad-cam package."""

import numpy as np
import pytest
import toys
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

import epsball as eb


def on_a_grid(skipped):
    return lambda tokens: tokens[:, skipped:].unflatten(1, (4, 4)).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("build", "layer", "reshape"),
    [
        (toys.cnn, lambda model: model[7], None),
        (toys.vit, lambda model: model[1].blocks[-1].norm1, on_a_grid(1)),
        (toys.mixer, lambda model: model[1].blocks[-1].norm1, on_a_grid(0)),
    ],
)
def test_gradcam_agrees_with_the_grad_cam_package(build, layer, reshape):
    model = build()
    images, labels = toys.problem(model, 4)
    maps = eb.gradcam(model, images, labels)
    with GradCAM(model, [layer(model)], reshape) as peer:
        expected = peer(images, [ClassifierOutputTarget(label) for label in labels])
    assert maps.amax((1, 2)).max() == 1
    np.testing.assert_allclose(maps, expected, atol=1e-3)


@pytest.mark.data
@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "layer", "reshape"),
    [
        ("resnet18.a1_in1k", "layer4", None),
        ("swin_tiny_patch4_window7_224.ms_in1k", "norm", lambda features: features.permute(0, 3, 1, 2)),
    ],
)
def test_gradcam_agrees_on_pretrained_models(real, name, layer, reshape):
    model = eb.load(name)
    images, _ = eb.dataset(real / "nips17", label_base=1, limit=2).tensors(model)
    maps = eb.gradcam(model, images)
    with GradCAM(model, [model.network.get_submodule(layer)], reshape) as peer:
        np.testing.assert_allclose(maps, peer(images, None), atol=1e-3)
