"""Generating, labelling and storing images."""

import hashlib
import json
from types import SimpleNamespace
from unittest import mock

import diffusers
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import toys

import epsball as eb
from epsball.generation import selection
from epsball.generation.samplers import SAMPLERS
from epsball.generation.sampling import Generator


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    return toys.save_generator(tmp_path_factory.mktemp("generator"))


def labeller():
    """Its classes are about equally common on noise."""
    return eb.load(lambda images: 3 * images[:, :, 3:6, 3:6].mean((2, 3)), class_names=["red", "green", "blue"])


def generate(generator, count, out, **options):
    return eb.generate(labeller(), count, out, **{"generator": generator, "steps": 3, "batch_size": 4} | options)


def save_pipeline(folder, scheduler, pipeline=diffusers.DDPMPipeline, **changes):
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel.from_config(toys.unet().config, sample_size=16, **changes)
    pipeline(unet, scheduler).save_pretrained(folder)
    return str(folder)


def draw(generator, sampler, ids=range(2)):
    return Generator(generator, sampler, 5, 0, torch.device("cpu"), "fp32")(ids)


@pytest.mark.parametrize(
    ("sampler", "options", "outputs", "stock"),
    [
        ("ddpm", {}, 3, {}),
        ("ddpm", {"variance_type": "fixed_large_log"}, 3, {"variance_type": "fixed_large"}),
        ("ddpm", {"variance_type": "learned_range"}, 6, {}),
        ("ddpm", {"variance_type": "learned"}, 6, {"variance_type": "fixed_small"}),
        ("ddim", {"variance_type": "learned_range"}, 6, {}),
        ("ddim", {"prediction_type": "v_prediction"}, 3, {}),
        ("dpm-solver", {"variance_type": "learned_range", "prediction_type": "v_prediction"}, 6, {}),
    ],
)
def test_samplers_give_the_stock_pipelines_images(tmp_path, sampler, options, outputs, stock):
    folder = save_pipeline(tmp_path, diffusers.DDPMScheduler(**options), out_channels=outputs)
    pipeline, chosen = diffusers.DDPMPipeline.from_pretrained(folder), SAMPLERS[sampler]
    kind = getattr(diffusers, chosen.scheduler)
    pipeline.scheduler = kind.from_config(pipeline.scheduler.config, **chosen.options, **stock)
    if sampler != "ddpm" or stock:
        pipeline.unet.conv_out.register_forward_hook(lambda _, __, output: output[:, :3])
    seeds = [int.from_bytes(hashlib.blake2b(f"0 {id_}".encode(), digest_size=7).digest()) for id_ in range(2)]
    expected = pipeline(2, [torch.Generator().manual_seed(seed) for seed in seeds], 5, output_type="np").images
    assert (draw(folder, sampler).permute(0, 2, 3, 1) - 255 * torch.from_numpy(expected)).abs().mean() < 0.3


@pytest.mark.parametrize("sampler", ["dpm-solver", "ddim", "ddpm"])
@pytest.mark.parametrize("schedule", ["squaredcos_cap_v2", "sigmoid"])
def test_a_perfect_denoiser_gives_back_its_data(tmp_path, monkeypatch, sampler, schedule):
    scheduler = diffusers.DDPMScheduler(beta_schedule=schedule, prediction_type="sample")

    def denoise(self, noisy, time, class_labels):
        """The mean of data from N(0.2, 0.2^2), given the noisy image."""
        signal = scheduler.alphas_cumprod[time[0]]
        slope = signal.sqrt() * 0.04 / (signal * 0.04 + 1 - signal)
        return SimpleNamespace(sample=0.2 + slope * (noisy - signal.sqrt() * 0.2))

    monkeypatch.setattr(diffusers.UNet2DModel, "forward", denoise)
    generate(save_pipeline(tmp_path / "model", scheduler), 4, tmp_path / "out", sampler=sampler, steps=None)
    images = eb.dataset(tmp_path / "out").tensors()[0] * 2 - 1
    assert (images.mean().item(), images.std().item()) == pytest.approx((0.2, 0.2), abs=0.035)


