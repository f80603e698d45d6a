"""Find out how easily an image classifier is fooled, and make it harder to fool."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from epsball.api import *  # noqa: F403
else:
    # Importing torch takes seconds, which `epsball --help` should not pay.
    def __getattr__(name: str) -> Any:
        from importlib import import_module
        from importlib.util import find_spec

        if (name == "__all__" or not name.startswith("_")) and find_spec(f"epsball.{name}") is None:
            api = import_module("epsball.api")
            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module 'epsball' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
