# Defines keel::fmt and keel::highway. Neither leaves a library to be found at run time.
include(FetchContent)

# Sets `result` to the folder of an unpacked package, which does not exist if apt has none.
function(keel_fetch_from_apt result kind package oldest)
  set(folder ${FETCHCONTENT_BASE_DIR}/apt)
  if(NOT EXISTS ${folder}/${package})
    message(STATUS "torchkeel: fetching the ${kind} of ${package}")
    execute_process(COMMAND sh ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/apt_fetch.sh
                            ${kind} ${package} ${oldest} ${folder}
                    OUTPUT_VARIABLE log ERROR_VARIABLE log)
    message(VERBOSE "${log}")
  endif()
  set(${result} ${folder}/${package} PARENT_SCOPE)
endfunction()

# Sets `result` to a folder with a library's source. It is the first of:
# - FETCHCONTENT_SOURCE_DIR_<NAME>, for builds with no network;
# - the distribution's source package, since its mirror is often all that a build machine can reach;
# - the upstream repository.
function(keel_find_source result name)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "APT_PACKAGE;OLDEST;REPOSITORY;REVISION" "")
  string(TOUPPER FETCHCONTENT_SOURCE_DIR_${name} override)
  if(NOT ${override} AND NOT EXISTS ${FETCHCONTENT_BASE_DIR}/${name}-src/CMakeLists.txt)
    keel_fetch_from_apt(folder source ${arg_APT_PACKAGE} ${arg_OLDEST})
    if(EXISTS ${folder})
      set(${result} ${folder} PARENT_SCOPE)
      return()
    endif()
  endif()
  # A SOURCE_SUBDIR that does not exist makes this download without configuring.
  FetchContent_Declare(${name} GIT_REPOSITORY ${arg_REPOSITORY} GIT_TAG ${arg_REVISION}
                       SOURCE_SUBDIR download-only)
  FetchContent_MakeAvailable(${name})
  set(${result} ${${name}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

# Distributions ship both only as shared libraries, so they are always built here. As headers alone,
# fmt would add five seconds to each file that formats.
keel_find_source(fmt_source fmt APT_PACKAGE fmtlib OLDEST 9
                 REPOSITORY https://github.com/fmtlib/fmt.git
                 REVISION 40626af88bd7df9a5fb80be7b25ac85b122d6c21) # 11.2.0
add_library(keel_fmt OBJECT ${fmt_source}/src/format.cc)
target_include_directories(keel_fmt SYSTEM PUBLIC ${fmt_source}/include)
add_library(keel::fmt ALIAS keel_fmt)

keel_find_source(highway_source highway APT_PACKAGE highway OLDEST 1.0.3
                 REPOSITORY https://github.com/google/highway.git
                 REVISION 457c891775a7397bdb0376bb1031e6e027af1c48) # 1.2.0
set(HWY_FORCE_STATIC_LIBS ON CACHE BOOL "")
foreach(part CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${part} OFF CACHE BOOL "")
endforeach()
add_subdirectory(${highway_source} highway EXCLUDE_FROM_ALL SYSTEM)
add_library(keel::highway ALIAS hwy)
