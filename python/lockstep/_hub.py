"""Asks huggingface_hub for the files of a model that Lockstep reads.

The build copies this file into the engine, which runs it in whichever Python has huggingface_hub. So it
imports nothing of this package, and suits Python 3.9 and huggingface_hub 0.36 too.
"""

import concurrent.futures
import json
import sys
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

# In the engine's order of preference. Many models are stored in both formats, and only one is fetched.
WEIGHTS = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ["adapter_model.safetensors", "adapter_model.bin"]
TOKENIZERS = ["tokenizer.json", "vocab.json", "tokenizer.model"]
BESIDE_A_TOKENIZER = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
]


class HubError(Exception):
    pass


class Snapshot:
    """The files of one commit: that of the first file found. What the cache knows is never asked again."""

    def __init__(self, name: str, revision: str, may_download: bool) -> None:
        self.name = name
        self.folder = Path()
        self.unknown: list[str] = []  # Files that may exist, but could not be asked for.
        self._revision = revision
        self._asked_hub = False
        self._obstacle = ""
        if constants.HF_HUB_OFFLINE:
            self._obstacle = "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids a download"
        elif not may_download:
            self._obstacle = f"the name begins with a folder's. To download it, run `hf download {name}`"

    def is_cached(self, file: str) -> bool:
        return isinstance(self._look_up(file), str)

    def fetch(self, file: str) -> bool:
        """Whether the file is in the folder now."""
        path = self._look_up(file)
        if path is None and not self._obstacle and not self._asked_hub and self.folder != Path():
            self._obstacle = self._outage(file)
        if path is None and not self._obstacle:
            self._asked_hub = True
            try:
                path = huggingface_hub.hf_hub_download(self.name, file, revision=self._revision)
            except errors.LocalEntryNotFoundError as error:
                cause = error.__cause__ or error
                if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                    return False  # From a mirror, which leaves out the header that says what is missing.
                self._obstacle = f"the hub cannot be reached: {cause}"
            except errors.EntryNotFoundError:
                return False
            except errors.HfHubHTTPError as error:
                if self.folder == Path():
                    raise
                self._obstacle = f"the hub refuses: {error}"  # Such as a gated model that was copied here.
        if path is None:
            self.unknown.append(file)
        if not isinstance(path, str):
            return False
        self.folder = Path(path).parents[file.count("/")]
        self._revision = self.folder.name
        return True

    def lack_of(self, what: str, files: list[str]) -> str:
        if not set(files) & set(self.unknown):
            return f"{self.name} has no {what} on the hub"
        cache = constants.HF_HUB_CACHE
        return f"the Hugging Face cache ({cache}) lacks its {what} at {self._revision}, and {self._obstacle}"

    def require(self, file: str) -> None:
        if not self.fetch(file):
            raise HubError(self.lack_of(file, [file]))

    def fetch_weights(self, files: list[str]) -> None:
        choices = sorted(files, key=lambda file: not self.is_cached(file))
        weights = next(filter(self.fetch, choices), None)
        if weights is None:
            raise HubError(self.lack_of("weights", files))
        if weights.endswith(".json"):
            parts = set(json.loads((self.folder / weights).read_bytes())["weight_map"].values())
            with concurrent.futures.ThreadPoolExecutor(8) as pool:
                # The engine refuses a name that leads out of the folder.
                list(pool.map(self.require, sorted(file for file in parts if "/" not in file)))

    def fetch_tokenizer(self) -> bool:
        found = [file for file in TOKENIZERS + BESIDE_A_TOKENIZER if self.fetch(file)]
        if "chat_template.jinja" in found:
            self.fetch("additional_chat_templates/tool_use.jinja")
        return any(file in TOKENIZERS for file in found)

    def _outage(self, file: str) -> str:
        """Asks just once. A download retries for half a minute, even on a host that has no network."""
        try:
            huggingface_hub.get_hf_file_metadata(
                huggingface_hub.hf_hub_url(self.name, file, revision=self._revision)
            )
        except Exception as error:
            if not isinstance(error, errors.HfHubHTTPError):
                return f"the hub cannot be reached: {error}"
        return ""

    def _look_up(self, file: str) -> object:
        """The file's path; None if the cache knows nothing of it; anything else if it is marked as absent."""
        return huggingface_hub.try_to_load_from_cache(self.name, file, revision=self._revision)


def text_files(name: str, revision: str) -> Path:
    """The folder with a model's config and tokenizer, as far as it has them."""
    snapshot = Snapshot(name, revision, may_download=True)
    if not any([snapshot.fetch("config.json") or snapshot.fetch(ADAPTER_CONFIG), snapshot.fetch_tokenizer()]):
        raise HubError(snapshot.lack_of("config.json", ["config.json"]))
    return snapshot.folder


def answer_engine(name: str, revision: str, wanted: str, where: str) -> dict[str, str]:
    snapshot = Snapshot(name, revision, may_download=where == "hub")
    if wanted == "tokenizer":
        if not snapshot.fetch_tokenizer():
            raise HubError(snapshot.lack_of("tokenizer", TOKENIZERS))
        return {"folder": str(snapshot.folder)}
    if wanted == "adapter" or (not snapshot.fetch("config.json") and snapshot.fetch(ADAPTER_CONFIG)):
        snapshot.require(ADAPTER_CONFIG)
        snapshot.fetch_weights(ADAPTER_WEIGHTS)
        snapshot.fetch_tokenizer()
        return {"folder": str(snapshot.folder)}
    snapshot.require("config.json")
    snapshot.fetch("generation_config.json")
    snapshot.fetch_tokenizer()
    if wanted == "model":
        snapshot.fetch_weights(WEIGHTS)
    # Many repositories lack these, and a cache that was filled in another way does not say so.
    doubtful: list[str] = [
        file for file in ("generation_config.json", "tokenizer_config.json") if file in snapshot.unknown
    ]
    warning = snapshot.lack_of(" and ".join(doubtful), doubtful) if doubtful else ""
    return {"folder": str(snapshot.folder), "warning": warning}


if __name__ == "__main__":
    try:
        answer = answer_engine(*sys.argv[1:])
    except HubError as error:
        answer = {"error": str(error)}
    except errors.HFValidationError:
        answer = {"error": "that is no hub name"}
    except errors.RevisionNotFoundError:
        answer = {"error": f"the hub's model has no revision {sys.argv[2]}"}
    except errors.RepositoryNotFoundError:
        answer = {"error": "the hub does not offer it. Check the name; a gated model needs `hf auth login`"}
    except Exception as error:
        answer = {"error": f"huggingface_hub could not fetch it: {type(error).__name__}: {error}"}
    print(json.dumps(answer))
