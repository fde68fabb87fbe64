"""What a model's language code means, whether it is written `en`, `en_XX` or `eng_Latn`."""

import difflib
import functools
from collections.abc import Collection
from typing import TYPE_CHECKING

from fairseq_plugin.errors import UsageError

if TYPE_CHECKING:
    from langcodes import Language

# Chinese and Japanese put no space between sentences. Thai and its neighbours do.
UNSPACED_SCRIPTS = ("Hans", "Hant", "Jpan")
# These are ISO codes too, but people use them to name the two sides of any data.
SIDES = ("src", "tgt", "trg", "doc", "sum")


def check_language(code: object, known: Collection[str]) -> None:
    """Refuse a code that a model does not have, and name the nearest that it has."""
    if isinstance(code, str) and code in known:
        return
    language = language_of(str(code))
    same = [each for each in known if language and language_of(each) == language]
    nearest = dict.fromkeys(same or difflib.get_close_matches(str(code), known, cutoff=0))
    raise UsageError(f"the model has no language {code!r:.60}: try {', '.join(nearest)}")


@functools.lru_cache(1024)
def language_of(code: str | None) -> str | None:
    """Return the shortest ISO code of the language, or None for a name such as `source`."""
    parsed = _parse(code)
    return parsed.prefer_macrolanguage().language if parsed else None


@functools.lru_cache(1024)
def spaces_sentences(code: str | None) -> bool:
    parsed = _parse(code)
    return parsed is None or parsed.maximize().script not in UNSPACED_SCRIPTS


def _parse(code: str | None) -> "Language | None":
    from langcodes import Language  # It takes a tenth of a second, and most commands need none.

    try:
        parsed = Language.get(code or "")
    except ValueError:
        return None
    return parsed if parsed.is_valid() and code not in SIDES else None
