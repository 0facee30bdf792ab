# Under pip, installs the extension. Otherwise, installs the C++ library for find_package(keel).

# The licences of what is compiled into the library go wherever it goes.
function(keel_install_licences folder)
  foreach(name fmt highway libjpeg_turbo ${ARGN})
    file(GLOB licences LIST_DIRECTORIES OFF ${${name}_source}/LICENSE*
         ${${name}_source}/README.ijg)
    install(FILES ${licences} DESTINATION ${folder}/${name})
  endforeach()
endfunction()

if(SKBUILD)
  install(TARGETS torchkeel LIBRARY DESTINATION torchkeel)
  keel_install_licences(${SKBUILD_METADATA_DIR}/licenses json)
  install(FILES ${torch_licence} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/torch)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS keel EXPORT keel INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/keel TYPE INCLUDE)
install(FILES LICENSE NOTICE DESTINATION ${CMAKE_INSTALL_DATADIR}/licenses/keel)
keel_install_licences(${CMAKE_INSTALL_DATADIR}/licenses/keel)
target_compile_features(keel INTERFACE $<INSTALL_INTERFACE:cxx_std_20>)

# In a folder of their own, so that they cannot replace the system's.
set(private_folder ${CMAKE_INSTALL_LIBDIR}/keel)
install(FILES $<TARGET_FILE:keel::highway> $<TARGET_FILE:keel::libjpeg_turbo>
        DESTINATION ${private_folder})
foreach(archive libhwy.a libjpeg.a)
  target_link_libraries(keel INTERFACE
                        $<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${private_folder}/${archive}>)
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/keel)
install(EXPORT keel NAMESPACE keel:: FILE keelTargets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(keelConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/keelConfig.cmake ${PROJECT_BINARY_DIR}/keelConfigVersion.cmake
        DESTINATION ${package_folder})
