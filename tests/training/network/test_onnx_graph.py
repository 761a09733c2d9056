import numpy as np
import torch

from chunkseg.inference.onnx_runtime import run_network
from chunkseg.models.model import Network
from chunkseg.models.network_config import UNetConfig
from chunkseg.training.network.layout import HOUNSFIELD_UNIT, ChannelLayout
from chunkseg.training.network.onnx_graph import build_onnx_model, read_parameters
from chunkseg.training.network.unet import UNet

CONFIG = UNetConfig((8, 16, 24), (1, 2, 1), (2, 1))
LAYOUT = ChannelLayout(3, 2, [[1], [2]], "root", {"t1": [0]}, position_indices={"x": 2}, has_hounsfield=True)


def create_random_network():
    """Return a network with random statistics, and its parameters, which float16 holds exactly."""
    torch.manual_seed(0)
    network = UNet(CONFIG, LAYOUT).eval()
    state = {name: tensor for name, tensor in network.state_dict().items() if tensor.is_floating_point()}
    for name, tensor in state.items():
        if name != "input_scale":
            tensor.copy_((tensor + 0.05 * torch.randn_like(tensor)).half())
    return network, {name: tensor.numpy() for name, tensor in state.items()}


def test_onnx_model_equals_torch_module():
    network, parameters = create_random_network()
    inputs = np.random.default_rng(0).normal(size=(3, 16, 24, 32)).astype(np.float32)
    expected = network(torch.from_numpy(inputs)[None])[0].detach().numpy()

    actual = run_network(Network(build_onnx_model(parameters, CONFIG, LAYOUT)), inputs)

    np.testing.assert_allclose(actual[:3], expected[:3], atol=1e-4)
    np.testing.assert_allclose(actual[3], HOUNSFIELD_UNIT * expected[3], atol=0.1)


def test_read_parameters_inverts_build_onnx_model():
    _, parameters = create_random_network()
    np.testing.assert_equal(read_parameters(build_onnx_model(parameters, CONFIG, LAYOUT)), parameters)


def test_thread_count_does_not_change_output():
    model = Network(build_onnx_model(create_random_network()[1], CONFIG, LAYOUT))
    inputs = np.random.default_rng(0).normal(size=(3, 48, 48, 48)).astype(np.float32)
    np.testing.assert_array_equal(run_network(model, inputs, 1).copy(), run_network(model, inputs, 2))
