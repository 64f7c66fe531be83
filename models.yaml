default: smollm2-360m
models:
  smollm2-360m:
    hf: HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0
