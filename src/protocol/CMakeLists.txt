lockstep_library(protocol
  SOURCES chat_model.cpp choice_text.cpp fields.cpp idle_fields.cpp json_scan.cpp json_values.cpp logprobs_json.cpp
          messages.cpp reply.cpp request_fields.cpp request_outline.cpp request_parser.cpp result_line.cpp
          structured_output.cpp tools.cpp
  PUBLIC lockstep_scheduling lockstep_chat
  PRIVATE PkgConfig::XXHASH)
