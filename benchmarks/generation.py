"""Time `qrun generate` against an ONNX Runtime loop, each as a whole process, in turns.

python -m benchmarks.generation [--threads N] [--rounds N]

Both run SmolLM2-135M with 4-bit weights, and generate 200 tokens greedily after a 125-token prompt.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

from tokenizers import Tokenizer

from benchmarks import models, runners

PROMPT_TOKEN_COUNT = 125
NEW_TOKEN_COUNT = 200
PARAGRAPH = (
    "The lighthouse stood at the end of a long stone pier, and every evening its keeper climbed the stairs "
    "to light the lamp, write down the weather and count the boats that had come home. "
)
ORT_SCRIPT = """
import json, pathlib, sys
import numpy as np, onnxruntime, tokenizers

model, prompt, token_count, thread_count = sys.argv[1:]
tokenizer = tokenizers.Tokenizer.from_file(pathlib.Path(model).with_name("tokenizer.json")).compile()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(thread_count)
session = onnxruntime.InferenceSession(model, options)
past_names = [info.name for info in session.get_inputs() if info.name.startswith("past")]
output_names = ["logits", *(name.replace("past_key_values", "present") for name in past_names)]
caches = [np.zeros((1, 3, 0, 64), np.float32)] * len(past_names)
prompt_ids = tokenizer.encode(prompt).ids
token_ids = []
for _ in range(int(token_count)):
    feeds = dict(zip(past_names, caches))
    feeds["input_ids"] = np.array([token_ids[-1:] or prompt_ids])
    feeds["attention_mask"] = np.ones((1, len(prompt_ids) + len(token_ids)), np.int64)
    logits, *caches = session.run(output_names, feeds)
    token_ids.append(int(logits[0, -1].argmax()))
text = tokenizer.decode(token_ids)
print(json.dumps({"prompt_token_ids": prompt_ids, "token_ids": token_ids, "text": text}))
"""


def make_prompt(model):
    tokenizer = Tokenizer.from_file(model.with_name("tokenizer.json")).compile()
    return tokenizer.decode(tokenizer.encode(PARAGRAPH * 8).ids[:PROMPT_TOKEN_COUNT])


def time_process(arguments, token_count):
    """Return the seconds that Python takes with `arguments`, after checking that it did all the work."""
    command = [sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    output = subprocess.check_output(command, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    seconds = time.perf_counter() - start
    document = json.loads(output)
    assert (len(document["prompt_token_ids"]), len(document["token_ids"])) == (
        PROMPT_TOKEN_COUNT,
        token_count,
    )
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=NEW_TOKEN_COUNT)
    options = parser.parse_args()
    model, _ = models.load_smollm2_workload(1, 0)
    prompt = make_prompt(model)
    runners.print_header("Threads", "qrun, s", "ONNX Runtime, s", "Speed-up")
    for thread_count in options.threads:
        qrun_options = ["--raw", "--ignore-eos", "--json", "--max-tokens", options.tokens]
        commands = [
            ["-m", "qrun", "generate", model, "--prompt", prompt, "--threads", thread_count, *qrun_options],
            ["-c", ORT_SCRIPT, model, prompt, options.tokens, thread_count],
        ]
        # The first round fills the code cache and the page cache, and is discarded.
        rounds = [[time_process(x, options.tokens) for x in commands] for _ in range(options.rounds + 1)][1:]
        qrun_seconds, ort_seconds = map(statistics.median, zip(*rounds, strict=True))
        speedup = ort_seconds / qrun_seconds
        runners.print_row(thread_count, f"{qrun_seconds:.2f}", f"{ort_seconds:.2f}", f"{speedup:.2f}")


if __name__ == "__main__":
    main()
