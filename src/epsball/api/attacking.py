"""`attack` and `transfer`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from epsball.api.jobs import Folder, Job, Result, model_for, running, several
from epsball.attacks.attack import Attack, describe
from epsball.attacks.catalogue import parse_attack
from epsball.attacks.edits.heads import Heads
from epsball.core.stats import share, wilson
from epsball.core.threats import Amount, parse_amount, parse_threat
from epsball.data.dataset import Dataset
from epsball.data.loading import dataset
from epsball.data.sources import Tensors
from epsball.evaluation.settings import Settings
from epsball.evaluation.transfer.job import Transfer, TransferPlan
from epsball.evaluation.transfer.rates import NO_AIM
from epsball.models.loading.load import ModelLike, load
from epsball.models.model import Model
from epsball.results import outputs
from epsball.runtime.devices import Device
from epsball.runtime.distributed import process_group

HeadsLike = Heads | str | PathLike[str]


@dataclass(frozen=True)
class AttackResult(Result):
    """What `attack` made, and how well it worked."""

    images: Tensor = field(repr=False)
    """[N, C, H, W] in [0, 1]."""
    success: Tensor = field(repr=False)
    """[N]: the model gets the image wrong, or with `targets`, answers the target."""
    queries: Tensor = field(repr=False)
    """[N]: the forward passes that the attack spent on each image, apart from verdicts."""
    attack: Attack = field(repr=False)
    """The attack with whatever was fitted for it, such as a universal perturbation, to use on other images."""
    clean_accuracy: float | None
    robust_accuracy: float | None
    """Accuracy under this one attack, which is only an upper bound on robustness."""
    error_rate: float | None
    """The share of all images that are wrong after the attack."""
    fooling_rate: float | None
    """The share of the images right when clean that are wrong after the attack."""


def attack(
    model: ModelLike,
    images: Any,
    labels: Any = None,
    attack: str | Attack = "auto",
    *,
    eps: Amount | None = None,
    norm: str = "linf",
    steps: int | None = None,
    passes: int | None = None,
    step_size: Amount | None = None,
    targets: Any = None,
    heads: HeadsLike | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "auto",
    device: Device = None,
    out: Folder = None,
    overwrite: bool = False,
    keep_images: bool = True,
    allow_low_accuracy: bool = False,
) -> AttackResult:
    """Makes an adversarial version of each image for one model.

    `images` is a tensor (uint8, or floats in [0, 1]), a path, or an `epsball.dataset`. Without labels, the model's
    clean predictions serve. Under linf, `eps` defaults to 8/255.

    `targets` is a class, one class per image, "least-likely", or "table" for the data's own
    target column. With `out`, the images, tables and report are written there. Images that come from files or go to
    files are rounded to 8 bits. With `keep_images=False`, memory does not grow with their number.
    """
    settings = Settings(seed, batch_size, precision, device, allow_low_accuracy)
    with running("attack", settings) as job:
        threat, attacks = parse_threat(eps, norm), _attacks([attack], steps, passes, step_size)
        data = dataset(images, labels)
        models = [model_for(data, model, device)]
        quantize = out is not None or data.path is not None
        plan = TransferPlan(
            models, models, attacks, threat, targets, _heads(heads), False, True, quantize, out is not None
        )
        work = _prepare(job, plan, data, settings, out, overwrite)
        given = data.source.images if isinstance(data.source, Tensors) else torch.empty(0, *work.image_shape)
        kept: list[Tensor] = []
        files = outputs.png_names(data) if job.folder else {}

        def keep(ids: Tensor, clean: Tensor, adversarial: Tensor) -> None:
            if keep_images:
                kept.append(adversarial.to(given.device))
            if job.folder:
                for id_, before, after in zip(ids.tolist(), clean, adversarial, strict=True):
                    outputs.write_png(before, job.folder / "clean" / files[id_])
                    outputs.write_png(after, job.folder / "images" / files[id_])

        rows, summary = work.run(keep)
        rows["success"] = (rows.prediction != rows.label).where(rows.aim == NO_AIM, rows.prediction == rows.aim)
        if files:
            rows["file"] = rows.id.map(files)
        (cell,) = summary["cells"]
        robust = cell["images"] - cell["fooled"]
        rates = {name: cell[name] for name in ("clean_accuracy", "error_rate", "fooling_rate")}
        rates["robust_accuracy"] = share(robust, len(rows))
        counts = {"interval": wilson(robust, len(rows)), "no_answer": cell["no_answer"]}
        result = job.finish(summary | rates | counts, rows, work.examples, models)
        success = torch.tensor(rows.success.to_numpy(bool), device=given.device)
        # The processes took the pools in turn.
        pools = [
            pool.to(given.device)
            for turn in zip_longest(*process_group().gather(kept))
            for pool in turn
            if pool is not None
        ]
        made = torch.cat([given.new_empty(0, *given.shape[1:], dtype=torch.float32), *pools])
        queries = torch.tensor(rows.queries.to_numpy(int))
        return AttackResult(
            **vars(result), images=made, success=success, queries=queries, attack=work.attacks[0], **rates
        )


def transfer(
    sources: ModelLike | Sequence[ModelLike],
    targets: ModelLike | Sequence[ModelLike],
    images: Any,
    labels: Any = None,
    attacks: str | Attack | Sequence[str | Attack] = "auto",
    *,
    eps: Amount | None = None,
    norm: str = "linf",
    steps: int | None = None,
    passes: int | None = None,
    step_size: Amount | None = None,
    aim: Any = None,
    heads: HeadsLike | Sequence[HeadsLike] | None = None,
    only_correct: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "auto",
    device: Device = None,
    out: Folder = None,
    overwrite: bool = False,
    allow_low_accuracy: bool = False,
) -> Result:
    """Runs every attack on every source model, and scores the images on every target model.

    `aim` makes the attacks targeted, and takes what `attack` takes as `targets`. `only_correct` keeps just the
    images that every model gets right. Under linf, `eps` defaults to 16/255. The result's `cells` hold the rates.
    """
    settings = Settings(seed, batch_size, precision, device, allow_low_accuracy)
    with running("transfer", settings) as job:
        threat, parsed = parse_threat(eps, norm, 16 / 255), _attacks(several(attacks), steps, passes, step_size)
        data = dataset(images, labels)
        from_, to = _models(several(sources), several(targets), data, device)
        quantize = data.path is not None
        plan = TransferPlan(
            from_, to, parsed, threat, aim, _heads(heads), only_correct, False, quantize, out is not None
        )
        work = _prepare(job, plan, data, settings, out, overwrite)
        rows, summary = work.run()
        return job.finish(summary, rows, work.examples, [*from_, *to])


def _prepare(job: Job, plan: TransferPlan, data: Dataset, settings: Settings, out: Folder, overwrite: bool) -> Transfer:
    head_files = [heads.path for heads in plan.heads if heads.path is not None]
    job.write_to(out, overwrite, data, [*plan.sources, *plan.targets], other_inputs=head_files)
    job.identify(
        models=job.models,
        sources=[model.name for model in plan.sources],
        targets=[model.name for model in plan.targets],
        attacks=[describe(one) for one in plan.attacks],
        threat=repr(plan.threat),
        aim=plan.aim.tolist() if hasattr(plan.aim, "tolist") else plan.aim,
        heads=[repr(heads) for heads in plan.heads],
        only_correct=plan.only_correct,
        seed=settings.seed,
        precision=settings.precision,
    )
    work = Transfer(plan, data, settings, job.shards)
    job.begin(data=work.inputs, computation=job.folder and work.behaviours)
    for heads in work.heads if job.folder and process_group().is_main else ():
        heads.save(f"{job.folder}/heads/{heads.fingerprint()}.safetensors")
    return work


def _attacks(
    attacks: Sequence[str | Attack], steps: int | None, passes: int | None, step_size: Amount | None
) -> list[Attack]:
    size = None if step_size is None else parse_amount(step_size, "The step size")
    return [parse_attack(one).with_steps(steps, size, passes) for one in attacks]


def _heads(heads: HeadsLike | Sequence[HeadsLike] | None) -> list[Heads]:
    return [] if heads is None else [one if isinstance(one, Heads) else Heads.load(one) for one in several(heads)]


def _models(sources: list[Any], targets: list[Any], data: Dataset, device: Device) -> tuple[list[Model], list[Model]]:
    """A model that is both source and target is loaded once. Different models get different names."""
    sources, targets = ([tuple(one) if isinstance(one, list) else one for one in side] for side in (sources, targets))
    loaded: dict[ModelLike, Model] = {}
    uses: Counter[str] = Counter()
    for given in dict.fromkeys([*sources, *targets]):
        model = model_for(data, given, device)
        uses[model.name] += 1
        loaded[given] = model if uses[model.name] == 1 else load(model, name=f"{model.name} ({uses[model.name]})")
    return [loaded[given] for given in sources], [loaded[given] for given in targets]
