"""The server's settings. Each field is a flag of `warmchat serve` and a `WARMCHAT_*` variable."""

import json
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from warmchat.assistant_file import Assistant, read_assistants
from warmchat.hosts import normalised_origin
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.protocol.model import suggestion
from warmchat.protocol.options import Options

AUTO_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT_MODES = ("auto", "none")  # the values of --draft-model that name no model
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _bytes(size: Any) -> Any:
    if not isinstance(size, str):
        return size
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", size.strip().upper())
    if not match:
        raise ValueError(f"expected a size such as 512MB or 2GB, got {size!r}")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def _seconds(time: Any) -> Any:
    if not isinstance(time, str):
        return time
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", time.strip())
    if not match:
        raise ValueError(f"expected a time such as 90s, 15m, 12h or 30d, got {time!r}")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def _options(given: Any) -> Any:
    try:
        options = Options.parse(json.loads(given) if isinstance(given, str) else given)
    except json.JSONDecodeError as error:
        raise ValueError(f"expected a JSON object: {error}") from None
    except Refusal as refusal:
        raise ValueError(str(refusal)) from None
    if options.model is not None:
        raise ValueError("model: the default model is set with --model")
    if options.assistant is not None:
        raise ValueError("assistant: a turn or its token chooses one")
    return options


