// What a long job does to the kernel cache. The faults are real, and happen in child processes.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <vector>

#include "base/scoped_variable.h"
#include "base/temporary_folder.h"
#include "jit/cache.h"
#include "jit/compile.h"
#include "jit/nvrtc.h"
#include "jit/upkeep.h"

namespace keel::jit {
namespace {

namespace fs = std::filesystem;

using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr uid_t kNobody = 65534;

// Its exit status says whether its expectations held.
pid_t start_child(const std::function<void()>& work) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return child;
  EXPECT_NO_THROW(work());
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

// A write that would pass the limit gets SIGXFSZ, and fails if that returns. Root is no exception.
void limit_file_size(rlim_t bytes, void (*on_signal)(int)) {
  std::signal(SIGXFSZ, on_signal);
  const rlimit limit{bytes, bytes};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

// Root ignores permissions.
void give_up_root() {
  if (geteuid() != 0) return;
  ASSERT_EQ(setgid(kNobody), 0);
  ASSERT_EQ(setuid(kNobody), 0);
}

class CacheFault : public testing::Test {
 protected:
  CacheFault() {
    fs::permissions(root.path(), fs::perms::others_exec | fs::perms::group_exec,
                    fs::perm_options::add);
    nvrtc_identity();  // Opens it while its folder can be read.
  }

  static Source source(int number = 0) {
    return {
        .name = "probe",
        .text = fmt::format("extern \"C\" __global__ void probe(int* x) {{ *x = {}; }}", number),
        .architecture = "sm_90a"};
  }

  // Whether getting a kernel takes a compile.
  static bool compiles(const Source& source) {
    const int64_t before = statistics().compiles;
    const Binary binary = compile(source);
    EXPECT_TRUE(std::string_view(binary.cubin.data(), binary.cubin.size()).starts_with("\177ELF"));
    return statistics().compiles > before;
  }

  static void expect_refusal(const char* reason) {
    const ScopedVariable forbidden("TORCHKEEL_NO_COMPILE", "1");
    EXPECT_THAT([] { compile(source()); }, ThrowsMessage<std::runtime_error>(HasSubstr(reason)));
  }

  std::vector<EntryState> states() const {
    std::vector<EntryState> states;
    for (const Entry& entry : cache.list()) states.push_back(entry.state);
    return states;
  }

  TemporaryFolder root;
  Cache cache{root.path() / "not" / "made yet"};
  ScopedVariable cache_folder{"TORCHKEEL_CACHE_DIR", cache.folder().c_str()};
};

TEST_F(CacheFault, SixteenProcessesOnOneColdCacheAllGetTheirKernels) {
  std::array<int, 2> gate{};
  ASSERT_EQ(pipe(gate.data()), 0);
  std::array<pid_t, 16> children{};
  for (pid_t& child : children) {
    child = start_child([&] {
      close(gate[1]);
      char none = 0;
      ASSERT_EQ(read(gate[0], &none, 1), 0);  // Returns for all at once, when the pipe closes.
      const Binary binary = compile(source());
      const ScopedVariable forbidden("TORCHKEEL_NO_COMPILE", "1");
      EXPECT_EQ(compile(source()).cubin, binary.cubin);
    });
  }
  for (const int end : gate) close(end);
  for (const pid_t child : children) EXPECT_EQ(status_of(child), 0);
  EXPECT_THAT(states(), ElementsAre(EntryState::kReady));
  EXPECT_FALSE(compiles(source()));
}

TEST_F(CacheFault, KillDuringAWriteLeavesNoEntryAndTheNextRunCleansUp) {
  const int status = status_of(start_child([] {
    limit_file_size(1000, [](int) { std::raise(SIGKILL); });
    compile(source());
  }));
  ASSERT_TRUE(testing::KilledBySignal(SIGKILL)(status));
  ASSERT_THAT(states(), ElementsAre(EntryState::kUnfinished));
  EXPECT_EQ(cache.list()[0].bytes, 1000);
  EXPECT_TRUE(compiles(source()));
  EXPECT_THAT(states(), ElementsAre(EntryState::kReady));
}

TEST_F(CacheFault, DamagedEntryIsCompiledAgainAndReplaced) {
  const Binary intact = compile(source());
  const Entry entry = cache.list().at(0);
  std::fstream(entry.path).seekp(static_cast<std::streamoff>(entry.bytes / 2)) << "damage";
  EXPECT_THAT(states(), ElementsAre(EntryState::kDamaged));
  expect_refusal("its entry is damaged");
  EXPECT_TRUE(compiles(source()));
  EXPECT_THAT(states(), ElementsAre(EntryState::kReady));
  EXPECT_EQ(compile(source()).cubin, intact.cubin);
}

TEST_F(CacheFault, UpgradeMakesEntriesStaleAndOnlyANewNvrtcCanRecompileThem) {
  cache.store(cache_key(source(1), {}, "older headers", nvrtc_identity()), {});
  cache.store(cache_key(source(2), {}, embedded_headers().digest, "older NVRTC"), {});
  recompile(cache.folder(), {});
  const auto is_stale = Field(&Entry::state, EntryState::kStale);
  EXPECT_THAT(clear_cache(/*only_unusable=*/true), ElementsAre(is_stale, is_stale));
  EXPECT_THAT(states(), ElementsAre(EntryState::kReady));
  EXPECT_FALSE(compiles(source(2)));
}

TEST_F(CacheFault, FullDiskServesOldEntriesAndLeavesNoPartOfNewOnes) {
  compile(source());
  const pid_t child = start_child([] {
    limit_file_size(1000, SIG_IGN);
    EXPECT_FALSE(compiles(source()));
    EXPECT_TRUE(compiles(source(1)));
  });
  EXPECT_EQ(status_of(child), 0);
  EXPECT_THAT(states(), ElementsAre(EntryState::kReady));
}

TEST_F(CacheFault, ReadOnlyFolderServesOldEntriesAndKeepsNoNewOnes) {
  compile(source());
  cache.share();
  fs::permissions(cache.folder(), fs::perms::owner_write, fs::perm_options::remove);
  const pid_t child = start_child([] {
    give_up_root();
    EXPECT_FALSE(compiles(source()));
    EXPECT_TRUE(compiles(source(1)));
  });
  EXPECT_EQ(status_of(child), 0);
  EXPECT_THAT(states(), ElementsAre(EntryState::kReady));
  fs::permissions(cache.folder(), fs::perms::owner_write, fs::perm_options::add);
}

TEST_F(CacheFault, AnotherUserTakesEntriesOnlyIfTheyAreSharedAndRootOwnsThem) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can act as several users";
  const auto as_another_user = [](const std::function<void()>& work) {
    const pid_t child = start_child([&] {
      give_up_root();
      work();
    });
    EXPECT_EQ(status_of(child), 0);
  };
  compile(source());
  as_another_user([] { expect_refusal("torchkeel cache share"); });
  cache.share();
  as_another_user([] { EXPECT_FALSE(compiles(source())); });
  ASSERT_EQ(chown(cache.list().at(0).path.c_str(), kNobody - 1, kNobody - 1), 0);
  as_another_user([] { expect_refusal("another user could have written"); });
  expect_refusal("another user could have written");
}

}  // namespace
}  // namespace keel::jit
