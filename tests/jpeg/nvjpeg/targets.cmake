# pip puts nvjpeg.h among the headers of another CUDA version than the toolkit's, so only it is shown.
find_file(KEEL_NVJPEG_HEADER nvjpeg.h HINTS ${torch_folder}/nvidia/cu13/include)
if(KEEL_NVJPEG_HEADER)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/nvjpeg_include)
  file(CREATE_LINK ${KEEL_NVJPEG_HEADER} ${PROJECT_BINARY_DIR}/nvjpeg_include/nvjpeg.h SYMBOLIC)
  set_source_files_properties(tests/jpeg/nvjpeg/api_test.cpp PROPERTIES
                              COMPILE_OPTIONS -isystem${PROJECT_BINARY_DIR}/nvjpeg_include)
endif()

keel_add_test_double(fake_nvjpeg nvjpeg 13 tests/jpeg/nvjpeg/fake_nvjpeg.cpp)
target_include_directories(fake_nvjpeg PRIVATE src tests)
target_link_libraries(fake_nvjpeg PUBLIC fake_driver)

# Linking makes it the library that the back end's search finds.
keel_add_tests(keel_nvjpeg_tests tests/jpeg/nvjpeg/backend_test.cpp)
target_link_libraries(keel_nvjpeg_tests PRIVATE -Wl,--push-state,--no-as-needed fake_nvjpeg
                      -Wl,--pop-state)
