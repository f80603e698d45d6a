"""The bookkeeping of a robustness evaluation: which images are still robust, and what each stage found and cost."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from epsball.attacks.attack import Attack
from epsball.attacks.attacker import Attacker, full_pool_size
from epsball.attacks.driver import EarlyStop
from epsball.core.batch import chunks, rows_where, select
from epsball.core.losses import NO_ANSWER, Goal
from epsball.core.rng import Rng
from epsball.core.threats import Threat
from epsball.evaluation.predictions import Predictions, rivals_and_gaps
from epsball.evaluation.runner import AttackRun, Runner, shared_map
from epsball.models.fast.model import FastModel
from epsball.results.shards import Record
from epsball.runtime.distributed import process_group
from epsball.runtime.progress import bar

UNBROKEN = -1

Found = Callable[[Tensor, Tensor, "Stage"], None]
"""Receives the positions and adversarial images of newly broken images."""


@dataclass
class Stage:
    """Its fields are keys of summary.json."""

    name: str
    eps: float
    standing: int
    """Images still robust when it began."""
    found: int = 0
    queries: int = 0
    gradients: int = 0
    seconds: float = 0.0
    alone: int | None = None
    """For a user's attack: how many of the images that the suite left it broke, whatever the user's others did."""


class EvaluationState:
    """Attacks only ever remove images from the survivors, so the result is the worst case for each image."""

    def __init__(self, runner: Runner, clean: Predictions, labels: Tensor, found: Found, keeps_images: bool) -> None:
        self.runner = runner
        self.classifier = runner.samples.classifier
        self.clean = clean
        self.labels = labels
        self.robust = clean.most == labels
        self.broken_by = torch.full_like(labels, UNBROKEN)
        """An index into `stages`."""
        self.unanswered = clean.most == NO_ANSWER
        """The scores are not finite, for the clean image or for the one that broke it."""
        self.had_gradient = torch.zeros_like(self.robust)
        self.queries = torch.zeros_like(labels)
        self.distances = torch.zeros(len(labels))
        self.stages: list[Stage] = []
        self.runs = 1
        """How many attacks share an image's limit of queries."""
        self.is_weak_bound = False
        """The attacks that could run, or the gradients that they followed, are known to miss much."""
        self._found = found
        self._keeps_images = keeps_images
        self._calls = 0
        self._open = self.robust

    def fast_model(self, threat: Threat, precision: str | None = None) -> FastModel:
        """In the job's own precision, unless another is named."""
        return self.runner.fast_model(self.classifier, precision or self.runner.precision(threat), True)

    def rivals_for(self, model: FastModel) -> tuple[Tensor, Tensor]:
        """Each image's rival classes and their clean gaps, from the scores behind the output if that hides them."""
        is_hidden = any(member.repair and member.repair.scores for member in model.members)
        if not is_hidden and (self.classifier.output.kind == "logits" or not self.classifier.has_guide):
            return self.clean.rivals, self.clean.gaps

        def read(positions: Tensor) -> Tensor:
            images = self.runner.clean_images(positions)
            return torch.cat(self.classifier.in_batches(len(images), lambda rows: model(images[rows]))).cpu()

        return rivals_and_gaps(torch.cat(shared_map(read, self.runner.pools())), self.labels)

    def survivors(self) -> Tensor:
        return rows_where(self.robust)

    def shuffled(self, positions: Tensor, site: str) -> Tensor:
        """An order for `positions` that the seed fixes."""
        rng = Rng.seeded(self.runner.settings.seed, self.runner.samples.ids(positions))
        return rng.at(site, len(self.stages)).uniform().argsort(stable=True)

    def begin(self, name: str, threat: Threat, among: Tensor | None = None) -> Stage:
        """`among` marks images to attack in place of the survivors, to count what this stage breaks `alone`."""
        self.stages.append(Stage(name, threat.eps, int(self.robust.sum()), alone=None if among is None else 0))
        self._threat = threat
        self._open = self.robust if among is None else among.clone()
        return self.stages[-1]

    def attack_as_black_box(self, name: str, attack: Attack, threat: Threat) -> None:
        """A stage that asks the model itself, within any limit on that."""
        attacker = self.runner.attacker(self.classifier, attack, threat, white_box=True, runs=self.runs)
        self.begin(name, threat)
        self.attack(attacker.attack, attacker.fast_model)

    def attack(
        self,
        attack: Attack,
        fast_model: FastModel,
        positions: Tensor | None = None,
        targets: Tensor | None = None,
        early_stop: Callable[[Tensor], EarlyStop] | None = None,
        restarts: Tensor | None = None,
    ) -> Tensor:
        """Runs an attack in the current stage, by default on all survivors, and returns each one's best margin.

        A position may appear several times, with different `targets` or numbers in `restarts`.
        """
        positions = rows_where(self._open) if positions is None else positions
        self._calls += 1  # so that each call gets its own random starts
        seed = self.runner.settings.seed * 10**6 + self._calls
        attacker = Attacker(fast_model, attack, self._threat, seed, white_box=True)
        attacker.check()
        table = self.runner.cache.table_for("stage", attacker)
        run = AttackRun(attacker, table, "solved" if self._keeps_images else "a few solved", early_stop)
        goal = Goal(self.labels[positions], targets, any_class=True)
        closest = torch.full((len(positions),), -torch.inf)
        pools = torch.arange(len(positions)).split(full_pool_size(self.classifier)) if len(positions) else ()
        with bar(f"{self.stages[-1].name} at {self._threat.label}", len(positions)) as advance:

            def attack_rows(rows: Tensor) -> list[Record]:
                numbers = select(restarts, rows)
                return self.runner.attack(run, positions[rows], select(goal, rows), advance, restarts=numbers)

            for turn in chunks(len(pools), process_group().size):
                waiting = [rows[self._open[positions[rows]]] for rows in pools[turn]]
                records = self._shared_out(attack_rows, waiting)
                for pool in pools[turn]:  # as if one process had taken them in order
                    rows = pool[self._open[positions[pool]]].tolist()
                    closest[rows] = torch.tensor([records[row]["closest"] for row in rows])
                    self._record(positions[rows], [records[row] for row in rows])
        return closest

    def _shared_out(self, attack_rows: Callable[[Tensor], list[Record]], pools: list[Tensor]) -> dict[int, Record]:
        """By row of `positions`. GPUs get even shares. CPUs keep whole pools, so that any number computes alike."""
        rows = torch.cat(pools)
        shares = pools if self.classifier.device.type == "cpu" else rows.tensor_split(process_group().size)
        return dict(zip(rows.tolist(), chain(*shared_map(attack_rows, shares)), strict=True))

    def _record(self, positions: Tensor, records: list[Record]) -> None:
        stage = self.stages[-1]
        broken: dict[int, Record] = {}
        for position, record in zip(positions.tolist(), records, strict=True):
            stage.queries += record["queries"]
            stage.gradients += record["gradients"]
            stage.seconds += record["seconds"]
            if record["solved"]:
                broken.setdefault(position, record)
        queries = torch.tensor([record["queries"] for record in records], dtype=torch.long)
        self.queries.index_add_(0, positions, queries)
        self.had_gradient[positions[[row for row, record in enumerate(records) if record["had_gradient"]]]] = True

        newly = [position for position in sorted(broken) if self.robust[position]]
        self._open[sorted(broken)] = False
        if stage.alone is not None:
            stage.alone += len(broken)
        stage.found += len(newly)
        self.robust[newly] = False
        self.broken_by[newly] = len(self.stages) - 1
        self.distances[newly] = torch.tensor([broken[position]["distance"] for position in newly])
        self.unanswered[[position for position in newly if broken[position]["closest"] == torch.inf]] = True
        if kept := [position for position in newly if broken[position]["has_image"]]:
            images = self.classifier.place(torch.stack([broken[position]["image"] for position in kept]))
            self.runner.cache.witness(self.classifier, "adversarial", images)
            self._found(torch.tensor(kept), images, stage)
