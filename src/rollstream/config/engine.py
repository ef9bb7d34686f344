"""Settings of the engines and of sampling."""

from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rollstream.config.section import Section, base_of
from rollstream.util.loading import suggest

_BUILT_IN_KINDS = ("auto", "vllm", "transformers", "openai", "sim")
MAX_TOP_LOGPROBS = 1024


class EngineConfig(Section):
    """The `engine` section, or an entry of `models`: a model, and the engines that serve it."""

    kind: str = "auto"
    """`vllm`, `transformers`, `openai`, `sim`, or [your own](engines.md#your-own-engine) `file.py:Class`.

    `auto` is vLLM where it is installed and there is a GPU, else transformers.
    """
    model: str = ""
    """A Hugging Face model's name, or a folder."""
    tokenizer: str | None = None
    """The name or folder of the tokenizer. By default, the model's."""
    chat_template: str | None = None
    """A Jinja file to use instead of the tokenizer's chat template, or `raw` to give a base model the plain text."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking: false`."""
    tool_format: str = "auto"
    """How the model writes tool calls: `auto`, a [built-in format](models.md#tool-formats), or your `file.py:name`."""
    processor_kwargs: dict[str, Any] = {}
    """Settings of a vision model's [image processor](images.md), such as `do_image_splitting: false`."""
    routed_experts: bool = False
    """Deliver the [experts that each token was routed to](experts.md), for a mixture of experts."""
    url: str | None = None
    """The server's base URL for `openai`, such as http://127.0.0.1:8000/v1."""
    count: int = Field(1, ge=1)
    """How many engines to run."""
    gpus: float | None = Field(None, ge=0)
    """GPUs for each engine, or a fraction of one. By default, as many as its parallelism needs, if there are GPUs."""
    devices: list[Annotated[int, Field(ge=0)]] | None = None
    """The [GPUs of this machine](gpus.md#which-gpus-engines-get) that engines may use, as `nvidia-smi` numbers them.

    It goes under `engine`, and holds for the auxiliary models too. By default, all that the process sees.
    """
    max_length: int | None = Field(None, ge=2)
    """The most tokens in one sequence, prompt included. By default, the model's."""
    args: dict[str, Any] = {}
    """Arguments passed through to the engine, such as vLLM's `tensor_parallel_size`."""
    colocate: bool = False
    """Share GPUs with the trainer: the engines sleep once a step is delivered, and wake when weights are published."""
    start_timeout: float = Field(1800, gt=0)
    """Seconds that an engine may take to load."""
    step_timeout: float | None = Field(None, gt=0)
    """Seconds that a busy engine may go without progress before it counts as [hung](engines.md#hangs).

    By default it is 600, or `scheduler.timeout` if that is longer.
    """

    @property
    def is_plugin(self) -> bool:
        """Whether `kind` names a user's own engine."""
        return self.kind not in _BUILT_IN_KINDS

    @property
    def tokenizer_source(self) -> tuple[str | None, str | None]:
        """The name or folder of the tokenizer, which is None for the byte tokenizer, and its revision if pinned."""
        revision = self.args.get("tokenizer_revision")
        if self.kind == "sim" or self.tokenizer not in (None, self.model):
            return self.tokenizer, revision  # `args.revision` is a commit of the model's repository.
        return self.args.get("tokenizer") or self.model or None, revision or self.args.get("revision")

    @field_validator("kind")
    @classmethod
    def _check_kind(cls, kind: str) -> str:
        if kind not in _BUILT_IN_KINDS and ":" not in kind:
            raise ValueError(f"unknown engine {kind!r}: {suggest(kind, _BUILT_IN_KINDS)} (your own is file.py:Class)")
        return kind

    @field_validator("gpus")
    @classmethod
    def _check_gpus(cls, gpus: float | None) -> float | None:
        if gpus and gpus > 1 and gpus % 1:
            raise ValueError("give a whole number of GPUs, or a fraction of one")
        return gpus

    @field_validator("devices")
    @classmethod
    def _check_devices(cls, devices: list[int] | None) -> list[int] | None:
        if devices and len(set(devices)) < len(devices):
            raise ValueError("a GPU is listed twice: to put several engines on one, give each a fraction in `gpus`")
        return devices

    @field_validator("model", "tokenizer")
    @classmethod
    def _resolve_folder(cls, name: str | None, info: ValidationInfo) -> str | None:
        folder = (base_of(info) / (name or "")).resolve()
        return str(folder) if name and (folder.is_dir() or name.startswith(".")) else name

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give the server's base URL, such as http://127.0.0.1:8000/v1")
        if "@" in parts.netloc or parts.query:
            raise ValueError("the URL is stored and logged, so it may hold no key: put that in OPENAI_API_KEY")
        return url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")

    @model_validator(mode="after")
    def _has_server(self) -> Self:
        if self.is_plugin:
            return self
        if (self.kind == "openai") != bool(self.url):
            raise ValueError("`url` goes with `kind: openai`, and neither without the other")
        if self.url and self.count > 1:
            raise ValueError("one `openai` engine keeps its server busy: leave `count` at 1")
        return self

    @model_validator(mode="after")
    def _has_model(self) -> Self:
        if not self.model and self.kind != "sim" and not self.is_plugin:
            raise ValueError("`model` is missing: give a Hugging Face model's name or a folder")
        return self


class SamplingConfig(Section):
    """The `sampling` section: how replies are sampled."""

    max_tokens: int = Field(256, ge=1)
    """The most tokens in one reply."""
    temperature: float = Field(1.0, ge=0)
    """The sampling temperature; 0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together have this probability."""
    top_k: int = Field(0, ge=0)
    """Sample from this many of the likeliest tokens; 0 is all."""
    ignore_eos: bool = False
    """Keep generating past the end-of-turn token, up to `max_tokens`."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """One or more strings that end a reply, such as `</search>`. The reply's text ends before the string."""
    min_p: float = Field(0.0, ge=0, le=1)
    """Sample from the tokens that are at least this share as likely as the likeliest; 0 is all."""
    repetition_penalty: float = Field(1.0, gt=0, allow_inf_nan=False)
    """Above 1, make the tokens that are in the prompt or the reply so far less likely."""
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    """Deliver the ids and logprobs of this many of the [likeliest tokens](top-k.md) at each step."""

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_as_tuple(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else () if stop is None else stop
