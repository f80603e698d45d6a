"""Files of `torch.export`.

torch's own loader unpickles freely, and evaluates text from the file. So the archive is read here as plain data, and
its graph may call only torch's kernels. A file that needs more is opened by torch, if the user trusts it.
"""

import json
import operator
import zipfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from epsball.models.intercepting import Call, tensors_in
from epsball.models.shipped.graph import INPUT, Graph, Name, Step
from epsball.models.shipped.network import InputFormat, Run, Shipped, scores_among
from epsball.runtime.messages import EpsballError, require

_LIBRARIES = ("aten", "prims", "quantized_decomposed")
_TOUCHING_FILES = ("from_file", "save", "_print")
_ON_SIZES: dict[str, Call] = {
    f"_operator.{name}": getattr(operator, name)
    for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge")
}
_NAMED = ("as_tensor", "as_name")


class NeedsTrust(EpsballError):
    """Opening the file could run code that came with it."""


class ExportedNetwork(Shipped):
    def __init__(self, path: Path, is_trusted: bool) -> None:
        run: Run
        try:
            with zipfile.ZipFile(path) as archive:
                run, input_format = _read(archive)
        except NeedsTrust:
            if not is_trusted:
                raise
            run, input_format = _opened_by_torch(path)
        super().__init__([path], input_format)
        self._run = (run,)  # so that it is no submodule, whose weights a job would move to its device

    def run(self, inputs: Tensor) -> Tensor:
        scores: Tensor = self._run[0](inputs)
        return scores


def _read(archive: zipfile.ZipFile) -> tuple[Graph, InputFormat]:
    files = {name.partition("/")[2]: name for name in archive.namelist()}
    if "data/weights/model_weights_config.json" not in files:
        raise NeedsTrust("It holds compiled code, or the pickled weights of an older torch.")

    def read(name: str) -> bytes:
        return archive.read(files[name])

    module = json.loads(read("models/model.json"))["graph_module"]
    graph, signature = module["graph"], module["signature"]
    constants, inputs = {}, []
    stored = {
        kind: json.loads(read(f"data/{kind}/model_{kind}_config.json"))["config"] for kind in ("weights", "constants")
    }
    for ((role, spec),) in (one.items() for one in signature["input_specs"]):
        if role == "user_input":
            inputs.append(spec["arg"].get("as_tensor", {}).get("name"))
        elif role != "constant_input":
            key = spec.get(f"{role}_name")
            kind = "weights" if key in stored["weights"] else "constants"
            if key not in stored[kind] or stored[kind][key]["use_pickle"]:
                raise NeedsTrust(f"It holds {key or role} as a pickled object.")
            entry = stored[kind][key]
            constants[Name(spec["arg"]["name"])] = _tensor(
                read(f"data/{kind}/{entry['path_name']}"), entry["tensor_meta"]
            )

    inputs = [name for name in inputs if name]
    require(len(inputs) == 1, f"It has the inputs {', '.join(map(repr, inputs))}, and a classifier has one.")
    described = graph["tensor_values"]
    shape = [side.get("as_int") for side in described[inputs[0]]["sizes"]]
    input_format = InputFormat.of(inputs[0], shape, _enums("DTYPE").get(described[inputs[0]]["dtype"]))
    returned = [spec["user_output"]["arg"] for spec in signature["output_specs"] if "user_output" in spec]
    outputs = [one["as_tensor"]["name"] for one in returned if "as_tensor" in one]
    output = scores_among(outputs, lambda name: len(described[name]["sizes"]) == 2)
    steps = [Step(torch.clone, (INPUT,), {}, (Name(inputs[0]),))]
    steps += [_step(node) for node in graph["nodes"] if "._assert" not in node["target"]]
    return Graph(steps, constants, Name(output)), input_format


def _tensor(content: bytes, described: dict[str, Any]) -> Tensor:
    dtype = _enums("DTYPE")[described["dtype"]]
    sizes, strides = ([side["as_int"] for side in described[key]] for key in ("sizes", "strides"))
    if not content:
        return torch.zeros(sizes, dtype=dtype)
    values = torch.frombuffer(bytearray(content), dtype=dtype)
    return values.as_strided(sizes, strides, described["storage_offset"]["as_int"])


def _step(node: dict[str, Any]) -> Step:
    call = _ON_SIZES.get(node["target"]) or _kernel(node["target"])
    given = [(one["name"], _argument(one["arg"]), one.get("kind") == 1) for one in node["inputs"]]
    args = tuple(value for _, value, is_positional in given if is_positional)
    kwargs = {name: value for name, value, is_positional in given if not is_positional}
    results = [_argument(one) for one in node["outputs"]]
    return Step(call, args, kwargs, tuple(results[0] if results and isinstance(results[0], list) else results))


def _kernel(target: str) -> Call:
    match target.split("."):
        case ["torch", "ops", library, name, overload] if library in _LIBRARIES and name not in _TOUCHING_FILES:
            if library == "quantized_decomposed":
                import_module("torch.ao.quantization.fx._decomposed")  # which registers them
            kernel = getattr(getattr(getattr(torch.ops, library), name, None), overload, None)
            require(isinstance(kernel, torch._ops.OpOverload), f"This torch has no operator {target}.")
            return kernel  # type: ignore[return-value]
    raise NeedsTrust(f"It calls {target}, which is not one of torch's plain kernels.")


def _argument(given: dict[str, Any]) -> Any:
    ((kind, value),) = given.items()
    if kind in _NAMED:
        return Name(value["name"] if isinstance(value, dict) else value)
    if kind == "as_tensors":
        return [Name(one["name"]) for one in value]
    if kind.startswith(("as_sym_", "as_optional_tensor")):
        return [_argument(one) for one in value] if isinstance(value, list) else _argument(value)
    readers: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(("as_int", "as_ints", "as_bool", "as_bools", "as_string"), lambda plain: plain),
        "as_float": float,  # infinity is written as text
        "as_floats": lambda values: [float(one) for one in values],
        "as_none": lambda _: None,
        "as_device": lambda _: torch.device("cpu"),
        "as_scalar_type": _enums("DTYPE").get,
        "as_layout": _enums("LAYOUT").get,
        "as_memory_format": _enums("MEMORY_FORMAT").get,
    }
    if kind not in readers:
        raise NeedsTrust(f"It has an argument of the kind {kind.removeprefix('as_')}.")
    return readers[kind](value)


def _enums(kind: str) -> dict[int, Any]:
    from torch._export.serde import serialize

    numbered: dict[int, Any] = getattr(serialize, f"_SERIALIZE_TO_TORCH_{kind}")
    return numbered


def _opened_by_torch(path: Path) -> tuple[Run, InputFormat]:
    program = torch.export.load(path)
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    require(len(inputs) == 1, f"It has the inputs {', '.join(node.name for node in inputs)}, and a classifier has one.")
    example = inputs[0].meta["val"]
    shape = [side if isinstance(side, int) else None for side in example.shape]
    module = program.module()
    return (
        lambda images: scores_among(tensors_in(module(images)), lambda output: output.ndim == 2),
        InputFormat.of(inputs[0].name, shape, example.dtype),
    )
