// The checks that operators make of their tensors.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/arithmetic.h"
#include "base/dtype.h"
#include "base/view.h"
#include "keel/tensor.h"

namespace keel {

inline constexpr int64_t kExtentLimit = int64_t{1} << 31;

inline std::string name_of(Device device) {
  return device.kind == Device::Kind::kCpu ? "cpu" : fmt::format("cuda:{}", device.index);
}

// A tensor with the words that errors use for it. Messages are built only when a check fails.
class Argument {
 public:
  // `number` tells apart the tensors of a list.
  Argument(std::string_view op, std::string_view name, const TensorView& tensor, int number = -1)
      : op_(op), name_(name), number_(number), tensor_(&tensor) {
    if (tensor.rank < 0 || tensor.rank > kMaxRank) {
      reject("have at most {} dimensions, got {}", kMaxRank, tensor.rank);
    }
    if (std::any_of(sizes().begin(), sizes().end(), [](int64_t size) { return size < 0; })) {
      reject("not have a negative size, got shape {}", sizes());
    }
    if (tensor.data == nullptr && !is_empty()) reject("have data, got a null pointer");
  }

  bool is_empty() const { return std::find(sizes().begin(), sizes().end(), 0) != sizes().end(); }
  std::span<const int64_t> sizes() const { return sizes_of(*tensor_); }

  // `layout` names the dimensions.
  const Argument& has_dimensions(int rank, std::string_view layout) const {
    if (tensor_->rank != rank)
      reject("have {} dimensions, {}, got shape {}", rank, layout, sizes());
    if (std::ranges::any_of(sizes(), [](int64_t size) { return size >= kExtentLimit; })) {
      reject("have sizes below 2^31, got shape {}", sizes());
    }
    return *this;
  }

  const Argument& has_shape(std::span<const int64_t> shape) const {
    if (!std::ranges::equal(shape, sizes())) reject("have shape {}, got {}", shape, sizes());
    return *this;
  }

  const Argument& has_shape(std::initializer_list<int64_t> shape) const {
    return has_shape(std::span(shape));
  }

  const Argument& has_dtype(DType dtype) const {
    if (tensor_->dtype != dtype) {
      reject("have dtype {}, got {}", name_of(dtype), name_of(tensor_->dtype));
    }
    return *this;
  }

  const Argument& has_dtype_in(std::span<const DType> dtypes) const {
    if (std::ranges::find(dtypes, tensor_->dtype) != dtypes.end()) return *this;
    std::string names(name_of(dtypes.front()));
    for (const DType dtype : dtypes.subspan(1)) {
      names += fmt::format("{}{}", dtype == dtypes.back() ? " or " : ", ", name_of(dtype));
    }
    reject("have dtype {}, got {}", names, name_of(tensor_->dtype));
  }

  const Argument& is_on(Device device) const {
    const Device own = tensor_->device;
    if (own.kind != device.kind || (own.kind != Device::Kind::kCpu && own != device)) {
      reject("be on device {}, got {}", name_of(device), name_of(own));
    }
    return *this;
  }

  const Argument& is_contiguous() const {
    if (is_empty()) return *this;
    int64_t stride = 1;
    for (int dim = tensor_->rank - 1; dim >= 0; --dim) {
      if (tensor_->sizes[dim] != 1 && tensor_->strides[dim] != stride) {
        reject("be contiguous, got shape {} with strides {}", sizes(), strides_of(*tensor_));
      }
      stride = checked_product({stride, tensor_->sizes[dim]});
    }
    return *this;
  }

  const Argument& is_writable() const {
    for (int dim = 0; dim < tensor_->rank; ++dim) {
      if (tensor_->sizes[dim] > 1 && tensor_->strides[dim] == 0 && !is_empty()) {
        reject("not be broadcast, since it is written, got shape {} with strides {}", sizes(),
               strides_of(*tensor_));
      }
    }
    return *this;
  }

  template <typename... Args>
  [[noreturn]] void reject(fmt::format_string<Args...> requirement, Args&&... args) const {
    throw std::invalid_argument(fmt::format("{}: {}{} must {}", op_, name_,
                                            number_ < 0 ? "" : fmt::format(" {}", number_),
                                            fmt::format(requirement, std::forward<Args>(args)...)));
  }

 private:
  std::string_view op_;
  std::string_view name_;
  int number_;
  const TensorView* tensor_;
};

}  // namespace keel
