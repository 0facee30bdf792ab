# Only so that clang-tidy finds it.
add_executable(sparse_layer EXCLUDE_FROM_ALL examples/cpp/sparse_layer.cpp)
target_link_libraries(sparse_layer PRIVATE keel)

if(NOT SKBUILD)
  add_test(NAME installed_library_serves_another_project
           COMMAND sh ${CMAKE_CURRENT_LIST_DIR}/use_installed_library.sh ${CMAKE_COMMAND}
                   ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} ${CMAKE_CXX_COMPILER})
endif()
