"""EDM's sampler, EDM's models, and generators that take a class."""

import hashlib
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pandas as pd
import pytest
import torch
import toys
from torch import nn

import epsball as eb
from epsball.generation.edm import Heun
from epsball.generation.sampling import Generator

CPU = torch.device("cpu")
MEANS = torch.tensor([-0.5, 0.0, 0.5])
GAUSSIANS = f"{__file__}:Gaussians"


def posterior_mean(noisy, sigma, mean):
    """The perfect denoiser for data from N(mean, 0.1^2)."""
    return mean + (noisy - mean) * 0.01 / (0.01 + sigma**2)


class Gaussians(nn.Module):
    """Each class is a shade of grey, behind the interface of EDM's networks."""

    img_channels, img_resolution, label_dim = 3, 16, 3

    def forward(self, noisy, sigma, one_hot):
        return posterior_mean(noisy, sigma.view(-1, 1, 1, 1), (one_hot @ MEANS.to(noisy)).view(-1, 1, 1, 1))


def shade(images):
    return -50 * (images.mean((1, 2, 3))[:, None] * 2 - 1 - MEANS.to(images)).abs()


def streams(count):
    seeds = [int.from_bytes(hashlib.blake2b(f"0 {id_}".encode(), digest_size=7).digest()) for id_ in range(count)]
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def test_heuns_error_falls_with_the_square_of_the_steps():
    noise = torch.tensor([1.0], dtype=torch.float64)
    exact = 80 * noise * 0.1 / (0.01 + 80**2) ** 0.5
    coarse, fine = (Heun(steps).sample(lambda x, s: posterior_mean(x, s, 0), noise.clone) for steps in (40, 80))
    assert float((coarse - exact) / (fine - exact)) == pytest.approx(4, abs=0.6)


def test_the_noise_levels_are_those_of_diffusers():
    scheduler = diffusers.EDMEulerScheduler()
    scheduler.set_timesteps(18)
    assert Heun().noise_levels() == pytest.approx(scheduler.sigmas[:-1].tolist(), rel=1e-5)


@pytest.mark.parametrize("sampler", ["edm", "edm-stochastic"])
@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "sample", "edm"])
def test_a_perfect_network_of_each_kind_gives_back_its_data(tmp_path, monkeypatch, sampler, kind):
    scheduler = diffusers.EDMEulerScheduler() if kind == "edm" else diffusers.DDPMScheduler(prediction_type=kind)

    def network(self, scaled, time, class_labels):
        if kind == "edm":
            sigma = (4 * time[0]).exp()
            noisy = scaled * (spread := (sigma**2 + 0.25).sqrt())
            residual = posterior_mean(noisy, sigma, 0.2) - noisy * 0.25 / spread**2
            return SimpleNamespace(sample=residual * spread / (0.5 * sigma))
        below = min(int(time[0]), 998)
        signal = torch.lerp(*scheduler.alphas_cumprod[below : below + 2].to(time), time[0] - below)
        clean = posterior_mean(scaled / signal.sqrt(), (1 / signal - 1).sqrt(), 0.2)
        noise = (scaled - signal.sqrt() * clean) / (1 - signal).sqrt()
        velocity = signal.sqrt() * noise - (1 - signal).sqrt() * clean
        return SimpleNamespace(sample={"epsilon": noise, "v_prediction": velocity, "sample": clean}[kind])

    monkeypatch.setattr(diffusers.UNet2DModel, "forward", network)
    diffusers.DDPMPipeline(toys.unet(), scheduler).save_pretrained(tmp_path)
    images = Generator(str(tmp_path), sampler, None, 0, CPU, "fp32")(range(4)) / 127.5 - 1
    assert (images.mean().item(), images.std().item()) == pytest.approx((0.2, 0.1), abs=0.012)


