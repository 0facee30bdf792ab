// Files that hold code to be run, so that no other user may have a hand in them.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace keel::jit {

struct FileContents {
  std::string bytes;
  bool is_private = false;  // Only this user or root can write to the file.
};

// Nothing unless `path` is a readable plain file. Of a longer one, it reads `most_bytes`.
std::optional<FileContents> read_plain_file(const std::filesystem::path& path, size_t most_bytes);

// Readers see the old file or the whole new one, even after a crash. The temporary file's name is
// `path` and a suffix. Makes the folder if need be, and returns whether it all worked.
bool write_private_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace keel::jit
