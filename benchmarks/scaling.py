"""How the command line's time and memory grow with the data.

python benchmarks/scaling.py IMAGENET CIFAR10 --cnn M
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from common import print_hardware, print_header, print_row, timed

import epsball as eb
from epsball.data.sources import Files

MODEL = "resnet18.a1_in1k"


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "epsball", *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def growth(options, folder):
    print_header("Command", "Images", "Seconds", "Peak MB")
    commands = {"transfer": ("--source", options.cnn, "--target", options.cnn), "attack": ("--model", options.cnn)}
    for command, models in commands.items():
        for count in (1000, 10_000):
            given = ("--attack", "mim", "--steps", 5, "--limit", count, "--out", folder / f"{command}{count}")
            (_, status, usage), seconds = timed(os.wait4, start(command, options.cifar10, *models, *given).pid, 0)
            assert status == 0
            print_row(command, count, f"{seconds:.1f}", usage.ru_maxrss // 1024)


def large_folder(options, folder):
    """50,000 links to the given pictures, with a label table."""
    data, many = eb.dataset(options.imagenet, label_base=1), folder / "many"
    many.mkdir()
    copies = [shutil.copy(path, folder) for path in data.source.paths]
    lines = ["file,label"]
    for number in range(50_000):
        os.link(original := Path(copies[number % len(copies)]), many / f"{number}{original.suffix}")
        lines.append(f"{number},{data.labels[number % len(copies)]}")
    (many / "labels.csv").write_text("\n".join(lines))
    started, process = time.perf_counter(), start("attack", many, "--model", MODEL, "--out", folder / "out")
    while not any(folder.glob("out/shards/*/*.parquet")):
        assert process.poll() is None
        time.sleep(0.05)
    print(f"\nThe first results for 50,000 images were on disk after {time.perf_counter() - started:.1f} s.")
    process.kill()

    spent, read = [], Files.read
    Files.read = lambda *given: (outcome := timed(read, *given), spent.append(outcome[1]))[0][0]
    for attack in ("auto", "mim"):
        spent.clear()
        seconds = timed(eb.attack, MODEL, eb.dataset(many, label_base=1, limit=24), attack=attack)[1]
        print(f"Decoding took {sum(spent) / seconds:.1%} of {attack} on {MODEL}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("imagenet")
    parser.add_argument("cifar10")
    parser.add_argument("--cnn", required=True, help="A trained CIFAR-10 model.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_hardware()
    with tempfile.TemporaryDirectory() as folder:
        growth(options, Path(folder))
        large_folder(options, Path(folder))


if __name__ == "__main__":
    main()
