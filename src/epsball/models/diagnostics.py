"""Finding out, from a few forward passes, how a model must be run and read so that it cannot look safer than it is."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor, nn

from epsball.models.borrowing import BorrowedEnsemble, BorrowedModel, placements
from epsball.models.capabilities import Capabilities
from epsball.models.classifier import VOTES, Classifier
from epsball.models.fast import onednn
from epsball.models.fast.packing import Packed, packed_for
from epsball.models.fast.trace import Anatomy, Trace
from epsball.models.meter import Meter
from epsball.models.model import Model, ensemble_of
from epsball.models.scores import agree, output_format, two_sided
from epsball.runtime.devices import Device, is_out_of_memory
from epsball.runtime.messages import EpsballError, OutOfMemory, first_line, note, option, require, warn

_VALUES_PER_PASS = {"cpu": 2**22, "cuda": 2**26}
"""The size to aim for in a batch's widest layer: on a CPU it should stay in cache."""
_BLACK_BOX_BATCH = 32
"""Its layers cannot be seen, and it may be a service."""
_REPEATS_AFTER_A_DRAW = 8
_SATURATED_GAP = 50


@torch.no_grad()
def diagnose(
    model: Model,
    images: Tensor,
    device: Device = None,
    batch_size: int | None = None,
    *,
    small_job: bool = False,
    classes: int | None = None,
) -> Classifier:
    """Tries the model on the first two `images`. `classes` is for a model that returns only class numbers."""
    require(batch_size is None or batch_size > 0, f"The batch size must be at least 1, not {batch_size}.")
    members = tuple(diagnose(member, images, device, batch_size, classes=classes) for member in model.members)
    require_same_classes(members, "An ensemble")
    helper = _diagnosed_helper(model, images, device, batch_size)
    classes = classes or (helper.classes if helper else None)
    candidates = placements(model, images[:1], device)
    if members:
        candidates = iter([BorrowedEnsemble(model, members[0].borrowed, [member.logits for member in members])])

    random_state = torch.get_rng_state()
    borrowed, examples, first_output, anatomy = _first_pass(candidates, images[:2])
    has_drawn = borrowed.device.type != "cpu" or not torch.equal(random_state, torch.get_rng_state())

    example = examples[:1]
    output = output_format(borrowed, example, first_output, len(model.class_names or ()) or classes)
    batch_size = batch_size or _batch_size(model, borrowed.device, max(anatomy.widest, example.numel()))
    is_reusable = small_job and borrowed.device.type == "cpu" and not members and not borrowed.stand_ins
    classifier = Classifier(
        model=model,
        borrowed=borrowed,
        output=output,
        anatomy=anatomy,
        capabilities=Capabilities("scores" if output.has_scores else "labels"),
        members=members,
        helper=helper,
        examples=examples,
        example_logits=two_sided(first_output) if output.kind == "logits" else output.logits(borrowed, example),
        packed=packed_for(model.network) if is_reusable and isinstance(model.network, nn.Module) else Packed(),
        full_batch_size=batch_size,
        batch_size=batch_size,
    )
    classifier.capabilities = replace(_observed_capabilities(classifier, has_drawn), **model.capabilities)
    if classifier.capabilities.batch_dependent:
        classifier.batch_size = classifier.full_batch_size = 1
    require_same_classes([classifier, helper] if helper else [], option("gradients_from"))
    _warn_of_false_robustness(classifier)
    return classifier


def _diagnosed_helper(model: Model, images: Tensor, device: Device, batch_size: int | None) -> Classifier | None:
    if not model.helpers:
        return None
    whole = model.helpers[0] if len(model.helpers) == 1 else ensemble_of(model.helpers)
    return diagnose(whole, images, device, batch_size)


def _batch_size(model: Model, device: torch.device, values_per_image: int) -> int:
    fitting = _VALUES_PER_PASS.get(device.type, 2**24) / values_per_image
    return min(
        max(1 << max(int(math.log2(fitting)), 0), 4), _BLACK_BOX_BATCH if isinstance(model.network, Meter) else 512
    )


