"""The model APIs that agents speak: their translation to and from one neutral call, and their serving over HTTP."""