def _device(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise ValueError(f"expected auto, cpu, mps, cuda or cuda:N, got {device!r}")
    return device


def _origin(origin: str) -> str:
    origin = normalised_origin(origin)
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise ValueError(f"expected an origin such as https://example.com, with no path, got {origin!r}")
    return origin


def _engine_url(url: str) -> str:
    if "@" in url:
        raise ValueError("expected a URL without a password: put the engine's key in WARMCHAT_ENGINE_KEY")
    if not re.fullmatch(r"https?://[^/?#\s]+(/[^?#\s]*)?", url):
        raise ValueError(f"expected a URL such as http://127.0.0.1:8080, got {url!r}")
    return url.rstrip("/").removesuffix("/v1")


Size = Annotated[int, BeforeValidator(_bytes), Field(gt=0)]
Budget = Annotated[int, BeforeValidator(_bytes), Field(ge=0)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
DraftModelName = Annotated[str, BeforeValidator(lambda name: "none" if name in (None, "") else name)]
Folder = Annotated[Path, AfterValidator(Path.expanduser)]


def _flag(panel: str, default: Any, description: str, *, secret: bool = False) -> Any:
    return Field(default, description=description, title=panel, repr=not secret)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True, hide_input_in_errors=True)

    model: str = _flag("Model", DEFAULT_MODEL, "A Hugging Face name, a folder, a GGUF file, or ollama:NAME:TAG.")
    allow_model: list[Annotated[str, Field(min_length=1)]] = _flag(
        "Model", [], "Another model that clients may ask for, or a pattern such as 'HuggingFaceTB/*'. Repeats."
    )
    model_memory: Size | None = _flag("Model", None, "Device memory for all loaded models with their KV, such as 8GB.")
    revision: Annotated[str, Field(pattern=r"^\S+$")] | None = _flag(
        "Model", None, "The branch, tag or commit of a Hugging Face model. By default, main."
    )
    device: Annotated[str, AfterValidator(_device)] = _flag("Model", "auto", "auto, cpu, mps, cuda or cuda:N.")
    precision: Literal["auto", "int8", "int4", "float32", "bfloat16", "float16"] = _flag(
        "Model", "auto", "auto, int8, int4, float32, bfloat16 or float16."
    )
    kv_precision: Literal["auto", "int8"] = _flag("Model", "auto", "int8 halves the KV cache of the fused CPU runner.")
    context: Annotated[int, Field(ge=8)] | None = _flag("Model", None, "The most tokens in a prompt and its reply.")
    no_memory_check: bool = _flag("Model", False, "Load a model even if it seems not to fit in the free memory.")
    threads: Count | None = _flag("Model", None, "CPU threads. By default, the physical cores.")
    chat_template: str | None = _flag("Model", None, "A Jinja file or its text, another model's name, plain, or raw.")
    system_prompt: str | None = _flag(
        "Model", None, "A system prompt that clients cannot read or replace.", secret=True
    )
    assistants: Path | None = _flag("Model", None, "A TOML file of named assistants, to which tokens can be bound.")
    soft_prompt: list[str] = _flag(
        "Model", [], "NAME=PATH of a PEFT prompt-tuning adapter, for turns to select. Repeats."
    )
    image_tokens: Annotated[int, Field(ge=0)] | None = _flag(
        "Model", None, "The most tokens for an image, on models that scale it to fit; 0 switches images off."
    )
    default_options: Annotated[Options, BeforeValidator(_options)] = _flag(
        "Model", "{}", 'Options for turns that leave them out, such as {"temperature": 0.2}.'
    )

    engine: list[Annotated[str, AfterValidator(_engine_url)]] = _flag(
        "Engine", [], "The URL of a llama-server or vLLM that computes the model in our place. Repeats."
    )
    engine_wait: Seconds = _flag("Engine", "120s", "How long the start, or a reply, waits for an engine.")
    own_engine: bool = _flag("Engine", False, "No other replica uses this one's llama-server.")

    kv_memory: Size | None = _flag("Speed", None, "Device memory for the KV cache, such as 512MB.")
    host_cache: Budget | None = _flag("Speed", None, "Host memory for offloaded KV; 0 for none.")
    disk_cache: Budget | None = _flag("Speed", None, "Disk space for KV; 0 for none.")
    max_running: Count | None = _flag("Speed", None, "Replies that are computed at once; the others wait.")
    step_tokens: Annotated[int, Field(ge=16)] | None = _flag("Speed", None, "The most tokens in one forward pass.")
    prefill_chunk: Count | None = _flag("Speed", None, "The most prompt tokens in a pass that other replies wait for.")
    draft_model: DraftModelName = _flag(
        "Speed", "auto", "A small model that drafts tokens for speculation, or auto or none."
    )
    without: list[Literal["attention", "layers", "graphs", "sampling"]] = _flag(
        "Speed", [], "A fast part of the CUDA path to leave off: attention, layers, graphs or sampling. Repeats."
    )
    no_read_ahead: bool = _flag("Speed", False, "Prefill nothing until a turn is sent.")

    data_dir: Folder = _flag("Storage", platformdirs.user_data_path("warmchat"), "Where SQLite keeps the sessions.")
    cache_dir: Folder = _flag(
        "Storage", platformdirs.user_cache_path("warmchat"), "Where packed weights and KV are kept."
    )
    redis_url: str | None = _flag("Storage", None, "Keep the sessions in this Redis instead.", secret=True)
    redis_prefix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,64}$")] = _flag(
        "Storage", "warmchat", "What the Redis keys begin with."
    )
    lease: Seconds = _flag("Storage", "5s", "How long a replica may be silent before another takes over its replies.")
    session_ttl: Seconds | None = _flag("Storage", None, "Delete a session this long after its last turn, such as 30d.")

    host: str = _flag("Access", "127.0.0.1", "The address to listen on.")
    port: Annotated[int, Field(ge=0, le=65535)] = _flag("Access", 8000, "The port to listen on; 0 picks a free one.")
    allow_origin: list[Annotated[str, AfterValidator(_origin)]] = _flag(
        "Access", [], "A page or extension that may connect. Repeats."
    )
    allow_host: list[str] = _flag("Access", [], "A further Host name for a loopback server without auth. Repeats.")
    api_key: list[str] = _flag("Access", [], "NAME=KEY, where the name is the identity. Repeats.", secret=True)
    jwt_secret: str | None = _flag("Access", None, "Accept JWTs signed with this HMAC secret.", secret=True)
    jwt_public_key: Path | None = _flag("Access", None, "Accept JWTs signed for this PEM public key.")
    jwks_url: str | None = _flag("Access", None, "Accept JWTs signed for a key that is published at this URL.")
    jwt_audience: str | None = _flag("Access", None, "The aud claim that a JWT must have.")
    jwt_issuer: str | None = _flag("Access", None, "The iss claim that a JWT must have.")
    admin: list[str] = _flag("Access", [], "An identity that may see all usage and delete identities. Repeats.")
    no_auth: bool = _flag("Access", False, "Let anyone connect, even when not on loopback.")

    max_frame: Size = _flag("Limits", "8MB", "The largest frame.")
    max_image_pixels: Count = _flag("Limits", 64_000_000, "The most pixels in an image.")
    max_file: Size = _flag("Limits", "100MB", "The largest file that /v1/documents reads, as for the chat page.")
    max_pdf_pages: Count = _flag("Limits", 1000, "The most pages in a PDF.")
    pdf_timeout: Seconds = _flag("Limits", "20s", "How long the reading of one PDF may take.")
    max_nesting: Annotated[int, Field(ge=8, le=200)] = _flag("Limits", 32, "How deeply a frame may nest.")
    max_frame_values: Count = _flag("Limits", 200_000, "Values in one frame's arrays and objects.")
    max_frame_rate: Count = _flag("Limits", 200, "Frames a second on one socket.")
    hello_timeout: Seconds = _flag("Limits", "10s", "Time from connecting to hello.")
    max_sockets: Count = _flag("Limits", 4096, "Open sockets per identity.")
    max_turns: Count = _flag("Limits", 128, "Running turns per identity.")
    max_queue: Count = _flag("Limits", 1024, "Turns running or waiting on the whole server.")
    max_session: Size = _flag("Limits", "64MB", "The size of one session's messages.")
    max_backlog: Size = _flag("Limits", "4MB", "Unsent frames at which a socket is too slow.")
    detach_timeout: Seconds = _flag("Limits", "120s", "How long a turn goes on with no socket attached.")
    heartbeat: Seconds = _flag("Limits", "15s", "Silence after which a heartbeat is sent.")

    log_format: Literal["text", "json"] = _flag("Logs", "text", "text, or json for one object a line.")

    @cached_property
    def named_assistants(self) -> dict[str, Assistant]:
        """The file is read once. Raises `StartupError`."""
        return read_assistants(self.assistants) if self.assistants else {}

    @property
    def has_several_identities(self) -> bool:
        return len(self.api_key) > 1 or any((self.jwt_secret, self.jwt_public_key, self.jwks_url))

    def assistant(self, name: str | None) -> Assistant | None:
        """The one that the option `assistant` names. Raises `Refusal`."""
        if name and name not in self.named_assistants:
            reason = f"this server has no assistant {name!r}{suggestion(name, self.named_assistants)}"
            raise bad_option("invalid", "assistant", reason)
        return self.named_assistants[name] if name else None

    def has_system_prompt(self, assistant: object) -> bool:
        """Whether the server sets the system prompt for a turn that names this, which need not be an assistant."""
        return self.system_prompt is not None or (isinstance(assistant, str) and assistant in self.named_assistants)
