"""Some systems save an accent apart from its letter (NFD). Words read the same either way."""

import unicodedata
from collections.abc import Container


def forms(text: str) -> list[str]:
    """Return the text as it is, composed, and with its accents apart."""
    return [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]


def spelt_as_in(known: Container[str], word: str) -> str:
    """Return the form of the word that is known, or else the word as it is."""
    if word.isascii():
        return word
    return next((form for form in forms(word) if form in known), word)


def composed(text: str) -> str:
    """Compose text that was saved as NFD. A mixture, as some test sets have, stays as it is."""
    return unicodedata.normalize("NFC", text) if unicodedata.is_normalized("NFD", text) else text
