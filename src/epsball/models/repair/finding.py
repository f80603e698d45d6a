"""Finding the steps of a model at which the gradient does not predict what a real change does."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from epsball.core.rng import Rng
from epsball.models.borrowing import Mode
from epsball.models.classifier import Classifier
from epsball.models.repair.bridges import Curve, StandIn, best_layout, linear_map
from epsball.models.repair.recording import Recording, Step, record, values_at
from epsball.models.repair.shadow import FROM_OUTSIDE, IMAGES, Bridge, Shadow, Site
from epsball.models.scores import two_sided
from epsball.runtime.isolation import isolated

_SMALL_STEP = 1.7 / 255
"""No whole number of levels, which rounding would leave as it is."""
_MOST_ERROR = 0.8
"""Of a step's predicted change, as a share of the real one. A ReLU has under 0.5, and any jump has 1 or more."""
_RECTIFIERS = ("relu", "gelu", "silu", "mish", "elu", "softplus")
"""No scaling makes a step of one, though its derivative predicts little where most inputs are far below zero."""
_NOISE = 0.1
_NOISY_PROBES = 64
_VARIED_PROBES = 16
_CANDIDATE_SOURCES = 6
_WIDEST_LINEAR_MAP = 2048
_LEAST_AGREEMENT = 0.97


@dataclass(frozen=True)
class Repair:
    """How to take a model's gradient in place of its own. Even with no bridges, that undoes what it tells autograd."""

    bridges: dict[Site, Bridge] = field(default_factory=dict)
    scores: Site | None = None
    """Where to read the class scores, if what follows them only hides them."""
    drops_nans: bool = False
    findings: tuple[str, ...] = ()
    """For the user: each place, and what is done about it."""

    def saying(self, finding: str) -> "Repair":
        return replace(self, findings=(*self.findings, finding))

    def logits(self, classifier: Classifier, images: Tensor, *modes: Mode) -> Tensor:
        if self.scores is None and not images.requires_grad:
            return classifier.logits(images, *modes)
        shadow = Shadow(self.bridges, self.scores, self.drops_nans)
        logits = shadow.logits(classifier, images, *modes)
        if self.scores not in shadow.kept:
            return logits
        return as_logits(shadow.kept[self.scores], logits)


def find_repair(classifier: Classifier, has_own_gradient: bool) -> Repair:
    """From two passes a small step apart, and more only if they show something."""
    examples = classifier.examples[: classifier.batch_size]
    noise = _probe_rng(len(examples), examples).signs(*examples.shape[1:])
    here = record(classifier, examples)
    there = record(classifier, (examples + _SMALL_STEP * noise).clamp(0, 1))
    scores = _hidden_scores(classifier, here)
    sites = list(here.steps)
    sites = [site for site in sites[1 : sites.index(scores) + 1 if scores else None] if site in there.steps]

    bridges = {site: bridge for site in sites if (bridge := _smoothing_bridge(site, here, there))}
    findings = [f"{site.call} {place(classifier, here.steps[site].last_layer)} is smoothed" for site in bridges]
    # A coarse step may not move at all for a small change, so the sites without a gradient get a large one.
    orphans = [site for site in sites if not here.steps[site].inputs]
    for site, bridge in _bridges_to(orphans, classifier, here, may_be_linear=not has_own_gradient):
        what = site.call if site.call == FROM_OUTSIDE else f"the result of {site.call}"
        where = place(classifier, here.steps[site].last_layer)
        if bridge is not None:
            bridges[site] = bridge
            findings.append(f"the gradient is carried over to {what} {where}")
        elif not classifier.capabilities.random:  # noise comes from nowhere too
            findings.append(f"no way was found over to {what} {where}")
    if scores is not None:
        findings.append(
            f"the scores are read {place(classifier, here.steps[scores].last_layer)}, before they are hidden"
        )
    return Repair(bridges, scores, findings=tuple(dict.fromkeys(findings)))


def as_logits(scores: Tensor, like: Tensor) -> Tensor:
    return two_sided(scores.reshape(len(like), -1).to(like))


def place(classifier: Classifier, last_layer: Tensor | None) -> str:
    if last_layer is None:
        return "before the first layer"
    names = (name for name, weight in classifier.model.named_parameters() if weight is last_layer)
    name = next(names, f"a layer of shape {tuple(last_layer.shape)}")
    return "after " + name.removeprefix("network.").removesuffix(".weight")


def _smoothing_bridge(site: Site, here: Recording, there: Recording) -> Bridge | None:
    """For a call on single values whose derivative misses what it does, by being zero or by being wild."""
    step = here.steps[site]
    if step.function is None or site.call.strip("_") in _RECTIFIERS or (source := step.inputs[0]) not in there.steps:
        return None
    if not here[site].shape == here[source].shape == there[site].shape == there[source].shape:
        return None
    if all(torch.equal(one[site], one[source]) for one in (here, there)):
        return None  # as for `detach`, which the shadow already sees through
    real = there[site] - here[site]
    predicted = _predicted_change(step, here[source], there[source] - here[source])
    if predicted is None:
        return None
    error, size, rounding = (
        values.nan_to_num(0, 0, 0).norm() for values in (predicted - real, real, here[site] * 1e-5)
    )
    is_flat = not predicted.any() and here[site].std() > 0 and not torch.equal(here[source], there[source])
    if error <= _MOST_ERROR * size + rounding and not is_flat:
        return None
    inputs, outputs = (torch.stack([here[one], there[one]]) for one in (source, site))
    return Bridge(source, Curve.fit(inputs, outputs))


