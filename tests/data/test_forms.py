"""Every form of data gives what the same pictures give as plain files."""

import gzip
import hashlib
import io
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torchvision
import toys
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import epsball as eb
from epsball.core.preprocessing import Preprocessing
from epsball.data.decoding import to_picture

IMAGES, LABELS = toys.problem(toys.cnn(), 7)
LEVELS, CNN = (IMAGES * 255).round().byte().numpy(), f"{toys.__file__}:cnn"


def assert_reads_as_the_tensors(data, **options):
    images, labels = eb.dataset(data, label_base=0, **options).tensors()
    assert torch.equal(images, IMAGES)
    assert torch.equal(labels, LABELS)
    assert eb.attack(toys.cnn(), eb.dataset(data, label_base=0, **options), attack="fgsm").clean_accuracy == 1


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": LEVELS, "labels": LABELS},
        {"X": LEVELS.transpose(0, 2, 3, 1), "Y": LABELS[:, None].numpy().astype(np.uint16)},
        {"arr_0": IMAGES.double().permute(0, 2, 3, 1), "arr_1": np.eye(10)[LABELS]},
        {"x_train": LEVELS[:2], "y_train": LABELS[:2], "x_test": LEVELS.astype(">i4"), "y_test": LABELS.float()},
    ],
)
def test_npz(tmp_path, arrays):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    assert_reads_as_the_tensors(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": LEVELS, "b": LABELS}, "Name two of them"),
        ({"images": LEVELS, "answers": LABELS}, "Name two of them"),
        ({"x": LEVELS.astype(float) + 0.5}, "Divide by 255"),
        ({"x": LEVELS[:, :, :, :3]}, "which axis"),
        ({"x": LEVELS.reshape(7, -1)}, "Reshape"),
        ({"x": LEVELS, "y": LABELS[:3]}, "7 images"),
        ({"x": np.array([print], dtype=object)}, "plain arrays"),
    ],
)
def test_an_unclear_npz_names_the_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(eb.EpsballError, match=cause):
        eb.dataset(tmp_path / "data.npz")


class Stream(IterableDataset):
    def __iter__(self):
        return ({"image": to_picture(image), "label": int(label)} for image, label in zip(IMAGES, LABELS, strict=True))


PAIRS = TensorDataset(IMAGES, LABELS)
STREAMS = {
    "dataset": PAIRS,
    "subset": Subset(TensorDataset(IMAGES.flip(0), LABELS.flip(0)), range(6, -1, -1)),
    "loader": DataLoader(PAIRS, 3),
    "training loader": DataLoader(PAIRS, 3, shuffle=True, drop_last=True),
    "unbatched loader": DataLoader(PAIRS, None),
    "pictures in dicts": Stream(),
    "channels last": list(zip(LEVELS.transpose(0, 2, 3, 1), LABELS.tolist(), strict=True)),
}


@pytest.mark.parametrize("name", STREAMS)
def test_torch_data_sets_and_loaders(name):
    assert_reads_as_the_tensors(STREAMS[name])
    state = torch.get_rng_state()
    assert len(eb.dataset(STREAMS[name], skip=2, limit=3)) == 3
    assert torch.equal(state, torch.get_rng_state())


def test_a_normalising_data_set_is_refused():
    with pytest.raises(eb.EpsballError, match="Undo the normalisation"):
        eb.evaluate(toys.cnn(), DataLoader(TensorDataset(IMAGES * 4 - 2, LABELS), 4))


def test_mixed_sizes_are_framed_alike_in_every_form(tmp_path):
    images = [toys.pictures(1, (3, *size))[0] for size in ((16, 16), (40, 20), (9, 33))]
    for index, image in enumerate(images):
        toys.save(image, tmp_path / f"{index}.png")
    model, paths = eb.load(toys.cnn(), size=16), sorted(tmp_path.iterdir())
    expected = eb.attack(model, tmp_path, eps=0).images
    for form in (images, paths, [to_picture(image) for image in images]):
        assert torch.equal(eb.attack(model, form, eps=0).images, expected)
        with pytest.raises(eb.EpsballError, match="--size"):
            eb.attack(toys.cnn(), form)


