set(header_test_support tests/jpeg/header/agreement.cpp tests/jpeg/header/examples.cpp)
target_sources(keel_tests PRIVATE ${header_test_support})

# For `make fuzz`. It compiles its own copy of the code under test, for the sanitizers.
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND NOT KEEL_WITH_CUDA)
  set(fuzzed_sources ${core_sources})
  list(FILTER fuzzed_sources INCLUDE REGEX "^src/(base|jpeg)/")
  list(FILTER fuzzed_sources EXCLUDE REGEX "resize")
  add_executable(jpeg_fuzzer EXCLUDE_FROM_ALL
                 tests/jpeg/header/fuzzer.cpp ${header_test_support} ${fuzzed_sources})
  set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
  target_compile_options(jpeg_fuzzer PRIVATE ${sanitizers} -O1 -gline-tables-only)
  target_compile_definitions(jpeg_fuzzer PRIVATE KEEL_WITH_CUDA=0 _GLIBCXX_ASSERTIONS)
  target_include_directories(jpeg_fuzzer PRIVATE include src tests)
  target_link_options(jpeg_fuzzer PRIVATE ${sanitizers})
  target_link_libraries(jpeg_fuzzer PRIVATE keel::fmt keel::highway keel::libjpeg_turbo)
endif()
