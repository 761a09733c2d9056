"""The U-Net as a list of layers, which both the PyTorch module and the ONNX graph are built from."""

from dataclasses import dataclass

from chunkseg.models.network_config import UNetConfig

INPUT, HEAD = "input", "head"


@dataclass(frozen=True)
class Layer:
    """A convolution of the output named `source`, to which the output named `skip` is added.

    A `transposed` layer doubles the resolution. Every other layer has batch normalisation before the sum,
    and a ReLU after it.
    """

    name: str
    source: str
    input_width: int
    output_width: int
    kernel: int = 3
    stride: int = 1
    skip: str | None = None
    transposed: bool = False

    @property
    def padding(self) -> int:
        return (self.kernel - self.stride) // 2


def list_layers(config: UNetConfig, input_count: int, output_count: int) -> list[Layer]:
    """List the layers of the U-Net in the order of execution.

    The first layer halves the resolution and the last restores it, so that no convolution runs at the full
    resolution, where it would cost eight times as much.
    """
    layers: list[Layer] = []

    def append_blocks(prefix: str, count: int) -> None:
        for index in range(count):
            source, width = layers[-1].name, layers[-1].output_width
            layers.append(Layer(f"{prefix}_{index}", source, width, width, skip=source))

    encoder_outputs = []
    source, source_width = INPUT, input_count
    for level, width in enumerate(config.widths):
        layers.append(Layer(f"down{level}", source, source_width, width, kernel=2 if level else 4, stride=2))
        append_blocks(f"encoder{level}", config.encoder_blocks[level])
        source, source_width = layers[-1].name, width
        encoder_outputs.append(source)
    for level in reversed(range(len(config.widths) - 1)):
        widths = config.widths[level + 1], config.widths[level]
        layers.append(Layer(f"up{level}", layers[-1].name, *widths, 2, 2, encoder_outputs[level], True))
        append_blocks(f"decoder{level}", config.decoder_blocks[level])
    layers.append(Layer(HEAD, layers[-1].name, config.widths[0], output_count, 2, 2, transposed=True))
    return layers
