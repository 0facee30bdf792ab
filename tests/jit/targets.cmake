target_sources(keel_tests PRIVATE tests/jit/private_cache.cpp)
set_target_properties(keel_tests PROPERTIES BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})  # For NVRTC.
# ASan opens libraries on the program's behalf, and so sees an RPATH but not a RUNPATH.
target_link_options(keel_tests PRIVATE LINKER:--disable-new-dtags)
