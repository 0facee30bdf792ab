// The decoder's kernels, which are compiled as one module.
#pragma once

#include "jpeg/cuda/kernels/blocks.cuh"
#include "jpeg/cuda/kernels/color.cuh"
#include "jpeg/cuda/kernels/index.cuh"
