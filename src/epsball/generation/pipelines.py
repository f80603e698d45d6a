"""Opening a diffusers model, if it is of a kind that the samplers are right for."""

import hashlib
import json
import warnings
from typing import Any

from epsball.models.model import hash_weights
from epsball.runtime.downloads import limit_hub_timeout
from epsball.runtime.messages import EpsballError, Unavailable, first_line, require

_PIPELINES = ("DDPMPipeline", "DDIMPipeline", "PNDMPipeline", "LDMPipeline", "DiTPipeline")
_PREDICTIONS = ("epsilon", "sample", "v_prediction")


def load(name: str) -> Any:
    try:
        import diffusers
    except ImportError:
        raise EpsballError("generate needs diffusers: pip install 'epsball[diffusion]'") from None
    limit_hub_timeout()
    loader: Any = diffusers.DiffusionPipeline
    refusal = f"{name} is not a diffusion model of DDPM's or EDM's kind, which the samplers need"
    try:
        with warnings.catch_warnings(action="ignore"):  # diffusers hands the Hub's client a retired option
            index = loader.load_config(name)  # before the weights, which may be large
        require(index["_class_name"] in _PIPELINES, f"{refusal}: it is a {index['_class_name']}.")
        libraries = {part[0] for key, part in index.items() if isinstance(part, list) and not key.startswith("_")}
        require(libraries <= {"diffusers", None}, f"{name} needs code from outside diffusers, which is never run.")
        pipeline = loader.from_pretrained(name)
    except EpsballError:
        raise
    except Exception as error:  # diffusers and its HTTP client each raise their own types
        raise Unavailable(f"Could not load the diffusion model {name!r}: {first_line(error)}") from error
    network = network_of(pipeline)
    is_unet = isinstance(network, diffusers.UNet2DModel) and network.config.class_embed_type is None
    require(
        is_unet or isinstance(network, diffusers.DiTTransformer2DModel),
        f"{refusal}: it needs a prompt or an embedding, and only a class number can be given.",
    )
    _require_known_kind(pipeline, refusal)
    return pipeline


def network_of(pipeline: Any) -> Any:
    return pipeline.transformer if hasattr(pipeline, "transformer") else pipeline.unet


def decoder_of(pipeline: Any) -> Any:
    """None, unless the samples are latents."""
    return pipeline.components.get("vqvae", pipeline.components.get("vae"))


def is_edm(pipeline: Any) -> bool:
    return type(pipeline.scheduler).__name__.startswith("EDM")


def class_names(pipeline: Any, classes: int) -> list[str] | None:
    names = {int(number): name for number, name in (pipeline.config.get("id2label") or {}).items()}
    return [names[number] for number in range(classes)] if names and names.keys() >= set(range(classes)) else None


def _require_known_kind(pipeline: Any, refusal: str) -> None:
    network = network_of(pipeline).config
    scheduler = pipeline.scheduler
    decoder = decoder_of(pipeline)
    prediction = scheduler.config.get("prediction_type", "epsilon")
    channels = network.in_channels if decoder is None else decoder.config.out_channels
    require(
        is_edm(pipeline) or (hasattr(scheduler, "alphas_cumprod") and not scheduler.config.get("use_flow_sigmas")),
        f"{refusal}: its {type(scheduler).__name__} adds noise in another way.",
    )
    require(prediction in _PREDICTIONS, f"{refusal}: its prediction_type is {prediction!r}.")
    require(
        network.get("time_embedding_type") != "fourier",
        f"{refusal}: its network takes a noise level in place of a time step, as score models do.",
    )
    require(
        network.out_channels in (None, network.in_channels, 2 * network.in_channels),
        f"{refusal}: its network maps {network.in_channels} channels to {network.out_channels}.",
    )
    require(channels in (1, 3), f"{refusal}: it makes {channels} channels, and pictures have 1 or 3.")
    require(bool(network.sample_size), f"{refusal}: its config has no sample_size.")


def scheduler_for(pipeline: Any, kind: str, options: dict[str, Any]) -> Any:
    """A scheduler of that kind, for the noise that the model was trained on."""
    import diffusers

    own = pipeline.scheduler
    options = options | {"variance_type": _variance_type(pipeline) if kind == "DDPMScheduler" else None}
    if not own.config.get("rescale_betas_zero_snr"):  # not every scheduler knows every schedule by name
        options["trained_betas"] = own.betas.tolist()
    if decoder_of(pipeline) is not None:  # latents do not lie in [-1, 1]
        options["clip_sample"] = own.config.get("clip_sample", False)
    return getattr(diffusers, kind).from_config(own.config, **options)


def _variance_type(pipeline: Any) -> str:
    declared = pipeline.scheduler.config.get("variance_type")
    if declared == "fixed_large_log":  # the same variance, but diffusers would take the root of its logarithm
        return "fixed_large"
    if declared in ("fixed_large", "fixed_small_log"):
        return str(declared)
    # A variance that was learned outright is for steps of one noise level. A place in a range holds for any step.
    network = network_of(pipeline).config
    predicts_variance = network.out_channels == 2 * network.in_channels
    return "learned_range" if declared == "learned_range" and predicts_variance else "fixed_small"


def settings(pipeline: Any) -> dict[str, str]:
    hashes = {
        f"{part} {key}": hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:8]
        for part, component in pipeline.components.items()
        for key, value in component.config.items()
        if not key.startswith("_")
    }
    decoders = {part: component for part, component in pipeline.components.items() if part.endswith("vae")}
    return hashes | {f"{part} weights": hash_weights(decoder) for part, decoder in decoders.items()}
