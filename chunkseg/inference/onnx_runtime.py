"""Execution of an ONNX model: with OpenVINO on the CPU, and with ONNX Runtime on an NVIDIA GPU.

Both libraries report usage by default. Each is imported here in a way that prevents it.
"""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import ModuleType

import numpy as np

from chunkseg.errors import UsageError
from chunkseg.models.model import Network

CONVERTER_MODULE = "openvino.tools.ovc"

Session = Callable[[np.ndarray], np.ndarray]

_import_lock = threading.Lock()
_thread_state = threading.local()


def run_network(
    network: Network, inputs: np.ndarray, thread_count: int = 1, use_gpu: bool = False
) -> np.ndarray:
    """Apply `network` to float32 `inputs` of shape (channel, z, y, x).

    Parameters
    ----------
    network
        A model with one input, whose first output is returned.
    inputs
        The tensor without its batch axis.
    thread_count
        The number of CPU threads. It does not change the result.
    use_gpu
        Whether to run on the GPU, whose rounding differs.

    Returns
    -------
    numpy.ndarray
        The output without its batch axis. The next call in this thread may overwrite it.
    """
    # A session holds the memory of its activations, so each thread keeps only its latest.
    session_key = (network.key, thread_count, use_gpu)
    if getattr(_thread_state, "key", None) != session_key:
        session = _create_gpu_session(network) if use_gpu else _create_cpu_session(network, thread_count)
        _thread_state.key, _thread_state.session = session_key, session
    return _thread_state.session(np.ascontiguousarray(inputs[None], np.float32))[0]


@cache
def import_openvino() -> ModuleType:
    """Import OpenVINO without its model converter, which sends a telemetry event when it is imported."""
    with _import_lock:
        is_blocked = sys.modules.setdefault(CONVERTER_MODULE, None) is None  # type: ignore[arg-type]
        try:
            import openvino
        finally:
            if is_blocked:
                del sys.modules[CONVERTER_MODULE]
    return openvino


def _create_cpu_session(network: Network, thread_count: int) -> Session:
    core = import_openvino().Core()
    options = {
        "INFERENCE_NUM_THREADS": thread_count,
        "INFERENCE_PRECISION_HINT": "f32",  # the default depends on the CPU
        "ENABLE_CPU_PINNING": False,  # every worker would be pinned to the same core
    }
    request = core.compile_model(core.read_model(network.onnx), "CPU", options).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def _create_gpu_session(network: Network) -> Session:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read once, when the library loads
    remedy = 'In a clone of chunkseg, run: pip install ".[gpu]". Or leave out --gpu.'
    try:
        import onnxruntime
    except ImportError:
        raise UsageError(f"--gpu needs the package onnxruntime-gpu on every worker. {remedy}") from None
    onnxruntime.disable_telemetry_events()
    provider = "CUDAExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise UsageError(f"--gpu needs onnxruntime-gpu, and a worker has the CPU build. {remedy}")
    onnxruntime.preload_dlls()
    session = onnxruntime.InferenceSession(network.onnx, providers=[(provider, {"use_tf32": 0})])
    if provider not in session.get_providers():  # it falls back to the CPU with only a log message
        raise UsageError("--gpu needs an NVIDIA GPU with CUDA 13 on every worker. Leave out --gpu.")
    input_name = session.get_inputs()[0].name
    return lambda inputs: session.run(None, {input_name: inputs})[0]
