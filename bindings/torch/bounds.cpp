// The private operator behind python/torchkeel/_bounds.py.
#include "bounds/bounds.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <map>
#include <string>

#include "boxed.h"
#include "convert.h"

namespace keel::torch_binding {
namespace {

void check_bounds(const std::string& what, const Tensor& values, int64_t least, int64_t greatest) {
  using enum device::FaultKind;
  using enum device::Operator;
  static const std::map<std::string, device::Fault> faults{
      {"block count", {kBlockMask, kBlockCount, 0}},
      {"block column", {kBlockMask, kBlockColumn, 0}},
      {"block mask index", {kBlockMask, kSelection, 0}},
      {"document length", {kDocumentIds, kOffsetStep, 0}}};
  device::Fault fault = faults.at(what);
  fault.size = static_cast<unsigned>(greatest) + 1;
  bounds::check(view(values), least, greatest, fault, CallScope(values).context());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchkeel, library) {
  library.def("_check_bounds(str what, Tensor values, int least, int greatest) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(torchkeel, CompositeExplicitAutograd, library) {
  library.impl("_check_bounds", KEEL_BOX(&check_bounds));
}

}  // namespace keel::torch_binding
