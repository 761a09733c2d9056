import os
import subprocess
import sys

PROGRAM = """
import sys

import numpy as np
from onnx import parser

events = []
prefixes = ("socket.", "urllib.", "subprocess.", "os.fork")
sys.addaudithook(lambda name, _: events.append(name) if name.startswith(prefixes) else None)

from chunkseg.inference.onnx_runtime import run_network
from chunkseg.models.model import Network

events.clear()
model = parser.parse_model('''
    <ir_version: 8, opset_import: ["": 17]>
    negate (float[1, 1, z, y, x] inputs) => (float[1, 1, z, y, x] outputs) { outputs = Neg(inputs) }
''')
assert run_network(Network(model.SerializeToString()), np.ones((1, 2, 3, 4))).sum() == -24
print(events, [name for name in sys.modules if "telemetry" in name])
"""


def test_cpu_runtime_loads_no_telemetry_and_opens_no_socket(tmp_path):
    """OpenVINO's telemetry is a Python package, which also writes an identifier to the home directory."""
    environment = {name: value for name, value in os.environ.items() if name != "CI"} | {
        "HOME": str(tmp_path)
    }
    process = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    assert process.stdout.strip() == "[] []", process.stderr
    assert not list(tmp_path.iterdir())
