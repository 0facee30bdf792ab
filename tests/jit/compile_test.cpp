#include "jit/compile.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "base/scoped_variable.h"
#include "base/temporary_folder.h"
#include "jit/no_compile.h"
#include "jit/private_file.h"

namespace keel::jit {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;
using ::testing::ThrowsMessage;
using ::testing::UnorderedElementsAre;

std::string text_of(const std::vector<char>& bytes) { return {bytes.begin(), bytes.end()}; }

class JitCompile : public testing::Test {
 protected:
  int64_t compiles() const { return statistics().compiles - before.compiles; }
  int64_t disk_hits() const { return statistics().disk_hits - before.disk_hits; }

  TemporaryFolder folder;
  ScopedVariable cache_folder{"TORCHKEEL_CACHE_DIR", folder.path().c_str()};
  Statistics before = statistics();
  Source source{.name = "probe",
                .text = R"(#include "device/tensor_map.h"
                           #include "device/tensor_map.h"
                           template <class T> concept Aligned = alignof(T) == 64;
                           static_assert(Aligned<keel::device::TensorMap>);
                           extern "C" __global__ void probe(int* out) { int unused; *out = 7; })",
                .architecture = "sm_90a"};
};

TEST_F(JitCompile, GivesACubinWithWarningsAndResources) {
  const Binary binary = compile(source);
  EXPECT_THAT(text_of(binary.cubin), StartsWith("\177ELF"));
  EXPECT_THAT(binary.log, AllOf(HasSubstr("\"unused\""), HasSubstr("'probe' for 'sm_90a'"),
                                HasSubstr("0 bytes spill stores"), HasSubstr("registers")));
}

TEST_F(JitCompile, SecondCallReadsTheSameBinaryFromDisk) {
  const Binary first = compile(source);
  const Binary second = compile(source);
  EXPECT_EQ(compiles(), 1);
  EXPECT_EQ(disk_hits(), 1);
  EXPECT_EQ(second.cubin, first.cubin);
  EXPECT_EQ(second.log, first.log);
}

TEST_F(JitCompile, AnotherArchitectureCompilesAgain) {
  compile(source);
  source.architecture = "sm_80";
  EXPECT_THAT(compile(source).log, HasSubstr("sm_80"));
  EXPECT_EQ(compiles(), 2);
}

TEST_F(JitCompile, WorksWithAnUnwritableCache) {
  cache_folder.set("/dev/null/cache");
  EXPECT_FALSE(compile(source).cubin.empty());
}

