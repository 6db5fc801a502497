"""opdock's tensor is DLPack's, checked against the header that torch ships."""

import subprocess
from pathlib import Path

import torch
from opdock_ctypes import ROOT

FIELDS = "data device device.device_type device.device_id ndim dtype dtype.bits dtype.lanes shape strides byte_offset"
CONSTANTS = {
    "DTYPE_INT": "kDLInt",
    "DTYPE_UINT": "kDLUInt",
    "DTYPE_FLOAT": "kDLFloat",
    "DTYPE_BFLOAT": "kDLBfloat",
    "DTYPE_COMPLEX": "kDLComplex",
    "DTYPE_BOOL": "kDLBool",
    "LOCATION_HOST": "kDLCPU",
    "LOCATION_CUDA": "kDLCUDA",
    "LOCATION_OPENCL": "kDLOpenCL",
    "LOCATION_EXTENSION": "kDLExtDev",
}


def test_a_dltensor_can_be_passed_by_a_cast():
    facts = ["sizeof(DLTensor) == sizeof(opdock_tensor)"]
    facts += [f"offsetof(DLTensor, {field}) == offsetof(opdock_tensor, {field})" for field in FIELDS.split()]
    facts += [f"OPDOCK_{ours} == {theirs}" for ours, theirs in CONSTANTS.items()]
    source = "#include <ATen/dlpack.h>\n#include <opdock.h>\n#include <cstddef>\n"
    source += "".join(f"static_assert({fact});\n" for fact in facts)
    includes = ["-I", ROOT / "include", "-isystem", Path(torch.__file__).parent / "include"]
    flags = ["-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-xc++", "-"]
    subprocess.run(["c++", *includes, *flags], input=source, text=True, check=True)
