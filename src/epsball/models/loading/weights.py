"""Finding a network's weights among a checkpoint's, whatever wrapped the network when it was saved."""

import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from epsball.models.loading.checkpoints import StateDict, one_of
from epsball.runtime.messages import EpsballError, require, some_of

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# torchvision's published DenseNets and ViTs have names that it changes as it loads them.
_FORMER_NAMES = {
    r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2.",
    r"(encoder_layer_\d+\.mlp)\.linear_1\.": r"\1.0.",
    r"(encoder_layer_\d+\.mlp)\.linear_2\.": r"\1.3.",
}
_COUNTERS = re.compile(r"(^|\.)(n_averaged|total_ops|total_params)$")
_TRAINING_AIDS = re.compile(r"(\w+_)?(criterion|loss|metrics?|ema)(_\w+)?\.")
_MEAN = re.compile(r"(.*[._])?(?<!running_)(mean|mu)")
_STD_FOR = {"mean": "std", "mu": "sigma"}


def load_weights(network: nn.Module, weights: StateDict, path: Path) -> tuple[Tensor, Tensor] | None:
    """Every weight of the network must be in the file, and none that bears on the answer may be left over.

    Returns the mean and std of a normaliser that was saved in front of the network.
    """
    own = network.state_dict()
    copies, unused = _copies(list(own), weights)
    needed = [name for name in own if "num_batches_tracked" not in name]
    missing = [name for name in needed if name not in next(iter(copies.values()))]
    listing = f"The file's own keys are {some_of(weights)}."
    require(not missing, f"{path} does not fit this model: it lacks {some_of(missing)}. {listing}")
    normaliser = _take_normaliser(unused)
    extra = [name for name in unused if not _COUNTERS.search(name)]
    if "" not in copies:  # a training wrapper was saved, with whatever else it held
        extra = [name for name in extra if not _TRAINING_AIDS.match(name) or name.startswith(tuple(copies))]
    require(not extra, f"{path} does not fit this model, which has no place for {some_of(extra)}. {listing}")
    state = OrderedDict(one_of(copies, path, usual=""))
    # Some layers convert what they take for an older layout, unless they are told its version.
    vars(state)["_metadata"] = getattr(own, "_metadata", None)
    try:
        network.load_state_dict(state, strict=False)
    except RuntimeError as error:
        detail = str(error).partition("\n")[2].strip().partition("\n")[0]
        raise EpsballError(f"{path} does not fit this model: {detail}") from error
    return normaliser


def saved_for(network: nn.Module, weights: StateDict) -> StateDict:
    """Those of the weights that have a place in the network, under its names for them."""
    return next(iter(_copies(list(network.state_dict()), weights)[0].values()))


def class_count(template: nn.Module, weights: StateDict) -> int | None:
    """How many classes the saved weights give the template's last layer."""
    last = [name for name, parameter in template.named_parameters() if parameter.ndim > 1][-1]
    saved = saved_for(template, weights).get(last)
    return None if saved is None else len(saved)


def sized_for(weights: StateDict | None, build: Callable[..., nn.Module]) -> nn.Module:
    """The architecture, with as many classes as a fine-tuned checkpoint has."""
    network = build()
    classes = class_count(network, weights) if weights else None
    return network if classes in (None, class_count(network, network.state_dict())) else build(num_classes=classes)


def _copies(own: list[str], weights: StateDict) -> tuple[dict[str, StateDict], StateDict]:
    """The fullest copies of the network, by the prefix that each was saved under, and what is in none of them."""
    plain_name = str if all(name in weights for name in own) else _plain
    ours = {plain_name(name): name for name in own}
    theirs = {plain_name(name): value for name, value in weights.items()}
    ends = list(ours)[:1] + list(ours)[-1:]
    prefixes = {name.removesuffix(end) for end in ends for name in theirs if name.endswith(f".{end}")}
    found = {
        prefix: {name: theirs[prefix + plain] for plain, name in ours.items() if prefix + plain in theirs}
        for prefix in sorted({"", *prefixes}, key=lambda prefix: (len(prefix), prefix))
    }
    most = max(map(len, found.values()))
    copies = {prefix: state for prefix, state in found.items() if len(state) == most}
    used = {prefix + plain for prefix in copies for plain in ours}
    return copies, {name: value for name, value in theirs.items() if name not in used}


def _plain(name: str) -> str:
    for former, current in _FORMER_NAMES.items():
        name = re.sub(former, current, name)
    return _WRAPPERS.sub("", name)


def _take_normaliser(unused: StateDict) -> tuple[Tensor, Tensor] | None:
    """Removes a mean and std for images. Two that disagree stay, since it is not known how they were applied."""
    pairs = [(name, (found[1] or "") + _STD_FOR[found[2]]) for name in unused if (found := _MEAN.fullmatch(name))]
    pairs = [pair for pair in pairs if all(name in unused and unused[name].numel() in (1, 3) for name in pair)]
    if not pairs:
        return None
    mean, std = (unused[name].flatten().float() for name in pairs[0])
    for pair in pairs:
        if all(map(torch.equal, (unused[name].flatten().float() for name in pair), (mean, std))):
            del unused[pair[0]], unused[pair[1]]
    scale = 255 if max(mean.max(), std.max()) >= 2 else 1  # it was for pixels from 0 to 255
    return mean / scale, std / scale
