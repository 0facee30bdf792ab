#include "machine.h"

#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <sstream>
#include <stdexcept>
#include <thread>

namespace fake {
namespace {

constexpr size_t kLargestRealCopy = 8 << 20;

thread_local double queued_seconds = 0;

std::vector<Part> all_parts(const Machine& machine) {
  std::vector<Part> parts;
  for (int gpu = 0; gpu < std::ssize(machine.gpus); ++gpu) {
    const int instances = machine.gpus[gpu].instances;
    for (int n = instances == 0 ? 0 : 1; n <= instances; ++n) parts.push_back({gpu, n});
  }
  return parts;
}

void read_into(Machine& machine, std::istream&& text) {
  Gpu next;
  const std::map<std::string, int*> numbers{{"capability", &next.capability},
                                            {"numa", &next.numa},
                                            {"width", &next.width},
                                            {"switch_links", &next.switch_links},
                                            {"bridge_links", &next.bridge_links},
                                            {"hive", &next.hive},
                                            {"clique", &next.clique},
                                            {"instances", &next.instances}};
  for (std::string word; text >> word;) {
    if (word == "#") {
      std::getline(text, word);
    } else if (word == "name") {
      text >> std::quoted(next.name);
    } else if (word == "memory_gib") {
      text >> next.memory_gib;
    } else if (word == "cpus") {
      text >> next.cpus[0] >> next.cpus[1];
    } else if (word == "place") {
      text >> next.place[0] >> next.place[1] >> next.place[2];
    } else if (word == "gpu") {
      text >> next.address;
      machine.gpus.push_back(next);
      machine.visible = all_parts(machine);
    } else if (word == "has") {
      text >> word;
      machine.traits.insert(word);
    } else if (word == "visible") {
      machine.visible.clear();
      for (int part = 0; text >> part;) machine.visible.push_back(all_parts(machine).at(part));
    } else {
      text >> *numbers.at(word);
    }
  }
}

void make_parents(const std::string& path) {
  for (size_t end = path.find('/', 1); end != std::string::npos; end = path.find('/', end + 1)) {
    mkdir(path.substr(0, end).c_str(), S_IRWXU);
  }
}

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

void write_file(const std::string& path, const std::string& text) {
  make_parents(path);
  std::ofstream(path) << text << '\n';
}

void write_slot(const std::string& root, const Gpu& gpu, int number) {
  const auto [bridge, port, leaf] = gpu.place;
  const std::string folder =
      joined(root, "/sys/devices/pci0000:0", bridge, "/root_port", port, "/upstream/downstream",
             leaf, "/upstream/downstream", number, "/", gpu.address);
  write_file(folder + "/numa_node", joined(gpu.numa));
  write_file(folder + "/local_cpulist",
             joined(gpu.cpus[0], ",", gpu.cpus[0] + 1, "-", gpu.cpus[1]));
  write_file(folder + "/current_link_width", joined(gpu.width));
  write_file(folder + "/max_link_width", "16");
  write_file(folder + "/product_name", gpu.name);
  const std::string link = root + "/sys/bus/pci/devices/" + gpu.address;
  make_parents(link);
  if (symlink(folder.c_str(), link.c_str()) != 0) throw std::runtime_error("cannot link " + link);
}

// Node 0 is the CPU, to which each GPU has a PCIe link.
void write_kfd_node(const std::string& root, int number) {
  const Gpu& gpu = machine().gpus[number];
  const std::string nodes = root + "/sys/class/kfd/kfd/topology/nodes/";
  const std::string node = joined(nodes, number + 1);
  write_file(nodes + "0/properties", "cpu_cores_count 128\nsimd_count 0");
  unsigned long long id = 0;
  std::memcpy(&id, Part{number}.uuid().data(), sizeof id);
  write_file(node + "/properties",
             joined("cpu_cores_count 0\nsimd_count 416\ngfx_target_version ", gpu.capability,
                    "\nlocation_id ", std::stoi(gpu.address.substr(5, 2), nullptr, 16) << 8,
                    "\ndomain 0\ndrm_render_minor ", 128 + number, "\nunique_id ",
                    machine().has("no_uuids") ? 0 : id));
  write_file(node + "/mem_banks/0/properties",
             joined("heap_type 1\nsize_in_bytes ", gpu.memory_gib << 30));
  write_file(node + "/io_links/0/properties", "type 2\nnode_to 0");
  for (int other = 0, link = 0; other < std::ssize(machine().gpus); ++other) {
    if (other == number || gpu.hive == 0 || machine().gpus[other].hive != gpu.hive) continue;
    write_file(joined(node, "/io_links/", ++link, "/properties"),
               joined("type 11\nnode_from ", number + 1, "\nnode_to ", other + 1));
  }
  write_file(joined(root, "/dev/dri/renderD", 128 + number), "");
}

}  // namespace

const Gpu& Part::board() const { return machine().gpus.at(gpu); }

std::string Part::name() const { return board().name + (instance == 0 ? "" : " MIG 1g.10gb"); }

// GPU 2 is a2000000-0000-0000-0000-0000000000ff, and its first instance starts with a201.
std::array<unsigned char, 16> Part::uuid() const {
  std::array<unsigned char, 16> bytes{};
  bytes[0] = 0xa0 + gpu;
  bytes[1] = instance;
  bytes[15] = 0xff;
  return bytes;
}

bool Machine::can_access(int device, int peer) const {
  const Gpu& from = visible.at(device).board();
  const Gpu& to = visible.at(peer).board();
  if (device == peer || from.instances != 0 || to.instances != 0) return false;
  if (has("one_way_access") && device > peer) return false;
  const bool switched = from.switch_links != 0 && from.clique == to.clique;
  return switched || (from.numa == to.numa && from.name == to.name);
}

void* Machine::allocate(int device, size_t bytes) {
  if (has("full_memory")) return nullptr;
  void* memory = std::calloc(bytes, 1);
  allocations[memory] = device;
  return memory;
}

void Machine::free(void* memory) {
  if (allocations.erase(memory) != 1) throw std::logic_error("freeing what was not allocated");
  std::free(memory);
}

// As on real machines, a copy without peer access goes through the host, where nothing harms it.
void Machine::copy(void* destination, const void* source, size_t bytes) {
  const auto owner = [this](const void* memory) {
    return allocations.contains(memory) ? allocations.at(memory) : kHost;
  };
  const int from = owner(source);
  const int to = owner(destination);
  const bool is_direct = enabled.contains({from, to}) || enabled.contains({to, from});
  if (bytes > kLargestRealCopy) {
    queued_seconds += bytes / (is_direct ? kDirectBytesPerSecond : kHostBytesPerSecond);
  } else if (!(is_direct && has("dropped_peer_copies"))) {
    std::memcpy(destination, source, bytes);
    if (is_direct && from > to && has("a_flipped_bit")) {
      static_cast<char*>(destination)[bytes - 1] ^= 1;
    }
  }
}

// ThreadSanitizer sees call_once in a library that is built without it, but not a static's guard.
Machine& machine() {
  static std::once_flag once;
  static Machine* instance = nullptr;
  std::call_once(once, [] {
    instance = new Machine;
    if (const char* file = std::getenv("FAKE_MACHINE")) read_into(*instance, std::ifstream(file));
    if (const char* changes = std::getenv("FAKE_MACHINE_CHANGES")) {
      read_into(*instance, std::istringstream(changes));
    }
  });
  return *instance;
}

void finish_copies() {
  std::this_thread::sleep_for(std::chrono::duration<double>(std::exchange(queued_seconds, 0)));
}

void write_system_files(const char* root) {
  for (int number = 0; number < std::ssize(machine().gpus); ++number) {
    write_slot(root, machine().gpus[number], number);
    if (machine().has("amd")) write_kfd_node(root, number);
  }
  if (machine().has("amd")) write_file(joined(root, "/sys/module/amdgpu/version"), "6.10.5");
  write_file(joined(root, "/sys/bus/pci/devices/0000:f0:00.0/vendor"), "0x10de");  // An NVSwitch.
  write_file(joined(root, "/sys/bus/pci/devices/0000:f0:00.0/class"), "0x068000");
}

}  // namespace fake
