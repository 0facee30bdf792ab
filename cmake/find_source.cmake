# Fetches the source of a dependency.
set(KEEL_ARCHIVE_MIRROR "" CACHE STRING
    "A URL to ask for <name>-<version>.tar.gz, in place of each dependency's own")
set(KEEL_DOWNLOAD_TIMEOUT 10 CACHE STRING "Seconds of silence after which a download is given up")
set(FETCHCONTENT_BASE_DIR ${CMAKE_BINARY_DIR}/_deps CACHE PATH "Where dependencies are unpacked")

# Sets `failure` to the reason why `url` was not downloaded, or to nothing.
function(keel_download failure url archive)
  # A firewall that drops packets would otherwise cost one timeout for each dependency.
  get_property(is_silent GLOBAL PROPERTY KEEL_ARCHIVE_HOST_IS_SILENT)
  if(is_silent)
    set(${failure} "an earlier download timed out" PARENT_SCOPE)
    return()
  endif()

  # Only TIMEOUT bounds the wait for a connection. A host that is merely slow gets a second try.
  set(timed_out 28)
  set(received 0)
  file(DOWNLOAD ${url} ${archive} TIMEOUT ${KEEL_DOWNLOAD_TIMEOUT} STATUS status)
  list(POP_FRONT status code)
  if(EXISTS ${archive})
    file(SIZE ${archive} received)
  endif()
  if(code EQUAL timed_out AND received)
    file(DOWNLOAD ${url} ${archive} INACTIVITY_TIMEOUT ${KEEL_DOWNLOAD_TIMEOUT} STATUS status)
    list(POP_FRONT status code)
  endif()

  if(code EQUAL timed_out)
    set_property(GLOBAL PROPERTY KEEL_ARCHIVE_HOST_IS_SILENT ON)
  elseif(code EQUAL 0)
    set(status "")
  endif()
  set(${failure} "${status}" PARENT_SCOPE)
endfunction()

# Unpacks the one top folder of an archive as `folder`, which is then complete if it exists.
function(keel_unpack archive folder)
  file(REMOVE_RECURSE ${folder}.partial)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${folder}.partial)
  file(GLOB top_folder ${folder}.partial/*)
  file(RENAME ${top_folder} ${folder})
  file(REMOVE_RECURSE ${folder}.partial)
endfunction()

# Sets `result` to the folder of an unpacked package, which does not exist if apt has none.
function(keel_fetch_from_apt result kind package oldest)
  set(folder ${FETCHCONTENT_BASE_DIR}/apt)
  if(NOT EXISTS ${folder}/${package})
    message(STATUS "torchkeel: fetching the distribution's ${kind} of ${package}")
    execute_process(COMMAND sh ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/apt_fetch.sh
                            ${kind} ${package} ${oldest} ${folder}
                    OUTPUT_VARIABLE log ERROR_VARIABLE log)
    message(VERBOSE "${log}")
  endif()
  set(${result} ${folder}/${package} PARENT_SCOPE)
endfunction()

# Sets <name>_source to a folder with a library's source. It is the first of:
# - FETCHCONTENT_SOURCE_DIR_<NAME>, for builds with no network;
# - the archive at URL, which must have the hash SHA256;
# - if that cannot be downloaded, the distribution's source package APT_PACKAGE, of VERSION or later.
# A build folder keeps the source that it got first. FetchContent itself cannot serve, since a failed
# download ends its run.
function(keel_find_source name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "VERSION;URL;SHA256;APT_PACKAGE" "")
  string(TOUPPER FETCHCONTENT_SOURCE_DIR_${name} override)
  set(pinned ${FETCHCONTENT_BASE_DIR}/${name}-${arg_VERSION})
  foreach(folder ${${override}} ${pinned} ${FETCHCONTENT_BASE_DIR}/apt/${arg_APT_PACKAGE})
    if(EXISTS ${folder})
      get_filename_component(${name}_source ${folder} ABSOLUTE)
      return(PROPAGATE ${name}_source)
    elseif(${override})
      message(FATAL_ERROR "torchkeel: ${override} must be a folder, got ${folder}")
    endif()
  endforeach()

  if(KEEL_ARCHIVE_MIRROR)
    set(arg_URL ${KEEL_ARCHIVE_MIRROR}/${name}-${arg_VERSION}.tar.gz)
  endif()
  message(STATUS "torchkeel: downloading ${arg_URL}")
  keel_download(failure ${arg_URL} ${pinned}.tar.gz)
  if(failure)
    message(STATUS "torchkeel: the download failed: ${failure}")
    keel_fetch_from_apt(${name}_source source ${arg_APT_PACKAGE} ${arg_VERSION})
    if(NOT EXISTS ${${name}_source})
      message(FATAL_ERROR "torchkeel: ${arg_URL} cannot be downloaded (${failure}), and apt has no "
                          "source of ${arg_APT_PACKAGE} ${arg_VERSION} or later. Set "
                          "KEEL_ARCHIVE_MIRROR, or set ${override} to a folder with the source.")
    endif()
  else()
    file(SHA256 ${pinned}.tar.gz hash)
    if(NOT hash STREQUAL arg_SHA256)
      message(FATAL_ERROR "torchkeel: ${arg_URL} must have the SHA-256 ${arg_SHA256}, got ${hash}")
    endif()
    keel_unpack(${pinned}.tar.gz ${pinned})
    set(${name}_source ${pinned})
  endif()
  file(REMOVE ${pinned}.tar.gz)
  return(PROPAGATE ${name}_source)
endfunction()
