"""What the pool's secret protects: everything in Valkey, and everything that members send each other."""

import hashlib
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12


class Secret:
    def __init__(self, text: str) -> None:
        keys = hashlib.scrypt(text.encode(), salt=b"moorage pool", n=2**14, r=8, p=1, dklen=64)
        self._cipher, self._hash_key = AESGCM(keys[:32]), keys[32:]

    def hasher(self, data: bytes = b"", size: int = 16) -> hashlib.blake2b:
        """A keyed hash, so that nobody without the secret can test a guess of what was hashed."""
        return hashlib.blake2b(data, key=self._hash_key, digest_size=size)

    def encrypt(self, data: bytes, context: bytes) -> bytes:
        """The result decrypts only with the same `context`, and so cannot be moved to another place."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, data, context)

    def decrypt(self, data: bytes, context: bytes) -> bytes:
        """Raises `ValueError` for data that was changed, or encrypted with another secret."""
        try:
            return self._cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], context)
        except InvalidTag:
            raise ValueError("it was not encrypted with this pool's secret") from None
