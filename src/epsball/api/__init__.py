"""The jobs, as Python functions. Their signatures also give the commands their flags and a study's steps their keys.

`epsball --help` reads those signatures and must not wait for torch, so a function imports its work when it is called,
and reaches public names through `eb`, which loads them on first use.
"""

from epsball.api.attacking import attack, transfer
from epsball.api.evaluating import evaluate
from epsball.api.exporting import export
from epsball.api.generating import generate
from epsball.api.inspecting import fit_heads, gradcam
from epsball.api.measuring import compare, distance
from epsball.api.training import train

__all__ = [
    "attack",
    "compare",
    "distance",
    "evaluate",
    "export",
    "fit_heads",
    "generate",
    "gradcam",
    "train",
    "transfer",
]
