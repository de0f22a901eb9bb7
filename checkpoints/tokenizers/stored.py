"""The tokenizer in our own manifests. It stands apart, so that opening a bundle imports no tokenizer library."""

from pydantic import BaseModel

from hloserve.model.sampling import GenerationDefaults


class StoredTokenizer(BaseModel):
    """What the manifests of our own formats hold beside a tokenizer.json."""

    has_tokenizer: bool
    end_ids: list[int]
    chat_template: str | None
    template_tokens: dict[str, str]
    generation_defaults: GenerationDefaults = GenerationDefaults()  # Older manifests lack it.
