"""Written against the Python package of 8a46c3c, and never to be updated: package.py MODEL PROMPT_IDS."""

import json
import sys

from lockstep import LockstepError, pipeline

model, ids = sys.argv[1], json.loads(sys.argv[2])
with pipeline(model, tp=2, pp=1, dp=1, verbose=False, device="cpu", dtype="fp32", max_tokens=12) as pipe:
    texts = pipe(["the tide", ids], temperature=0)
    text = pipe("the tide", temperature=0)
    good, bad = pipe.generate(
        [{"prompt": ids, "temperature": 0, "ignore_eos": True}, {"prompt": ids, "n": 0}], keep_errors=True
    )
    try:
        pipe("the tide", top_p=2)
    except LockstepError as error:
        refusal = str(error)
print(json.dumps([texts[0], text, good["choices"][0]["token_ids"], bad["error"]["message"], refusal]))
