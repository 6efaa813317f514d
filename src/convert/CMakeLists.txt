lockstep_library(convert SOURCES convert.cpp staging.cpp PUBLIC lockstep_models)