def _predicted_change(step: Step, start: Tensor, change: Tensor) -> Tensor | None:
    assert step.function is not None
    try:
        with isolated(0, torch.device("cpu")):
            predicted: Tensor = torch.autograd.functional.jvp(step.function, start, change)[1]
    except (
        RuntimeError,
        TypeError,
        AttributeError,
    ):  # it has several results, or no second derivative to get this one from
        return None
    return predicted


def _bridges_to(
    orphans: list[Site], classifier: Classifier, here: Recording, may_be_linear: bool
) -> Iterator[tuple[Site, Bridge | None]]:
    """For each of the tensors without a gradient that vary with the image, a bridge from the best source, if any."""
    if not orphans:
        return
    far = record(classifier, _varied_probes(classifier, len(here[IMAGES])), orphans)
    orphans = [site for site in orphans if site in far.steps and not torch.equal(here[site], far[site])]
    order = [site for site in here.steps if here[site].shape[:1] == here[IMAGES].shape[:1] and here[site].ndim > 1]
    candidates = {
        site: [*order[: order.index(site)][::-1][:_CANDIDATE_SOURCES], IMAGES] for site in orphans if site in order
    }
    if not candidates:
        return
    example = classifier.example
    noise = _probe_rng(_NOISY_PROBES, example).centred(*example.shape[1:])
    values = values_at(classifier, (example + _NOISE * noise).clamp(0, 1), {*candidates}.union(*candidates.values()))
    for site, sources in candidates.items():
        if site not in values:
            continue
        layouts = {one: best_layout(values[one], values[site]) for one in sources if one in values}
        if scored := [(found[0], source, found[1]) for source, found in layouts.items() if found]:
            _, source, layout = max(scored, key=lambda one: round(one[0], 3))  # the latest of equals
            yield site, Bridge(source, _chained(layout, Curve.fit(layout(values[source]), values[site])))
        else:
            yield site, _linear_bridge(classifier, site, sources[0], here) if may_be_linear else None


def _chained(layout: StandIn, curve: Curve) -> StandIn:
    return lambda values: curve(layout(values))


def _linear_bridge(classifier: Classifier, site: Site, source: Site, here: Recording) -> Bridge | None:
    width = here[source][0].numel()
    if width > _WIDEST_LINEAR_MAP:
        return None
    values = values_at(classifier, _varied_probes(classifier, width + _NOISY_PROBES), [source, site])
    stand_in = linear_map(values[source], values[site]) if len(values) == 2 else None
    return stand_in and Bridge(source, stand_in)


def _hidden_scores(classifier: Classifier, here: Recording) -> Site | None:
    """The first scores that rank the classes as the output does, unless the output is only a multiple of them."""
    sites = list(here.steps)
    last_layer = max((index for index, site in enumerate(sites) if here.steps[site].is_layer), default=len(sites))
    widths = (classifier.classes, 1) if classifier.classes == 2 else (classifier.classes,)
    candidates = [
        site
        for index, site in enumerate(sites[last_layer:], last_layer)
        if here[site].ndim and here[site].shape[1:].numel() in widths and _is_all_that_is_read(index, sites, here)
    ]
    if not candidates or torch.equal(as_logits(here[candidates[0]], here.logits), here.logits):
        return None
    probes = _varied_probes(classifier, _VARIED_PROBES)
    recordings = [record(classifier, batch, candidates) for batch in probes.split(classifier.batch_size)]
    output = torch.cat([recording.logits for recording in recordings])
    for site in candidates:
        if all(site in recording.steps for recording in recordings):
            scores = as_logits(torch.cat([recording[site] for recording in recordings]), output)
            if _rank_alike(scores, output):
                return None if _is_multiple(output, scores) else site
    return None


def _is_all_that_is_read(index: int, sites: list[Site], here: Recording) -> bool:
    """Whether no later step reads an earlier tensor, as the mean of two heads would."""
    earlier = set(sites[:index])
    return not any(earlier.intersection(here.steps[site].inputs) for site in sites[index + 1 :])


def _rank_alike(scores: Tensor, output: Tensor) -> bool:
    """On pairs of the output's five likeliest classes, apart from ties."""
    top = output.topk(min(5, output.shape[1])).indices
    ours, theirs = (values.gather(1, top) for values in (scores, output))
    is_ahead = theirs[:, :, None] > theirs[:, None]
    agreeing = (ours[:, :, None] > ours[:, None])[is_ahead]
    return len(agreeing) > 0 and float(agreeing.float().mean()) >= _LEAST_AGREEMENT


def _is_multiple(output: Tensor, scores: Tensor) -> bool:
    """Up to a constant for each image and each class, on the classes that the output has not ruled out."""
    is_open = (output > output.amax(1, keepdim=True) - 5e3).all(0) | (output.std(0) > 0)
    first, second = (values[:, is_open] - values[:, is_open].mean(1, keepdim=True) for values in (output, scores))
    first, second = (values - values.mean(0) for values in (first, second))
    return not first.any() or float(F.cosine_similarity(first.flatten(), second.flatten(), dim=0, eps=1e-30)) > 0.9999


def _varied_probes(classifier: Classifier, count: int) -> Tensor:
    """The examples, rolled about and blended with blotches and noise."""
    examples = classifier.examples
    _, channels, height, width = examples.shape
    rng = _probe_rng(count, examples)
    rolled = torch.stack([examples[row % len(examples)].roll((3 * row, 5 * row), (1, 2)) for row in range(count)])
    blotches = F.interpolate(rng.at("blotches").uniform(channels, 4, 4), (height, width), mode="bilinear")
    blended = rolled.lerp(blotches.to(rolled), 0.7 * rng.at("blend").uniform(1, 1, 1).to(rolled))
    return (blended + _NOISE * rng.at("noise").centred(channels, height, width)).clamp(0, 1)


def _probe_rng(count: int, like: Tensor) -> Rng:
    return Rng.seeded(0, torch.arange(count, device=like.device))
