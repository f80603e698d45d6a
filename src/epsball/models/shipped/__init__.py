"""Models as they are shipped: ONNX, exported and TorchScript files. The file gives every verdict."""
