"""The demo command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import epsball as eb
from epsball.api.options import Device, Overwrite
from epsball.cli.options import Json
from epsball.cli.terminal import print_result

SOURCE = "deit_tiny_patch16_224.fb_in1k"
TARGETS = ("resnet18.a1_in1k", "mobilenetv2_100.ra_in1k", SOURCE)
OUT = Path("epsball-demo")
PHOTOS = Path(__file__).parent / "photos"
ATTACKS = ("bim", "mim", "mim+ma", "auto")


def demo(
    out: Annotated[Path, Option(help="The folder for the report.")] = OUT,
    overwrite: Overwrite = False,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Attack a few bundled photographs on one small model, and see whether that fools two others."""
    overwrite = overwrite or out == OUT  # only the demo's own folder is replaced unasked
    result = eb.transfer(
        SOURCE, TARGETS, PHOTOS, attacks=ATTACKS, passes=20, device=device, out=out, overwrite=overwrite
    )
    print_result(result.summary, out, as_json)
