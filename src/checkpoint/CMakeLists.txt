pkg_check_modules(INIH REQUIRED IMPORTED_TARGET inih)
pkg_check_modules(LIBZIP REQUIRED IMPORTED_TARGET libzip)

lockstep_library(ini SOURCES ini.cpp PUBLIC lockstep_core PRIVATE PkgConfig::INIH)

lockstep_library(checkpoint
  SOURCES checkpoint.cpp checksum.cpp faster_transformer.cpp folder.cpp hub.cpp hugging_face.cpp json_object.cpp
          mesh_jax.cpp npy.cpp original_mamba.cpp pickle.cpp quantized.cpp safetensors.cpp shard_reader.cpp
          shard_writer.cpp tensor.cpp torch_file.cpp views.cpp zip.cpp
  PUBLIC lockstep_core
  PRIVATE lockstep_ini PkgConfig::LIBZIP PkgConfig::XXHASH)
set_source_files_properties(tensor.cpp views.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

set(hub_source ${PROJECT_SOURCE_DIR}/python/lockstep/_hub.py)
file(READ ${hub_source} hub_program)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${hub_source})
configure_file(hub_program.h.in generated/checkpoint/hub_program.h @ONLY)
target_include_directories(lockstep_checkpoint PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