def test_the_condition_is_the_label_and_a_run_carries_on(cli, tmp_path):
    for count in (4, 7):
        assert cli("generate", "--generator", GAUSSIANS, "--count", count, "--out", tmp_path)[0] == 0
    images, labels = eb.dataset(tmp_path).tensors()
    assert labels.tolist() == shade(images).argmax(1).tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert eb.train(toys.untrained(), *toys.stripes(30), generated=tmp_path, epochs=1).summary["generated_images"] == 7


def test_chosen_conditions_are_labelled_in_their_order(cli, tmp_path):
    options = ("--generator", GAUSSIANS, "--count", 4, "--out", tmp_path, "--condition", 2)
    assert cli("generate", *options, "--condition", 0)[0] == 0
    images, labels = eb.dataset(tmp_path).tensors()
    assert (labels.tolist(), shade(images).argmax(1).tolist()) == ([0, 1, 0, 1], [2, 0, 2, 0])
    assert "another conditions" in cli("generate", *options, "--condition", 1)[2]


def test_a_labeller_filters_a_conditional_generator_and_does_not_relabel_it(tmp_path):
    def swaps_two(images):
        return shade(images)[:, [0, 2, 1]]

    for count in (3, 6):
        eb.generate(swaps_two, count, tmp_path / "all", generator=GAUSSIANS)
    rows = pd.concat(map(pd.read_parquet, sorted(Path(tmp_path, "all").glob("*.parquet"))))
    assert (rows.label.tolist(), rows.confidence.round().tolist()) == ([0, 1, 2] * 2, [1, 0, 0] * 2)
    sure = eb.generate(swaps_two, 3, tmp_path / "sure", generator=GAUSSIANS, min_confidence=0.5)
    assert sure["class_counts"] == [3, 0, 0]


def test_a_unet_is_given_its_class(tmp_path):
    unet = diffusers.UNet2DModel.from_config(toys.unet().config, sample_size=16, num_class_embeds=2)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    one, other = (Generator(str(tmp_path), None, 3, 0, CPU, "fp32", order)(range(1)) for order in ([0, 1], [1, 0]))
    assert not torch.equal(one, other)


@pytest.mark.parametrize("guidance", [1, 3])
def test_a_dit_gives_the_stock_pipelines_images(tmp_path, guidance):
    torch.manual_seed(0)
    transformer = diffusers.DiTTransformer2DModel(2, 8, 4, 8, num_layers=1, sample_size=8)
    decoder = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    stock = diffusers.DiTPipeline(transformer.eval(), decoder, diffusers.DDIMScheduler(clip_sample=False))
    stock.save_pretrained(tmp_path)
    expected = stock([7, 300], guidance, streams(2), 5, output_type="np").images
    images = Generator(str(tmp_path), "ddim", 5, 0, CPU, "fp32", [7, 300], guidance)(range(2))
    assert (images.permute(0, 2, 3, 1) - 255 * torch.from_numpy(expected)).abs().mean() < 0.3


@pytest.mark.parametrize(
    ("labeller", "options", "message"),
    [
        (None, {"sampler": "ddim"}, "is an EDM model"),
        (None, {"conditions": [3]}, "from 0 to 2"),
        (None, {"conditions": [1, 1]}, "twice"),
        (None, {"guidance": 2}, "needs a DiT"),
        (None, {"min_confidence": 0.5}, "needs `labeller`"),
        (shade, {"conditions": [0, 1]}, "draws 2 classes"),
        (None, {"generator": f"{toys.__file__}:untrained"}, "must return an EDM network"),
    ],
)
def test_options_that_do_not_fit_the_generator_are_refused(tmp_path, labeller, options, message):
    with pytest.raises(eb.EpsballError, match=message):
        eb.generate(labeller, 2, tmp_path / "out", **{"generator": GAUSSIANS} | options)


def test_an_unconditional_generator_needs_a_labeller(tmp_path):
    with pytest.raises(eb.EpsballError, match="takes no class"):
        eb.generate(None, 2, tmp_path / "out", generator=toys.save_generator(tmp_path / "model"))
