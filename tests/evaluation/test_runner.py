"""The runner serves a stored record only for the very same attack and goal."""

from dataclasses import replace

import pytest
import torch
import toys

import epsball as eb
from epsball.core.losses import Goal
from epsball.core.threats import L2, Linf
from epsball.evaluation.runner import AttackRun, Runner
from epsball.evaluation.samples import Samples
from epsball.evaluation.settings import Settings
from epsball.results.shards import ShardStore

IMAGES, LABELS = toys.problem(toys.cnn(), 3)
AIMED = Goal(LABELS, (LABELS + 1) % 10)
CHANGES = {
    "nothing": {},
    "eps": {"attacker": {"threat": Linf(0.2)}},
    "norm": {"attacker": {"threat": L2(0.1)}},
    "attack": {"attacker": {"attack": eb.parse_attack("pgd(steps=3)")}},
    "seed": {"attacker": {"seed": 1}},
    "white_box": {"attacker": {"white_box": True}},
    "quantize": {"attacker": {"quantize": True}},
    "targets": {"goal": {"targets": (LABELS + 2) % 10}},
    "any_class": {"goal": {"any_class": True}},
    "kept": {"run": {"kept": "solved"}},
    "early_stop": {"run": {"early_stop": lambda positions: lambda *_: None}},
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_stored_record_is_found_only_if_nothing_has_changed(tmp_path, name):
    samples = Samples.of(eb.dataset(IMAGES, LABELS), eb.load(toys.cnn()), "cpu", None)
    runner = Runner(samples, Settings(precision="fp32"), ShardStore(tmp_path))
    runner.classify_clean([samples.classifier])
    first = runner.attacker(samples.classifier, eb.parse_attack("pgd(steps=2)"), Linf(0.1), white_box=False)

    def shards_after(attacker=None, goal=None, run=None):
        changed = replace(first, **attacker or {})
        attack_run = AttackRun(changed, runner.cache.table_for("adversarial", changed), **run or {})
        runner.attack(attack_run, torch.arange(3), replace(AIMED, **goal or {}))
        return len(list(tmp_path.glob("adversarial-*/*.parquet")))

    assert shards_after() == 1
    assert shards_after(**CHANGES[name]) == (1 if name == "nothing" else 2)
