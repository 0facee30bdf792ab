// Libraries opened at run time, so that one binary loads on machines that lack them.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

// A function of `library`, with the type that its header declares. Where the header maps the name
// to a versioned one, as cuda.h does, that is the one looked up.
#define KEEL_FIND(library, function) \
  (library).find<decltype(function)>(KEEL_QUOTE_EXPANDED(function))
#define KEEL_QUOTE_EXPANDED(name) #name

namespace keel {

// Stays open for the life of the process.
class SharedLibrary {
 public:
  // `name` is a path or a soname. On failure the loader's reason is appended to `errors`.
  static std::optional<SharedLibrary> open(const std::string& name, std::string& errors);

  // The library of that soname, if the process has loaded one.
  static std::optional<SharedLibrary> already_open(const char* name);

  // The first of `names` that opens.
  static std::optional<SharedLibrary> open_any(std::span<const std::string> names,
                                               std::string& errors);
  static std::optional<SharedLibrary> any_already_open(std::span<const std::string> names);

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

}  // namespace keel
