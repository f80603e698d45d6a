"""Generating, labelling and storing images."""

import json
from unittest import mock

import diffusers
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import toys

import epsball as eb
from epsball.generation import selection
from epsball.generation.sampling import Generator


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    return toys.save_generator(tmp_path_factory.mktemp("generator"))


def labeller():
    """Its classes are about equally common on noise."""
    return eb.load(lambda images: 3 * images[:, :, 3:6, 3:6].mean((2, 3)), class_names=["red", "green", "blue"])


def generate(generator, count, out, **options):
    return eb.generate(labeller(), count, out, **{"generator": generator, "steps": 3, "batch_size": 4} | options)


def test_the_ddpm_sampler_is_the_stock_pipelines(generator):
    streams = []
    call = diffusers.DDPMPipeline.__call__

    def spy(pipeline, count, generator, **options):
        streams.extend(torch.Generator().manual_seed(stream.initial_seed()) for stream in generator)
        return call(pipeline, count, generator=generator, **options)

    with mock.patch.object(diffusers.DDPMPipeline, "__call__", spy):
        ours = Generator(generator, "ddpm", 10, 0, torch.device("cpu"), "fp32")(range(2))
    stock = diffusers.DDPMPipeline.from_pretrained(generator)(2, streams, 10, output_type="np").images
    assert (ours.permute(0, 2, 3, 1) - 255 * torch.from_numpy(stock)).abs().max() < 0.6


@pytest.mark.parametrize("sampler", ["dpm-solver", "ddim", "ddpm"])
def test_shards_record_how_they_were_made(generator, tmp_path, sampler):
    summary = generate(generator, 6, tmp_path, sampler=sampler, seed=4)
    about = json.loads(pq.read_schema(tmp_path / "train-00000.parquet").metadata[b"epsball"])
    assert (about["format_version"], about["sampler"], about["steps"], about["seed"]) == (1, sampler, 3, 4)
    assert all(about[key] == summary[key] for key in ("spacing", "generator_hash", "labeller_hash"))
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
