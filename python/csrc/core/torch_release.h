// For what differs between the releases of torch that the package builds against.
#pragma once

#include <torch/version.h>

#define TORCH_IS_AT_LEAST(major, minor) (TORCH_VERSION_MAJOR * 1000 + TORCH_VERSION_MINOR >= (major) * 1000 + (minor))
