"""What a workflow is written against (the context, chats and tools), and the built-in workflows."""
