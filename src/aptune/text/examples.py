"""A labeled sentence."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from aptune.errors import require

#: The range [start, end) of a text's characters or words.
type Span = tuple[int, int]
#: The tag of a word that is in no entity.
OUTSIDE = "O"


@dataclass(frozen=True)
class Example:
    """One row of a file. `location` names the file and row, for messages.

    A relation has the `spans` of its head and tail. A tagged sentence has no `label`, but the
    `spans` of its entities and their `tags`. A multiple-choice `text` ends with its `options`.
    """

    location: str
    text: str
    label: str = ""
    spans: tuple[Span, ...] = ()
    tags: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(self.text.strip(), f"{self.location}: the text is empty")
        for start, end in self.spans:
            is_valid = 0 <= start < end <= len(self.text) and self.text[start:end].strip()
            require(is_valid, f"{self.location}: an entity span is empty or lies outside its text")

    @cached_property
    def normalized_text(self) -> str:
        """Equal for texts that differ only in letter case and spacing."""
        return "".join(self.text.casefold().split())

    @cached_property
    def classes(self) -> set[str]:
        return {self.label} if self.label else set(self.tags)

    def iter_words(self) -> Iterator[tuple[Span, str]]:
        """Yield each word's span and tag."""
        for word in re.finditer(r"\S+", self.text):
            entities = zip(self.tags, self.spans)
            tags = (tag for tag, (start, end) in entities if start <= word.start() < end)
            yield word.span(), next(tags, OUTSIDE)
