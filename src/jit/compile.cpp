#include "jit/compile.h"

#include <atomic>
#include <string_view>
#include <utility>

#include "base/environment.h"
#include "base/error.h"
#include "jit/cache.h"
#include "jit/embedded_headers.h"
#include "jit/no_compile.h"
#include "jit/nvrtc.h"

namespace keel::jit {
namespace {

std::atomic<int64_t> compiles = 0;
std::atomic<int64_t> disk_hits = 0;

[[noreturn]] void refuse(const Source& source, const Cache& cache, std::string_view key) {
  fail(
      "torchkeel: TORCHKEEL_NO_COMPILE forbids compiling {} for {}, and the kernel cache '{}' "
      "cannot supply it: {}. Fill the cache with `torchkeel cache fill -- COMMAND`, where COMMAND "
      "makes this call with the same torchkeel, {} and model of GPU",
      source.name, source.architecture, cache.folder().string(), describe(cache.state_of(key)),
      nvrtc_identity());
}

Binary fetch(const Source& source, bool obeys_switch) {
  const EmbeddedHeaders& headers = embedded_headers();
  const std::vector<std::string> options = nvrtc_options(source.architecture);
  const std::string key = cache_key(source, options, headers.digest, nvrtc_identity());
  const Cache cache(Cache::default_folder());
  if (auto cached = cache.find(key)) {
    ++disk_hits;
    return std::move(*cached);
  }
  if (obeys_switch && is_compiling_forbidden()) refuse(source, cache, key);
  Binary binary = run_nvrtc(source, options, headers);
  ++compiles;
  cache.store(key, binary);
  return binary;
}

}  // namespace

Binary compile(const Source& source) { return fetch(source, /*obeys_switch=*/true); }

Binary compile_ahead(const Source& source) { return fetch(source, /*obeys_switch=*/false); }

bool is_compiling_forbidden() {
  const std::string value = from_environment("TORCHKEEL_NO_COMPILE");
  require(value.empty() || value == "0" || value == "1",
          "TORCHKEEL_NO_COMPILE must be 0 or 1, got '{}'", value);
  return value == "1";
}

Statistics statistics() { return {.compiles = compiles, .disk_hits = disk_hits}; }

}  // namespace keel::jit
