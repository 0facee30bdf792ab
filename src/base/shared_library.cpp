#include "base/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "base/error.h"

namespace keel {

std::optional<SharedLibrary> SharedLibrary::open(const std::string& name, std::string& errors) {
  if (void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return SharedLibrary(handle);
  errors += fmt::format("\n  {}", dlerror());
  return std::nullopt;
}

std::optional<SharedLibrary> SharedLibrary::already_open(const char* name) {
  if (void* handle = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return SharedLibrary(handle);
  return std::nullopt;
}

std::optional<SharedLibrary> SharedLibrary::open_any(std::span<const std::string> names,
                                                     std::string& errors) {
  for (const std::string& name : names) {
    if (const auto library = open(name, errors)) return library;
  }
  return std::nullopt;
}

std::optional<SharedLibrary> SharedLibrary::any_already_open(std::span<const std::string> names) {
  for (const std::string& name : names) {
    if (const auto library = already_open(name.c_str())) return library;
  }
  return std::nullopt;
}

std::filesystem::path SharedLibrary::path() const {
  link_map* map = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) {
    fail("torchkeel: an open library has no path: {}", dlerror());
  }
  return map->l_name;
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = address_or_null(name);
  if (address == nullptr) fail("torchkeel: {} is too old: it has no {}", path().string(), name);
  return address;
}

void* SharedLibrary::address_or_null(const char* name) const { return dlsym(handle_, name); }

}  // namespace keel
