lockstep_library(compat
  SOURCES gemm_config.cpp gptj_ini.cpp gptj_job.cpp gptj_rules.cpp gptj_sizes.cpp id_lists.cpp python_list.cpp
  PUBLIC lockstep_measure lockstep_ini)
