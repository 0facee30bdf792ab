// The machine behind the doubles of CUDA, NVML and HIP.
//
// It is read from the file that FAKE_MACHINE names, and then from the text of FAKE_MACHINE_CHANGES.
// A word sets the field of that name for the GPUs that follow, and `gpu ADDRESS` adds one.
// `has TRAIT` gives the machine a trait. `visible N...` ends the text with the driver's own order.
#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace fake {

inline constexpr int kHost = -1;

// Of copies too large to be worth making, which only take their time.
inline constexpr double kDirectBytesPerSecond = 400e9;
inline constexpr double kHostBytesPerSecond = 100e9;

struct Gpu {
  std::string name;
  std::string address;
  int capability = 0;  // 90 for sm_90, or KFD's gfx_target_version.
  long long memory_gib = 0;
  int numa = 0;
  std::array<int, 2> cpus{};   // The first and the last.
  std::array<int, 3> place{};  // Its host bridge, the root port of that, and the switch below it.
  int width = 16;
  int switch_links = 0;
  int bridge_links = 0;  // To the other GPU that has some.
  int hive = 0;
  int clique = 0;  // Zero is off any fabric.
  int instances = 0;
};

// A whole GPU, whose instance is zero, or a MIG instance.
struct Part {
  int gpu = 0;
  int instance = 0;

  const Gpu& board() const;
  std::string name() const;
  std::array<unsigned char, 16> uuid() const;
};

struct Machine {
  std::vector<Gpu> gpus;
  std::vector<Part> visible;  // By the index that CUDA or HIP gives. So is the state below.
  std::set<std::string> traits;

  std::mutex mutex;
  int started_in_process = 0;
  int nvml_users = 0;
  int peer_queries = 0;
  int contexts_made = 0;
  int streams = 0;
  int fabric_handles = 0;
  std::map<int, int> contexts;  // How many hold each.
  std::set<std::pair<int, int>> enabled;
  std::map<const void*, int> allocations;

  bool has(const char* trait) const { return traits.contains(trait); }
  bool can_access(int device, int peer) const;

  void* allocate(int device, size_t bytes);  // Null if there is no room.
  void free(void* memory);
  void copy(void* destination, const void* source, size_t bytes);
};

Machine& machine();

// Waits out the copies that this thread has queued.
void finish_copies();

// Writes what Linux would show of the machine.
extern "C" void write_system_files(const char* root);

}  // namespace fake
