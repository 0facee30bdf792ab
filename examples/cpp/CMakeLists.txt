# A project of its own, which finds an installed keel. See docs/guides/install.md.
cmake_minimum_required(VERSION 3.25)
project(keel_example LANGUAGES CXX)

find_package(keel 0.1 REQUIRED)

add_executable(sparse_layer sparse_layer.cpp)
target_link_libraries(sparse_layer PRIVATE keel::keel)
