"""Several processes under torchrun give the results of one."""

import json
import os
import socket
import subprocess
import sys

import pandas as pd
import pytest
import torch
import toys
from safetensors.torch import load_file

from epsball import study

pytestmark = pytest.mark.slow

# The images are large and the batches small, so that there are several pools to share.
STUDY = f"""
[[transfer]]
name = "transfer"
data = "large.npz"
sources = '{toys.__file__}:cnn'
targets = ['{toys.__file__}:cnn', '{toys.__file__}:plain']
attacks = ["pgd+di", "mim+admix(copies=1)", "uap"]
steps = 2
[[attack]]
name = "attack"
data = "large.npz"
model = '{toys.__file__}:cnn'
attack = "pgd"
steps = 2
[[evaluate]]
name = "evaluate"
data = "large.npz"
model = '{toys.__file__}:cnn'
eps = 0.1
[[generate]]
name = "generate"
labeller = '{toys.__file__}:cnn'
generator = "generator"
steps = 2
count = 11
batch_size = 2
[[train]]
name = "train"
data = "small.npz"
model = '{toys.__file__}:exact_mixer'
recipe = ["n-fgsm+gce", "trades(steps=2)+awp"]
optimiser = "sgd"
eps = 0.4
epochs = 2
batch_size = 9
validation = 3
"""


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=variables)


def launch(nodes, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = ["--nnodes", nodes, "--nproc-per-node", 2 // nodes, "--master-addr", "127.0.0.1", "--master-port", port]
    running = [torchrun(*options, "--node-rank", rank, "-m", "epsball", *arguments) for rank in range(nodes)]
    return [(*process.communicate(timeout=400), process.returncode) for process in running]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    images = toys.pictures(13, (3, 340, 340))
    toys.save_arrays(folder / "large.npz", images, None)
    toys.save_stripes(folder / "small.npz", 30)
    toys.save_generator(folder / "generator")
    (folder / "study.toml").write_text(STUDY)
    return folder, study.run(folder / "study.toml", folder / "alone", device="cpu")


@pytest.mark.parametrize("nodes", [1, 2])
def test_two_processes_give_the_results_of_one(alone, nodes):
    folder, expected = alone
    out = folder / f"nodes-{nodes}"
    outputs = launch(nodes, "run", folder / "study.toml", "--out", out, "--json", "--debug")
    assert [code for *_, code in outputs] == [0] * nodes, outputs
    assert len(json.loads("".join(output for output, *_ in outputs))["cells"]) == len(expected.cells)
    rows, wanted = pd.read_parquet(out / "results.parquet"), expected.rows
    columns = ["step", "id", "attack", "target", "prediction", "robust", "queries"]
    pd.testing.assert_frame_equal(rows[columns], pd.read_parquet(folder / "alone" / "results.parquet")[columns])
    assert rows[rows.step == "attack"].id.tolist() == list(range(13))
    assert len(wanted) == len(rows)
    made = pd.concat(map(pd.read_parquet, out.glob("shards/adversarial-*/*.parquet")))
    assert made.id.value_counts().tolist() == [4] * 13
    for path in (folder / "alone" / "cells").rglob("*"):
        other = out / path.relative_to(folder / "alone")
        if path.name == "last.safetensors":
            torch.testing.assert_close(load_file(other), load_file(path))
        elif path.name.startswith("train-"):
            pd.testing.assert_frame_equal(pd.read_parquet(other), pd.read_parquet(path))
        elif path.parent.name == "images":
            assert other.read_bytes() == path.read_bytes()


def test_two_processes_find_the_distances_of_one(alone, cli):
    alone, _ = alone
    arguments = ["distance", alone / "large.npz", "--model", f"{toys.__file__}:cnn", "--attack", "nearest(steps=5)"]
    assert cli(*arguments, "--out", alone / "distance-1")[0] == 0
    assert [code for *_, code in launch(1, *arguments, "--out", alone / "distance-2")] == [0]
    one, two = (pd.read_parquet(alone / f"distance-{count}" / "results.parquet") for count in (1, 2))
    pd.testing.assert_frame_equal(one, two, rtol=1e-3)


def test_a_mistake_stops_every_process(alone):
    folder, _ = alone
    arguments = ("attack", folder / "small.npz", "--model", f"{toys.__file__}:cnn", "--out", folder / "alone")
    outputs = launch(2, *arguments)
    assert all(code != 0 and "different job" in errors for _, errors, code in outputs)
