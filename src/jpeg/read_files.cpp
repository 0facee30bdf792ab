#include "jpeg/read_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/parallel.h"

namespace keel::jpeg {

void find_sizes(std::span<const char* const> paths, std::span<int64_t> sizes,
                const Context& context) {
  parallel_for(context, std::ssize(paths), [&](int64_t index, int /*worker*/) {
    struct stat status{};
    const bool is_regular = stat(paths[index], &status) == 0 && S_ISREG(status.st_mode);
    sizes[index] = is_regular ? status.st_size : kNotRead;
  });
}

void read_files(std::span<const char* const> paths, std::span<uint8_t* const> targets,
                std::span<int64_t> sizes, const Context& context) {
  parallel_for(context, std::ssize(paths), [&](int64_t index, int /*worker*/) {
    int64_t& size = sizes[index];
    if (size == kNotRead) return;
    const int file = open(paths[index], O_RDONLY | O_CLOEXEC);
    if (file < 0 || read(file, targets[index], size + 1) != size) size = kNotRead;
    if (file >= 0) close(file);
  });
}

}  // namespace keel::jpeg