@pytest.mark.parametrize(
    ("pipeline", "scheduler", "cause"),
    [
        ("ConsistencyModelPipeline", "CMStochasticIterativeScheduler", "ConsistencyModelPipeline"),
        ("DDPMPipeline", "ScoreSdeVeScheduler", "ScoreSdeVeScheduler"),
        ("DDPMPipeline", "FlowMatchEulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler"),
    ],
)
def test_other_kinds_of_generator_are_refused_with_the_cause(tmp_path, pipeline, scheduler, cause):
    folder = save_pipeline(tmp_path / "model", getattr(diffusers, scheduler)(), getattr(diffusers, pipeline))
    with pytest.raises(eb.EpsballError, match=cause):
        generate(folder, 2, tmp_path / "out")


def test_a_latent_models_image_does_not_depend_on_its_batch(tmp_path):
    decoder = diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4)
    diffusers.LDMPipeline(decoder, toys.unet(), diffusers.DDIMScheduler()).save_pretrained(tmp_path)
    together, alone = draw(str(tmp_path), "ddpm"), draw(str(tmp_path), "ddpm", range(1, 2))
    assert (together[1].float() - alone[0]).abs().mean() < 0.5


@pytest.mark.parametrize("damage", ["cut short", "zeroed", "copied", "foreign"])
def test_a_bad_shard_is_named_and_its_cure_loses_nothing(generator, tmp_path, damage):
    generate(generator, 4, tmp_path)
    whole, before = (tmp_path / "train-00000.parquet").read_bytes(), eb.dataset(tmp_path).tensors()[0]
    bad = tmp_path / {"copied": "train-00000 copy.parquet", "foreign": "z.parquet"}.get(damage, "train-00000.parquet")
    bad.write_bytes({"cut short": whole[:900], "zeroed": whole[:500] + bytes(99) + whole[599:]}.get(damage, whole))
    if damage == "foreign":
        pd.DataFrame({"label": [1]}).to_parquet(bad)
    with pytest.raises(eb.EpsballError, match=f"{bad.name}.*Move it out"):
        generate(generator, 5, tmp_path)
    bad.unlink()
    assert generate(generator, 5, tmp_path)["images"] == 5
    assert torch.equal(eb.dataset(tmp_path).tensors()[0][:4], before)


def test_an_image_with_no_finite_answer_gets_no_label(generator, tmp_path):
    generate(generator, 1, tmp_path / "first")
    first = eb.dataset(tmp_path / "first").tensors()[0]

    def patchy(images):
        fails = (images[:, 0, 0, 0] > 0.5) != (first[0, 0, 0, 0] > 0.5)
        return labeller()(images).masked_fill(fails[:, None] & (torch.arange(3) == 1), torch.nan)

    with pytest.warns(eb.EpsballWarning, match="no finite answer"):
        eb.generate(patchy, 8, tmp_path / "out", generator=generator, steps=3)
    assert patchy(eb.dataset(tmp_path / "out").tensors()[0]).isfinite().all()


def test_a_run_does_not_carry_on_with_another_labeller(generator, tmp_path):
    generate(generator, 4, tmp_path)
    with pytest.raises(eb.EpsballError, match="another labeller"):
        eb.generate(lambda images: -labeller()(images), 6, tmp_path, generator=generator, steps=3)


