#pragma once

#include "checkpoint/json_object.h"

namespace lockstep {

// The config of a preset. Throws, listing the presets, for any other name.
JsonObject preset_config(const std::string& name);
// The configs of the models that open_test_models() returns.
std::vector<JsonObject> test_configs();

}  // namespace lockstep
