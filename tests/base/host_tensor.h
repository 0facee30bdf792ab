// Tensors that own their memory, for tests.
#pragma once

#include <algorithm>
#include <memory>
#include <random>
#include <vector>

#include "base/cpu/half.h"
#include "base/dtype.h"
#include "keel/tensor.h"

namespace keel {

// Its bytes start as all ones, which is NaN in every float dtype. Copies share their memory.
class HostTensor {
 public:
  // A scattered tensor has its dimensions in reverse order, and a gap after each element.
  HostTensor(DType dtype, const std::vector<int64_t>& sizes, bool scattered = false) {
    view_.dtype = dtype;
    view_.rank = static_cast<int>(sizes.size());
    int64_t stride = scattered ? 2 : 1;
    for (int step = 0; step < view_.rank; ++step) {
      const int dim = scattered ? step : view_.rank - 1 - step;
      view_.sizes[dim] = sizes[dim];
      view_.strides[dim] = stride;
      stride *= sizes[dim];
    }
    bytes_ = std::make_shared<std::vector<uint8_t>>(stride * size_of(dtype), 0xFF);
    view_.data = bytes_->data();
  }

  template <typename T>
  static HostTensor of(DType dtype, const std::vector<T>& values) {
    HostTensor tensor(dtype, {std::ssize(values)});
    std::ranges::copy(values, static_cast<T*>(tensor.view_.data));
    return tensor;
  }

  const TensorView& view() const { return view_; }
  const std::vector<uint8_t>& bytes() const { return *bytes_; }

  // Elements are numbered in row-major order, whatever the strides.
  template <typename T>
  T& element(int64_t index) const {
    int64_t offset = 0;
    for (int dim = view_.rank - 1; dim >= 0; --dim) {
      offset += index % view_.sizes[dim] * view_.strides[dim];
      index /= view_.sizes[dim];
    }
    return static_cast<T*>(view_.data)[offset];
  }

  // These two are for float32, bfloat16, float16 and uint8.
  void set(int64_t index, float value) const {
    with_type([&]<typename T>(T) { element<T>(index) = static_cast<T>(value); });
  }

  float get(int64_t index) const {
    float value = 0;
    with_type([&]<typename T>(T) { value = static_cast<float>(element<T>(index)); });
    return value;
  }

  std::vector<double> values() const {
    std::vector<double> result(view_.numel());
    for (int64_t index = 0; index < view_.numel(); ++index) result[index] = get(index);
    return result;
  }

  void randomise(std::mt19937& random) const {
    std::normal_distribution<float> normal;
    for (int64_t index = 0; index < view_.numel(); ++index) set(index, normal(random));
  }

 private:
  void with_type(const auto& function) const {
    if (view_.dtype == DType::kUInt8) return function(uint8_t{});
    with_float_type(view_.dtype, function);
  }

  TensorView view_;
  std::shared_ptr<std::vector<uint8_t>> bytes_;
};

inline std::vector<TensorView> views_of(const std::vector<HostTensor>& tensors) {
  std::vector<TensorView> views(tensors.size());
  std::ranges::transform(tensors, views.begin(), &HostTensor::view);
  return views;
}

}  // namespace keel
