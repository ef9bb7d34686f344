"""MCP servers as tools. The executor loads `servers.McpServers` by name, if the config has `mcp_servers`."""
