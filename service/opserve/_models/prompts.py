"""The texts that an embedding model expects in front of a query or a document, and a request's choice of one."""

from collections.abc import Mapping

from pydantic import Field, model_validator

from opserve._storage.formats.documents import Document
from opserve_kernels._api import InvalidArgumentError, show, suggest

_FOR_QUERIES = ("query", "search_query")
_FOR_DOCUMENTS = ("document", "passage", "corpus", "search_document")
# Each `input_type` has the names under which models keep its prompt.
_INPUT_TYPES = {
    **dict.fromkeys(["query", "search_query"], _FOR_QUERIES),
    **dict.fromkeys(["passage", "document", "search_document"], _FOR_DOCUMENTS),
}


class Prompts(Document):
    """A tokenizer's settings, in NAME.tokenizer.opserve.json. The members are sentence-transformers' own."""

    prompts: Mapping[str, str] = Field(default_factory=dict)
    default_prompt_name: str | None = None

    @model_validator(mode="after")
    def _check_default(self) -> "Prompts":
        if self.default_prompt_name not in (None, *self.prompts):
            raise ValueError(f"has the default_prompt_name {show(self.default_prompt_name)}, but no such prompt")
        return self

    def _named(self, name: str) -> str:
        if name not in self.prompts:
            known = ", ".join(map(show, self.prompts)) or "none"
            raise InvalidArgumentError(
                f"the model has no prompt {show(name)} (it has {known}){suggest(name, self.prompts)}"
            )
        return self.prompts[name]

    def _for_type(self, input_type: str) -> str:
        if input_type not in _INPUT_TYPES:
            raise InvalidArgumentError(f"input_type must be one of {', '.join(_INPUT_TYPES)}, not {show(input_type)}")
        for name in (input_type, *_INPUT_TYPES[input_type]):
            if self.prompts.get(name):
                return self.prompts[name]
        return ""  # As in the library's `encode_query`, the default prompt is then not used.

    def choose(self, prompt_name: str | None, input_type: str | None) -> str:
        """Return the prompt for a request. It is empty if there is none."""
        typed = None if input_type is None else self._for_type(input_type)
        if prompt_name is None:
            return self.prompts.get(self.default_prompt_name or "", "") if typed is None else typed
        named = self._named(prompt_name)
        if typed not in (None, named):
            raise InvalidArgumentError("prompt_name and input_type ask for different prompts; give only one")
        return named