@pytest.mark.parametrize(("name", "label_key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_archives(tmp_path, monkeypatch, name, label_key):
    """A small archive in the official layout, with torchvision told to expect its checksums."""
    kind, images = getattr(torchvision.datasets, name.upper()), (toys.pictures(5, (3, 32, 32)) * 255).round().byte()
    folder = tmp_path / "root" / kind.base_folder
    folder.mkdir(parents=True)

    def stored(file, content):
        (folder / file).write_bytes(pickle.dumps(content))
        return hashlib.md5((folder / file).read_bytes()).hexdigest()

    for split, rows in (("train_list", slice(2)), ("test_list", slice(2, 5))):
        file, batch = (
            getattr(kind, split)[0][0],
            {"data": images[rows].flatten(1).numpy(), label_key: [1, 2, 3, 4, 5][rows]},
        )
        monkeypatch.setattr(kind, split, [[file, stored(file, batch)]])
    monkeypatch.setitem(kind.meta, "md5", stored(kind.meta["filename"], {kind.meta["key"]: list("abcdef")}))
    with tarfile.open(archive := tmp_path / kind.filename, "w:gz") as file:
        file.add(folder, kind.base_folder)
    monkeypatch.setattr(kind, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
    monkeypatch.setattr("torchvision.datasets.utils._urlretrieve", lambda url, path: shutil.copy(archive, path))
    for cache, data in enumerate((name, name.upper().replace("R", "R-"), archive, folder, folder.parent)):
        monkeypatch.setenv("EPSBALL_DATA", str(tmp_path / f"cache{cache}"))
        monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, **_: url)
        found, labels = eb.dataset(data).tensors()
        assert torch.equal(found, images[2:] / 255)
        assert labels.tolist() == [3, 4, 5]
        assert (len(training := eb.dataset(data, training=True)), len(training.test())) == (2, 3)
    (folder / kind.test_list[0][0]).write_bytes(pickle.dumps(print))
    with pytest.raises(eb.EpsballError, match="official files"):
        eb.dataset(folder)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_mnist_archives(tmp_path, monkeypatch, suffix):
    raw, digits = tmp_path / "MNIST" / "raw", LEVELS[:, 0]
    raw.mkdir(parents=True)
    images = struct.pack(">4i", 2051, *digits.shape) + digits.tobytes()
    labels = struct.pack(">2i", 2049, 7) + bytes(range(1, 8))
    for prefix in ("train", "t10k"):
        for name, content in (("images-idx3", images), ("labels-idx1", labels)):
            (raw / f"{prefix}-{name}-ubyte{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    monkeypatch.setenv("EPSBALL_DATA", str(tmp_path))
    for data in (raw, tmp_path, *([] if suffix else ["mnist"])):
        found, numbers = eb.dataset(data).tensors()
        assert torch.equal(found, IMAGES[:, :1])
        assert numbers.tolist() == list(range(1, 8))


@pytest.mark.parametrize(
    ("test_labels", "fetched"), [(LABELS.tolist(), "test-0.parquet"), ([-1] * 7, "validation-0.parquet")]
)
def test_a_hub_data_set_brings_only_the_split_in_use(tmp_path, monkeypatch, test_labels, fetched):
    hub, cache, cells = tmp_path / "hub", tmp_path / "cache", []
    for image in IMAGES:
        to_picture(image).save(buffer := io.BytesIO(), "png")
        cells.append({"bytes": buffer.getvalue()})
    hub.mkdir()
    cache.mkdir()
    for split, labels in (("train", LABELS.tolist()), ("validation", LABELS.tolist()), ("test", test_labels)):
        pq.write_table(pa.table({"image": cells, "label": labels}), hub / f"{split}-0.parquet")

    def snapshot(name, repo_type, allow_patterns):
        assert (name, repo_type) == ("someone/pictures", "dataset")
        for pattern in [allow_patterns] if isinstance(allow_patterns, str) else allow_patterns:
            for file in hub.glob(pattern):
                shutil.copy(file, cache)
        return cache

    class Remote:
        def glob(self, pattern):
            return [f"datasets/someone/pictures/{file.name}" for file in hub.iterdir()]

        def open(self, path, mode, block_size):
            return (hub / path.rpartition("/")[2]).open(mode)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    monkeypatch.setattr("huggingface_hub.HfFileSystem", Remote)
    assert_reads_as_the_tensors("someone/pictures")
    assert [file.name for file in cache.iterdir()] == [fetched]
    assert len(eb.dataset("someone/pictures", training=True).test()) == 7
    assert sorted(file.name for file in cache.iterdir()) == sorted([fetched, "train-0.parquet"])


def test_awkward_file_names_stay_inside_the_output(tmp_path):
    names = ["..png", "é ü.png", "=1+1.png", "x" * 251 + ".bmp", os.fsdecode(b"caf\xe9.png"), "a\\..\\b.png"]
    for name, image in zip(names, IMAGES, strict=False):
        toys.save(image, tmp_path / "data" / "0" / f"n{name}"[-255:])
    (tmp_path / "data" / "0" / "again").symlink_to(tmp_path / "data")
    eb.attack(toys.cnn(), tmp_path / "data", attack="fgsm", out=tmp_path / "out", allow_low_accuracy=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out"]
    assert len(list((tmp_path / "out" / "images" / "0").iterdir())) == len(names)


def test_ids_that_lost_their_zeros_and_unquoted_commas(tmp_path):
    for name, image in zip(("007.png", "é.png"), IMAGES, strict=False):
        toys.save(image, tmp_path / name)
    (tmp_path / "labels.csv").write_text("sep=;\nID;Class\n7;0\ne\u0301;3\n", "utf-8")
    assert dict(zip((data := eb.dataset(tmp_path)).names, data.labels, strict=True)) == {"007.png": 0, "é.png": 3}
    (tmp_path / "labels.csv").write_text("id,class\n7,crane, bird\n")
    with pytest.raises(eb.EpsballError, match="more cells than the header"):
        eb.dataset(tmp_path)
    (tmp_path / "labels.csv").write_text("id,class\n7,0\n", "utf-16")
    with pytest.raises(eb.EpsballError, match="CSV UTF-8"):
        eb.dataset(tmp_path)


def claiming(path, width, height):
    """A PNG whose header claims this size."""
    Image.new("1", (1, 1)).save(buffer := io.BytesIO(), "png")
    header = b"IHDR" + struct.pack(">2I", width, height) + buffer.getvalue()[24:29]
    path.write_bytes(buffer.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + buffer.getvalue()[33:])
    return path


def test_input_past_a_limit_is_refused_unread(cli, tmp_path):
    with (tmp_path / "labels.csv").open("wb") as file:
        file.truncate(2**33)
    for arguments, limit in (
        ([claiming(tmp_path / "a.png", 50_000, 50_000), "--size", 16], "178,956,970 pixels"),
        ([claiming(tmp_path / "b.png", 5000, 5000)], "Give --size"),
        ([tmp_path / "b.png", "--size", 9000], "4096 x 4096"),
        ([tmp_path], "at most 134,217,728"),
    ):
        code, _, errors = cli("attack", *arguments, "--model", CNN)
        assert (code, len(errors.splitlines())) == (2, 1)
        assert limit in errors


def test_a_checkpoint_may_hold_a_training_scripts_other_values(tmp_path):
    torch.save(
        {"state_dict": toys.cnn(seed=3).state_dict(), "best": np.float64(0.9), "out": tmp_path}, tmp_path / "w.pth"
    )
    assert torch.equal(eb.load(f"{CNN}={tmp_path}/w.pth")(IMAGES), toys.cnn(seed=3)(IMAGES))


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        (["--model", "resnet5O"], "Did you mean 'resnet50'"),
        (["--model", "torchvision:resnet81"], "Did you mean"),
        (["--model", "results/trained/model"], "no model at"),
        (["--model", f"{CNN}+jpg"], "jpeg"),
        (["--model", f"{CNN}+jpeg(quality=0)"], "1 to 100"),
        (["--model", CNN, "--classes", "nowhere.txt"], "Cannot read the list of classes"),
        (["--model", CNN, "--attack", "bsr", "--passes", "3"], "Allow more"),
    ],
)
def test_mistakes_in_names(cli, tmp_path, arguments, cure):
    toys.save(IMAGES[0], tmp_path / "0" / "a.png")
    code, _, errors = cli("attack", tmp_path, *arguments)
    assert (code, len(errors.splitlines())) == (2, 1)
    assert cure in errors


def test_a_missing_extra_names_its_install_command(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    code, _, errors = cli("generate", "--count", 1, "--labeller", CNN, "--out", tmp_path / "out")
    assert (code, errors) == (2, "Error: generate needs diffusers: pip install 'epsball[diffusion]'\n")
    with pytest.raises(eb.EpsballError):
        cli("generate", "--count", 1, "--labeller", CNN, "--out", tmp_path / "out", "--debug")


@pytest.mark.slow
def test_no_network_takes_two_lines(tmp_path):
    toys.save(IMAGES[0], tmp_path / "a.png")
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    variables |= {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "epsball", "attack", tmp_path / "a.png", "--model", "resnet18.a1_in1k"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 2)
    assert "network" in done.stderr


@pytest.mark.data
def test_every_picture_format_goes_through_the_command(cli, real, tmp_path):
    pictures = [path for path in (real / "formats").iterdir() if path.suffix.lower() in Image.registered_extensions()]
    assert cli("attack", real / "formats", "--model", CNN, "--size", 32, "--out", tmp_path)[0] == 0
    assert len(list((tmp_path / "images").iterdir())) == len(pictures)


def test_a_data_set_of_exact_and_inexact_images_gives_one_type():
    data = eb.dataset([(IMAGES[0], 0), (IMAGES[1] * 0.77, 1)])
    assert [data.source.read([row], Preprocessing()).dtype for row in (0, 1)] == [torch.float32] * 2


@pytest.mark.parametrize(
    ("folders", "expected"),
    [(["0", "10", "2"], [0, 10, 2]), (["n01440764", "n02102040"], [0, 217]), (["Goldfish", "tench"], [1, 0])],
)
def test_an_image_folder_gets_the_labels_of_its_path(tmp_path, folders, expected):
    for name in folders:
        toys.save(IMAGES[0], tmp_path / name / "a.png")
    model = eb.load(toys.cnn(1000), class_names=["tench, Tinca", "goldfish, Carassius", *map("c{}".format, range(998))])
    for data in (tmp_path, torchvision.datasets.ImageFolder(tmp_path)):
        assert eb.attack(model, data, eps=0, allow_low_accuracy=True).rows.label.tolist() == expected
