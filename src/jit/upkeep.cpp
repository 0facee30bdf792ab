#include "jit/upkeep.h"

#include <set>
#include <stdexcept>
#include <string>
#include <tuple>

#include "base/error.h"
#include "base/parallel.h"
#include "jit/embedded_headers.h"
#include "jit/no_compile.h"
#include "jit/nvrtc.h"

namespace keel::jit {
namespace {

bool is_of_this_build(const Recipe& recipe) {
  return recipe.headers_digest == embedded_headers().digest;
}

// A machine that only looks after a cache may have no NVRTC, and then cannot judge.
bool is_of_this_compiler(const Recipe& recipe) {
  try {
    return recipe.compiler == nvrtc_identity();
  } catch (const std::runtime_error&) {
    return true;
  }
}

}  // namespace

std::vector<Entry> list_cache() {
  std::vector<Entry> entries = Cache(Cache::default_folder()).list();
  for (Entry& entry : entries) {
    if (entry.recipe && !(is_of_this_build(*entry.recipe) && is_of_this_compiler(*entry.recipe))) {
      entry.state = EntryState::kStale;
    }
  }
  return entries;
}

std::vector<Entry> clear_cache(bool only_unusable) {
  std::vector<Entry> removed;
  for (const Entry& entry : list_cache()) {
    if (only_unusable && entry.state == EntryState::kReady) continue;
    std::error_code error;
    if (std::filesystem::remove(entry.path, error)) removed.push_back(entry);
    if (error) fail("torchkeel: could not remove {}: {}", entry.path.string(), error.message());
  }
  return removed;
}

void recompile(const std::filesystem::path& folder, const Context& context) {
  std::vector<Source> sources;
  std::set<std::tuple<std::string, std::string>> seen;  // Each NVRTC leaves its own entry.
  for (const Entry& entry : Cache(folder).list()) {
    if (!entry.recipe || !is_of_this_build(*entry.recipe)) continue;
    const Source& source = entry.recipe->source;
    if (seen.emplace(source.architecture, source.text).second) sources.push_back(source);
  }
  require(!sources.empty(), "torchkeel: {} has no readable kernel from this build of torchkeel",
          folder.string());
  parallel_for(context, std::ssize(sources),
               [&](int64_t task, int /*worker*/) { compile_ahead(sources[task]); });
}

}  // namespace keel::jit
