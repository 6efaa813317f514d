pkg_check_modules(INIH REQUIRED IMPORTED_TARGET inih)
pkg_check_modules(LIBZIP REQUIRED IMPORTED_TARGET libzip)

lockstep_library(ini SOURCES formats/ini.cpp PUBLIC lockstep_core PRIVATE PkgConfig::INIH)

lockstep_library(checkpoint
  SOURCES checkpoint.cpp checksum.cpp folder.cpp hub.cpp json_object.cpp low_rank.cpp quantized.cpp raw_tensor.cpp
          reordered.cpp rounded.cpp tensor.cpp views.cpp
          formats/npy.cpp formats/pickle.cpp formats/safetensors.cpp formats/torch_file.cpp formats/zip.cpp
          layouts/detect.cpp layouts/faster_transformer.cpp layouts/hugging_face.cpp layouts/mesh_jax.cpp
          layouts/multimodal.cpp layouts/original_mamba.cpp layouts/stacked_experts.cpp
          quantizers/module.cpp quantizers/mxfp4.cpp quantizers/packed_by_column.cpp quantizers/packed_by_row.cpp
          quantizers/scheme.cpp quantizers/translate.cpp
          shards/quantized_shares.cpp shards/rank_file.cpp shards/reader.cpp shards/writer.cpp
  PUBLIC lockstep_core
  PRIVATE lockstep_ini PkgConfig::LIBZIP PkgConfig::XXHASH)
set_source_files_properties(low_rank.cpp quantized.cpp tensor.cpp views.cpp quantizers/packed_by_column.cpp
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

embed_python(lockstep_checkpoint ${PROJECT_SOURCE_DIR}/python/lockstep/_hub.py kHubProgram checkpoint/hub_program.h)
