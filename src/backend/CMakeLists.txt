lockstep_library(backend SOURCES arena.cpp gemm_table.cpp variants.cpp PUBLIC lockstep_core)
set_source_files_properties(arena.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_CHECKED=$<BOOL:${LOCKSTEP_CHECKED}>)

# A program and a plug-in work together only if these headers were the same for both.
set(interface "")
foreach(header backend/args/dense.h backend/args/experts.h backend/args/sequence.h
               backend/backend.h backend/cuda_plugin.h backend/device_info.h backend/gemm_table.h backend/group.h
               backend/memory.h backend/ops.h backend/sampling.h backend/step.h backend/tuner.h backend/variants.h
               core/dtype.h core/error.h core/matrix.h core/quantize.h)
  file(SHA256 ${PROJECT_SOURCE_DIR}/src/${header} digest)
  string(SHA256 interface "${interface}${digest}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${header})
endforeach()
string(SUBSTRING ${interface} 0 8 interface)
target_sources(lockstep_backend PRIVATE cuda_plugin.cpp)
set_source_files_properties(cuda_plugin.cpp PROPERTIES
  COMPILE_DEFINITIONS "LOCKSTEP_PLUGIN_STAMP=\"${PROJECT_VERSION} (interface ${interface})\"")

lockstep_library(cuda_loader SOURCES cuda_loader.cpp pip_libraries.cpp PUBLIC lockstep_backend PRIVATE ${CMAKE_DL_LIBS})
