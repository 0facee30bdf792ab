#include "jit/cache.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <chrono>
#include <fstream>
#include <set>
#include <thread>
#include <vector>

#include "base/scoped_variable.h"
#include "base/temporary_folder.h"
#include "jit/private_file.h"

namespace keel::jit {
namespace {

namespace fs = std::filesystem;

using ::testing::Field;
using ::testing::FieldsAre;
using ::testing::Optional;

class KernelCache : public testing::Test {
 protected:
  std::vector<fs::path> files() const { return {fs::directory_iterator(folder), {}}; }

  fs::path store_one() const {
    cache.store("key", binary);
    return files().at(0);
  }

  void age_every_file() const {
    for (const auto& file : files()) {
      fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
    }
  }

  TemporaryFolder root;
  fs::path folder = root.path() / "made" / "on demand";
  Cache cache{folder};
  Binary binary{.cubin = {'a', '\0', 'b'}, .log = "report"};
};

TEST_F(KernelCache, FindsWhatWasStoredAndNothingElse) {
  EXPECT_FALSE(cache.find("key"));
  cache.store("key", binary);
  EXPECT_THAT(Cache(folder).find("key"), Optional(FieldsAre(binary.cubin, "report", "")));
  EXPECT_FALSE(cache.find("other key"));
  EXPECT_EQ(files().size(), 1);
}

TEST_F(KernelCache, IsPrivateToTheUser) {
  const fs::path entry = store_one();
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(entry).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(KernelCache, EntryThatOthersCanWriteIsAMiss) {
  fs::permissions(store_one(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_FALSE(cache.find("key"));
}

TEST_F(KernelCache, AnyChangedByteOrTruncationIsAMissUntilStoredAgain) {
  const fs::path entry = store_one();
  const std::string intact = read_plain_file(entry, 1000).value_or(FileContents{}).bytes;
  ASSERT_FALSE(intact.empty());
  for (size_t position = 0; position < intact.size(); ++position) {
    std::string changed = intact;
    changed[position] ^= 1;
    for (const std::string& damaged : {changed, intact.substr(0, position), intact + "x"}) {
      std::ofstream(entry) << damaged;
      EXPECT_FALSE(cache.find("key")) << "at byte " << position;
    }
  }
  cache.store("key", binary);
  EXPECT_TRUE(cache.find("key"));
}

TEST_F(KernelCache, EntryOfAnotherKeyIsAMiss) {
  const fs::path entry = store_one();
  fs::remove(entry);
  cache.store("other key", binary);
  fs::rename(files().at(0), entry);
  EXPECT_FALSE(cache.find("key"));
}

TEST_F(KernelCache, PipeOrFolderInAnEntrysPlaceIsAMiss) {
  const fs::path entry = store_one();
  fs::remove(entry);
  ASSERT_EQ(mkfifo(entry.c_str(), S_IRWXU), 0);
  EXPECT_FALSE(cache.find("key"));
  fs::remove(entry);
  fs::create_directory(entry);
  cache.store("key", binary);
  EXPECT_FALSE(cache.find("key"));
  EXPECT_EQ(files().size(), 1) << "the failed write left its temporary file";
}

TEST_F(KernelCache, UnwritableOrMissingFolderKeepsNothing) {
  for (const char* path : {"/dev/null/cache", ""}) {
    Cache(path).store("key", binary);
    EXPECT_FALSE(Cache(path).find("key"));
  }
}

TEST_F(KernelCache, OverTheLimitDropsTheLeastRecentlyUsed) {
  const Cache small(folder, 2 * fs::file_size(store_one()));
  age_every_file();
  small.store("2nd", binary);
  age_every_file();
  ASSERT_TRUE(small.find("key"));
  small.store("3rd", binary);
  EXPECT_TRUE(small.find("key"));
  EXPECT_FALSE(small.find("2nd"));
  EXPECT_TRUE(small.find("3rd"));
}

TEST_F(KernelCache, TrimmingRemovesAbandonedWritesButNotTheUsersFiles) {
  std::ofstream(store_one().string() + ".a1B2c3") << "half an entry";
  std::ofstream(folder / "notes.kernel") << "mine";
  Cache(folder, /*limit_bytes=*/0).store("key", binary);
  EXPECT_THAT(files(), testing::ElementsAre(folder / "notes.kernel"));
}

TEST_F(KernelCache, AnyWriteRemovesTemporaryFilesThatAreOldButNotThoseInProgress) {
  const std::string entry = store_one();
  std::ofstream(entry + ".oldold") << "half an entry";
  age_every_file();
  std::ofstream(entry + ".newnew") << "half an entry";
  cache.store("other key", binary);
  EXPECT_FALSE(fs::exists(entry + ".oldold"));
  EXPECT_TRUE(fs::exists(entry + ".newnew"));
  EXPECT_TRUE(cache.find("key"));
}

TEST_F(KernelCache, EntryOfATerabyteIsAMissAndIsNotReadWhole) {
  fs::resize_file(store_one(), uintmax_t{1} << 40);
  EXPECT_FALSE(cache.find("key"));
  EXPECT_EQ(cache.state_of("key"), EntryState::kDamaged);
}

TEST_F(KernelCache, ReaderNeverMissesWhileOthersRewriteTheEntry) {
  binary.cubin.assign(1 << 16, 'x');
  cache.store("key", binary);
  const auto rewrite = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) cache.store("key", binary);
  };
  const std::jthread first(rewrite);
  const std::jthread second(rewrite);
  for (int read = 0; read < 100; ++read) {
    ASSERT_THAT(cache.find("key"), Optional(Field(&Binary::cubin, binary.cubin)));
  }
}

TEST(KernelCacheKey, CoversEveryInputAndWhereEachEnds) {
  using Options = std::vector<std::string>;
  const std::set keys{
      cache_key({"name", "text", "sm_90a"}, Options{"-a", "-b"}, "headers", "13.0"),
      cache_key({"other", "text", "sm_90a"}, Options{"-a", "-b"}, "headers", "13.0"),
      cache_key({"name", "other", "sm_90a"}, Options{"-a", "-b"}, "headers", "13.0"),
      cache_key({"nam", "etext", "sm_90a"}, Options{"-a", "-b"}, "headers", "13.0"),
      cache_key({"name", "text", "sm_80"}, Options{"-a", "-b"}, "headers", "13.0"),
      cache_key({"name", "text", "sm_90a"}, Options{"-a", "-c"}, "headers", "13.0"),
      cache_key({"name", "text", "sm_90a"}, Options{"-a-b"}, "headers", "13.0"),
      cache_key({"name", "text", "sm_90a"}, Options{"-a", "-b"}, "other", "13.0"),
      cache_key({"name", "text", "sm_90a"}, Options{"-a", "-b"}, "headers", "12.8"),
  };
  EXPECT_EQ(keys.size(), 9);
}

TEST(KernelCacheFolder, FollowsTheEnvironment) {
  const ScopedVariable chosen("TORCHKEEL_CACHE_DIR", "/chosen");
  const ScopedVariable caches("XDG_CACHE_HOME", "/caches");
  const ScopedVariable home("HOME", "/home/user");
  EXPECT_EQ(Cache::default_folder(), "/chosen");
  chosen.set("");
  EXPECT_EQ(Cache::default_folder(), "/caches/torchkeel");
  caches.set("relative");
  EXPECT_EQ(Cache::default_folder(), "/home/user/.cache/torchkeel");
  home.set(nullptr);
  EXPECT_EQ(Cache::default_folder(), "");
}

}  // namespace
}  // namespace keel::jit
