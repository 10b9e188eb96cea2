"""The jobs, the tools that are compared on them, and each peer's environment."""

import subprocess
import sys
from dataclasses import dataclass

from processes import ProcessFailed

TORCH = "torch==2.13.0"


@dataclass(frozen=True)
class Job:
    model: str
    group_size: int
    samples: int
    seq_len: int = 512


JOBS = {
    "dense": Job("HuggingFaceTB/SmolLM2-135M-Instruct", group_size=64, samples=64),
    "moe": Job("ibm-granite/granite-3.1-1b-a400m-instruct", group_size=128, samples=32),
    "fp4": Job("HuggingFaceTB/SmolLM2-135M-Instruct", group_size=16, samples=64),
}
FP4_FORMATS = ("nvfp4", "nvfp4-a16")
METHODS = ("rtn", "awq", "gptq", "awq+gptq", "best")  # bitlathe's
DEFAULT_METHODS = ("awq", "awq+gptq", "best")

ENVIRONMENTS = {
    "llmcompressor": ("llmcompressor==0.15.0", "auto-round==0.16.1"),
    "gptqmodel": ("gptqmodel==7.6.0",),
    "autoawq": ("autoawq==0.2.9", "transformers==4.51.3"),
}


@dataclass(frozen=True)
class Peer:
    title: str
    environment: str
    script: str
    no_experts: str = ""  # why it is left out of the mixture of experts
    fp4_recipe: str = ""  # set for the rows of the FP4 job, which have no other


PEERS = {
    "llm-compressor": Peer("llm-compressor 0.15.0, AWQ", "llmcompressor", "run_llmcompressor.py"),
    "gptqmodel": Peer("GPTQModel 7.6.0, asymmetric", "gptqmodel", "run_gptqmodel.py", "it skips Granite's experts"),
    "autoawq": Peer("AutoAWQ 0.2.9", "autoawq", "run_autoawq.py", "it has no Granite MoE"),
    "autoround": Peer("AutoRound 0.16.1, asymmetric, 200 steps", "llmcompressor", "run_autoround.py"),
    "nvfp4-rtn": Peer("llm-compressor 0.15.0, NVFP4", "llmcompressor", "run_llmcompressor_fp4.py", fp4_recipe="rtn"),
    "nvfp4-gptq": Peer(
        "llm-compressor 0.15.0, NVFP4 by GPTQ", "llmcompressor", "run_llmcompressor_fp4.py", fp4_recipe="gptq"
    ),
}

_HAS_VERSIONS = """
import importlib.metadata, sys
pins = (pin.split("==") for pin in sys.argv[1:])
sys.exit(any(importlib.metadata.version(name).partition("+")[0] != version for name, version in pins))
"""


def interpreter(root, environment):
    """The Python of a peer's environment under `root`, which is made or completed if need be."""
    folder, pins = root / environment, (TORCH, *ENVIRONMENTS[environment])
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    if subprocess.run([python, "-c", _HAS_VERSIONS, *pins], capture_output=True).returncode:
        print(f"Installing {' '.join(pins)} into {folder}", flush=True)
        for some in pins[:1], pins:  # torch first, or a peer would choose its own
            if subprocess.run([python, "-m", "pip", "install", "--quiet", *some]).returncode:
                raise ProcessFailed(f"pip could not install {' '.join(some)} into {folder}; its message is above.")
    return python
