lockstep_library(models
  SOURCES architecture.cpp builder.cpp convert.cpp decoder.cpp decoder_families.cpp given_tokenizer.cpp loader.cpp
          mamba.cpp mamba2.cpp model.cpp presets.cpp residual_stream.cpp rotary.cpp siblings.cpp stored_model.cpp
          weights.cpp
  PUBLIC lockstep_backend lockstep_checkpoint lockstep_text)
