#include "jit/nvrtc.h"

#include <fmt/ranges.h>
#include <nvrtc.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/shared_library.h"

namespace keel::jit {
namespace {

struct Nvrtc {
  SharedLibrary library;

  KEEL_BIND(get_version, nvrtcVersion);
  KEEL_BIND(error_string, nvrtcGetErrorString);
  KEEL_BIND(count_architectures, nvrtcGetNumSupportedArchs);
  KEEL_BIND(get_architectures, nvrtcGetSupportedArchs);
  KEEL_BIND(create_program, nvrtcCreateProgram);
  KEEL_BIND(destroy_program, nvrtcDestroyProgram);
  KEEL_BIND(compile_program, nvrtcCompileProgram);
  KEEL_BIND(log_size, nvrtcGetProgramLogSize);
  KEEL_BIND(get_log, nvrtcGetProgramLog);
  KEEL_BIND(ptx_size, nvrtcGetPTXSize);
  KEEL_BIND(get_ptx, nvrtcGetPTX);
  KEEL_BIND(cubin_size, nvrtcGetCUBINSize);
  KEEL_BIND(get_cubin, nvrtcGetCUBIN);

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) fail("torchkeel: NVRTC failed: {}", error_string(result));
  }

  std::pair<int, int> version() const {
    std::pair<int, int> numbers;
    check(get_version(&numbers.first, &numbers.second));
    return numbers;
  }
};

PreferredLibrary preferred;

SharedLibrary open_library() {
  return SharedLibrary::open_or_fail(
      preferred.followed_by({"libnvrtc.so.13", "libnvrtc.so.12"}),
      "GPU kernels need NVRTC 12 or 13, which comes with CUDA builds of torch and with the CUDA "
      "toolkit. It was not found");
}

// NVRTC asks the loader for its builtins by soname, which fails in a folder that the loader does
// not search unless they are loaded already. Should this miss too, the compile's log says so.
void load_builtins(const Nvrtc& api) {
  const auto [major, minor] = api.version();
  const auto name = fmt::format("libnvrtc-builtins.so.{}.{}", major, minor);
  SharedLibrary::open(api.library.path().replace_filename(name));
}

const Nvrtc& nvrtc() {
  static const Nvrtc instance = [] {
    const Nvrtc api{open_library()};
    load_builtins(api);
    return api;
  }();
  return instance;
}

std::vector<int> known_architectures() {
  const Nvrtc& api = nvrtc();
  int count = 0;
  api.check(api.count_architectures(&count));
  std::vector<int> known(count);
  api.check(api.get_architectures(known.data()));
  return known;
}

// What to compile for, to run on `architecture`. A cubin for the first of a family runs on the
// later ones, such as sm_103 and sm_121, which NVRTC 12.8 does not know.
std::optional<std::string> target_for(const std::string& architecture) {
  std::optional<std::string> target;
  for (const int number : known_architectures()) {
    const std::string name = fmt::format("sm_{}", number);
    if (architecture == name || architecture == name + "a") return architecture;
    if (architecture.substr(0, architecture.size() - 1) + '0' == name) target = name;
  }
  return target;
}

// NVRTC's own message for an architecture that it lacks is about an invalid option.
void require_support(const Source& source) {
  if (target_for(source.architecture)) return;
  const Nvrtc& api = nvrtc();
  const auto [major, minor] = api.version();
  fail(
      "torchkeel: NVRTC {}.{} cannot compile {} for this GPU, which is {}. It knows sm_{}. Install "
      "a torch built for a CUDA version that supports the GPU. NVRTC is {}",
      major, minor, source.name, source.architecture, fmt::join(known_architectures(), ", sm_"),
      api.library.path().string());
}

// One of a compile's outputs, by NVRTC's pair of functions for it.
std::vector<char> bytes_of(nvrtcProgram program, auto get_size, auto get_bytes) {
  size_t size = 0;
  nvrtc().check(get_size(program, &size));
  std::vector<char> bytes(size);
  nvrtc().check(get_bytes(program, bytes.data()));
  return bytes;
}

std::string text_of(nvrtcProgram program, auto get_size, auto get_text) {
  std::vector<char> text = bytes_of(program, get_size, get_text);
  std::erase(text, '\0');
  return {text.begin(), text.end()};
}

}  // namespace

void prefer_nvrtc(std::string library) { preferred.set(std::move(library)); }

const std::string& nvrtc_identity() {
  // NVRTC does not report its patch level, so the size of its file stands in.
  static const std::string identity = [] {
    const auto [major, minor] = nvrtc().version();
    std::error_code ignored;
    return fmt::format("NVRTC {}.{} ({} bytes)", major, minor,
                       std::filesystem::file_size(nvrtc().library.path(), ignored));
  }();
  return identity;
}

std::vector<std::string> nvrtc_options(const std::string& architecture) {
  std::vector<std::string> options{
      "--gpu-architecture=" + target_for(architecture).value_or(architecture), "--std=c++20",
      "--device-as-default-execution-space", "--ptxas-options=-v"};
  // NVRTC's own cache would start the driver, and a hit in it has no report from ptxas.
  if (nvrtc().version() >= std::pair(12, 9)) options.emplace_back("--no-cache");
  return options;
}

Binary run_nvrtc(const Source& source, const std::vector<std::string>& options,
                 const EmbeddedHeaders& headers) {
  require_support(source);
  const Nvrtc& api = nvrtc();
  nvrtcProgram program = nullptr;
  api.check(api.create_program(&program, source.text.c_str(), (source.name + ".cu").c_str(),
                               static_cast<int>(headers.paths.size()), headers.texts.data(),
                               headers.paths.data()));
  const std::unique_ptr<nvrtcProgram, decltype(api.destroy_program)> owner(&program,
                                                                           api.destroy_program);

  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());
  const nvrtcResult result =
      api.compile_program(program, static_cast<int>(arguments.size()), arguments.data());
  std::string log = text_of(program, api.log_size, api.get_log);
  if (result != NVRTC_SUCCESS) {
    fail("torchkeel: {} could not compile {} for {}: {}\n{}", nvrtc_identity(), source.name,
         source.architecture, api.error_string(result), log);
  }
  return {.cubin = bytes_of(program, api.cubin_size, api.get_cubin),
          .log = std::move(log),
          .ptx = text_of(program, api.ptx_size, api.get_ptx)};
}

}  // namespace keel::jit
