#include "jit/compile.h"

#include <atomic>
#include <optional>
#include <string_view>
#include <utility>

#include "base/environment.h"
#include "base/error.h"
#include "jit/cache.h"
#include "jit/embedded_headers.h"
#include "jit/kept_files.h"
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

bool is_switched_on(const char* variable) {
  const std::string value = from_environment(variable, "0");
  require(value == "0" || value == "1", "{} must be 0 or 1, got '{}'", variable, value);
  return value == "1";
}

Binary fetch(const Source& source, bool obeys_switch) {
  const EmbeddedHeaders& headers = embedded_headers();
  std::vector<std::string> options = nvrtc_options(source.architecture);
  if (is_switched_on("TORCHKEEL_LINE_INFO")) options.emplace_back("--generate-line-info");
  const std::string key = cache_key(source, options, headers.digest, nvrtc_identity());
  const KeptFiles kept(source, key);
  kept.write(source, headers);  // First, since it is most wanted when it does not compile.

  const Cache cache(Cache::default_folder());
  const auto may_compile = [&] { return !obeys_switch || !is_compiling_forbidden(); };
  const bool needs_ptx = kept.are_wanted() && may_compile();
  std::optional<Binary> binary = needs_ptx ? std::nullopt : cache.find(key);
  if (binary) {
    ++disk_hits;
  } else {
    if (!may_compile()) refuse(source, cache, key);
    binary = run_nvrtc(source, options, headers);
    ++compiles;
    cache.store(key, *binary);
  }
  kept.write(*binary);
  return std::move(*binary);
}

}  // namespace

Binary compile(const Source& source) { return fetch(source, /*obeys_switch=*/true); }

Binary compile_ahead(const Source& source) { return fetch(source, /*obeys_switch=*/false); }

bool is_compiling_forbidden() { return is_switched_on("TORCHKEEL_NO_COMPILE"); }

Statistics statistics() { return {.compiles = compiles, .disk_hits = disk_hits}; }

}  // namespace keel::jit
