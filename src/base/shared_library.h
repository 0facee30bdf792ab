// Libraries opened at run time, so that one binary loads on machines that lack them.
#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

// Declares a member that points to a function of the `library` declared before it.
#define KEEL_BIND_AS(member, symbol, type) \
  std::add_pointer_t<type> member = library.find<type>(#symbol)

// The same with the type that the vendor's header declares. Where the header maps the name to a
// versioned one, as cuda.h does, that is the one looked up.
#define KEEL_BIND(member, function) KEEL_BIND_AS(member, function, decltype(function))

namespace keel {

// Stays open for the life of the process.
class SharedLibrary {
 public:
  using Names = std::vector<std::string>;  // Paths or sonames, in the order to try them.

  static std::optional<SharedLibrary> open(const std::string& name);
  static std::optional<SharedLibrary> open_any(const Names& names);

  // Throws "torchkeel: <complaint>:" and the loader's reason for each name, if none opens.
  static SharedLibrary open_or_fail(const Names& names, std::string_view complaint);

  // These find only what the process has loaded.
  static std::optional<SharedLibrary> already_open(const char* name);
  static std::optional<SharedLibrary> any_already_open(const Names& names);

  // Throws if the library has no such function.
  template <typename Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

  template <typename Function>
  Function* find_or(const char* name, Function* fallback) const {
    void* address = address_or_null(name);
    return address != nullptr ? reinterpret_cast<Function*>(address) : fallback;
  }

  // The file that the loader chose.
  std::filesystem::path path() const;

 private:
  explicit SharedLibrary(void* handle) : handle_(handle) {}

  void* address_of(const char* name) const;
  void* address_or_null(const char* name) const;

  void* handle_;
};

// The copy of a library that the host program asks for, such as one in a Python package, which the
// loader does not see. Safe from many threads.
class PreferredLibrary {
 public:
  void set(std::string name);

  // That copy, if one is set, and then `others`.
  SharedLibrary::Names followed_by(SharedLibrary::Names others);

 private:
  std::mutex mutex_;
  std::string name_;
};

}  // namespace keel
