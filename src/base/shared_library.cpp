#include "base/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include <utility>

#include "base/error.h"

namespace keel {

std::optional<SharedLibrary> SharedLibrary::open(const std::string& name) {
  if (void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return SharedLibrary(handle);
  return std::nullopt;
}

std::optional<SharedLibrary> SharedLibrary::open_any(const Names& names) {
  for (const std::string& name : names) {
    if (const auto library = open(name)) return library;
  }
  return std::nullopt;
}

SharedLibrary SharedLibrary::open_or_fail(const Names& names, std::string_view complaint) {
  std::string reasons;
  for (const std::string& name : names) {
    if (const auto library = open(name)) return *library;
    reasons += fmt::format("\n  {}", dlerror());
  }
  fail("torchkeel: {}:{}", complaint, reasons);
}

std::optional<SharedLibrary> SharedLibrary::already_open(const char* name) {
  if (void* handle = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return SharedLibrary(handle);
  return std::nullopt;
}

std::optional<SharedLibrary> SharedLibrary::any_already_open(const Names& names) {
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

void PreferredLibrary::set(std::string name) {
  const std::scoped_lock lock(mutex_);
  name_ = std::move(name);
}

SharedLibrary::Names PreferredLibrary::followed_by(SharedLibrary::Names others) {
  const std::scoped_lock lock(mutex_);
  if (!name_.empty()) others.insert(others.begin(), name_);
  return others;
}

}  // namespace keel