TEST_F(JitCompile, ErrorHasTheLogAndIsNotCached) {
  source.text = "__global__ void probe() { missing(); }";
  EXPECT_THAT([&] { compile(source); },
              ThrowsMessage<std::runtime_error>(AllOf(
                  HasSubstr("could not compile probe for sm_90a"), HasSubstr("\"missing\""))));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST_F(JitCompile, CardThatIsNewerThanNvrtcIsAClearError) {
  source.architecture = "sm_990";
  EXPECT_THAT([&] { compile(source); },
              ThrowsMessage<std::runtime_error>(
                  AllOf(HasSubstr("cannot compile probe for this GPU, which is sm_990"),
                        HasSubstr("sm_90"), HasSubstr("Install a torch built for"))));
}

TEST_F(JitCompile, SwitchRefusesAMissByNameAndStillServesAHit) {
  const ScopedVariable forbidden("TORCHKEEL_NO_COMPILE", "1");
  EXPECT_THAT([&] { compile(source); },
              ThrowsMessage<std::runtime_error>(
                  AllOf(HasSubstr("TORCHKEEL_NO_COMPILE forbids compiling probe for sm_90a"),
                        HasSubstr(folder.path().string()), HasSubstr("no entry"),
                        HasSubstr("torchkeel cache fill"))));
  EXPECT_EQ(compiles(), 0);
  const Binary filled = compile_ahead(source);
  EXPECT_EQ(compile(source).cubin, filled.cubin);
}

TEST_F(JitCompile, SwitchTakesZeroOrOneAndNeverGuesses) {
  const ScopedVariable forbidden("TORCHKEEL_NO_COMPILE", "yes");
  EXPECT_THAT([&] { compile(source); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("must be 0 or 1, got 'yes'")));
  forbidden.set("0");
  EXPECT_FALSE(compile(source).cubin.empty());
}

TEST_F(JitCompile, LineInformationIsOnlyInTheKernelsThatAreCompiledForIt) {
  const auto has_lines = [&] {
    return text_of(compile(source).cubin).find(".debug_line") != std::string::npos;
  };
  EXPECT_FALSE(has_lines());
  const ScopedVariable lines("TORCHKEEL_LINE_INFO", "1");
  EXPECT_TRUE(has_lines());
  lines.set("0");
  EXPECT_FALSE(has_lines());
  EXPECT_EQ(compiles(), 2);
  lines.set("yes");
  EXPECT_THAT(has_lines, ThrowsMessage<std::invalid_argument>(
                             HasSubstr("TORCHKEEL_LINE_INFO must be 0 or 1, got 'yes'")));
}

class JitKeptFiles : public JitCompile {
 protected:
  // The contents of each kept file of that name.
  std::vector<std::string> kept(std::string_view name) const {
    std::vector<std::string> texts;
    for (const auto& file : std::filesystem::recursive_directory_iterator(kept_folder.path())) {
      if (file.path().filename() != name) continue;
      texts.push_back(read_plain_file(file.path(), file.file_size()).value().bytes);
    }
    return texts;
  }

  TemporaryFolder kept_folder;
  ScopedVariable keep{"TORCHKEEL_KEEP_DIR", kept_folder.path().c_str()};
};

TEST_F(JitKeptFiles, AreCompleteEvenForAKernelThatTheCacheHas) {
  keep.set("");
  const Binary binary = compile(source);
  EXPECT_THAT(kept("probe.cu"), IsEmpty());
  keep.set(kept_folder.path().c_str());
  compile(source);
  EXPECT_THAT(kept("probe.cu"), ElementsAre(source.text));
  EXPECT_THAT(kept("probe.ptx"), ElementsAre(HasSubstr(".entry probe")));
  EXPECT_THAT(kept("probe.cubin"), ElementsAre(text_of(binary.cubin)));
  EXPECT_THAT(kept("probe.log"), ElementsAre(HasSubstr("registers")));
  EXPECT_THAT(kept("tensor_map.h"), ElementsAre(HasSubstr("TensorMap")));
}

TEST_F(JitKeptFiles, HaveEachVariantAndTheSourceOfOneThatFails) {
  compile(source);
  const Source broken{"probe", "not a kernel", "sm_90a"};
  EXPECT_THROW(compile(broken), std::runtime_error);
  EXPECT_THAT(kept("probe.cu"), UnorderedElementsAre(source.text, broken.text));
}

TEST_F(JitKeptFiles, ComeFromTheCacheWhereCompilingIsForbidden) {
  keep.set("");
  compile(source);
  keep.set(kept_folder.path().c_str());
  const ScopedVariable forbidden("TORCHKEEL_NO_COMPILE", "1");
  compile(source);
  EXPECT_EQ(compiles(), 1);
  EXPECT_THAT(kept("probe.cubin"), ElementsAre(StartsWith("\177ELF")));
}

TEST_F(JitKeptFiles, ThatCannotBeWrittenAreAnError) {
  keep.set("/dev/null/kept");
  EXPECT_THAT([&] { compile(source); }, ThrowsMessage<std::runtime_error>(
                                            HasSubstr("TORCHKEEL_KEEP_DIR must be a writable")));
}

TEST_F(JitCompile, ThreadsRacingForOneKernelAllGetIt) {
  std::vector<Binary> binaries(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(binaries.size());
    for (Binary& binary : binaries) threads.emplace_back([&] { binary = compile(source); });
  }
  for (const Binary& binary : binaries) EXPECT_EQ(binary.cubin, compile(source).cubin);
  EXPECT_GE(disk_hits(), 4);
}

}  // namespace
}  // namespace keel::jit
