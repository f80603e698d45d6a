"""Every job runs on a device that is as strict as a GPU, and gives the CPU's results."""

from unittest import mock

import pandas as pd
import pytest
import second_device
import shipping
import torch
import toys
from second_device import NAME

import epsball as eb
from epsball.attacks import catalogue
from epsball.runtime import isolation
from epsball.training import checkpoints

FEW_COPIES = {"vt": "(samples=2)", "mef": "(samples=2)", "sia": "(copies=2)", "bsr": "(copies=2)", "ops": "(copies=2)"}
SEARCHES = [name for name, base in catalogue.BASES.items() if set(base.modifiers) <= {"dlr", "margin"}]


def on_both(job, model, images, *arguments, **options):
    """The CPU's result, and the device's. In float64, rounding cannot tip a sign or a verdict."""
    return [job(model.double(), images.double(), *arguments, device=device, **options) for device in ("cpu", NAME)]


@second_device.test
def test_the_device_is_as_strict_as_a_gpu():
    levels = torch.arange(256.0)
    there = levels.to(NAME)
    for mistake in (lambda: there + levels, lambda: levels[there.long()], lambda: torch.cat([levels, there])):
        with pytest.raises(RuntimeError, match="device"):
            mistake()
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    assert torch.equal((there[levels.long()] * torch.tensor(2.0)).cpu(), 2 * levels)
    assert not torch.equal((there / 255).cpu(), levels / 255)


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        (
            name,
            {"cw": "l2", "ddn": "l2", "cgba": "l2", "apgd-l1": "l1", "jsma": "l0", "sigma-zero": "l0"}.get(
                name, "linf"
            ),
        )
        for name in SEARCHES
    ]
    + [(name, "l2") for name in ("pgd", "apgd", "fab", "square")]
    + [(name, norm) for name in ("square", "fmn", "pdpgd") for norm in ("l1", "l0")]
    + [(f"bim+{name}{FEW_COPIES.get(name, '')}", "linf") for name in catalogue.MODIFIERS],
)
@second_device.test
def test_attack(name, norm):
    model = toys.vit()
    options = {
        "norm": norm,
        "eps": {"linf": 0.004, "l2": 0.08, "l1": 0.5, "l0": 1}[norm],
        "steps": 1 if name == "fgsm" else 2,
    }
    options = {"passes": 4} if name == "auto" else options
    expected, result = on_both(eb.attack, model, toys.pictures(4), None, name, **options)
    if not expected.attack.search.stops_early:  # a device looks for successes less often, and so stops elsewhere
        torch.testing.assert_close(result.images, expected.images, rtol=0, atol=1e-5)
    failed = ~expected.success
    torch.testing.assert_close(result.images[failed], expected.images[failed], rtol=0, atol=1e-5)
    torch.testing.assert_close(result.success, expected.success)
    assert next(model.parameters()).is_cpu


@pytest.mark.parametrize("model_there", [False, True])
@second_device.test
def test_results_stay_where_the_images_are(model_there, tmp_path):
    model = toys.cnn()
    images, labels = toys.problem(model)
    expected = eb.attack(model, images, labels, "pgd", eps=0.3, targets=(labels + 1) % 10)
    model, images, labels = model.to(NAME if model_there else "cpu"), images.to(NAME), labels.to(NAME)
    result = eb.attack(model, images, labels, "pgd", eps=0.3, targets=(labels + 1) % 10, device=NAME, out=tmp_path)
    with toys.short_suites(10):
        evaluation = eb.evaluate(model, images, labels, eps=0.3, device=NAME)
    maps = eb.gradcam(model, images, labels, device=NAME)
    assert {one.device.type for one in (result.images, result.success, evaluation.images, maps)} == {NAME}
    assert torch.equal(result.success.cpu(), expected.success)
    assert evaluation.robust_accuracy == 0


@pytest.mark.parametrize(("suite", "norm", "eps"), [("fast", "linf", [0.004, 0.012]), ("autoattack", "l2", 0.2)])
@second_device.test
def test_evaluate(suite, norm, eps, tmp_path):
    model, options = toys.linear(3), {"suite": suite, "norm": norm, "eps": eps}
    images, labels = toys.problem(model, 12, (3, 8, 8))
    with toys.short_suites(10):
        expected = eb.evaluate(model, images, labels, device="cpu", precision="fp32", **options)
        result = eb.evaluate(model, images, labels, device=NAME, out=tmp_path, **options)
    assert 0 < expected.robust_accuracy < 1
    assert torch.equal(result.robust, expected.robust)


@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0", "pixels"])
@second_device.test
def test_distance(norm):
    expected, result = on_both(eb.distance, toys.cnn(), toys.pictures(3), norm=norm, attack="nearest(steps=10)")
    assert torch.allclose(result.distances, expected.distances, rtol=1e-3)


@pytest.mark.usefixtures("short_suites")
@second_device.test
def test_shipped_models_and_helpers(tmp_path):
    images, labels = toys.problem(toys.cnn(), 4)
    file = shipping.old_onnx(toys.cnn(), images[:1], tmp_path / "model.onnx")
    expected, result = (eb.evaluate(file, images, labels, eps=0.004, device=device) for device in ("cpu", NAME))
    assert torch.equal(result.robust, expected.robust)
    service = eb.load(toys.cnn(), gradients_from=toys.vit())
    assert eb.distance(service, images, labels, norm="l2", queries=60, device=NAME).distances.isfinite().all()


