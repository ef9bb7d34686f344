"""The Python API. Each class has an asyncio form that does the work and a blocking form that waits for it."""
