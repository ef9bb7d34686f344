"""The formats in which model families write their thoughts and tool calls. `registry` lists them."""
