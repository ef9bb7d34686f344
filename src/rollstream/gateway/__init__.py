"""The OpenAI endpoint for agents that live outside. It keeps nothing: all that it takes goes to Redis."""
