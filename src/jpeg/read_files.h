// Reads a batch of files on many threads. A file with any trouble is left to the caller, who can
// say what is wrong with it.
#pragma once

#include <cstdint>
#include <span>

#include "keel/context.h"

namespace keel::jpeg {

inline constexpr int64_t kNotRead = -1;

// Gives each regular file's size, and kNotRead for any other path.
void find_sizes(std::span<const char* const> paths, std::span<int64_t> sizes,
                const Context& context);

// Each target has room for a byte more than its file's size, which shows whether the file has
// grown. The size becomes kNotRead if the file cannot be read or has changed.
void read_files(std::span<const char* const> paths, std::span<uint8_t* const> targets,
                std::span<int64_t> sizes, const Context& context);

}  // namespace keel::jpeg
