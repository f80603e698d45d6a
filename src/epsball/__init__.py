"""Find out how easily an image classifier is fooled, and make it harder to fool."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from epsball.api.exports import *  # noqa: F403
else:
    # Importing torch takes seconds, which `epsball --help` should not pay.
    def __getattr__(name: str) -> Any:
        if (name == "__all__" or not name.startswith("_")) and find_spec(f"epsball.{name}") is None:
            exports = import_module("epsball.api.exports")
            if name == "__all__" or name in exports.__all__:
                return getattr(exports, name)
        raise AttributeError(f"module 'epsball' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
