# The toolchain of `make wheel`, which fetches it: GCC 12 over glibc 2.28.
cmake_path(SET toolchain NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../build/toolchain)
file(GLOB CMAKE_C_COMPILER ${toolchain}/compiler/bin/*-conda-linux-gnu-gcc)
file(GLOB CMAKE_CXX_COMPILER ${toolchain}/compiler/bin/*-conda-linux-gnu-g++)

# manylinux_2_28 promises only GCC 7's libstdc++. Whatever that has is taken from the process's, so
# that torch and the extension throw and catch through one runtime. The rest is linked in.
set(CMAKE_CXX_STANDARD_LIBRARIES "${toolchain}/runtime/lib/libstdc++.so.6 -l:libstdc++.a")
