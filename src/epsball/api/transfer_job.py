"""The steps that `attack` and `transfer` take, from their arguments to their results."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from epsball.api.declaring import several
from epsball.api.jobs import Folder, Job, model_for
from epsball.api.results import AttackResult
from epsball.attacks.attack import Attack, describe
from epsball.attacks.catalogue import PAPER_ATTACKS, parse_attack
from epsball.attacks.edits.heads import Heads
from epsball.core.stats import share, wilson
from epsball.core.threats import Amount, parse_amount
from epsball.data.dataset import Dataset
from epsball.evaluation.aims import is_reached, parse_aim
from epsball.evaluation.keeping import AdversarialImages
from epsball.evaluation.queries import book_the_rest
from epsball.evaluation.transfer.job import Transfer, TransferPlan
from epsball.models.loading.load import load
from epsball.models.meter import Meter
from epsball.models.model import Model
from epsball.runtime.devices import Device
from epsball.runtime.distributed import process_group


def with_paper_attacks(attacks: Sequence[Any]) -> list[Any]:
    """The name "paper" stands for the paper's 24."""
    return [one for given in attacks for one in (PAPER_ATTACKS if str(given).lower() == "paper" else [given])]


def parse_attacks(
    attacks: Sequence[str | Attack], *, steps: int | None, passes: int | None, step_size: Amount | None
) -> list[Attack]:
    size = None if step_size is None else parse_amount(step_size, "The step size")
    return [parse_attack(one).with_steps(steps, size, passes) for one in attacks]


def load_models(
    sources: list[Any], targets: list[Any], data: Dataset, device: Device
) -> tuple[list[Model], list[Model]]:
    """A model that is both source and target is loaded once. Different models get different names."""
    everyone = [tuple(one) if isinstance(one, list) else one for one in (*sources, *targets)]  # a list is an ensemble
    loaded: dict[Any, Model] = {}
    uses: Counter[str] = Counter()
    for given in dict.fromkeys(everyone):
        model = model_for(data, given, device)
        uses[model.name] += 1
        loaded[given] = model if uses[model.name] == 1 else load(model, name=f"{model.name} ({uses[model.name]})")
    models = [loaded[given] for given in everyone]
    return models[: len(sources)], models[len(sources) :]


def begin(job: Job, data: Dataset, out: Folder, overwrite: bool, *, aim: Any, heads: Any, **fields: Any) -> Transfer:
    """Claims the folder, diagnoses the models and classifies the clean images. The `fields` are the plan's."""
    plan = TransferPlan(
        aim=parse_aim(aim),
        heads=[one if isinstance(one, Heads) else Heads.load(one) for one in several(heads) if one is not None],
        illustrated=out is not None,
        **fields,
    )
    head_files = [one.path for one in plan.heads if one.path is not None]
    job.write_to(out, overwrite, data, [*plan.sources, *plan.targets], other_inputs=head_files)
    job.identify(
        models=job.models,
        sources=[model.name for model in plan.sources],
        targets=[model.name for model in plan.targets],
        attacks=[describe(one) for one in plan.attacks],
        threat=repr(plan.threat),
        aim=plan.aim.tolist() if hasattr(plan.aim, "tolist") else plan.aim,
        heads=[repr(one) for one in plan.heads],
        only_correct=plan.only_correct,
        queries=meter.limit if isinstance(meter := plan.sources[0].network, Meter) else None,
        seed=job.settings.seed,
        precision=job.settings.precision,
    )
    work = Transfer.prepare(plan, data, job.settings, job.shards)
    job.begin(data=work.inputs, computation=job.folder and work.behaviours())
    if job.folder and process_group().is_main:
        for fitted in work.heads:
            fitted.save(f"{job.folder}/heads/{fitted.fingerprint()}.safetensors")
    return work


def run_attack(job: Job, work: Transfer, data: Dataset, models: list[Model], keep_images: bool) -> AttackResult:
    """Runs a transfer of one cell, stores its images, and reports that cell's rates as the job's own."""
    kept = AdversarialImages(data, work.image_shape, job.folder, in_memory=keep_images)
    rows, summary = work.run(kept.add)

    book_the_rest(work.runner.samples.classifier, rows)
    rows["success"] = is_reached(rows)
    if kept.file_names:
        rows["file"] = rows.id.map(kept.file_names)
    (cell,) = summary["cells"]
    robust = cell["images"] - cell["fooled"]
    summary |= {
        "clean_accuracy": cell["clean_accuracy"],
        "error_rate": cell["error_rate"],
        "fooling_rate": cell["fooling_rate"],
        "robust_accuracy": share(robust, len(rows)),
        "interval": wilson(robust, len(rows)),
        "no_answer": cell["no_answer"],
    }
    return AttackResult.of(
        job.finish(summary, rows, work.examples, models),
        rows,
        images=kept.gathered(),
        success=torch.tensor(rows.success.to_numpy(bool), device=kept.device),
        queries=torch.tensor(rows.queries.to_numpy(int)),
        attack=work.attacks[0],
    )
