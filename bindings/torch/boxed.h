// Registers kernels so that a wrong argument reaches Python as a ValueError on every torch.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "base/error.h"

namespace keel::torch_binding {

// Recent versions of torch turn std::invalid_argument into a RuntimeError, so the type travels in
// the message. _native.py knows it by its first words.
template <auto kernel>
void marking_wrong_arguments(StableIValue* stack, uint64_t arguments, uint64_t results) {
  try {
    kernel(stack, arguments, results);
  } catch (const BadIndex& error) {
    throw std::runtime_error(std::string("torchkeel: wrong index: ") + error.what());
  } catch (const std::invalid_argument& error) {
    throw std::runtime_error(std::string("torchkeel: wrong argument: ") + error.what());
  }
}

}  // namespace keel::torch_binding

#define KEEL_BOX(function) ::keel::torch_binding::marking_wrong_arguments<TORCH_BOX(function)>
