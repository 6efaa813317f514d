pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)
pkg_check_modules(SENTENCEPIECE REQUIRED IMPORTED_TARGET sentencepiece)

lockstep_library(text
  SOURCES bpe.cpp older_formats.cpp pattern.cpp pipeline.cpp prefix_space.cpp settings.cpp stated_tokens.cpp
    steps.cpp tokenizer.cpp tokenizer_json.cpp utf8.cpp
  PUBLIC lockstep_core
  PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC PkgConfig::SENTENCEPIECE)
