// An NVRTC 12.8 that takes no time. A cubin is its source, which the fake driver loads, and a log
// is the architecture that it was compiled for.
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <span>
#include <string>
#include <string_view>

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): nvrtc.h chose the name.
struct _nvrtcProgram {
  std::string source;
  std::string log;
};
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)

namespace {

constexpr std::array kArchitectures{50, 52, 53, 60, 61, 62,  70,  72, 75,
                                    80, 86, 87, 89, 90, 100, 101, 120};

bool is_known(std::string_view architecture) {
  if (architecture.ends_with('a')) architecture.remove_suffix(1);
  return std::ranges::any_of(
      kArchitectures, [&](int number) { return architecture == "sm_" + std::to_string(number); });
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 12;
  *minor = 8;
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "error"; }

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = kArchitectures.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* architectures) {
  std::ranges::copy(kArchitectures, architectures);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int /*count*/, const char* const* /*headers*/,
                               const char* const* /*paths*/) {
  *program = new _nvrtcProgram{std::string("#") + source, ""};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  constexpr std::string_view kTarget = "--gpu-architecture=";
  for (const std::string_view option : std::span(options, count)) {
    if (option == "--no-cache") return NVRTC_ERROR_INVALID_OPTION;  // It came with 12.9.
    if (option.starts_with(kTarget)) program->log = option.substr(kTarget.size());
  }
  return is_known(program->log) ? NVRTC_SUCCESS : NVRTC_ERROR_INVALID_OPTION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  *size = program->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  std::copy_n(program->log.c_str(), program->log.size() + 1, log);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  *size = program->source.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  std::copy_n(program->source.c_str(), program->source.size() + 1, cubin);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetPTXSize(nvrtcProgram program, size_t* size) {
  return nvrtcGetCUBINSize(program, size);
}

nvrtcResult nvrtcGetPTX(nvrtcProgram program, char* ptx) { return nvrtcGetCUBIN(program, ptx); }
