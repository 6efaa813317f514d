lockstep_library(protocol
  SOURCES choice_text.cpp fields.cpp request_outline.cpp request_parser.cpp result_line.cpp
  PUBLIC lockstep_scheduling)
