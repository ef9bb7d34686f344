"""The sources of scripts that play command-line agents."""

PRELUDE = """
import json, os, socket, sys, time

def post(path, body, key=os.environ.get("OPENAI_API_KEY"), retry=0):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.0\\r\\nAuthorization: Bearer {key}\\r\\nX-Stainless-Retry-Count: {retry}\\r\\n"
    with socket.create_connection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://").split(":")) as server:
        server.sendall(f"{head}Content-Length: {len(data)}\\r\\n\\r\\n".encode() + data)
        head, _, reply = server.makefile("rb").read().partition(b"\\r\\n\\r\\n")
    return int(head.split()[1]), json.loads(reply)

def ask(*texts, **options):
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    status, reply = post("/v1/chat/completions", {"model": "any", "messages": messages}, **options)
    return reply["choices"][0]["message"]["content"] if status == 200 else None

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""

# It plays a call of `add` and an answer in each API, with clients that are given no argument.
OFFICIAL_CLIENTS = """
import anthropic, openai

client, schema = openai.OpenAI(), {"type": "object"}

tools = [{"type": "function", "function": {"name": "add", "parameters": schema}}]
messages = [{"role": "user", "content": "In chat completions: 2 + 3?"}]
reply = client.chat.completions.create(model="any", messages=messages, tools=tools).choices[0].message
messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "5"}]
print(client.chat.completions.create(model="any", messages=messages, tools=tools).choices[0].message.content)

tools = [{"type": "function", "name": "add", "parameters": schema}]
response = client.responses.create(model="any", input="In Responses: 2 + 3?", tools=tools)
output = {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "5"}
with client.responses.stream(model="any", previous_response_id=response.id, input=[output], tools=tools) as stream:
    print(stream.get_final_response().output_text)

client, options = anthropic.Anthropic(), {"model": "any", "max_tokens": 200}
options["tools"] = [{"name": "add", "input_schema": schema}]
messages = [{"role": "user", "content": "In Messages: 2 + 3?"}]
content = client.messages.create(messages=messages, **options).content
result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": "5"}
messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
with client.messages.stream(messages=messages, **options) as stream:
    print(stream.get_final_text())
"""
