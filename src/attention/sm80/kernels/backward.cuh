// The kernels of the backward pass in 16 bits: prepare, KeyGradient, and then either finish or,
// in a deterministic pass, query_gradient.
#pragma once

#include "attention/sm80/kernels/key_gradient.cuh"
#include "attention/sm80/kernels/query_gradient.cuh"
