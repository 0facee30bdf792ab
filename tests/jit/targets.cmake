target_sources(keel_tests PRIVATE tests/jit/private_cache.cpp)
set_target_properties(keel_tests PROPERTIES BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})  # For NVRTC.
