lockstep_library(models
  SOURCES architecture.cpp builder.cpp int4_rules.cpp matrix_form.cpp model.cpp position_tables.cpp
          residual_stream.cpp spec.cpp weights.cpp
          layers/attention.cpp layers/block.cpp layers/delta_net.cpp layers/experts.cpp layers/mamba.cpp
          layers/mamba2.cpp layers/mlp.cpp layers/parallel.cpp
          families/config_keys.cpp families/families.cpp families/mamba_keys.cpp families/rotary_keys.cpp
          families/bloom.cpp families/falcon.cpp families/gemma.cpp families/gpt2.cpp families/gpt_bigcode.cpp
          families/gpt_neox.cpp families/gpt_oss.cpp families/gptj.cpp families/granite.cpp families/jamba.cpp
          families/llama.cpp families/mamba.cpp families/mistral.cpp families/nemotron_h.cpp families/opt.cpp
          families/phi3.cpp families/qwen.cpp families/qwen3_5.cpp families/smollm3.cpp
          loading/adapter.cpp loading/given_tokenizer.cpp loading/loader.cpp loading/matrix_loader.cpp
          loading/merging.cpp loading/model_source.cpp loading/placement.cpp loading/presets.cpp
          loading/segment_tensor.cpp loading/siblings.cpp loading/stored_model.cpp
  PUBLIC lockstep_backend lockstep_checkpoint lockstep_text)
