#include "jit/kept_files.h"

#include <fmt/format.h>

#include <functional>
#include <string>

#include "base/environment.h"
#include "base/error.h"
#include "jit/private_file.h"

namespace keel::jit {
namespace {

void write_or_fail(const std::filesystem::path& path, std::string_view bytes) {
  if (!write_private_file(path, bytes)) {
    fail("torchkeel: TORCHKEEL_KEEP_DIR must be a writable folder, but {} cannot be written",
         path.string());
  }
}

}  // namespace

// The source keeps the name that line information gives it, so each variant needs a folder.
KeptFiles::KeptFiles(const Source& source, std::string_view key)
    : folder_(from_environment("TORCHKEEL_KEEP_DIR")) {
  const size_t hash = std::hash<std::string_view>{}(key);
  const std::string variant = fmt::format("{}-{}-{:016x}", source.name, source.architecture, hash);
  stem_ = folder_ / variant / source.name;
}

void KeptFiles::write(const Source& source, const EmbeddedHeaders& headers) const {
  if (!are_wanted()) return;
  write_or_fail(stem_.string() + ".cu", source.text);
  const auto root = folder_ / fmt::format("headers-{}", headers.digest.substr(0, 16));
  for (size_t index = 0; index < headers.paths.size(); ++index) {
    const auto path = root / headers.paths[index];
    if (!std::filesystem::exists(path)) write_or_fail(path, headers.texts[index]);
  }
}

void KeptFiles::write(const Binary& binary) const {
  if (!are_wanted()) return;
  write_or_fail(stem_.string() + ".cubin", {binary.cubin.data(), binary.cubin.size()});
  write_or_fail(stem_.string() + ".log", binary.log);
  if (!binary.ptx.empty()) write_or_fail(stem_.string() + ".ptx", binary.ptx);
}

}  // namespace keel::jit
