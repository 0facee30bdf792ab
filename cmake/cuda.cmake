# Sets KEEL_WITH_CUDA and defines keel::cuda_headers. Only headers are needed: the driver and NVRTC
# are opened at run time, and NVRTC compiles every kernel.

# Does what find_package(CUDAToolkit) would, with the packages that pyproject.toml asks for.
function(keel_find_cuda_of_pip)
  keel_find_python_package(nvidia-cuda-runtime)
  set(root ${nvidia-cuda-runtime_folder}/nvidia/cu13)
  foreach(header cuda.h nvrtc.h cublasLt.h crt/host_defines.h nv/target)
    if(NOT EXISTS ${root}/include/${header})
      return()
    endif()
  endforeach()
  set(CUDAToolkit_FOUND ON PARENT_SCOPE)
  set(CUDAToolkit_VERSION ${nvidia-cuda-runtime_version} PARENT_SCOPE)
  set(CUDAToolkit_INCLUDE_DIRS ${root}/include PARENT_SCOPE)
  set(CUDAToolkit_LIBRARY_DIR ${root}/lib PARENT_SCOPE)
endfunction()

set(KEEL_WITH_CUDA OFF)
if(KEEL_CUDA)
  find_package(CUDAToolkit 12.0 QUIET)
  if(NOT CUDAToolkit_FOUND)
    keel_find_cuda_of_pip()
  endif()
endif()

string(CONCAT no_headers "CUDA's headers were not found. For the GPU back ends, let pip install the "
       "build's requirements, or put nvcc 12 or later on PATH, or set CUDAToolkit_ROOT.")
if(CUDAToolkit_FOUND)
  set(KEEL_WITH_CUDA ON)
  add_library(keel::cuda_headers INTERFACE IMPORTED)
  target_include_directories(keel::cuda_headers INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
  message(STATUS "torchkeel: building for the CPU and CUDA (headers of ${CUDAToolkit_VERSION})")
elseif(KEEL_CUDA STREQUAL "AUTO")
  message(WARNING "torchkeel: building for the CPU only, since ${no_headers}")
elseif(KEEL_CUDA)
  message(FATAL_ERROR "torchkeel: KEEL_CUDA is on, but ${no_headers}")
else()
  message(STATUS "torchkeel: building for the CPU only, since KEEL_CUDA is off")
endif()

# Builds the headers that NVRTC compiles into `target`.
function(keel_embed_device_headers target)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS src/*.cuh src/device/*.h src/*arguments.h
       src/*/axis.h src/jpeg/huffman/symbol.h src/jpeg/mixing.h src/attention/dropout.h src/sparse/pattern.h)
  list(REMOVE_DUPLICATES headers)
  set(output ${PROJECT_BINARY_DIR}/embedded_headers.cpp)
  set(script ${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake)
  add_custom_command(OUTPUT ${output} DEPENDS ${headers} ${script} VERBATIM
                     COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src
                             "-DHEADERS=${headers}" -DOUTPUT=${output} -P ${script})
  target_sources(${target} PRIVATE ${output})
endfunction()
