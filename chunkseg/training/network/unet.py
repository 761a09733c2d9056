"""The U-Net as a PyTorch module."""

import torch
from torch import Tensor, nn

from chunkseg.models.network_config import UNetConfig
from chunkseg.training.network.architecture import HEAD, INPUT, Layer, list_layers
from chunkseg.training.network.layout import POSITION_UNIT_MM, ChannelLayout


class UNet(nn.Module):
    """Maps (batch, input, z, y, x) to the logit of each class, then the CT value if the layout has it."""

    input_scale: Tensor

    def __init__(self, config: UNetConfig, layout: ChannelLayout) -> None:
        super().__init__()
        self.layers = list_layers(config, layout.input_count, layout.output_count)
        self.convolutions = nn.ModuleDict({layer.name: _create_convolution(layer) for layer in self.layers})
        self.normalisations = nn.ModuleDict(
            {
                layer.name: nn.BatchNorm3d(layer.output_width, momentum=0.02)
                for layer in self.layers
                if not layer.transposed
            }
        )
        input_scale = torch.ones(1, layout.input_count, 1, 1, 1)
        input_scale[0, list(layout.position_indices.values())] = 1 / POSITION_UNIT_MM
        self.register_buffer("input_scale", input_scale)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = {INPUT: (inputs * self.input_scale).contiguous(memory_format=torch.channels_last_3d)}
        for layer in self.layers:
            values = self.convolutions[layer.name](outputs[layer.source])
            if not layer.transposed:
                values = self.normalisations[layer.name](values)
            if layer.skip:
                values = values + outputs[layer.skip]
            outputs[layer.name] = values if layer.transposed else values.relu_()
        return outputs[HEAD]


def _create_convolution(layer: Layer) -> nn.Module:
    geometry = layer.input_width, layer.output_width, layer.kernel, layer.stride, layer.padding
    if not layer.transposed:
        return nn.Conv3d(*geometry, bias=False)
    convolution = nn.ConvTranspose3d(*geometry, bias=layer.name == HEAD)
    with torch.no_grad():  # nearest-neighbour upsampling at first, which has no chequerboard pattern
        nn.init.normal_(convolution.weight, std=(0.2 if layer.name == HEAD else 0.7) / layer.input_width**0.5)
        convolution.weight.copy_(convolution.weight[..., :1, :1, :1].clone())
    return convolution
