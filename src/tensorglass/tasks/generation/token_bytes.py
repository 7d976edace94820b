"""Finds the bytes that each token adds to a text, which need not be whole characters."""

from tensorglass.tasks.tokenizer import Tokenizer

# Byte-level BPE spells these bytes as the characters with their codes, and the others in order from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_UNPRINTABLE)}
_BYTE_LEVEL_SPACE = chr(0x100 + _UNPRINTABLE.index(ord(" ")))


class TokenBytes:
    """The bytes of one tokenizer's tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        space = tokenizer.id_of(_BYTE_LEVEL_SPACE)
        self._is_byte_level = space is not None and tokenizer.decode([space]) == " "
        # A token is decoded after this word, since the first of a text may lose its space.
        self._context = tokenizer.encode_plain("a")
        self._context_length = len(tokenizer.decode(self._context))

    def within_text(self, token: int) -> bytes:
        """Return what `token` adds after other text. An id that the tokenizer lacks adds nothing."""
        tokenizer = self._tokenizer
        spelling = tokenizer.spelling_of(token)
        if spelling is None:
            return b""
        if self._is_byte_level and all(letter in _BYTE_OF for letter in spelling):
            return bytes([_BYTE_OF[letter] for letter in spelling])
        text = tokenizer.decode([*self._context, token])[self._context_length :]
        if text != spelling and tokenizer.is_byte(token):
            return bytes.fromhex(spelling.removeprefix("<0x").removesuffix(">"))
        return text.encode()

    def at_start(self, token: int, within_text: bytes) -> bytes:
        """Return the bytes of `token` at the start of a text, where SentencePiece drops a space."""
        if self._is_byte_level:
            return within_text
        text = self._tokenizer.decode([token])
        return within_text if text == within_text.decode(errors="replace") else text.encode()
