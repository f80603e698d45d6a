"""ONNX files. onnxruntime gives the verdicts, and onnx2pytorch the kernels that the twin is made from."""

import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from epsball.models.shipped.network import InputFormat, Run, Shipped, scores_among
from epsball.runtime.messages import EpsballError, first_line, require

METADATA_KEY = "epsball"
"""Under it, `export` writes the framing and classes as JSON."""

_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}


class OnnxNetwork(Shipped):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._session = session = _session(path)
        inputs = session.get_inputs()
        names = ", ".join(repr(one.name) for one in inputs)
        require(len(inputs) == 1, f"It has the inputs {names}, and a classifier has one, for the images.")
        (only,) = inputs
        shape = [side if isinstance(side, int) and side > 0 else None for side in only.shape or [None] * 4]
        super().__init__([path, *_weight_files(path)], InputFormat.of(only.name, shape, _DTYPES.get(only.type)))
        self.description = json.loads(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "null"))
        self._input = only.name
        self._output = scores_among(session.get_outputs(), _are_scores).name

    def run(self, inputs: Tensor) -> Tensor:
        try:
            (scores,) = self._session.run([self._output], {self._input: inputs.detach().numpy()})
        except Exception as error:  # onnxruntime's errors have no base of their own
            shape = tuple(inputs.shape)
            raise EpsballError(
                f"{self._path} cannot run on {self._input!r} of shape {shape}: {_cause(error)}"
            ) from error
        return torch.from_numpy(scores)

    def in_torch(self) -> Run:
        import onnx
        from onnx2pytorch import ConvertModel

        # The converter needs each layer's weights as they are, not behind an Identity or a DequantizeLinear.
        with tempfile.TemporaryDirectory() as folder:
            _session(self._path, simplified=Path(folder, "model.onnx"))
            simple = onnx.load(Path(folder, "model.onnx"))
        for output in [one for one in simple.graph.output if one.name != self._output]:
            simple.graph.output.remove(output)
        with warnings.catch_warnings(action="ignore"):
            converted: Run = ConvertModel(simple).eval()
        return converted


def _session(path: Path, simplified: Path | None = None) -> Any:
    """With `simplified`, it also writes the graph there, with its constants folded."""
    try:
        import onnxruntime
    except ImportError:
        raise EpsballError("ONNX files need onnxruntime: pip install 'epsball[onnx]'") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors are raised too
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
    if simplified is not None:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(simplified)
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    try:
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise EpsballError(_cause(error)) from error


def _weight_files(path: Path) -> list[Path]:
    import onnx

    tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    places = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [path.parent / place for place in sorted(places)]


def _are_scores(output: Any) -> bool:
    return output.type in _DTYPES and sum(side != 1 for side in output.shape[1:]) <= 1 < len(output.shape)


def _cause(error: Exception) -> str:
    """Without the code and category that start each of onnxruntime's messages."""
    return " ".join(str(error).split(" : ", 3)[-1].split()) or first_line(error)
