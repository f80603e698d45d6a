"""Runs seeded jobs of every command, to show that a change to the code has changed no image and no count.

Record them with each version, on one machine, and then compare the two folders.
"""

import argparse
import json
import shlex
import warnings
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import pandas as pd
import torch
from safetensors.torch import load_file, save_file

import epsball as eb
from epsball import cli

ATTACKS = [
    "fgsm",
    "pgd(restarts=2)",
    "mim+se+ma",
    "bim+di+tr+ma --heads {out}/heads.safetensors",
    "auto",
    "sim+ti(size=3) --aim least-likely",
    "vmi+sgm+logit --aim 3",
    "apgd-t --steps 10 --eps 2/255",
    "apgd-dlr --steps 20 --norm l2 --eps 0.2",
    "fab --steps 8 --eps 2/255",
    "fab --steps 8 --norm l2 --eps 0.3",
    "square --steps 100",
    "square --steps 100 --norm l2 --eps 1",
    "nes --steps 3",
    "cw --steps 60 --norm l2 --eps 0.5",
    "jsma --norm l0 --eps 10",
    "uap --steps 5",
]
TRAIN = "train {data} --limit 300 --test-limit 12 --epochs 2 --batch-size 32"
COMMANDS = [
    "fit-heads {data} --model {mixer} --limit 64 --out {out}/heads.safetensors",
    *(f"attack {{data}} --model {{mixer}} --limit 12 --attack {attack}" for attack in ATTACKS),
    "transfer {data} --limit 12 --source {cnn} --target {mixer} --target {mixer}+jpeg+bits --passes 40"
    " --attack auto --attack admix --attack bsr --attack sia --attack ops --attack dem --attack mef --attack bpa",
    "transfer {data} --limit 12 --source {cnn}+{mixer} --target {robust}+resize --attack dim --attack auto+ma",
    "transfer {data} --limit 24 --source {mixer} --target {cnn} --attack mim+tr --only-correct --norm l2 --eps 1",
    "generate --count 2 --steps 2 --labeller {cnn}",
    f"{TRAIN} --model cifar-cnn",
    f"{TRAIN} --model {{mixer}} --recipe trades(steps=2)+awp --optimiser sgd",
    f"{TRAIN} --model {{cnn}} --recipe fgsm-once,mart(steps=2) --eps 4/255 --augment crop",
    f"{TRAIN} --model cifar-vit --recipe transferred(steps=2) --source {{cnn}}",
    "evaluate {data} --limit 40 --model {robust} --eps 1/255 --eps 4/255",
    "run {out}/study.toml",
]
STUDY = """
[[transfer]]
name = "sweep"
data = '{data}'
limit = 8
sources = '{mixer}'
targets = '{cnn}'
attacks = "mim+ma(keep={{p}})"
sweep = {{ p = [0.8, 1] }}
"""
VARYING = {"seconds", "training_seconds", "versions", "hardware", "notes", "warnings", "data", "cell", "folder"}


def python_jobs(names):
    """Those whose images the commands do not save."""
    data, robust = eb.dataset(names["data"], limit=8), eb.load(names["robust"])
    rounding = eb.load(lambda images: robust((images * 255).round() / 255).softmax(1))
    torch.manual_seed(0)
    vit = eb.load("cifar-vit")
    yield eb.evaluate(robust, data, eps="4/255", suite="autoattack").images
    yield eb.evaluate(robust, data, eps=0.5, norm="l2").images
    yield eb.evaluate(rounding, data, eps="8/255").images
    yield eb.attack(vit, data.tensors()[0], None, "pna+tgr+fpr", steps=3).images
    yield eb.gradcam(names["cnn"], data)


def record(out, data, nets):
    out.mkdir(parents=True)
    models = {"cnn": "cifar_cnn", "mixer": "cifar_mixer", "robust": "cifar_resnet2b"}
    names = {name: f"{nets}:{function}" for name, function in models.items()} | {"data": data, "out": out}
    (out / "study.toml").write_text(STUDY.format(**names))
    for number, command in enumerate(COMMANDS):
        arguments = shlex.split(command.format(**names))
        with (out / f"{number}.log").open("w") as log, redirect_stdout(log), redirect_stderr(log), suppress(SystemExit):
            cli.main(arguments if "--out" in arguments else [*arguments, "--out", str(out / str(number))])
        assert "--out" in arguments or (out / str(number) / "summary.json").exists(), f"See {number}.log"
    for number, images in enumerate(python_jobs(names)):
        save_file({"images": images.contiguous()}, out / f"python-{number}.safetensors")


def figures(value):
    if isinstance(value, dict):
        return {key: figures(item) for key, item in value.items() if key not in VARYING}
    return [figures(item) for item in value] if isinstance(value, list) else value


def is_same(first, second):
    if first.suffix == ".safetensors":
        ours, theirs = load_file(first), load_file(second)
        return all(torch.equal(ours[name], theirs[name]) for name in ours)
    if first.suffix == ".parquet":
        ours, theirs = (pd.read_parquet(path).drop(columns=list(VARYING), errors="ignore") for path in (first, second))
        return ours.equals(theirs[ours.columns])
    if first.name == "summary.json":
        ours, theirs = (figures(json.loads(path.read_text())) for path in (first, second))
        return all(theirs.get(key) == value for key, value in ours.items())
    return first.read_bytes() == second.read_bytes()


def compare(first, second):
    patterns = ("*.safetensors", "*/*.safetensors", "*/*.parquet", "*/summary.json", "*/**/*.png")
    files = sorted(path.relative_to(first) for pattern in patterns for path in first.glob(pattern))
    different = [path for path in files if not (second / path).exists() or not is_same(first / path, second / path)]
    print(*different, f"{len(different)} of {len(files)} files differ.", sep="\n")
    raise SystemExit(bool(different))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("out", type=Path)
    recording.add_argument("data", help="CIFAR-10.")
    recording.add_argument("nets", help="A Python file with cifar_cnn, cifar_mixer and cifar_resnet2b.")
    recording.set_defaults(run=record)
    comparing.add_argument("first", type=Path)
    comparing.add_argument("second", type=Path)
    comparing.set_defaults(run=compare)
    options = vars(parser.parse_args())
    warnings.simplefilter("ignore")
    options.pop("run")(**options)


if __name__ == "__main__":
    main()
