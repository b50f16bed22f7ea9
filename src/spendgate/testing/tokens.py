"""The fake's tokenizer, and text of a chosen length in its tokens."""

from bisect import bisect_right

# Every word is one token. Their number is prime, so that the chunks of a stream differ from one another.
_WORDS = (
    "the old fox ran far off and hid but our big red dog saw him dig for one egg "
    "yet did not try too bad she had fed him ham pie all day now let him nap "
)


def count_tokens(text: str) -> int:
    """Four ASCII characters make a token. Any other character takes a token less than its UTF-8 bytes: two for CJK."""
    if text.isascii():
        return (len(text) + 3) // 4
    ascii_characters = len(text.encode("ascii", "ignore"))
    return (ascii_characters + 3) // 4 + len(text.encode()) - len(text)


def filler(tokens: int) -> str:
    """English words that count as exactly this many tokens."""
    return (_WORDS * (4 * tokens // len(_WORDS) + 1))[: 4 * tokens]


def cut(text: str, tokens: int) -> str:
    """The longest start of the text that fits in this many tokens."""
    if count_tokens(text) <= tokens:
        return text
    return text[: bisect_right(range(1, len(text) + 1), tokens, key=lambda end: count_tokens(text[:end]))]
