set_target_properties(peer_matrix PROPERTIES EXCLUDE_FROM_ALL OFF)
add_executable(cached_query_benchmark tests/topology/cached_query_benchmark.cpp)
target_link_libraries(cached_query_benchmark PRIVATE keel)
add_custom_target(topology_doubles)

# pip brings all three headers: with torch, with its Triton, and as nvidia-nvml-dev.
set(cuda_folders ${CUDAToolkit_INCLUDE_DIRS} ${torch_folder}/nvidia/cu13/include)
find_path(KEEL_CUDA_HEADER_DIR cuda.h HINTS ${cuda_folders})
find_path(KEEL_NVML_HEADER_DIR nvml.h HINTS ${cuda_folders})
find_path(KEEL_HIP_HEADER_DIR hip/hip_runtime_api.h
          HINTS ${torch_folder}/triton/backends/amd/include /opt/rocm/include)
if(NOT (KEEL_CUDA_HEADER_DIR AND KEEL_NVML_HEADER_DIR AND KEEL_HIP_HEADER_DIR))
  # A test that fails, so that the checks cannot go missing unseen.
  message(WARNING "torchkeel: the topology tests need cuda.h, nvml.h and hip/hip_runtime_api.h. "
                  "`make setup` installs them.")
  add_test(NAME topology_vendor_headers_are_installed COMMAND ${CMAKE_COMMAND} -E false)
  set_property(GLOBAL APPEND PROPERTY KEEL_CLAIMED_TESTS tests/topology/topology_test.cpp)
  return()
endif()

add_library(vendor_headers INTERFACE)
target_include_directories(vendor_headers SYSTEM INTERFACE
                           ${KEEL_CUDA_HEADER_DIR} ${KEEL_NVML_HEADER_DIR} ${KEEL_HIP_HEADER_DIR})
target_compile_definitions(vendor_headers INTERFACE __HIP_PLATFORM_AMD__ __HIP_DISABLE_CPP_FUNCTIONS__)
target_compile_options(vendor_headers INTERFACE -O0 -Wno-deprecated-declarations)

set(doubles ${PROJECT_BINARY_DIR}/topology_doubles)
set(machines ${PROJECT_SOURCE_DIR}/tests/topology/machines)

foreach(source machine cuda hip nvml)
  add_library(topology_${source}_object OBJECT tests/topology/doubles/${source}.cpp)
  set_target_properties(topology_${source}_object PROPERTIES CXX_VISIBILITY_PRESET default)
  target_link_libraries(topology_${source}_object PRIVATE vendor_headers)
endforeach()

function(keel_add_topology_double name library version source)
  keel_add_test_double(topology_${name} ${library} ${version})
  set_target_properties(topology_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${doubles}/${name})
  target_link_libraries(topology_${name} PRIVATE topology_${source}_object ${ARGN})
  add_dependencies(topology_doubles topology_${name})
endfunction()

keel_add_topology_double(machine fake_machine 1 machine)
keel_add_topology_double(cuda cuda 1 cuda topology_machine)
keel_add_topology_double(hip amdhip64 6 hip topology_machine)
keel_add_topology_double(nvml nvidia-ml 1 nvml topology_machine)
keel_add_topology_double(old_nvml nvidia-ml 1 nvml topology_machine
                         -Wl,--version-script=${CMAKE_CURRENT_LIST_DIR}/doubles/old_nvml.map)

add_library(topology_vendor_headers OBJECT tests/topology/vendor_headers.cpp)
target_include_directories(topology_vendor_headers PRIVATE src tests)
target_link_libraries(topology_vendor_headers PRIVATE vendor_headers)

keel_add_tests(keel_topology_tests tests/topology/topology_test.cpp)
add_dependencies(keel_topology_tests topology_doubles topology_vendor_headers)
target_compile_definitions(keel_topology_tests PRIVATE KEEL_DOUBLES="${doubles}"
                           KEEL_MACHINES="${machines}")
target_link_libraries(keel_topology_tests PRIVATE topology_machine)
# The working folder comes before LD_LIBRARY_PATH, where a real driver may be.
target_link_options(keel_topology_tests PRIVATE LINKER:--disable-new-dtags,-rpath,.)

# Only the topology's sources, as one unit, since the sanitizer needs its own copy of them.
keel_glob(topology_sources src/topology/*.cpp)
add_executable(first_query_race src/base/shared_library.cpp ${topology_sources}
               tests/topology/first_query_race.cpp)
set_target_properties(first_query_race PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(first_query_race PRIVATE include src)
target_compile_options(first_query_race PRIVATE -O0 -g1 -fsanitize=thread)
target_link_options(first_query_race PRIVATE -fsanitize=thread)
target_link_libraries(first_query_race PRIVATE keel::fmt Threads::Threads ${CMAKE_DL_LIBS})

foreach(program peer_matrix cached_query_benchmark first_query_race)
  add_test(NAME ${program} COMMAND ${program})
  set_property(TEST ${program} PROPERTY ENVIRONMENT LD_LIBRARY_PATH=${doubles}/cuda:${doubles}/nvml
               FAKE_MACHINE=${machines}/fabric.txt "FAKE_MACHINE_CHANGES=has imex_channel")
  set_property(TEST ${program} PROPERTY ENVIRONMENT_MODIFICATION CUDA_VISIBLE_DEVICES=unset:)
endforeach()
set_property(TEST cached_query_benchmark PROPERTY LABELS speed)
set_property(TEST peer_matrix PROPERTY PASS_REGULAR_EXPRESSION
             "\n   1 yes yes  no  no\n   2  no  no yes yes\n.*no: CUDA offers no peer access")