@pytest.mark.parametrize("settings_stored", [True, False])
def test_a_run_does_not_carry_on_with_another_noise_schedule(tmp_path, settings_stored):
    folder, out = save_pipeline(tmp_path / "model", diffusers.DDPMScheduler()), tmp_path / "out"
    generate(folder, 4, out, precision="bf16", sampler="ddim")
    if not settings_stored:
        table = pq.read_table(out / "train-00000.parquet")
        about = json.loads(table.schema.metadata[b"epsball"])
        about.pop("generator_settings", None)
        metadata = table.schema.metadata | {b"epsball": json.dumps(about)}
        pq.write_table(table.replace_schema_metadata(metadata), out / "train-00000.parquet")
    assert generate(folder, 4, out, precision="fp32", sampler="ddim")["images"] == 4
    save_pipeline(folder, diffusers.DDPMScheduler(beta_end=0.002))
    with pytest.raises(eb.EpsballError, match="beta_end" if settings_stored else "other images"):
        generate(folder, 6, out, sampler="ddim")


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_shards_record_how_they_were_made(generator, tmp_path, sampler):
    summary = generate(generator, 6, tmp_path, sampler=sampler, seed=4)
    about = json.loads(pq.read_schema(tmp_path / "train-00000.parquet").metadata[b"epsball"])
    assert (about["format_version"], about["sampler"], about["steps"], about["seed"]) == (1, sampler, 3, 4)
    assert all(about[key] == summary[key] for key in ("spacing", "generator_hash", "labeller_hash", "sampler_settings"))
    settings = about["sampler_settings"]
    assert len(settings.get("timesteps") or settings["noise_levels"]) == 3
    assert {"precision", "rho" if "edm" in sampler else "beta_schedule"} <= settings.keys()
    json.dumps(summary, allow_nan=False)
    data = eb.dataset(tmp_path)
    images, labels = data.tensors()
    assert (images.shape, data.class_names) == ((6, 3, 16, 16), ["red", "green", "blue"])
    assert torch.equal(labels, toys.answers(labeller(), images))
    assert len(images.unique(dim=0)) == 6


def test_filtering_and_balancing(generator, tmp_path):
    summary = generate(generator, 9, tmp_path, min_confidence=0.45, balance=True)
    rows = pd.read_parquet(tmp_path / "train-00000.parquet")
    assert rows.label.value_counts().tolist() == summary["class_counts"] == [3, 3, 3]
    assert rows.confidence.min() >= 0.45
    assert summary["drawn"] > 9
    with pytest.raises(eb.EpsballError, match="still short"):
        generate(generator, 1, tmp_path / "never", min_confidence=0.99, batch_size=25)


def test_an_interrupted_run_carries_on_to_the_same_images(generator, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "_SECONDS_PER_SHARD", 0)
    draw, drawn = Generator.__call__, []

    def interrupted(self, ids):
        drawn.append(ids.start)
        if drawn.count(8) == 1 and ids.start == 8:
            raise KeyboardInterrupt
        return draw(self, ids)

    with mock.patch.object(Generator, "__call__", interrupted):
        with pytest.raises(KeyboardInterrupt):
            generate(generator, 14, tmp_path / "cut")
        generate(generator, 14, tmp_path / "cut")
    assert drawn.count(4) == 1
    generate(generator, 17, tmp_path / "cut")
    generate(generator, 17, tmp_path / "whole")
    assert torch.equal(*(eb.dataset(tmp_path / name).tensors()[0] for name in ("cut", "whole")))
    with pytest.raises(eb.EpsballError, match="another seed"):
        generate(generator, 20, tmp_path / "cut", seed=1)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_samples_that_are_not_finite_are_refused(tmp_path, value):
    unet = toys.unet()
    torch.nn.init.constant_(unet.conv_out.bias, value)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "broken")
    with pytest.raises(eb.EpsballError, match="not finite"):
        generate(str(tmp_path / "broken"), 2, tmp_path / "out", sampler="ddpm")
    assert not (tmp_path / "out").exists()


def test_train_reads_what_generate_wrote(cli, generator, tmp_path):
    options = ("--generator", generator, "--steps", "2", "--out", tmp_path)
    assert cli("generate", "--count", "10", "--labeller", f"{toys.__file__}:untrained", *options)[0] == 0
    result = eb.train(toys.untrained(), *toys.stripes(30), generated=tmp_path, epochs=1, eps=0.5)
    assert result.summary["generated_images"] == 10


@pytest.mark.data
@pytest.mark.download
def test_the_default_generator_makes_pictures_that_a_classifier_recognises(real, tmp_path):
    eb.generate(f"{real}/models/nets.py:cifar_cnn", 16, tmp_path)
    rows = pd.read_parquet(tmp_path / "train-00000.parquet")
    assert rows.confidence.mean() > 0.6
    assert rows.label.nunique() >= 5
