// What `torchkeel cache` does to the cache in Cache::default_folder(). None of it needs a GPU.
#pragma once

#include <filesystem>
#include <vector>

#include "jit/cache.h"
#include "keel/context.h"

namespace keel::jit {

// As Cache::list, with the entries that this process could never ask for marked as stale.
std::vector<Entry> list_cache();

// Removes every entry, or those that are not ready, and returns them. Other files stay.
std::vector<Entry> clear_cache(bool only_unusable);

// Compiles with this process's NVRTC each source that this build of the library left in `folder`.
// Only sources are read, and a source is its own key, so the folder need not be trusted.
void recompile(const std::filesystem::path& folder, const Context& context);

}  // namespace keel::jit
