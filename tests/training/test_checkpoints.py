"""A training folder's good weights outlive whatever happens to the file that resuming reads."""

import shutil

import pytest
import torch
import toys

import epsball as eb

WEIGHTS = ("best.safetensors", "last.safetensors")


def train(out, model_seed=0, data_seed=1, **options):
    options = {"eps": 0.5, "epochs": 1, "batch_size": 8, "validation": 4, "out": out} | options
    return eb.train(toys.cnn(3, seed=model_seed), *toys.stripes(20, data_seed), **options)


def weights_in(folder):
    return [(folder / name).read_bytes() for name in WEIGHTS]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(folder)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def zero_the_best_weights(path):
    content = path.read_bytes()
    start = content.index(torch.load(path)["weights"]["best"]["9.weight"].numpy().tobytes())
    path.write_bytes(content[:start] + bytes(3072) + content[start + 3072 :])


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (zero_the_best_weights, "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: torch.save(toys.cnn(3).state_dict(), path), "was not written by epsball"),
        (lambda path: train(path.parent / "other", eps=0.4), "belongs to another run"),
        (lambda path: train(path.parent / "other", model_seed=1), "belongs to another run"),
        (lambda path: train(path.parent / "other", data_seed=2), "belongs to another run"),
    ],
    ids=["zeroed", "cut short", "empty", "missing", "foreign", "other plan", "other start", "other data"],
)
def test_a_bad_state_is_named_and_the_weights_stay(folder, finished, harm, cause):
    harm(folder / "resume.pt")
    if (folder / "other").exists():
        shutil.copy(folder / "other" / "resume.pt", folder)
    with pytest.raises(eb.EpsballError, match=f"resume.pt {cause}.*overwrite=True"):
        train(folder)
    assert weights_in(folder) == weights_in(finished)


def test_no_zeroed_block_goes_unnoticed(folder, finished):
    content = (finished / "resume.pt").read_bytes()
    for start in range(0, len(content), 4096):
        block = content[start : start + 4096]
        (folder / "resume.pt").write_bytes(content[:start] + bytes(len(block)) + content[start + 4096 :])
        with pytest.raises(eb.EpsballError, match="is damaged"):
            train(folder)
    assert weights_in(folder) == weights_in(finished)


def test_damaged_weights_are_mended_from_a_good_state(folder, finished):
    (folder / WEIGHTS[0]).write_bytes(b"")
    (folder / WEIGHTS[1]).unlink()
    train(folder)
    assert weights_in(folder) == weights_in(finished)


def test_a_process_that_saves_without_checksums_can_still_carry_on(tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        train(tmp_path)
    assert "Carrying on after epoch 1." in train(tmp_path).summary["notes"]
