"""The search behind `auto` and the defaults of `ma`.

    python benchmarks/search.py DATA SPACE --source M --target M ... --minutes 15 --log FILE

An attack is one level of each factor of a space. Each trial runs a new attack on one small batch. A Bayesian linear
model of the targets' margins, with an effect for each level and each batch, draws the next attack (Thompson sampling),
so that every trial informs every factor. Trials are appended to the log, and a later run builds on them.
"""

import argparse
import json
import time
import tomllib
import warnings
from pathlib import Path

import numpy as np
import torch

import epsball as eb
from epsball.attacks.attacker import Attacker
from epsball.core.threats import parse_threat
from epsball.evaluation.cache import ResultCache
from epsball.evaluation.fitting import Fitter
from epsball.evaluation.samples import Samples
from epsball.models.diagnostics import diagnose
from epsball.models.fast.tuning import tune
from epsball.results.shards import ShardStore
from epsball.runtime.isolation import isolated


class Effects:
    """The posterior of each level's effect on the score."""

    def __init__(self, space, trials, batches):
        self.levels = [(factor, level) for factor, levels in space["factors"].items() for level in levels]
        self.space = space
        design = np.zeros((len(trials), len(self.levels) + batches))
        for row, trial in zip(design, trials, strict=True):
            row[: len(self.levels)] = [trial["levels"].get(factor) == level for factor, level in self.levels]
            row[len(self.levels) + trial["batch"]] = 1
        scores, noise = np.array([trial["score"] for trial in trials]), 0.05
        prior = np.diag([0.03**-2] * len(self.levels) + [1.0] * batches)
        for _ in range(3):
            self.covariance = np.linalg.inv(design.T @ design / noise**2 + prior)
            self.mean = self.covariance @ design.T @ scores / noise**2
            freedom = len(trials) - np.trace(design @ self.covariance @ design.T) / noise**2
            noise = np.sqrt((np.square(scores - design @ self.mean).sum() + 10 * 0.05**2) / (freedom + 10))

    def best(self, effects):
        named = dict(zip(self.levels, effects, strict=False))
        return {name: max(levels, key=lambda one: named[name, one]) for name, levels in self.space["factors"].items()}

    def show(self, trials):
        for factor, levels in self.space["factors"].items():
            means = [self.mean[self.levels.index((factor, level))] for level in levels]
            uses = [sum(trial["levels"].get(factor) == level for trial in trials) for level in levels]
            shown = (
                f"{one or 'none'} {100 * (m - max(means)):+.1f} ({n})"
                for one, m, n in zip(levels, means, uses, strict=True)
            )
            print(f"{factor}: {', '.join(shown)}")
        print(f"{len(trials)} trials. Best: {self.space['attack'].format(**self.best(self.mean))}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("space", help="A table of spaces.toml.")
    parser.add_argument("--source", action="append", required=True)
    parser.add_argument("--target", action="append", required=True)
    parser.add_argument("--eps", default="16/255")
    parser.add_argument("--images", type=int, default=96, help="From the start of the data.")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--targeted", action="store_true", help="Aim at the classes in the data's table.")
    parser.add_argument("--log", type=Path, required=True)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    space = tomllib.loads(Path(__file__).with_name("spaces.toml").read_text())[options.space]
    trials = [json.loads(line) for line in options.log.read_text().splitlines()] if options.log.exists() else []
    models = {name: eb.load(name) for name in {*options.source, *options.target}}
    data = eb.dataset(options.data, limit=options.images, training=True)
    samples = Samples.of(data, models[options.source[0]], None, None)
    images, labels = samples.images(torch.arange(len(samples))), samples.labels.to(samples.classifier.device)
    fast_models = {name: tune(diagnose(model, images)) for name, model in models.items()}
    fit = Fitter(samples, samples.labels, (), ResultCache(ShardStore()), ())
    batches = torch.arange(len(images)).split(options.batch)
    generator, deadline = np.random.default_rng(len(trials)), time.monotonic() + 60 * options.minutes
    groups = len(batches) * len(options.source)
    with isolated(0, images.device):
        while time.monotonic() < deadline:
            effects = Effects(space, trials, groups)
            levels = effects.best(generator.multivariate_normal(effects.mean, 2 * effects.covariance))
            batch, source = divmod(len(trials) % groups, len(options.source))
            rows, source = batches[batch], options.source[source]
            aims = samples.targets[rows].to(labels) if options.targeted else None
            attack, goal = eb.parse_attack(space["attack"].format(**levels)), eb.Goal(labels[rows], aims)
            attacker = fit(Attacker(fast_models[source], attack, parse_threat(options.eps, "linf"), len(trials)), None)
            made = attacker(images[rows], goal, rows).images
            margins = torch.stack([goal.margin(fast_models[name](made)) for name in options.target if name != source])
            score, fooled = float((margins / 2).sigmoid().mean()), float((margins > 0).float().mean())
            trials.append({"levels": levels, "batch": len(trials) % groups, "score": score, "fooled": fooled})
            with options.log.open("a") as log:
                print(json.dumps(trials[-1]), file=log)
    Effects(space, trials, groups).show(trials)
    print(f"The last {groups} trials fooled {np.mean([trial['fooled'] for trial in trials[-groups:]]):.1%}.")


if __name__ == "__main__":
    main()
