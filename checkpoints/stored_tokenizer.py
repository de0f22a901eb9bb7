"""Apart from `hf_tokenizer`, so that opening a bundle does not wait for the tokenizer libraries."""

from pydantic import BaseModel


class StoredTokenizer(BaseModel):
    """What the manifests of our own formats hold beside a tokenizer.json."""

    has_tokenizer: bool
    end_ids: list[int]
    chat_template: str | None
    template_tokens: dict[str, str]
