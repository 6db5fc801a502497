import os
import re
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("OPDOCK_BUILD", Path(__file__).resolve().parents[2] / "target/release"))


class Client:
    """Runs client.cpp, with a cache of its own."""

    def __init__(self, cache, **variables):
        self.cache = cache
        self.variables = {"OPDOCK_OPENCL_CACHE": cache, **variables}

    def start(self, scenario, **variables):
        environment = {name: str(value) for name, value in {**os.environ, **self.variables, **variables}.items()}
        command = [BUILD / "opencl-client", BUILD / "libopdock.so", scenario]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    @staticmethod
    def output_of(process, code=0):
        output, _ = process.communicate()
        assert process.returncode == code, output
        return output

    def __call__(self, scenario, code=0, **variables):
        return self.output_of(self.start(scenario, **variables), code)

    def builds(self, scenario="compute", **variables):
        """How each program was come by."""
        return re.findall(r"opencl: (compiled|loaded) \w+ in ", self(scenario, **variables))

    def files(self):
        return sorted(self.cache.iterdir())


@pytest.fixture
def client(tmp_path):
    return Client(tmp_path / "cache")


@pytest.fixture
def gpu(tmp_path):
    """The client on a driver behind gpu_layer.c, which lists its variables."""
    layer = BUILD / "opencl-gpu-layer.so"
    return Client(tmp_path / "cache", OPENCL_LAYERS=layer, OPDOCK_OPENCL_STYLE="gpu", GPU_TRACE=1)
