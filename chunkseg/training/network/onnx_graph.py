"""A trained U-Net as an ONNX model, and its parameters back from one."""

import re
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from chunkseg.models.network_config import UNetConfig
from chunkseg.training.network.architecture import HEAD, INPUT, Layer, list_layers
from chunkseg.training.network.layout import HOUNSFIELD_UNIT, ChannelLayout

OPSET, IR_VERSION = 17, 8
STATISTICS = ("weight", "bias", "running_mean", "running_var")
OUTPUT, OUTPUT_SCALE = "output", "output_scale"
KERNEL_NAME = re.compile(r"convolutions\.\w+\.weight")


def build_onnx_model(
    parameters: Mapping[str, np.ndarray], config: UNetConfig, layout: ChannelLayout
) -> bytes:
    """Serialise the network with `parameters`. Its outputs are the logits, then the CT value in HU.

    Kernels are stored as float16, which halves the file, and are cast to float32 on loading. Initialisers
    keep the names of `parameters`, so that `read_parameters` can return them for fine-tuning.
    """
    output_scale = np.ones((layout.output_count, 1, 1, 1), np.float32)
    output_scale[layout.class_count + 1 :] = HOUNSFIELD_UNIT
    initialisers = [numpy_helper.from_array(output_scale, OUTPUT_SCALE)] + [
        numpy_helper.from_array(array.astype(np.float16 if KERNEL_NAME.fullmatch(name) else np.float32), name)
        for name, array in parameters.items()
    ]
    nodes = [helper.make_node("Mul", ["channels", "input_scale"], [INPUT])]
    for layer in list_layers(config, layout.input_count, layout.output_count):
        nodes += _create_nodes(layer)
    nodes.append(helper.make_node("Mul", [HEAD, OUTPUT_SCALE], [OUTPUT]))
    graph = helper.make_graph(
        nodes,
        "unet",
        [helper.make_tensor_value_info("channels", TensorProto.FLOAT, [1, layout.input_count, *"zyx"])],
        [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, [1, layout.output_count, *"zyx"])],
        initialisers,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    return model.SerializeToString()


def read_parameters(model: bytes) -> dict[str, np.ndarray]:
    """Return the float32 parameters of a model from `build_onnx_model`."""
    return {
        tensor.name: numpy_helper.to_array(tensor).astype(np.float32)
        for tensor in onnx.load_from_string(model).graph.initializer
        if tensor.name != OUTPUT_SCALE
    }


def _create_nodes(layer: Layer) -> list[onnx.NodeProto]:
    prefix, kernel = f"convolutions.{layer.name}", f"{layer.name}.kernel"
    geometry = {
        "kernel_shape": [layer.kernel] * 3,
        "strides": [layer.stride] * 3,
        "pads": [layer.padding] * 6,
    }
    bias = [f"{prefix}.bias"] if layer.name == HEAD else []
    operations: list[tuple[str, list[str], dict]] = [
        ("ConvTranspose" if layer.transposed else "Conv", [kernel, *bias], geometry)
    ]
    if not layer.transposed:
        operations.append(
            ("BatchNormalization", [f"normalisations.{layer.name}.{name}" for name in STATISTICS], {})
        )
    if layer.skip:
        operations.append(("Add", [layer.skip], {}))
    if not layer.transposed:
        operations.append(("Relu", [], {}))
    nodes, source = (
        [helper.make_node("Cast", [f"{prefix}.weight"], [kernel], to=TensorProto.FLOAT)],
        layer.source,
    )
    for index, (operator, operands, attributes) in enumerate(operations, 1):
        result = layer.name if index == len(operations) else f"{layer.name}.{operator}"
        nodes.append(helper.make_node(operator, [source, *operands], [result], **attributes))
        source = result
    return nodes
