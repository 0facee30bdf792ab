# Read by find_package(keel). Defines keel::keel.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/keelTargets.cmake)
