#include "compat/gptj_ini.h"

#include "fuzz.h"

void lockstep::fuzz::run(std::string_view input) {
  static const auto model = open_random_model(GptjSizes{2, 4, 8, 9}.as_config("sizes"));
  const Ini ini(input, "fuzz.ini");
  const GptjSettings settings = read_gptj_settings(ini);
  require(settings.batch > 0 && settings.decoding.n == settings.decoding.beam_width, "each beam is a row");
  check_length(ini, 8);
  check_against_model(ini, *model, 8);
}