def _first_pass(candidates: Iterable[BorrowedModel], images: Tensor) -> tuple[BorrowedModel, Tensor, Tensor, Anatomy]:
    """The first placement that works, the examples, and the output and anatomy of a pass on the first example."""
    failure: Exception | None = None
    for borrowed in candidates:
        name = borrowed.model.name
        try:
            answer = _first_answer(borrowed, images)
        except (RuntimeError, AssertionError, IndexError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise OutOfMemory(f"Not even one image fits in memory with {name}.") from error
            failure = error
            continue
        if failure is not None:
            note(f"{name} runs on {borrowed.device}, since it holds tensors that cannot be moved from there.")
        return borrowed, *answer
    assert failure is not None
    if isinstance(failure, EpsballError):
        raise failure
    cause = first_line(failure)
    cure = "Put its tensors on one device" if "device" in cause else f"If it needs another size, give {option('size')}"
    shape = tuple(images.shape[1:])
    raise EpsballError(f"{name} cannot classify one image of shape {shape}: {cause} {cure}.") from failure


def _first_answer(borrowed: BorrowedModel, images: Tensor) -> tuple[Tensor, Tensor, Anatomy]:
    placed = borrowed.place(images)
    for examples in (placed, placed.flip(0)):
        trace = Trace()
        output = borrowed.first_pass(examples[:1], trace)
        if not output.isnan().any():
            return examples, output, trace.anatomy()
    raise EpsballError(
        f"{borrowed.model.name} returns NaN for clean images. Check its weights, or in training, lower "
        f"{option('learning_rate')}."
    )


def _observed_capabilities(classifier: Classifier, has_drawn: bool) -> Capabilities:
    """For most models, one pass over a pair of images shows all of them, and also vouches for the faster kernels."""
    example = classifier.example
    dimmed = classifier.examples[-1:].flip(3) / 2
    mixes_images = classifier.anatomy.uses_batch_statistics
    mixes_images |= any(member.capabilities.batch_dependent for member in classifier.members)
    together = _adopt_faster_kernels(classifier, example if mixes_images else torch.cat([example, dimmed]))

    repeats = _REPEATS_AFTER_A_DRAW if has_drawn else int(together is None)
    is_random = any(not agree(classifier.logits(example), classifier.example_logits) for _ in range(repeats))
    is_dependent = mixes_images or (not is_random and _depends_on_batch(classifier, dimmed, together))
    return replace(classifier.capabilities, random=is_random, batch_dependent=is_dependent)


def _adopt_faster_kernels(classifier: Classifier, images: Tensor) -> Tensor | None:
    """The logits on those kernels, if their first row is the example's. Nothing is folded for a verdict."""
    if onednn.available(classifier.device, classifier.dtype) and isinstance(classifier.model.network, nn.Module):
        mode = classifier.packed.mode(classifier.dtype)
        with suppress(Exception):  # the plain model has just run, so whatever fails is the tuned path's
            logits = classifier.logits(images, mode)
            if agree(logits[:1], classifier.example_logits):
                classifier.exact_modes = (mode,)
                return logits
    return None


def _depends_on_batch(classifier: Classifier, other: Tensor, together: Tensor | None) -> bool:
    """`together` is the logits of the example and `other` as one batch, if they are known."""
    try:
        together = classifier.logits(torch.cat([classifier.example, other])) if together is None else together
    except (RuntimeError, EpsballError):  # it takes only one image at a time
        return True
    # A statistic such as the batch's maximum changes only one of the two rows.
    other_alone = classifier.exact_logits(other) if len(classifier.examples) > 1 else together[1:]
    return not agree(together, torch.cat([classifier.example_logits, other_alone]))


def _warn_of_false_robustness(classifier: Classifier) -> None:
    name, output = classifier.model.name, classifier.output
    if classifier.capabilities.random:
        warn(
            f"{name} gives random outputs. Attacks average their gradients over repeated passes, and each verdict "
            f"is the majority of {VOTES} passes."
        )
    if classifier.capabilities.batch_dependent:
        warn(
            f"What {name} answers for an image depends on the batch, as with BatchNorm in train mode or dynamic "
            "quantisation. It gets one image at a time, which is slower, and every verdict is for the image alone."
        )
    first, second = classifier.example_logits[0].topk(2).values.tolist()
    if output.kind == "probabilities":
        warn(f"{name} ends in a softmax or sigmoid, which hides gradients. Attacks use the logits behind it.")
    elif output.kind == "labels":
        warn(f"{name} returns only labels." + output.has_scores * " Attacks use the scores behind them.")
    elif first - second > _SATURATED_GAP:
        warn(
            f"{name} has saturated logits (a gap of {first - second:.0f}), at which plain cross-entropy has no "
            "gradient. Attacks use a form of the loss that keeps it."
        )


def require_same_classes(classifiers: Sequence[Classifier], purpose: str) -> None:
    """Class numbers are compared between these models, so each must mean the same to all of them."""
    for first, second in combinations(classifiers, 2):
        names = f"{first.model.name} and {second.model.name}"
        are_counted = first.output.has_scores and second.output.has_scores
        require(
            first.classes == second.classes or not are_counted,
            f"{purpose} needs models with the same classes, but {names} have {first.classes} and {second.classes}.",
        )
        theirs = _numbers_by_name(second.model)
        for name, number in _numbers_by_name(first.model).items():
            require(
                theirs.get(name, number) == number,
                f"{purpose} needs models with their classes in the same order, but {names} have {name!r} as class "
                f"{number} and {theirs.get(name)}. Reorder the outputs of one of them.",
            )


def _numbers_by_name(model: Model) -> dict[str, int]:
    """Of the names that belong to one class only."""
    names = [" ".join(name.replace("_", " ").casefold().split()) for name in model.class_names or ()]
    uses = Counter(names)
    return {name: number for number, name in enumerate(names) if uses[name] == 1}
