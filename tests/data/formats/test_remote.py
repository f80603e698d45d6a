"""CIFAR and MNIST from their official archives."""

import gzip
import hashlib
import pickle
import shutil
import struct
import tarfile

import pytest
import torch
import torchvision
import toys
from on_disk import IMAGES, LEVELS

import epsball as eb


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
