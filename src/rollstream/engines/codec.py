"""Requests and tokens as MessagePack, in which they cross between a caller and an engine's actor.

Ray would pickle each array, which costs several times as much. Decoded arrays are read-only views.
"""

from typing import Any

from msgspec.msgpack import Decoder, Encoder, decode

from rollstream.engines.protocol import Request
from rollstream.wire import Floats
from rollstream.wire.sharing import arrays
from rollstream.wire.tokens import Scores, Tokens

encode = Encoder(enc_hook=arrays.pack_inline).encode
decode_request = Decoder(Request, ext_hook=arrays.view_inline, dec_hook=arrays.require_type).decode
decode_tokens = Decoder(Tokens, ext_hook=arrays.view_inline, dec_hook=arrays.require_type).decode


def decode_scores(data: bytes) -> Floats | Scores:
    scores: Floats | list[Any] = decode(data, ext_hook=arrays.view_inline)
    return Scores(*scores) if isinstance(scores, list) else scores
