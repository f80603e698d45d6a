"""Running one cell through the same call that its command uses."""

from inspect import signature
from pathlib import Path
from typing import Any

import pandas as pd

from epsball import api
from epsball.api.declaring import declared_options
from epsball.api.jobs import model_for
from epsball.attacks.catalogue import parse_attack
from epsball.attacks.edits.heads import Heads
from epsball.core.hashing import digest
from epsball.evaluation.cache import ResultCache
from epsball.evaluation.samples import Samples
from epsball.models.loading.names import python_file
from epsball.models.model import Model
from epsball.results.shards import ShardStore
from epsball.runtime.devices import Device
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import Unavailable, silenced
from epsball.study.cells import Cell
from epsball.study.resources import Resources
from epsball.study.schema import DATA_KEYS, JOBS, MODEL_KEYS, SUBSET_KEYS

_WITNESSED = 4
_FIXED = {"allow_low_accuracy": True, "keep_images": False}
"""For every job that takes them."""


def run_cell(
    cell: Cell, resources: Resources, folder: Path, shards: ShardStore, device: Device, absent: dict[str, str]
) -> tuple[dict[str, Any], pd.DataFrame | None]:
    """Its summary and rows. The sources and targets that are not to be had go into `absent`, and the rest is run."""
    arguments = _arguments(cell, resources, absent) | {"seed": cell.seed, "device": device}
    if cell.kind == "heads":
        return process_group().on_main(lambda: _fit_heads(arguments, folder, shards)), None
    job = JOBS[cell.kind]
    fixed = {name: value for name, value in _FIXED.items() if name in signature(job).parameters}
    result = job(out=folder, **arguments, **fixed)
    return (result, None) if cell.kind == "generate" else (result.summary, result.rows)


def _arguments(cell: Cell, resources: Resources, absent: dict[str, str]) -> dict[str, Any]:
    """The cell's options as its job takes them: with models loaded, data opened, and paths from the study file."""
    arguments = {key: value for key, value in cell.options.items() if key not in SUBSET_KEYS}
    arguments |= _models(cell, resources, absent)
    arguments |= {key: resources.data(arguments[key], cell, key) for key in DATA_KEYS if key in arguments}
    if "heads" in arguments:  # those of a source that is not to be had are not needed
        arguments["heads"] = [resources.heads(one) for one in cell.named("heads") if one.text not in resources.missing]
    if attacks := [parse_attack(name, resources.path(".")) for name in cell.attacks]:
        arguments |= {"attack": attacks[0]} if cell.kind == "attack" else {"attacks": attacks}
    if python_file(arguments.get("norm", "")):
        arguments["norm"] = resources.located(arguments["norm"])
    if cell.kind == "generate":
        arguments["generator"] = resources.model_entry(cell.value("generator")).model
        arguments.setdefault("labeller", None)
    names = {"data": "images"} | {one.key: name for name, one in declared_options(JOBS[cell.kind]).items() if one.key}
    return {names.get(key, key): value for key, value in arguments.items()}


def _models(cell: Cell, resources: Resources, absent: dict[str, str]) -> dict[str, Model | list[Model]]:
    loaded: dict[str, Model] = {}
    by_key: dict[str, Model | list[Model]] = {}
    for key in (key for key in MODEL_KEYS if key in cell.options):
        for named in cell.named(key):
            try:
                loaded[named.name] = loaded.get(named.name) or resources.model(named, cell.seed)
            except Unavailable as error:
                absent[named.name] = str(error)
        if not (found := [loaded[named.name] for named in cell.named(key) if named.name in loaded]):
            raise Unavailable(f"{named.name} is not available. {absent[named.name]}")
        by_key[key] = found if isinstance(cell.options[key], list) else found[0]
    return by_key


def _fit_heads(options: dict[str, Any], folder: Path, shards: ShardStore) -> dict[str, Any]:
    """Fitting has no result folder to carry on from, so the heads are cached with the study's other work."""
    data, model, device = options["images"], options["model"], options["device"]
    cache = ResultCache(shards)
    with silenced():  # fitting says it all again
        samples = Samples.of(data, model_for(data, model, device), device, options.get("batch_size"))
    table = cache.table("heads", samples.classifier, model.fingerprint(), samples.preprocessing)
    cache.witness(samples.classifier, "clean", samples.images(next(samples.pools(_WITNESSED))))
    settings = {key: value for key, value in options.items() if key not in ("model", "images", "device")}
    key = digest(settings, data.source.stamp(), data.rows, samples.labels)
    heads = Heads.from_tensor(table.once(key, lambda: api.fit_heads(**options).to_tensor()))
    heads.save(folder / "heads.safetensors")
    return {"kind": "heads", **heads.about}
