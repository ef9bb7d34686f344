"""The HTTP endpoint for external agents. The gateway is stateless: all that it receives goes to Redis."""
