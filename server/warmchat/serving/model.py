"""A loaded model: its prompt builder, vocabulary and defaults, and the way to whatever computes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from warmchat.constraints.grammar import GrammarCompiler
from warmchat.engine.device_lock import DeviceLock
from warmchat.models.progress import Progress
from warmchat.output.vocabulary import Vocabulary
from warmchat.prompt.builder import Prompt, PromptBuilder
from warmchat.protocol.options import Options
from warmchat.sampling.params import NoiseKeys
from warmchat.serving.pool.details import Details
from warmchat.serving.token_engine import TokenEngine

if TYPE_CHECKING:
    from warmchat.serving.local_model import LoadedDraft


@dataclass(frozen=True)
class ModelFacts:
    """What clients are told of a model. It holds none of the model's memory, so it can outlive it."""

    name: str
    context: int
    images: bool
    soft_prompts: list[str]
    defaults: Options
    running: dict[str, Any]  # how it runs, for `GET /ready`
    reasons: bool  # its template has reasoning
    details: Details | None = None  # if they are not to be read from its files


@dataclass(frozen=True, kw_only=True)
class LoadedModel(ABC):
    """A `LocalModel` or an `OutsideModel`."""

    name: str
    fingerprint: str
    context: int
    token_count: int  # token ids lie below this
    prompts: PromptBuilder
    vocabulary: Vocabulary
    end_tokens: frozenset[int]
    defaults: Options
    grammars: GrammarCompiler
    # Builds transformers' parser, if the tokenizer has a response template.
    response_parser: Callable[..., Any] | None = None
    noise_keys: NoiseKeys | None = None
    draft: "LoadedDraft | None" = None
    load_draft: "Callable[[Progress], LoadedDraft | None] | None" = None  # for one that loads while the model serves
    details: Details | None = None
    notes: dict[str, str] = field(default_factory=dict)  # further lines for the start-up banner

    follows_schemas_itself: ClassVar[bool] = False  # its engine has a grammar of its own, which lays JSON out otherwise

    @property
    @abstractmethod
    def can_share_kv(self) -> bool:
        """Whether one reply can reuse the KV that another request has computed."""

    @property
    @abstractmethod
    def saves_states(self) -> bool:
        """Whether its engine wants to know where a prompt's messages end."""

    @abstractmethod
    def start_engine(self, after_step: Callable[[bool], bool], device: DeviceLock) -> TokenEngine:
        """Call it once. See `Engine` for the arguments."""

    @abstractmethod
    def check(self, options: Options, prompt: Prompt, max_tokens: int) -> None:
        """Refuse resolved options that it cannot honour."""

    @abstractmethod
    def running(self) -> dict[str, Any]:
        """How it runs, for `GET /ready`."""

    @abstractmethod
    def banner(self) -> dict[str, str]:
        """The same, for the operator."""

    def facts(self) -> ModelFacts:
        multimodal, reasons = self.prompts.multimodal, self.prompts.template.has_reasoning
        images, soft_prompts = multimodal.image_encoder is not None, list(multimodal.soft_prompts)
        return ModelFacts(
            self.name, self.context, images, soft_prompts, self.defaults, self.running(), reasons, self.details
        )
