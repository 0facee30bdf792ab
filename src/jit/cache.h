// The kernel cache: one checksummed file for each key, shared by processes without locks.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "jit/compile.h"

namespace keel::jit {

// Everything that decides a cubin. An entry holds its whole key, so no two can be confused.
std::string cache_key(const Source& source, std::span<const std::string> options,
                      std::string_view headers_digest, std::string_view compiler);

// What a key was made from.
struct Recipe {
  Source source;
  std::string headers_digest;
  std::string compiler;
};

enum class EntryState : uint8_t {
  kReady,
  kStale,  // Sound, but made by another build of this library or of NVRTC.
  kUntrusted,
  kDamaged,
  kUnreadable,
  kUnfinished,  // A write in progress, or what a killed process left of one.
  kAbsent,
};

std::string_view name_of(EntryState state);
std::string_view describe(EntryState state);

struct Entry {
  std::filesystem::path path;
  uintmax_t bytes = 0;
  std::filesystem::file_time_type used;
  EntryState state = EntryState::kAbsent;
  std::optional<Recipe> recipe{};
};

// For `find` and `store`, trouble with the disk is a miss or an entry that is not kept. The rest
// throw.
class Cache {
 public:
  static constexpr uintmax_t kDefaultLimitBytes = uintmax_t{1} << 30;  // Some thousands of kernels.

  // An empty path keeps nothing.
  explicit Cache(std::filesystem::path folder, uintmax_t limit_bytes = kDefaultLimitBytes);

  // TORCHKEEL_CACHE_DIR, else torchkeel/ under XDG_CACHE_HOME or ~/.cache, else an empty path.
  static std::filesystem::path default_folder();

  const std::filesystem::path& folder() const { return folder_; }

  // An entry that is damaged, or that another user could have written, is a miss.
  std::optional<Binary> find(std::string_view key) const;

  // Why `find` misses.
  EntryState state_of(std::string_view key) const;

  // Then removes what killed writers left, and the least recently used entries until the rest are
  // within the limit.
  void store(std::string_view key, const Binary& binary) const;

  // The most recently used come first. None is called stale, which takes NVRTC to tell.
  std::vector<Entry> list() const;

  // Lets every user read the folder and its entries. They trust only those that root owns.
  void share() const;

 private:
  std::filesystem::path path_of(std::string_view key) const;
  void tidy(const std::filesystem::path& written) const;

  std::filesystem::path folder_;
  uintmax_t limit_bytes_;
};

}  // namespace keel::jit
