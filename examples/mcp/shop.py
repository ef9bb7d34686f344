"""An MCP server with a price list and a cart. The cart is in memory, so each episode needs a process of its own."""

from collections import Counter

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # Release 1 of mcp has another name for it.
    from mcp.server.fastmcp import FastMCP as MCPServer

PRICES = {"pen": 3, "notebook": 7, "stapler": 12}

server, cart = MCPServer("shop"), Counter()


@server.tool(annotations={"readOnlyHint": True})
def prices() -> dict[str, int]:
    """List the items on sale, with their prices."""
    return PRICES


@server.tool()
def add_to_cart(item: str, quantity: int) -> int:
    """Put an item in the cart, and return the cart's total."""
    cart[item] += PRICES[item] * quantity
    return cart.total()


if __name__ == "__main__":
    server.run()
