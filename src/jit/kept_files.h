// TORCHKEEL_KEEP_DIR names a folder that gets each kernel's source, PTX, cubin and log, for reading
// and for profilers. A file that cannot be written is an error.
#pragma once

#include <filesystem>
#include <string_view>

#include "jit/compile.h"
#include "jit/embedded_headers.h"

namespace keel::jit {

class KeptFiles {
 public:
  // `key` is the cache's, which tells a kernel's variants apart.
  KeptFiles(const Source& source, std::string_view key);

  bool are_wanted() const { return !folder_.empty(); }

  // These do nothing unless the files are wanted.
  void write(const Source& source, const EmbeddedHeaders& headers) const;
  void write(const Binary& binary) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path stem_;  // Of this kernel's files.
};

}  // namespace keel::jit
