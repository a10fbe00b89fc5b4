from collections.abc import Sequence

class WordFinder:
    def __init__(self, words: Sequence[str], /) -> None:
        """Each word is ASCII, and at least four characters long."""

    def first_from(self, text: str, start: int, /) -> int:
        """Where the next of the words begins. The length of the text if none does."""

    def present(self, text: str, /) -> list[int]:
        """The indexes of the words that the text holds, sorted."""
