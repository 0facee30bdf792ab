// The private operator behind python/torchkeel/attention/_bounds.py.
#include "bounds/bounds.h"

#include <cstdint>
#include <map>
#include <string>

#include "convert.h"
#include "operators.h"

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

KEEL_REGISTER(as_operator<check_bounds>("_check_bounds"))

}  // namespace keel::torch_binding
