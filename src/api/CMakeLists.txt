# The one library that is installed. It holds all the others, and exports only what include/ declares.
add_library(lockstep_api SHARED lockstep.cpp)
add_library(lockstep::lockstep ALIAS lockstep_api)
set_target_properties(lockstep_api PROPERTIES
  OUTPUT_NAME lockstep EXPORT_NAME lockstep SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_include_directories(lockstep_api PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(lockstep_api PUBLIC cxx_std_20)
target_link_libraries(lockstep_api PRIVATE lockstep_job)
target_link_options(lockstep_api PRIVATE LINKER:--exclude-libs,ALL)