@second_device.test
def test_transfer(tmp_path):
    cnn, mixer = toys.cnn().double(), toys.mixer().double()
    data = toys.save_arrays(tmp_path / "data.npz", toys.pictures(6), None)
    targets = [cnn, [cnn, mixer], f"{toys.__file__}:exact_mixer+jpeg+bits"]
    expected, result = (
        eb.transfer([mixer, [cnn, mixer]], targets, data, None, "dim", steps=2, device=device, out=tmp_path / device)
        for device in ("cpu", NAME)
    )
    pd.testing.assert_frame_equal(result.rows.drop(columns="seconds"), expected.rows.drop(columns="seconds"), atol=1e-4)
    assert eb.attack(f"{toys.__file__}:cnn+resize", data, None, "fgsm", eps=0.3, device=NAME).success.any()


@second_device.test
def test_heads_fitted_on_one_device_serve_on_another(tmp_path):
    model, images = toys.mixer(), toys.pictures(8)
    from_cpu, from_device = on_both(eb.fit_heads, model, images)
    from_device.save(tmp_path / "heads.safetensors")
    expected, *results = (
        eb.attack(model, images.double(), None, "bim+tr", steps=2, heads=heads, device=device).images
        for heads, device in ((from_cpu, "cpu"), (from_cpu, NAME), (tmp_path / "heads.safetensors", "cpu"))
    )
    for result in results:
        assert (result - expected).abs().mean() < 1e-3


@pytest.mark.parametrize("build", [toys.cnn, toys.vit])
@second_device.test
def test_gradcam(build):
    torch.testing.assert_close(*on_both(eb.gradcam, build(), toys.pictures(3)))


@second_device.test
def test_generate(tmp_path):
    options = {"generator": toys.save_generator(tmp_path / "generator"), "steps": 2, "precision": "fp32"}
    for device in ("cpu", NAME):
        eb.generate(toys.cnn(), 4, tmp_path / device, device=device, **options)
    expected, result = (eb.dataset(tmp_path / device).tensors()[0].float() for device in ("cpu", NAME))
    assert (result - expected).abs().mean() < 0.01 * expected.mean()


def train(recipe, device, home="cpu", **options):
    images, labels = toys.stripes(20)
    options = {"eps": 0.3, "epochs": 1, "steps": 2, "batch_size": 8, "validation": 4, "optimiser": "sgd"} | options
    with toys.short_suites(10):
        return eb.train(toys.cnn(3).double(), images.to(home), labels.to(home), recipe, device=device, **options)


@pytest.mark.parametrize("recipe", ["trades+awp,mart", "fgsm-once,ddpm", "transferred"])
@second_device.test
def test_train(recipe):
    options = {"generated": eb.dataset(*toys.stripes(12, seed=2)), "augment": "crop"}
    options |= {"source": toys.linear(3, (3, 16, 16))} if recipe == "transferred" else {}
    expected, result = train(recipe, "cpu", **options), train(recipe, NAME, home=NAME, **options)
    torch.testing.assert_close(
        result.model.state_dict(), expected.model.state_dict(), check_device=False, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("first", "then"), [(NAME, "cpu"), ("cpu", NAME)])
@second_device.test
def test_training_carries_on_with_another_device(first, then, tmp_path):
    save, options = checkpoints.save, {"epochs": 2, "optimiser": "muon", "out": tmp_path}

    def save_and_stop(trainer, folder):
        save(trainer, folder)
        raise KeyboardInterrupt

    with mock.patch.object(checkpoints, "save", save_and_stop), pytest.raises(KeyboardInterrupt):
        train("n-fgsm+gce", first, **options)
    result = train("n-fgsm+gce", then, **options)
    assert "Carrying on after epoch 1." in result.summary["notes"]
    assert eb.load(toys.cnn(3).double(), weights=tmp_path).fingerprint() == result.model.fingerprint()


@second_device.test
def test_a_device_without_float64_runs_every_job(tmp_path):
    model = toys.mixer()
    images, labels = toys.pictures(8).double(), torch.arange(8)
    options = {"device": NAME, "eps": 0.3}
    with second_device.without_float64(), toys.short_suites(10):
        eb.attack(model, images, None, "bim+tr", steps=1, out=tmp_path / "attack", **options)
        eb.evaluate(model, images, None, out=tmp_path / "evaluate", **options)
        eb.train(model, images, labels, epochs=1, out=tmp_path / "train", **options)


@second_device.test
def test_jobs_and_models_work_under_the_callers_default_device(tmp_path):
    model = toys.Wrapped(toys.cnn(3), after=lambda logits: logits + torch.zeros(3))
    images, labels = toys.stripes(20)
    options = {"device": NAME, "eps": 0.3}
    torch.set_default_device(NAME)
    try:
        with toys.short_suites(10):
            assert eb.attack(model, images, labels, "pgd", out=tmp_path, **options).success.all()
            assert eb.train(model, images, labels, epochs=1, **options).robust_accuracy == 0
        assert torch.zeros(1).device.type == NAME
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("given", ["cpu", NAME])
@second_device.test
def test_a_job_is_isolated_on_whichever_device_its_model_lands(given):
    generator, draws = torch.get_device_module(NAME), []
    for callers_seed in (1, 2):
        torch.manual_seed(callers_seed)
        before = torch.get_rng_state(), generator.get_rng_state()
        with torch.autocast("cpu"), torch.autocast(NAME), isolation.isolated(0, torch.device(given)):
            assert not torch.is_autocast_enabled("cpu")
            assert not torch.is_autocast_enabled(NAME)
            draws.append((torch.rand(3), torch.rand(3, device=NAME).cpu()))
        torch.testing.assert_close((torch.get_rng_state(), generator.get_rng_state()), before)
    torch.testing.assert_close(*draws)
