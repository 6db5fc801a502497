import subprocess
import sys


def test_triton_can_be_imported_after_a_driver_with_its_own_llvm(adapter):
    """Torch's wheel brings Triton, and Dynamo imports it. This matters with `--adapter=opencl`."""
    subprocess.check_call([sys.executable, "-c", f"import opdock; opdock.register_device('{adapter}'); import triton"])
