// The real loading code against the doubles. Answers last as long as a process, so each test has
// its own, and its own working folder, which is where this binary looks for libraries first.
#include "keel/topology.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <numeric>

#include "base/calls.h"
#include "base/shared_library.h"
#include "base/temporary_folder.h"
#include "topology/doubles/machine.h"

namespace keel::topology {
namespace {

namespace fs = std::filesystem;
using enum LinkKind;
using fake::machine;
using testing::HasSubstr;
using Numbers = std::vector<int>;
using Pairs = std::set<std::pair<int, int>>;

constexpr const char* kCuda = "cuda/libcuda.so.1";
constexpr const char* kNvml = "nvml/libnvidia-ml.so.1";
constexpr const char* kOldNvml = "old_nvml/libnvidia-ml.so.1";
constexpr const char* kHip = "hip/libamdhip64.so.6";

void install(const std::string& name, const std::string& changes = "",
             std::initializer_list<const char*> libraries = {kCuda, kNvml}) {
  setenv("FAKE_MACHINE", (KEEL_MACHINES "/" + name + ".txt").c_str(), 1);
  setenv("FAKE_MACHINE_CHANGES", changes.c_str(), 1);
  fake::write_system_files(fs::current_path().c_str());
  for (const fs::path library : libraries) {
    fs::create_symlink(KEEL_DOUBLES / library, library.filename());
  }
}

// What is not installed must not be found on the real machine either.
bool is_really_installed(const char* library) { return SharedLibrary::open(library).has_value(); }

template <class Function>
Function* function_of(const char* library, const char* name) {
  return SharedLibrary::open(library).value().find<Function>(name);
}

std::vector<LinkKind> kinds_from_first(const Topology& found) {
  std::vector<LinkKind> kinds;
  for (const Link& link : found.links.at(0)) kinds.push_back(link.kind);
  return kinds;
}

// Where in the machine's file each device with an index is.
Numbers listed_gpus(const Topology& found) {
  Numbers gpus;
  for (const Device& device : found.devices) {
    if (!device.index) continue;
    EXPECT_EQ(device.index, gpus.size());
    for (int gpu = 0; gpu < std::ssize(machine().gpus); ++gpu) {
      if (machine().gpus[gpu].address == device.pci_address) gpus.push_back(gpu);
    }
  }
  return gpus;
}

Numbers span(int first, int last) {
  Numbers numbers(last - first + 1);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

void expect_nothing_held() {
  EXPECT_TRUE(machine().contexts.empty());
  EXPECT_TRUE(machine().allocations.empty());
  EXPECT_TRUE(machine().enabled.empty());
  EXPECT_EQ(machine().streams + machine().fabric_handles + machine().nvml_users, 0);
}

const std::vector kEveryPcieDistance{kSelf,       kPcieSwitch,  kPcieSwitches,
                                     kHostBridge, kHostBridges, kAcrossSockets};

TEST(Discover, DescribesEightGpusOnNvswitch) {
  install("nvswitch", "has a_link_down");
  const Topology found = discover();
  EXPECT_EQ(found.driver_version + " " + found.cuda_version, "570.86.15 12.8");
  ASSERT_EQ(listed_gpus(found), span(0, 7));
  const Device& device = found.devices[6];
  EXPECT_EQ(device.name + " " + device.architecture, "NVIDIA A100-SXM4-40GB sm_80");
  EXPECT_EQ(device.uuid, "GPU-a6000000-0000-0000-0000-0000000000ff");
  EXPECT_EQ(device.memory_bytes, int64_t{40} << 30);
  EXPECT_EQ(device.numa_node, 1);
  EXPECT_EQ(device.cpus, span(24, 47));
  EXPECT_EQ(device.fabric.state, FabricState::kAbsent);
  EXPECT_EQ(found.links[2][3], (Link{kNvswitch, 12, kPcieSwitch}));
  EXPECT_EQ(found.links[7][0], (Link{kNvswitch, 11, kAcrossSockets}));
  EXPECT_TRUE(found.notes.empty() && found.faults.empty() && found.cliques.empty());
}

TEST(Discover, TellsEveryPcieDistanceApart) {
  install("two_sockets");
  fs::remove_all("sys");
  const Topology found = discover();
  EXPECT_EQ(kinds_from_first(found), kEveryPcieDistance);
  EXPECT_EQ(found.devices[5].cpus, span(64, 95));
  EXPECT_EQ(found.devices[5].pcie_width, 8);
  EXPECT_EQ(found.devices[5].pcie_max_width, 16);
}

TEST(Discover, FallsBackOnCudaAndLinuxWithoutNvml) {
  if (is_really_installed("libnvidia-ml.so.1")) GTEST_SKIP() << "this machine has NVML";
  install("two_sockets", "", {kCuda});
  EXPECT_TRUE(discover().devices.empty());
  const Topology found = discover(/*start_driver=*/true);
  ASSERT_EQ(kinds_from_first(found), kEveryPcieDistance);
  EXPECT_EQ(found.devices[5].uuid, "GPU-a5000000-0000-0000-0000-0000000000ff");
  EXPECT_EQ(found.devices[5].cpus, span(64, 95));
  EXPECT_EQ(found.devices[5].pcie_width, 8);
  EXPECT_THAT(can_access_peer(0, 5).why_not, HasSubstr("it gives no cause"));
  fs::remove_all("sys");
  EXPECT_EQ(discover().links[0][1].kind, kUnknown);
}

TEST(Discover, CopesWithAnOldNvml) {
  install("nvswitch", "", {kCuda, kOldNvml});
  const Topology found = discover();
  ASSERT_EQ(listed_gpus(found), span(0, 7));
  EXPECT_EQ(found.links[0][7], (Link{kNvswitch, 12, kAcrossSockets}));
  EXPECT_EQ(found.devices[7].numa_node, 1);
  EXPECT_EQ(found.devices[7].fabric.state, FabricState::kUnknown);
  EXPECT_THAT(fabric_supported(7).why_not, HasSubstr("could not allocate"));
}

TEST(Discover, GroupsAFabricIntoCliques) {
  install("fabric");
  const Topology found = discover();
  ASSERT_EQ(found.cliques.size(), 2);
  EXPECT_EQ(found.cliques[1].cluster, "cccccccc-cccc-cccc-cccc-cccccccccccc");
  EXPECT_EQ(found.cliques[1].id, 9);
  EXPECT_EQ(found.cliques[1].devices, (Numbers{2, 3}));
  EXPECT_EQ(kinds_from_first(found),
            (std::vector{kSelf, kNvswitch, kAcrossSockets, kAcrossSockets}));
  machine().traits.insert("only_first_fabric_query");
  EXPECT_EQ(discover().cliques.at(1).id, 9);
}

TEST(Discover, TakesAClusterOfZerosForNoFabric) {
  install("hgx");
  const Topology found = discover();
  EXPECT_EQ(found.devices.at(0).fabric.state, FabricState::kAbsent);
  EXPECT_TRUE(found.cliques.empty());
  EXPECT_EQ(kinds_from_first(found), (std::vector{kSelf, kNvswitch}));
  EXPECT_EQ(fabric_supported(0).why_not, "the GPU is not on an NVLink fabric");
  machine().traits.insert("only_first_fabric_query");
  EXPECT_TRUE(discover().cliques.empty());
}

TEST(Discover, LeavesCudaAloneSoThatAForkedChildCanStartIt) {
  install("nvswitch");
  ASSERT_TRUE(SharedLibrary::open("libcuda.so.1"));  // As torch may have loaded it.
  EXPECT_EQ(discover().devices.size(), 8);
  EXPECT_EQ(machine().started_in_process, 0);
  expect_nothing_held();
  EXPECT_EXIT(_exit(device_count()), testing::ExitedWithCode(8), "");
}

TEST(Discover, ReportsALostGpuAndListsTheRest) {
  install("nvswitch", "has lost_gpu");
  const Topology found = discover();
  EXPECT_EQ(found.devices.size(), 7);
  EXPECT_THAT(found.faults.at(0), HasSubstr("GPU is lost"));
}

TEST(Discover, ReportsADriverThatCannotStart) {
  install("nvswitch", "has no_fabric_manager");
  const Topology found = discover(/*start_driver=*/true);
  EXPECT_EQ(found.devices.size(), 8);
  EXPECT_EQ(listed_gpus(found), Numbers{});
  EXPECT_THAT(found.faults.at(0), HasSubstr("CUDA_ERROR_SYSTEM_NOT_READY"));
  machine().traits.insert("mismatched_driver");
  EXPECT_THAT(discover().faults.at(0), HasSubstr("version mismatch"));
}

TEST(NoDriver, MeansNoDevicesAndNoFault) {
  if (is_really_installed("libcuda.so.1")) GTEST_SKIP() << "this machine has CUDA";
  const Topology found = discover(/*start_driver=*/true);
  EXPECT_TRUE(found.devices.empty() && found.faults.empty());
  EXPECT_TRUE(peer_matrix(/*verify=*/true).empty() && measure().empty());
  EXPECT_EQ(error_of<std::invalid_argument>([] { can_access_peer(0, 0); }),
            "can_access_peer: device must be in [0, 0), got 0: NVIDIA's driver (libcuda.so.1) was "
            "not found");
}

TEST(NoDriver, NorIsAnImageWithOnlyTheLibrariesAtFault) {
  install("none", "has stub");
  const Topology found = discover(/*start_driver=*/true);
  EXPECT_TRUE(found.devices.empty() && found.faults.empty());
  EXPECT_THAT(found.notes.at(1), HasSubstr("is a stub"));
}

TEST(Visibility, IsPredictedFromTheEnvironment) {
  install("nvswitch");
  const std::pair<const char*, Numbers> cases[] = {{"5,2,0", {5, 2, 0}},
                                                   {"", {}},
                                                   {"-1", {}},
                                                   {"NoDevFiles", {}},
                                                   {"3,-1,2", {3}},
                                                   {"3,8,2", {3}},
                                                   {"1,", {1}},
                                                   {"GPU-a7,GPU-a10", {7, 1}},
                                                   {"GPU-a", {}},
                                                   {"GPU-b1,GPU-a1", {}},
                                                   {"99999999999999999999999", {}}};
  for (const auto& [list, expected] : cases) {
    setenv("CUDA_VISIBLE_DEVICES", list, 1);
    const Topology found = discover();
    EXPECT_EQ(listed_gpus(found), expected) << list;
    EXPECT_EQ(found.hidden.size(), 8 - expected.size()) << list;
  }
}

TEST(Visibility, IsNotGuessedFromAnOddList) {
  install("nvswitch");
  for (const char* list : {"1,1", "0,GPU-a1", "GPU-a1,0", "1gpu", "0, 1", " 1"}) {
    setenv("CUDA_VISIBLE_DEVICES", list, 1);
    const Topology found = discover();
    EXPECT_EQ(listed_gpus(found), Numbers{}) << list;
    ASSERT_EQ(found.notes.size(), 1) << list;
    EXPECT_THAT(found.notes[0], HasSubstr("not a plain list"));
  }
}

TEST(Visibility, ReorderedDevicesKeepTheirOwnLinksAndReasons) {
  setenv("CUDA_VISIBLE_DEVICES", "5,1,0", 1);
  install("two_sockets", "visible 5 1 0");
  for (const bool start_driver : {false, true}) {
    const Topology found = discover(start_driver);
    ASSERT_EQ(listed_gpus(found), (Numbers{5, 1, 0}));
    EXPECT_EQ(found.links[0][1].kind, kAcrossSockets);
    EXPECT_EQ(found.links[1][2].kind, kPcieSwitch);
  }
  EXPECT_TRUE(can_access_peer(1, 2));
  EXPECT_THAT(can_access_peer(0, 1).why_not, HasSubstr("PCIe path"));
}

TEST(Visibility, OfUnlikeGpusIsLeftToTheDriver) {
  install("bridged", "visible 1 2 0");
  EXPECT_THAT(discover().notes.at(0), HasSubstr("fastest first"));
  EXPECT_EQ(listed_gpus(discover()), Numbers{});
  setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1);
  EXPECT_EQ(listed_gpus(discover()), span(0, 2));

  ASSERT_EQ(function_of<int(unsigned)>("libcuda.so.1", "cuInit")(0), 0);  // By another library.
  const Topology found = discover();
  ASSERT_EQ(listed_gpus(found), (Numbers{1, 2, 0}));
  EXPECT_EQ(found.links[0][1], (Link{kNvlink, 4, kHostBridge}));
  EXPECT_THAT(can_access_peer(2, 0).why_not, HasSubstr("this model of GPU"));
}

TEST(Mig, InstancesAreListedAndMatchedByUuid) {
  install("mig", "visible 4 1");
  const Topology all = discover();
  EXPECT_EQ(kinds_from_first(all),
            (std::vector{kSelf, kSameGpu, kSameGpu, kHostBridge, kHostBridge}));
  EXPECT_THAT(all.notes.at(0), HasSubstr("MIG"));

  setenv("CUDA_VISIBLE_DEVICES", all.devices[4].uuid.c_str(), 1);
  EXPECT_EQ(listed_gpus(discover()), Numbers{1});
  const Topology found = discover(/*start_driver=*/true);
  ASSERT_EQ(listed_gpus(found), (Numbers{1, 0}));
  EXPECT_EQ(found.devices[0].uuid, "MIG-a1020000-0000-0000-0000-0000000000ff");
  EXPECT_EQ(found.devices[0].memory_bytes, int64_t{10} << 30);
  EXPECT_EQ(found.hidden.size(), 3);
  EXPECT_THAT(can_access_peer(0, 1).why_not, HasSubstr("MIG isolates"));
}

TEST(PeerAccess, IsAskedOnceAndMakesNoContext) {
  install("nvswitch");
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(can_access_peer(0, 7));
  EXPECT_EQ(machine().peer_queries, 1);
  EXPECT_EQ(machine().contexts_made, 0);
}

TEST(PeerAccess, HoldsForADeviceWithItself) {
  install("mig");
  EXPECT_TRUE(can_access_peer(1, 1));
  EXPECT_TRUE(can_access_peer(1, 1, /*verify=*/true));
  enable_peer_access(1, 1);
  expect_nothing_held();
}

TEST(PeerAccess, NamesTheValidRange) {
  install("nvswitch");
  EXPECT_EQ(error_of<std::invalid_argument>([] { can_access_peer(0, 8); }),
            "can_access_peer: peer must be in [0, 8), got 8");
  EXPECT_EQ(error_of<std::invalid_argument>([] { enable_peer_access(-1, 0); }),
            "enable_peer_access: device must be in [0, 8), got -1");
  EXPECT_EQ(error_of<std::invalid_argument>([] { fabric_supported(int64_t{1} << 32); }),
            "fabric_supported: device must be in [0, 8), got 4294967296");
}

TEST(PeerAccess, IsEnabledOnlyForThePairAskedFor) {
  install("two_sockets");
  enable_peer_access(1, 3);
  enable_peer_access(1, 3);
  EXPECT_THAT(
      error_of<std::runtime_error>([] { enable_peer_access(0, 5); }),
      HasSubstr("enable_peer_access: GPU 0 cannot access GPU 5: CUDA offers no peer access"));
  EXPECT_TRUE(can_access_peer(1, 3, /*verify=*/true));
  EXPECT_EQ(machine().enabled, (Pairs{{1, 3}}));
  EXPECT_EQ(machine().contexts, (std::map<int, int>{{1, 1}, {3, 1}}));
  void* context = nullptr;
  EXPECT_NE(function_of<int(void**)>("libcuda.so.1", "cuCtxPopCurrent_v2")(&context), 0);
}

TEST(PeerAccess, ThatAnotherLibraryEnabledIsNoErrorAndStays) {
  install("nvswitch");
  machine().contexts = {{0, 1}, {1, 1}};
  machine().enabled = {{0, 1}};
  EXPECT_TRUE(can_access_peer(0, 1, /*verify=*/true));
  EXPECT_EQ(machine().enabled, (Pairs{{0, 1}}));
  enable_peer_access(0, 1);
  EXPECT_EQ(machine().enabled, (Pairs{{0, 1}}));
}

TEST(Verify, PassesSoundPairsAndGivesEverythingBack) {
  install("bridged");
  const auto matrix = peer_matrix(/*verify=*/true);
  EXPECT_TRUE(matrix[1][2] && matrix[2][1] && matrix[0][0] && !matrix[0][1]);
  peer_matrix(/*verify=*/true);
  EXPECT_EQ(machine().contexts_made, 3);
  expect_nothing_held();
}

TEST(Verify, CatchesOneWrongBitOnTheWayBackAndRemembers) {
  install("two_sockets", "has a_flipped_bit");
  EXPECT_TRUE(can_access_peer(0, 1));
  EXPECT_THAT(
      can_access_peer(0, 1, /*verify=*/true).why_not,
      HasSubstr("from GPU 1 to GPU 0 was damaged: 1 of 262144 words arrived wrong. The usual"));
  EXPECT_FALSE(can_access_peer(0, 1) || can_access_peer(1, 0));
  EXPECT_THAT(error_of<std::runtime_error>([] { enable_peer_access(1, 0); }), HasSubstr("IOMMU"));
  expect_nothing_held();
}

TEST(Verify, CatchesCopiesThatNeverArrive) {
  install("two_sockets", "has dropped_peer_copies");
  EXPECT_THAT(can_access_peer(2, 3, /*verify=*/true).why_not, HasSubstr("262144 of 262144 words"));
}

TEST(Verify, DoesNotVouchForADirectionThatIsNotOffered) {
  install("two_sockets", "has one_way_access");
  EXPECT_TRUE(can_access_peer(0, 1, /*verify=*/true));
  EXPECT_FALSE(can_access_peer(1, 0, /*verify=*/true) || can_access_peer(1, 0));
}

TEST(Verify, ThatCannotRunIsAnErrorAndIsTriedAgain) {
  install("two_sockets", "has full_memory");
  EXPECT_EQ(error_of<std::runtime_error>([] { can_access_peer(0, 1, /*verify=*/true); }),
            "can_access_peer: could not allocate GPU memory: it failed (CUDA_ERROR_OUT_OF_MEMORY)");
  expect_nothing_held();
  machine().traits.clear();
  EXPECT_TRUE(can_access_peer(0, 1, /*verify=*/true));
}

TEST(FabricSupport, IsShownOnceWithAnImexChannel) {
  install("fabric", "has imex_channel");
  EXPECT_TRUE(fabric_supported(2) && fabric_supported(2));
  EXPECT_EQ(machine().contexts_made, 1);
  expect_nothing_held();
}

TEST(FabricSupport, IsRefusedWithoutAnImexChannelThoughTheFabricIsUp) {
  install("fabric");
  EXPECT_EQ(discover().devices[0].fabric.state, FabricState::kReady);
  EXPECT_THAT(fabric_supported(0).why_not, HasSubstr("needs an IMEX channel"));
}

TEST(FabricSupport, NamesTheStepThatFailed) {
  install("fabric", "has imex_channel has failing_import");
  EXPECT_THAT(fabric_supported(0).why_not, HasSubstr("could not import"));
  machine().traits.insert("failing_export");
  EXPECT_THAT(fabric_supported(1).why_not, HasSubstr("could not export"));
  machine().traits.insert("failed_fabric");
  EXPECT_THAT(fabric_supported(2).why_not, HasSubstr("failed to join"));
  expect_nothing_held();
}

TEST(FabricSupport, IsAskedAgainAfterAPassingObstacle) {
  install("fabric", "has imex_channel has starting_fabric has full_memory");
  EXPECT_THAT(fabric_supported(0).why_not, HasSubstr("still joining"));
  machine().traits.erase("starting_fabric");
  EXPECT_THAT(fabric_supported(0).why_not, HasSubstr("OUT_OF_MEMORY"));
  machine().traits.erase("full_memory");
  EXPECT_TRUE(fabric_supported(0));
}

TEST(FabricSupport, NeedsNoContextToSayNoOffAFabric) {
  install("mig");
  EXPECT_EQ(fabric_supported(0).why_not, "the GPU is not on an NVLink fabric");
  EXPECT_EQ(machine().contexts_made, 0);
}

TEST(Measure, TimesEveryPathAtNoMoreThanItsSpeed) {
  install("bridged");
  const std::vector<Transfer> transfers = measure();
  EXPECT_EQ(transfers.size(), 4 * 4 - 1);
  for (const auto& [source, destination, through_host, speed, latency] : transfers) {
    const bool between_gpus = source != destination && source != kHost && destination != kHost;
    const bool is_bridged = between_gpus && source != 0 && destination != 0;
    const double limit = is_bridged ? fake::kDirectBytesPerSecond : fake::kHostBytesPerSecond;
    EXPECT_EQ(through_host, between_gpus && !is_bridged);
    EXPECT_TRUE(limit / 1000 < speed && speed <= limit) << speed;  // A busy CPU only slows it.
    EXPECT_GT(latency, 0);
  }
  expect_nothing_held();
}

// With CUDA installed, only a process that has loaded HIP is served by it.
void install_amd(const std::string& changes = "") {
  const bool has_cuda = is_really_installed("libcuda.so.1");
  install("xgmi", changes, {kHip});
  if (has_cuda) SharedLibrary::open("libamdhip64.so.6");
}

TEST(Amd, IsDiscoveredWithoutStartingHip) {
  install_amd();
  const Topology found = discover();
  EXPECT_EQ(machine().started_in_process, 0);
  EXPECT_EQ(found.vendor, Vendor::kAmd);
  ASSERT_EQ(listed_gpus(found), span(0, 3));
  EXPECT_EQ(kinds_from_first(found), (std::vector{kSelf, kXgmi, kAcrossSockets, kAcrossSockets}));
  const Device& device = found.devices[2];
  EXPECT_EQ(device.name + " " + device.architecture, "AMD Instinct MI210 gfx90a");
  EXPECT_EQ(device.uuid, "GPU-00000000000000a2");
  EXPECT_EQ(device.memory_bytes, int64_t{64} << 30);
  EXPECT_EQ(device.cpus, span(64, 127));
}

TEST(Amd, AppliesItsVariablesInTurnToTheGpusThatItMayOpen) {
  install_amd();
  fs::remove("dev/dri/renderD129");
  setenv("ROCR_VISIBLE_DEVICES", "2,1,0", 1);
  EXPECT_EQ(listed_gpus(discover()), (Numbers{3, 2, 0}));
  setenv("CUDA_VISIBLE_DEVICES", "1", 1);
  EXPECT_EQ(listed_gpus(discover()), Numbers{2});
  setenv("HIP_VISIBLE_DEVICES", "2,0", 1);
  EXPECT_EQ(listed_gpus(discover()), (Numbers{0, 3}));
  EXPECT_THAT(discover().notes.at(0), HasSubstr("renderD129 cannot be opened"));
}

TEST(Amd, IsMatchedByAddressWhereThereAreNoUuids) {
  install_amd("has no_uuids visible 3 2");
  const Topology found = discover(/*start_driver=*/true);
  ASSERT_EQ(listed_gpus(found), (Numbers{3, 2}));
  EXPECT_EQ(found.links[0][1].kind, kXgmi);
}

TEST(Amd, AnswersEveryQuery) {
  install_amd("visible 0 1 2");
  EXPECT_TRUE(can_access_peer(0, 1, /*verify=*/true));
  EXPECT_THAT(can_access_peer(0, 2).why_not, HasSubstr("HIP offers no peer access"));
  EXPECT_THAT(fabric_supported(0).why_not, HasSubstr("AMD"));
  EXPECT_EQ(measure().size(), 4 * 4 - 1);
  expect_nothing_held();
}

TEST(Amd, CatchesDamagedCopies) {
  install_amd("has a_flipped_bit");
  EXPECT_THAT(can_access_peer(2, 3, /*verify=*/true).why_not, HasSubstr("damaged"));
}

TEST(Amd, LeavesNoLastErrorAndTheSameCurrentDevice) {
  install("xgmi", "", {kHip, kCuda, kNvml});
  const char* hip = "libamdhip64.so.6";
  function_of<int(int)>(hip, "hipSetDevice")(1);
  machine().enabled = {{2, 3}};
  enable_peer_access(2, 3);
  EXPECT_EQ(function_of<int()>(hip, "hipGetLastError")(), 0);
  int current = 0;
  function_of<int(int*)>(hip, "hipGetDevice")(&current);
  EXPECT_EQ(current, 1);
}

bool passes_alone(const std::string& name) {
  const TemporaryFolder folder;
  if (fork() == 0) {
    fs::current_path(folder.path());
    setenv("TORCHKEEL_SYSTEM_ROOT", folder.path().c_str(), 1);
    GTEST_FLAG_SET(filter, name);
    std::exit(RUN_ALL_TESTS());
  }
  int status = 0;
  wait(&status);
  if (status != 0) std::fprintf(stderr, "%s failed with status %d\n", name.c_str(), status);
  return status == 0;
}

}  // namespace
}  // namespace keel::topology

// With --gtest_filter, runs the tests whose names contain it.
int main(int argc, char** argv) try {
  testing::InitGoogleTest(&argc, argv);
  for (const char* variable : {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES",
                               "ROCR_VISIBLE_DEVICES"}) {
    unsetenv(variable);
  }
  std::string wanted = GTEST_FLAG_GET(filter);
  std::erase(wanted, '*');
  const testing::UnitTest& all = *testing::UnitTest::GetInstance();
  int failures = 0;
  for (int i = 0; i < all.total_test_suite_count(); ++i) {
    const testing::TestSuite& suite = *all.GetTestSuite(i);
    for (int j = 0; j < suite.total_test_count(); ++j) {
      const std::string name = std::string(suite.name()) + "." + suite.GetTestInfo(j)->name();
      if (name.find(wanted) != std::string::npos) failures += !keel::topology::passes_alone(name);
    }
  }
  return failures == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
