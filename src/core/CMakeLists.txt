find_package(spdlog REQUIRED)
pkg_check_modules(COMPRESSION REQUIRED IMPORTED_TARGET zlib libzstd)

lockstep_library(core
  SOURCES compression.cpp dtype.cpp error.cpp file.cpp host.cpp json.cpp lines.cpp log.cpp process.cpp python.cpp
          quantize.cpp resource_limits.cpp rounding.cpp spread.cpp units.cpp version.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE spdlog::spdlog PkgConfig::UTF8PROC PkgConfig::COMPRESSION)
configure_file(build_paths.h.in generated/core/build_paths.h @ONLY)
target_include_directories(lockstep_core PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
set_source_files_properties(version.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")
set_source_files_properties(dtype.cpp quantize.cpp rounding.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
