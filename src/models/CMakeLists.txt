lockstep_library(models
  SOURCES architecture.cpp builder.cpp model.cpp residual_stream.cpp rotary.cpp spec.cpp weights.cpp
          layers/attention.cpp layers/block.cpp layers/mamba.cpp layers/mamba2.cpp layers/mlp.cpp layers/parallel.cpp
          families/config_keys.cpp families/families.cpp families/gpt2.cpp families/gpt_neox.cpp families/gptj.cpp
          families/llama.cpp families/mamba.cpp
          loading/given_tokenizer.cpp loading/loader.cpp loading/model_source.cpp loading/presets.cpp
          loading/siblings.cpp loading/stored_model.cpp
  PUBLIC lockstep_backend lockstep_checkpoint lockstep_text)
