// Only what the vendors document is predicted. Where drivers differ, the order is left unknown.
#include "topology/visibility.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <string_view>

#include "base/environment.h"

namespace keel::topology {
namespace {

Order unknown_order(std::string why) { return {{}, std::move(why)}; }

Order every_device(const std::vector<Device>& surveyed) {
  Order order{std::vector<size_t>(surveyed.size()), {}};
  std::iota(order.positions.begin(), order.positions.end(), 0);
  return order;
}

std::vector<std::string_view> entries_of(std::string_view list) {
  std::vector<std::string_view> entries;
  while (!list.empty()) {
    entries.push_back(list.substr(0, list.find(',')));
    list.remove_prefix(std::min(entries.back().size() + 1, list.size()));
  }
  return entries;
}

bool is_uuid(std::string_view entry) {
  return entry.starts_with("GPU-") || entry.starts_with("MIG-");
}

bool is_index(std::string_view entry) {
  return !entry.empty() && entry.find_first_not_of("0123456789") == std::string_view::npos;
}

// Such as -1 or none, which are written to hide everything.
bool names_nothing(std::string_view entry) {
  return entry == "-1" || entry.find_first_of("0123456789") == std::string_view::npos;
}

// The one among `candidates` that an index, or the start of a UUID, names.
std::optional<size_t> named_by(std::string_view entry, const std::vector<size_t>& candidates,
                               const std::vector<Device>& surveyed) {
  if (is_index(entry)) {
    size_t index = candidates.size();
    std::from_chars(entry.data(), entry.data() + entry.size(), index);
    return index < candidates.size() ? std::optional(candidates[index]) : std::nullopt;
  }
  const auto matches = [&](size_t position) { return surveyed[position].uuid.starts_with(entry); };
  if (!is_uuid(entry) || std::ranges::count_if(candidates, matches) != 1) return std::nullopt;
  return *std::ranges::find_if(candidates, matches);
}

// Applies a variable such as CUDA_VISIBLE_DEVICES. Its list ends at an entry that names no device.
Order filter_by(const char* variable, const Order& all, const std::vector<Device>& surveyed) {
  const char* list = std::getenv(variable);
  if (list == nullptr || !all.why_unknown.empty()) return all;
  const std::vector<std::string_view> entries = entries_of(list);
  Order order;
  for (const std::string_view entry : entries) {
    const auto position = named_by(entry, all.positions, surveyed);
    if (!position && names_nothing(entry)) break;
    const bool is_like_first = is_index(entries.front()) ? is_index(entry) : is_uuid(entry);
    if (!is_like_first || std::ranges::count(order.positions, position) != 0) {
      return unknown_order(std::string(variable) + " is not a plain list of distinct devices");
    }
    if (!position) break;
    order.positions.push_back(*position);
  }
  return order;
}

}  // namespace

Order predict_cuda_order(const std::vector<Device>& surveyed) {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::vector<std::string_view> entries = entries_of(list != nullptr ? list : "0");
  Order order = filter_by("CUDA_VISIBLE_DEVICES", every_device(surveyed), surveyed);
  if (surveyed.empty() || entries.empty()) return {};
  if (!is_uuid(entries.front()) && names_nothing(entries.front())) return {};

  const bool by_uuid = is_uuid(entries.front());
  if (std::ranges::any_of(surveyed, &Device::is_mig)) {
    const bool is_sure =
        entries.size() == 1 && order.positions.size() == 1 && (by_uuid || surveyed.size() == 1);
    return is_sure ? order : unknown_order("which MIG instances CUDA sees depends on the driver");
  }
  const bool by_address = from_environment("CUDA_DEVICE_ORDER") == "PCI_BUS_ID";
  const auto is_like_first = [&](const Device& device) { return device.name == surveyed[0].name; };
  if (by_uuid || by_address || std::ranges::all_of(surveyed, is_like_first)) return order;
  return unknown_order(
      "the GPUs differ, and CUDA puts the fastest first unless CUDA_DEVICE_ORDER is PCI_BUS_ID");
}

Order predict_hip_order(const std::vector<Device>& surveyed) {
  Order runtime = filter_by("ROCR_VISIBLE_DEVICES", every_device(surveyed), surveyed);
  for (const char* variable : {"HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"}) {
    const char* list = std::getenv(variable);
    if (list == nullptr) continue;
    if (*list == '\0') {
      return unknown_order(std::string("releases of HIP differ on an empty ") + variable);
    }
    return filter_by(variable, runtime, surveyed);
  }
  return runtime;
}

}  // namespace keel::topology
