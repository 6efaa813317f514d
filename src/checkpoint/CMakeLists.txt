pkg_check_modules(INIH REQUIRED IMPORTED_TARGET inih)
pkg_check_modules(LIBZIP REQUIRED IMPORTED_TARGET libzip)

lockstep_library(ini SOURCES formats/ini.cpp PUBLIC lockstep_core PRIVATE PkgConfig::INIH)

lockstep_library(checkpoint
  SOURCES checkpoint.cpp checksum.cpp folder.cpp hub.cpp json_object.cpp quantized.cpp tensor.cpp views.cpp
          formats/npy.cpp formats/pickle.cpp formats/safetensors.cpp formats/torch_file.cpp formats/zip.cpp
          layouts/detect.cpp layouts/faster_transformer.cpp layouts/hugging_face.cpp layouts/mesh_jax.cpp
          layouts/original_mamba.cpp
          shards/reader.cpp shards/writer.cpp
  PUBLIC lockstep_core
  PRIVATE lockstep_ini PkgConfig::LIBZIP PkgConfig::XXHASH)
set_source_files_properties(tensor.cpp views.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

set(hub_source ${PROJECT_SOURCE_DIR}/python/lockstep/_hub.py)
file(READ ${hub_source} hub_program)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${hub_source})
configure_file(hub_program.h.in generated/checkpoint/hub_program.h @ONLY)
target_include_directories(lockstep_checkpoint PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
