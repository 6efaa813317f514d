find_package(MPI REQUIRED COMPONENTS C)

lockstep_library(parallel
  SOURCES communicator.cpp cores.cpp launcher.cpp layout.cpp messenger.cpp watchdog.cpp world.cpp
  PUBLIC lockstep_core
  PRIVATE MPI::MPI_C)
target_compile_definitions(lockstep_parallel PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_compile_options(lockstep_parallel PRIVATE -fopenmp-simd)
