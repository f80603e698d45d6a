"""TorchScript files. They do not say what they take, so that is found by trying."""

import re
import warnings
import zipfile
from itertools import product
from pathlib import Path

import torch
from torch import Tensor
from torch.jit import _serialization  # torch.jit no longer has `load`

from epsball.models.intercepting import tensors_in
from epsball.models.shipped.exported import NeedsTrust
from epsball.models.shipped.network import InputFormat, Shipped, scores_among
from epsball.runtime.messages import EpsballError

_TOUCHING_FILES = re.compile(rb"\b(save|from_file)\b")
_FIXED_BATCHES = (1, 2, 4, 8, 16, 32, 64)


class ScriptedNetwork(Shipped):
    def __init__(self, path: Path, is_trusted: bool) -> None:
        with zipfile.ZipFile(path) as archive:
            code = (archive.read(name) for name in archive.namelist() if name.endswith(".py"))
            if not is_trusted and (found := next(filter(None, map(_TOUCHING_FILES.search, code)), None)):
                raise NeedsTrust(f"Its code calls {found[0].decode()}, which reaches your files.")
        super().__init__([path], InputFormat())
        with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
            module = _serialization.load(str(path), map_location="cpu")
        for parameter in module.eval().parameters():
            parameter.requires_grad_(False)
        self._module = (module,)  # so that it is no submodule, whose weights a job would move to its device
        self._path = path
        self._is_format_known = False

    def run(self, inputs: Tensor) -> Tensor:
        scores: Tensor = scores_among(tensors_in(self._module[0](inputs)), lambda output: output.ndim == 2)
        return scores

    def forward(self, images: Tensor) -> Tensor:
        if not self._is_format_known:
            self.input_format = self._format_for(images[:1].detach())
            self._is_format_known = True
        return super().forward(images)

    def _format_for(self, image: Tensor) -> InputFormat:
        failures = []
        formats = product((None, *_FIXED_BATCHES), (torch.float32, torch.uint8, torch.float16), (False, True))
        for batch, dtype, is_channels_last in formats:
            candidate = InputFormat(batch, is_channels_last, dtype)
            try:
                with torch._C.DisableTorchFunction():
                    inputs = [
                        candidate.exact(image.expand(size, -1, -1, -1)) for size in ([batch] if batch else (1, 3))
                    ]
                    if all(len(self.run(one)) == len(one) for one in inputs):
                        return candidate
            except (RuntimeError, torch.jit.Error) as error:
                failures.append(str(error).strip().splitlines()[-1])  # after the script's own traceback
        cause = failures[0] if failures else "It gives no row of scores for each image."
        raise EpsballError(f"{self._path} cannot classify an image of shape {tuple(image.shape[1:])}: {cause}")
