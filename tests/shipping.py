"""Writing a module to the files that people ship."""

import copy
import warnings

import numpy as np
import torch
from torch.jit import _freeze, _serialization, _trace


def quietly(write):
    def written(model, example, path, **options):
        with warnings.catch_warnings(action="ignore"):
            write(model, example, str(path), **options)
        return path

    return written


@quietly
def onnx(model, example, path):
    """By today's exporter: a fixed batch size, and the weights in a second file."""
    torch.onnx.export(model, (example,), path, verbose=False, external_data=True)


@quietly
def old_onnx(model, example, path, opset=14):
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    torch.onnx.export(model, (example,), path, dynamo=False, opset_version=opset, **names)


@quietly
def exported(model, example, path, dynamic=False):
    shapes = ({0: torch.export.Dim("batch", max=64)},) if dynamic else None
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=shapes), path)


@quietly
def traced(model, example, path):
    _serialization.save(_trace.trace(model, example), path)


@quietly
def frozen(model, example, path):
    _serialization.save(_freeze.freeze(_trace.trace(model, example).eval()), path)


def onnx_int8(model, images, path, form="QDQ"):
    from onnxruntime import quantization

    class Batches(quantization.CalibrationDataReader):
        waiting = iter(images.split(8))

        def get_next(self):
            batch = next(self.waiting, None)
            return None if batch is None else {"x": np.asarray(batch)}

    plain = old_onnx(model, images[:1], path.with_name("float-" + path.name))
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(plain, path, Batches(), per_channel=True, reduce_range=True, **options)
    return path


def torch_int8(model, images):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        prepared = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping(), (images[:1],))
        prepared(images)
        return quantize_fx.convert_fx(prepared)
