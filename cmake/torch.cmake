# Defines keel::torch, for code that uses only torch's stable ABI.
keel_find_python_package(torch)
if(NOT torch_folder)
  message(FATAL_ERROR "torchkeel: ${Python_EXECUTABLE} has no torch. Run `make setup`, or "
                      "configure with -DKEEL_BUILD_TORCH=OFF for the C++ library alone.")
endif()
if(torch_version VERSION_LESS 2.14)
  message(FATAL_ERROR "torchkeel: building needs the headers of torch 2.14 or later, got "
                      "${torch_version}. What is built runs on 2.10 and later.")
endif()

# An empty library with torch's soname: the extension then depends on whichever libtorch_cpu.so the
# process has loaded, and keeps no path of the build machine.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(torch_cpu SHARED ${PROJECT_BINARY_DIR}/empty.cpp)

# Only torch/ is shown: beside it lies a copy of fmt that would hide ours.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/torch_include)
file(CREATE_LINK ${torch_folder}/torch/include/torch ${PROJECT_BINARY_DIR}/torch_include/torch
     SYMBOLIC)

add_library(keel::torch INTERFACE IMPORTED)
target_include_directories(keel::torch INTERFACE ${PROJECT_BINARY_DIR}/torch_include)
target_compile_definitions(keel::torch INTERFACE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(keel::torch INTERFACE
                      -Wl,--push-state,--no-as-needed torch_cpu -Wl,--pop-state)
