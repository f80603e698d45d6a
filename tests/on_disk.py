"""Helpers that lay data out on disk, and see how it is read."""

import json

import torch
import toys
from PIL import Image

import epsball as eb


def labels_seen(data, model=None, **options):
    rows = eb.attack(model or toys.cnn(), data, eps=0, allow_low_accuracy=True, **options).rows
    return dict(zip(rows.image, rows.label, strict=True))


def write(folder, *names):
    for name, image in zip(names, toys.pictures(len(names)), strict=True):
        toys.save(image, folder / name)
    return folder


CNN = f"{toys.__file__}:cnn"

IMAGE = toys.pictures(1, (3, 4, 4))[0]


def lay_out(folder, images, files=()):
    for name in images.split() if isinstance(images, str) else images:
        toys.save(IMAGE, folder / name)
    for name, content in dict(files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def labelled(data):
    """Each image's file name, with its label as written."""
    return data.labels and {data.names[row].rpartition("/")[2]: data.labels[row] for row in data.rows}


def read(*arguments, **options):
    return labelled(eb.dataset(*arguments, **options))


IMAGES, LABELS = toys.problem(toys.cnn(), 7)

LEVELS = (IMAGES * 255).round().byte().numpy()


def assert_reads_as_the_tensors(data, **options):
    images, labels = eb.dataset(data, label_base=0, **options).tensors()
    assert torch.equal(images, IMAGES)
    assert torch.equal(labels, LABELS)
    assert eb.attack(toys.cnn(), eb.dataset(data, label_base=0, **options), attack="fgsm").clean_accuracy == 1


def photos(folder):
    """Smooth pictures, wide and tall."""
    coarse = Image.fromarray((toys.pictures(1)[0] * 255).byte().permute(1, 2, 0).numpy())
    folder.mkdir()
    pictures = [coarse.resize(size) for size in ((151, 97), (90, 131), (123, 100))]
    for index, picture in enumerate(pictures):
        picture.save(folder / f"{index}.png")
    return pictures


def network_input(model, folder):
    seen = []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(eb.dataset(folder).tensors(model)[0])
    return seen[0]


def fine_tuned(model, out, side=16):
    images, labels = toys.pictures(6, (3, side, side)), torch.arange(6) % 3
    options = {"eps": 0, "epochs": 1, "batch_size": 4, "validation": 2, "optimiser": "sgd", "precision": "fp32"}
    return eb.train(model, images, labels, "fgsm", out=out, **options).model, images
