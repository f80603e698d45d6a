"""The Hugging Face Hub's client, through which timm, transformers and diffusers all download."""

_LONGEST_WAIT = 24 * 60 * 60


def limit_hub_timeout() -> None:
    """HF_HUB_ETAG_TIMEOUT may hold years, to mean no limit, and the client's sockets overflow past 24 days."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT)
