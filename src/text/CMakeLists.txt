pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)
pkg_check_modules(SENTENCEPIECE REQUIRED IMPORTED_TARGET sentencepiece)

lockstep_library(text
  SOURCES bpe.cpp older_formats.cpp pattern.cpp pattern_syntax.cpp pipeline.cpp prefix_space.cpp settings.cpp
    stated_tokens.cpp steps.cpp tokenizer.cpp tokenizer_json.cpp utf8.cpp
  PUBLIC lockstep_core
  PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC PkgConfig::SENTENCEPIECE)

lockstep_library(grammar
  SOURCES grammar/alphabet.cpp grammar/char_set.cpp grammar/ebnf.cpp grammar/formats.cpp grammar/grammar.cpp grammar/json_syntax.cpp
    grammar/languages.cpp grammar/numbers.cpp grammar/one_of.cpp grammar/regex.cpp grammar/schema.cpp
    grammar/schema_rules.cpp grammar/translate.cpp grammar/xgrammar_log.cpp
  PUBLIC lockstep_text
  PRIVATE xgrammar PkgConfig::UTF8PROC)
target_link_libraries(xgrammar INTERFACE lockstep_grammar)  # It calls back into xgrammar_log.cpp.

lockstep_library(chat SOURCES chat/chat_template.cpp chat/renderer.cpp PUBLIC lockstep_text)
embed_python(lockstep_chat ${CMAKE_CURRENT_SOURCE_DIR}/chat/render.py kRenderProgram text/chat/render_program.h)
