# Defines keel::libjpeg_turbo. It is always built here: distributions differ in its soname, their
# static library is not position-independent, and only version 3 reads lossless files.
include(ExternalProject)

# Its vector code for x86 is in assembly language.
set(simd_options -DWITH_SIMD=ON)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  find_program(KEEL_NASM NAMES nasm yasm)
  if(NOT KEEL_NASM)
    keel_fetch_from_apt(nasm_package binary nasm 2.13)
    find_program(KEEL_NASM nasm PATHS ${nasm_package}/usr/bin)
  endif()
  if(KEEL_NASM)
    set(simd_options -DREQUIRE_SIMD=ON -DCMAKE_ASM_NASM_COMPILER=${KEEL_NASM})
  else()
    message(WARNING "torchkeel: JPEG DECODING ON THE CPU WILL BE SLOW. Neither nasm nor yasm was "
                    "found, so libjpeg-turbo is built without its vector code. Install nasm.")
    set(simd_options -DWITH_SIMD=OFF)
  endif()
endif()

if(CMAKE_TOOLCHAIN_FILE)
  set(toolchain_option -DCMAKE_TOOLCHAIN_FILE=${CMAKE_TOOLCHAIN_FILE})
endif()

# Its build refuses to be a subdirectory of another.
set(libjpeg_turbo_build ${PROJECT_BINARY_DIR}/libjpeg_turbo)
list(JOIN CMAKE_CXX_COMPILER_LAUNCHER | launcher)
ExternalProject_Add(
  libjpeg_turbo
  SOURCE_DIR ${libjpeg_turbo_source}
  BINARY_DIR ${libjpeg_turbo_build}
  LIST_SEPARATOR |
  CMAKE_ARGS -DCMAKE_BUILD_TYPE=None "-DCMAKE_C_FLAGS=-O2 -DNDEBUG"  # Release would force -O3.
             -DCMAKE_C_COMPILER_LAUNCHER=${launcher} ${toolchain_option}
             -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -DCMAKE_INSTALL_PREFIX=<INSTALL_DIR>
             -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_C_VISIBILITY_PRESET=hidden
             -DENABLE_SHARED=OFF -DWITH_TURBOJPEG=OFF -DWITH_ARITH_ENC=OFF ${simd_options}
             -DBUILD=torchkeel  # In place of the date, which would defeat ccache.
  BUILD_COMMAND ${CMAKE_COMMAND} --build . --target jpeg-static
  BUILD_BYPRODUCTS ${libjpeg_turbo_build}/libjpeg.a
  INSTALL_COMMAND ""
  LOG_CONFIGURE ON
  LOG_BUILD ON
  LOG_OUTPUT_ON_FAILURE ON)

file(MAKE_DIRECTORY ${libjpeg_turbo_build})
add_library(keel::libjpeg_turbo STATIC IMPORTED)
set_target_properties(keel::libjpeg_turbo PROPERTIES
                      IMPORTED_LOCATION ${libjpeg_turbo_build}/libjpeg.a)
target_include_directories(keel::libjpeg_turbo INTERFACE
                           ${libjpeg_turbo_source}/src ${libjpeg_turbo_build})
add_dependencies(keel::libjpeg_turbo libjpeg_turbo)
