# Sets KEEL_WITH_CUDA and defines keel::cuda_headers. Nothing of the toolkit is linked: the driver
# and NVRTC are opened at run time.
set(KEEL_WITH_CUDA OFF)
if(KEEL_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 12.0 QUIET)
elseif(KEEL_CUDA)
  find_package(CUDAToolkit 12.0 REQUIRED)
endif()

if(CUDAToolkit_FOUND)
  set(KEEL_WITH_CUDA ON)
  add_library(keel::cuda_headers INTERFACE IMPORTED)
  target_include_directories(keel::cuda_headers INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
  message(STATUS "torchkeel: building for the CPU and CUDA (toolkit ${CUDAToolkit_VERSION})")
elseif(KEEL_CUDA STREQUAL "AUTO")
  message(WARNING "torchkeel: building for the CPU only, since nvcc 12.0 or later was not found. "
                  "For the GPU back ends, put nvcc on PATH or set CUDAToolkit_ROOT.")
else()
  message(STATUS "torchkeel: building for the CPU only, since KEEL_CUDA is off")
endif()

# Builds the headers that NVRTC compiles into `target`.
function(keel_embed_device_headers target)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS src/*.cuh src/device/*.h src/*arguments.h
       src/*/axis.h src/attention/dropout.h)
  list(REMOVE_DUPLICATES headers)
  set(output ${PROJECT_BINARY_DIR}/embedded_headers.cpp)
  set(script ${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake)
  add_custom_command(OUTPUT ${output} DEPENDS ${headers} ${script} VERBATIM
                     COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src
                             "-DHEADERS=${headers}" -DOUTPUT=${output} -P ${script})
  target_sources(${target} PRIVATE ${output})
endfunction()
