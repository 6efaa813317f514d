lockstep_library(cli SOURCES program.cpp run_flags.cpp PUBLIC lockstep_engine PRIVATE CLI11::CLI11)
