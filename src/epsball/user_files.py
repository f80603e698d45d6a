"""Taking a model or an attack's part from the user's own Python file."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from epsball.messages import EpsballError, first_line, unknown


def built_from(path: Path, name: str, build: Callable[[Any], Any]) -> Any:
    """Runs the file, and gives `build` what it defines under this name."""
    spec = importlib.util.spec_from_file_location(f"epsball_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise EpsballError(f"There is no Python file at {path}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.resolve().parent))  # so that it can import its neighbours
    try:
        spec.loader.exec_module(module)
        if not hasattr(module, name):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
            raise unknown(f"name in {path.name}", name, own)
        return build(getattr(module, name))
    except EpsballError:
        raise
    except Exception as error:
        raise EpsballError(f"{path}:{name} failed with {type(error).__name__}: {first_line(error)}") from error
    finally:
        sys.path.remove(folder)
