"""Running one cell through the same call that its command uses."""

from pathlib import Path
from typing import Any

import pandas as pd

from epsball import api
from epsball.api.jobs import model_for
from epsball.attacks.edits.heads import Heads
from epsball.core.hashing import digest
from epsball.evaluation.cache import ResultCache
from epsball.evaluation.samples import Samples
from epsball.generation.sampling import DEFAULT_MODEL
from epsball.models.model import Model
from epsball.results.shards import ShardStore
from epsball.runtime.devices import Device
from epsball.runtime.distributed import process_group
from epsball.runtime.messages import Unavailable, silenced
from epsball.study.cells import Cell
from epsball.study.resources import Resources
from epsball.study.schema import DATA_KEYS, MODEL_KEYS

_WITNESSED = 4


def run_cell(
    cell: Cell, resources: Resources, folder: Path, shards: ShardStore, device: Device, absent: dict[str, str]
) -> tuple[dict[str, Any], pd.DataFrame | None]:
    """Its summary and rows. The sources and targets that are not to be had go into `absent`, and the rest is run."""
    options = {key: value for key, value in cell.options.items() if key not in ("split", "skip", "limit")}
    options |= {"seed": cell.seed, "device": device}
    models: dict[str, Model] = {}
    for key in (key for key in MODEL_KEYS if key in options):
        for named in cell.named(key):
            try:
                models[named.name] = models.get(named.name) or resources.model(named, cell.seed)
            except Unavailable as error:
                absent[named.name] = str(error)
        if not (found := [models[named.name] for named in cell.named(key) if named.name in models]):
            raise Unavailable(f"{named.name} is not available. {absent[named.name]}")
        options[key] = found if isinstance(options[key], list) else found[0]
    for key in (key for key in DATA_KEYS if key in options):
        options["images" if key == "data" else key] = resources.data(options.pop(key), cell, key)
    if "heads" in options:  # those of a source that is not to be had are not needed
        options["heads"] = [resources.heads(one) for one in options["heads"] if one.text not in resources.missing]
    if attacks := [api.parse_attack(name, resources.path(".")) for name in cell.attacks]:
        options |= {"attacks": attacks} if cell.kind == "transfer" else {"attack": attacks[0]}
    if (aim := options.pop("aim", None)) is not None:
        options["targets" if cell.kind == "attack" else "aim"] = int(aim) if aim.isdecimal() else aim
    if cell.kind == "generate":
        options["generator"] = resources.generator(options.get("generator", DEFAULT_MODEL))
        return api.generate(out=folder, **options), None
    if cell.kind == "heads":
        return process_group().on_main(lambda: _fit_heads(options, folder, shards)), None
    result = getattr(api, cell.kind)(
        out=folder,
        **options,
        **({} if cell.kind == "train" else {"allow_low_accuracy": True}),
        **({"keep_images": False} if cell.kind in ("attack", "evaluate") else {}),
    )
    return result.summary, result.rows


def _fit_heads(options: dict[str, Any], folder: Path, shards: ShardStore) -> dict[str, Any]:
    data, model = options["images"], options["model"]
    device = options["device"]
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
