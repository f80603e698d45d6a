"""Pictures are decoded as a viewer shows them."""

import io
import struct
import zlib

import pytest
import toys
from on_disk import (
    CNN,
)
from PIL import Image

import epsball as eb


@pytest.mark.data
@pytest.mark.parametrize(
    ("odd", "plain"),
    [
        ("Landscape_6.jpg", "Landscape_1.jpg"),
        ("hopper_orientation_3.webp", "hopper.webp"),
        ("hopper_orientation_6.webp", "hopper.webp"),
        ("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg"),
        *((f"hopper.{suffix}", "hopper.png") for suffix in ("avif", "bmp", "gif", "jpg")),
    ],
)
def test_pictures_decode_as_a_viewer_shows_them(real, odd, plain):
    first, second = (eb.dataset(real / "formats" / name).tensors()[0] for name in (odd, plain))
    assert (first - second).abs().mean() < 0.05


@pytest.mark.data
def test_sixteen_bits_are_scaled_and_every_format_is_attacked(real):
    deep = eb.dataset(real / "formats" / "basn0g16.png").tensors()[0]
    assert 0.3 < deep.mean() < 0.7
    assert eb.attack(eb.load(toys.cnn(), size=16), real / "formats").images.shape == (23, 3, 16, 16)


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


@pytest.mark.data
def test_every_picture_format_goes_through_the_command(cli, real, tmp_path):
    pictures = [path for path in (real / "formats").iterdir() if path.suffix.lower() in Image.registered_extensions()]
    assert cli("attack", real / "formats", "--model", CNN, "--size", 32, "--out", tmp_path)[0] == 0
    assert len(list((tmp_path / "images").iterdir())) == len(pictures)
