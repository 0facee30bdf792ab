set_source_files_properties(tests/runtime/driver_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            KEEL_DRIVER_STUB="${CUDAToolkit_LIBRARY_DIR}/stubs/libcuda.so")

keel_add_test_double(fake_driver cuda 1 tests/runtime/fake_driver/fake_driver.cpp)
target_link_libraries(fake_driver PUBLIC keel::cuda_headers)
keel_add_test_double(fake_nvrtc nvrtc 13 tests/runtime/fake_driver/fake_nvrtc.cpp)
target_link_libraries(fake_nvrtc PUBLIC keel::cuda_headers)

# A binary of their own, since a process can load only one libcuda.so.1.
keel_glob(driver_test_sources tests/runtime/fake_driver/*_test.cpp)
keel_add_tests(keel_driver_tests ${driver_test_sources})
target_link_libraries(keel_driver_tests PRIVATE fake_driver)
add_dependencies(keel_driver_tests fake_nvrtc)
set_source_files_properties(${driver_test_sources} PROPERTIES
                            COMPILE_DEFINITIONS KEEL_FAKE_NVRTC="$<TARGET_FILE:fake_nvrtc>")
