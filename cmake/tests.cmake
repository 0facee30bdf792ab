# keel_tests holds every tests/**/*_test.cpp that no tests/**/targets.cmake gives another binary.
keel_find_python_package(torch)  # The vendors' headers lie beside it.

# A GoogleTest binary that ctest runs. Its sources are left out of keel_tests.
function(keel_add_tests name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE tests)
  target_compile_options(${name} PRIVATE -Og)  # Tests take far longer to optimise than to run.
  target_compile_options(${name} PRIVATE -Wno-unknown-pragmas)  # In kernels that the host runs.
  target_link_libraries(${name} PRIVATE keel GTest::gmock GTest::gtest_main)
  if(KEEL_PRECOMPILE_HEADERS AND name STREQUAL keel_tests)
    target_precompile_headers(${name} PRIVATE cmake/precompiled.h <gmock/gmock.h> <random>)
  elseif(KEEL_PRECOMPILE_HEADERS)
    target_precompile_headers(${name} REUSE_FROM keel_tests)
  endif()
  if(name STREQUAL keel_tests)
    # It spends minutes in NVRTC, so ctest gets it in parts that can run at once.
    set(parts 8)
    foreach(part RANGE 1 ${parts})
      math(EXPR index "${part} - 1")
      add_test(NAME ${name}_${part} COMMAND ${name} --gtest_brief=1)
      set_property(TEST ${name}_${part} PROPERTY ENVIRONMENT GTEST_TOTAL_SHARDS=${parts}
                   GTEST_SHARD_INDEX=${index})
    endforeach()
  else()
    add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  endif()
  set_property(GLOBAL APPEND PROPERTY KEEL_CLAIMED_TESTS ${ARGN})
endfunction()

# A stand-in for the system's lib<library>.so.<version>, built into the folder `name`.
function(keel_add_test_double name library version)
  add_library(${name} SHARED ${ARGN})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME ${library} SOVERSION ${version}
                        LIBRARY_OUTPUT_DIRECTORY ${name} CXX_VISIBILITY_PRESET default)
endfunction()

keel_add_tests(keel_tests)

keel_glob(target_files tests/targets.cmake)
foreach(file IN LISTS target_files)
  include(${file})
endforeach()

keel_glob(test_sources tests/*_test.cpp)
get_property(claimed_tests GLOBAL PROPERTY KEEL_CLAIMED_TESTS)
list(REMOVE_ITEM test_sources ${claimed_tests})
target_sources(keel_tests PRIVATE ${test_sources})
