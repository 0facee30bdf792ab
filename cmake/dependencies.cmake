# Pins each dependency, and defines keel::fmt, keel::highway, keel::libjpeg_turbo and keel::json. None
# leaves a library to be found at run time. The versions are the ones that Debian gives the tests.
include(${CMAKE_CURRENT_LIST_DIR}/find_source.cmake)

# Distributions ship fmt and Highway only as shared libraries, so they are always built here. As
# headers alone, fmt would add five seconds to each file that formats.
keel_find_source(fmt VERSION 9.1.0 APT_PACKAGE fmtlib
                 URL https://github.com/fmtlib/fmt/archive/9.1.0.tar.gz
                 SHA256 5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2)
add_library(keel_fmt OBJECT ${fmt_source}/src/format.cc)
target_include_directories(keel_fmt SYSTEM PUBLIC ${fmt_source}/include)
add_library(keel::fmt ALIAS keel_fmt)

keel_find_source(highway VERSION 1.0.3 APT_PACKAGE highway
                 URL https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
                 SHA256 566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e)
set(HWY_FORCE_STATIC_LIBS ON CACHE BOOL "")
foreach(part CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${part} OFF CACHE BOOL "")
endforeach()
add_subdirectory(${highway_source} highway EXCLUDE_FROM_ALL SYSTEM)
add_library(keel::highway ALIAS hwy)

keel_find_source(libjpeg_turbo VERSION 3.1.3 APT_PACKAGE libjpeg-turbo
                 URL https://github.com/libjpeg-turbo/libjpeg-turbo/archive/refs/tags/3.1.3.tar.gz
                 SHA256 3a13a5ba767dc8264bc40b185e41368a80d5d5f945944d1dbaa4b2fb0099f4e5)
include(${CMAKE_CURRENT_LIST_DIR}/libjpeg_turbo.cmake)

if(KEEL_BUILD_TORCH)
  keel_find_source(json VERSION 3.11.2 APT_PACKAGE nlohmann-json3
                   URL https://github.com/nlohmann/json/archive/v3.11.2.tar.gz
                   SHA256 d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273)
  add_library(keel::json INTERFACE IMPORTED)
  target_include_directories(keel::json INTERFACE ${json_source}/include)
endif()

if(KEEL_BUILD_TESTS)
  find_package(GTest 1.12 QUIET CONFIG)  # An installed one will do, since no user gets it.
endif()
if(KEEL_BUILD_TESTS AND NOT GTest_FOUND)
  keel_find_source(googletest VERSION 1.12.1 APT_PACKAGE googletest
                   URL https://github.com/google/googletest/archive/release-1.12.1.tar.gz
                   SHA256 81964fe578e9bd7c94dfdb09c8e4d6e6759e19967e397dbea48d1c10e45d0df2)
  set(INSTALL_GTEST OFF CACHE BOOL "")
  add_subdirectory(${googletest_source} googletest EXCLUDE_FROM_ALL SYSTEM)
endif()
