# ASan, UBSan and libstdc++'s assertions, for the library and all that links it. Errors are fatal.
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(keel PUBLIC ${sanitizers})
target_link_options(keel PUBLIC ${sanitizers})
target_compile_definitions(keel PUBLIC _GLIBCXX_ASSERTIONS)

# Compiles a target's files several at a time, since instrumenting the same templates again for each
# is most of the work. A unit has one file of each namespace, so private names cannot clash.
function(keel_join_sources target)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    set(lines "")
    if(NOT IS_ABSOLUTE ${source})
      file(STRINGS ${source} lines REGEX "^(#|namespace keel)")
    endif()
    string(REGEX MATCH "namespace keel[a-z0-9_:]*" namespace "${lines}")
    string(MAKE_C_IDENTIFIER "${namespace}" namespace)
    # Macros, and kernels that are compiled for the host, would reach the files that follow.
    if(namespace AND NOT lines MATCHES "#define|\\.cuh|host_cuda|on_host")
      math(EXPR files_of_${namespace} "${files_of_${namespace}} + 1")
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${files_of_${namespace}})
    endif()
    list(APPEND ordered "${namespace} ${source}")
  endforeach()

  # Inner namespaces come first, or they would see the private names of those around them.
  list(SORT ordered ORDER DESCENDING)
  list(TRANSFORM ordered REPLACE "^[^ ]* (.*)" "\\1")
  set_target_properties(${target} PROPERTIES SOURCES "${ordered}" UNITY_BUILD ON
                        UNITY_BUILD_MODE GROUP)
endfunction()

if(KEEL_PRECOMPILE_HEADERS)
  keel_join_sources(keel)
  if(KEEL_BUILD_TESTS)
    keel_join_sources(keel_tests)
  endif()
endif()
