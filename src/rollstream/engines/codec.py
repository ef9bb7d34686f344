"""Requests and tokens as MessagePack, in which they cross between a caller and an engine's actor.

Ray would pickle each array, which costs several times as much. Decoded arrays are read-only views.
"""

from msgspec.msgpack import Decoder, Encoder

from rollstream.engines.protocol import Request
from rollstream.wire.sharing import arrays
from rollstream.wire.tokens import Tokens

encode = Encoder(enc_hook=arrays.pack_inline).encode
decode_request = Decoder(Request, ext_hook=arrays.view_inline, dec_hook=arrays.require_array).decode
decode_tokens = Decoder(Tokens, ext_hook=arrays.view_inline, dec_hook=arrays.require_array).decode
