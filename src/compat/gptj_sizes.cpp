#include "compat/gptj_sizes.h"

#include <nlohmann/json.hpp>

namespace lockstep {

JsonObject GptjSizes::as_config(const std::string& origin) const {
  return JsonObject::of({{"model_type", "gptj"},
                         {"n_head", heads},
                         {"n_embd", heads * head_dim},
                         {"n_inner", mlp_width},
                         {"vocab_size", vocab},
                         {"n_layer", layers},
                         {"rotary_dim", rotary_dim},
                         {"bos_token_id", start_token},
                         {"eos_token_id", end_token}},
                        origin);
}

}  // namespace lockstep
