"""Finding a model and loading it. The weights come last, so that every check can run before them."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ..errors import LakectlError, memory_errors
from ..lake.runs import digest
from .hub import hub_errors

ALIASES = {
    "gemma": "google/gemma-3-4b-it",
    "qwen": "Qwen/Qwen3-8B",
    "llama": "meta-llama/Llama-3.1-8B-Instruct",
}
# What decides a folder's replies, without the logs and results that people keep beside it.
_CHECKPOINT_FILES = (
    "*.safetensors",
    "*model*.bin",
    "*config.json",
    "*token*",
    "vocab*",
    "merges.txt",
    "chat_template*",
)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the hub id, or the folder's name
    source: str
    revision: str  # the hub's commit, or a hash of the folder's files
    config: Any  # of the text model
    tokenizer: Any

    @property
    def context_window(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    def load(self, dtype: str, device: torch.device) -> Any:
        with _loading(self.source), memory_errors():
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.source,
                revision=self.revision,
                dtype=getattr(torch, dtype),
                device_map=device,
                output_loading_info=True,
                trust_remote_code=False,
            )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
            raise LakectlError(
                f"{self.name} lacks {len(missing)} weights, such as {missing[0]}. Give --model a whole checkpoint."
            )
        return model.eval()


def resolve_alias(model: str) -> str:
    return ALIASES.get(model.lower(), model)


def find_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """`model` is an alias, a hub id or a folder. A folder has only the revision that it holds."""
    name = source = resolve_alias(model)
    folder = Path(source).expanduser()
    with _loading(source):
        if folder.is_dir():
            if not (folder / "config.json").exists():
                raise LakectlError(f"{folder} has no config.json. Give --model a folder from `save_pretrained`.")
            name, source, revision = folder.resolve().name, str(folder.resolve()), _fingerprint(folder)
        else:
            # Pinned, so that the tokenizer and the weights come from one commit.
            revision = Path(hf_hub_download(source, "config.json", revision=revision)).parent.name
        config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
    if not tokenizer.chat_template:
        raise LakectlError(
            f"{name} has no chat template, so it is probably a base model. Give --model its instruction-tuned "
            "version, or a folder that has a chat_template.jinja."
        )
    return Checkpoint(name, source, revision, config.get_text_config(), tokenizer)


def stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    """The tokenizer knows only one, and Gemma ends its turn with another."""
    declared = (model.generation_config, model.config, model.config.get_text_config(), tokenizer)
    values = [getattr(source, "eos_token_id", None) for source in declared]
    lists = [value if isinstance(value, list) else [value] for value in values if value is not None]
    return {token for tokens in lists for token in tokens}


@contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        with hub_errors(source, source, "give --model a local folder"):
            yield
    except LakectlError:
        raise
    except Exception as error:  # transformers, safetensors and tokenizers each have errors of their own
        reason = str(error).strip().partition("\n")[0]
        raise LakectlError(
            f"{source} cannot be loaded: {reason}\nGive --model a whole causal language model that "
            "this version of transformers supports."
        ) from error


def _fingerprint(folder: Path) -> str:
    """A folder that is trained over keeps its name, so only its contents tell one model from another."""

    def file_hash(path: Path) -> tuple[str, str]:
        with path.open("rb") as file:
            return path.name, hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        files = sorted({path for pattern in _CHECKPOINT_FILES for path in folder.glob(pattern) if path.is_file()})
        return digest(list(pool.map(file_hash, files)))
