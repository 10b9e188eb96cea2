"""Run in the interpreter of vLLM's CPU build: `vllm_generate.py FOLDER TP PROMPTS ANSWER.json` really generates."""

import json
import os
import sys
from pathlib import Path

# Without VLLM_HOST_IP, vLLM opens a socket to an outside address to learn its own.
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_CPU_OMP_THREADS_BIND="nobind", OMP_NUM_THREADS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(TORCHDYNAMO_DISABLE="1", DO_NOT_TRACK="1")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each worker imports vLLM again
sys.dont_write_bytecode = False


def main(folder, tp, prompts, answer):
    from vllm import LLM, SamplingParams

    server = LLM(
        folder,
        tensor_parallel_size=int(tp),
        enforce_eager=True,
        max_model_len=128,
        kv_cache_memory_bytes=64 << 20,
        gpu_memory_utilization=0.1,
        compilation_config={"custom_ops": ["none"]},
    )
    greedy = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    results = server.generate([{"prompt_token_ids": ids} for ids in json.loads(prompts)], greedy)
    tokens = [
        [(token, step[token].logprob) for token, step in zip(output.token_ids, output.logprobs, strict=True)]
        for output in (result.outputs[0] for result in results)
    ]
    Path(answer).write_text(json.dumps(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
