lockstep_library(protocol
  SOURCES chat_model.cpp choice_text.cpp fields.cpp idle_fields.cpp json_scan.cpp json_values.cpp logprobs_json.cpp
          messages.cpp outcome.cpp reply.cpp request_fields.cpp request_outline.cpp request_parser.cpp result_line.cpp
          scoring.cpp structured_output.cpp tools.cpp truncation.cpp
  PUBLIC lockstep_scheduling lockstep_chat
  PRIVATE PkgConfig::XXHASH)
