# The installed tree has the build folder's shape (bin, lib, share). Programs find the CUDA plug-in and the
# configs from their own place, so the tree can be moved; that is also why `lib` is not left to the platform.
include(CMakePackageConfigHelpers)

install(TARGETS lockstep_command gptj_example mamba_example gpt_gemm DESTINATION bin)
install(TARGETS lockstep_api EXPORT lockstep DESTINATION lib)
if(TARGET lockstep_cuda)
  set_target_properties(lockstep_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS lockstep_cuda DESTINATION lib)
endif()
install(DIRECTORY include/ DESTINATION include)
install(DIRECTORY configs DESTINATION share/lockstep)
install(DIRECTORY docs examples/library DESTINATION share/doc/lockstep)
install(FILES LICENSE DESTINATION share/doc/lockstep)
install(FILES ${XGRAMMAR_DIR}/LICENSE ${XGRAMMAR_DIR}/NOTICE DESTINATION share/doc/lockstep/xgrammar)

install(EXPORT lockstep NAMESPACE lockstep:: FILE lockstepConfig.cmake DESTINATION lib/cmake/lockstep)
write_basic_package_version_file(lockstepConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/lockstepConfigVersion.cmake DESTINATION lib/cmake/lockstep)

set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PACKAGE_CONTACT "The Lockstep project")
set(CPACK_PACKAGE_FILE_NAME lockstep-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS python3-jinja2)  # Only chats need it.
set(CPACK_PROJECT_CONFIG_FILE ${PROJECT_SOURCE_DIR}/cmake/DebianDepends.cmake)
set(CPACK_LOCKSTEP_PROGRAM ${PROJECT_BINARY_DIR}/bin/lockstep)
include(CPack)
