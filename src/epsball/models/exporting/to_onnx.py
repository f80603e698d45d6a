"""One ONNX file, which takes images in [0, 1] and has its framing and classes as metadata."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from epsball.models.loading import trained
from epsball.models.model import Model
from epsball.models.shipped.onnx_files import METADATA_KEY
from epsball.runtime.messages import EpsballError, first_line

_MOST_IMAGES = 4096
"""The exporter needs some bound on the batch size. The file itself has none."""


def write_onnx(model: Model, examples: Tensor, path: Path) -> None:
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    try:
        exporter_log.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (examples,),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim("batch", max=_MOST_IMAGES)},),
                verbose=False,
            )
    except ImportError as error:
        raise EpsballError(f"Exporting to ONNX needs {error.name}: pip install 'epsball[onnx]'") from None
    except torch.onnx.OnnxExporterError as error:
        raise EpsballError(f"torch cannot export {model.name}: {first_line(error.__cause__ or error)}") from error
    finally:
        exporter_log.setLevel(level)
    assert program is not None
    about = {
        "format_version": trained.FORMAT_VERSION,
        "framing": asdict(model.preprocessing),
        "class_names": model.class_names,
    }
    program.model.metadata_props[METADATA_KEY] = json.dumps(about)
    for node in program.model.graph.all_nodes():  # they hold tracebacks, with this machine's paths
        node.metadata_props.clear()
    program.save(path, external_data=False)
