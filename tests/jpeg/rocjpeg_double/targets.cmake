keel_add_test_double(rocjpeg_double rocjpeg 1 tests/jpeg/rocjpeg_double/rocjpeg.cpp)
target_link_libraries(rocjpeg_double PRIVATE keel::libjpeg_turbo)
